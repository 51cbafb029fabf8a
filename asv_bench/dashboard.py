"""Benchmark a range of commits with asv and publish its site, which also works offline.

Results are kept, so a later run measures only what is new.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from asv_bench import machine, offline, options, trees

QUICK = ["--attribute", "rounds=1", "--attribute", "repeat=5", "--attribute", "warmup_time=0.01"]
SOME_FAILED = 2  # asv run's status where benchmarks failed, as on a commit that predates them


def commits(repo: Path, span: str, last: int) -> list[str]:
    """The newest `last` commits of `span` that touch the package, oldest first."""
    command = ["rev-list", "--first-parent", f"--max-count={last}", "--end-of-options", span]
    try:
        found = trees.git(repo, *command, "--", "rlstore").decode().split()
    except trees.UsageError as error:
        raise trees.UsageError(f"Unknown revision or range {span!r} ({error}).") from None
    if not found:
        raise trees.UsageError(f"No commit in {span!r} changes rlstore/.")
    return found[::-1]


def configure(output: Path, repo: Path, suite: Path, span: str) -> Path:
    config = json.loads((trees.ROOT / "asv_bench" / "asv.conf.json").read_text())
    config |= {
        "repo": str(repo),
        "branches": [span.rpartition("..")[2] or "HEAD"],
        "benchmark_dir": str(suite),
        **{f"{name}_dir": str(output / name) for name in ("env", "results", "html")},
    }
    path = output / "asv.conf.json"
    path.write_text(json.dumps(config, indent=2))
    return path


def asv(config: Path, *arguments: str, tree: Path | None = None) -> int:
    environment = dict(os.environ)
    if tree:  # asv passes on the first as PYTHONPATH; the suite checks the import by the second
        environment |= {"ASV_PYTHONPATH": str(tree), "RLSTORE_BENCH_TREE": str(tree)}
    command = [sys.executable, "-m", "asv", *arguments, "--config", str(config)]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL).returncode


def build(given: argparse.Namespace) -> int:
    output, repo = given.output.resolve(), given.repo.resolve()
    chosen = commits(repo, given.range, given.last)
    offline.fetch(output / "npm")
    config = configure(output, repo, given.suite.resolve(), given.range)
    hardware = ["--cpu", machine.processor(), "--num_cpu", str(os.cpu_count())]
    if asv(config, "machine", "--yes", "--machine", given.machine, *hardware):
        return 1
    run = ["run", "--environment=existing", "--machine", given.machine, "--no-pull"]
    run += ["--record-samples", "--skip-existing-successful", f"--bench={given.filter or '.'}"]
    statuses = {}
    for commit in chosen:
        tree = trees.export(commit, repo, output / "trees")
        extra = QUICK if given.quick else []
        statuses[commit] = asv(config, *run, *extra, "--set-commit-hash", commit, tree=tree)
    for commit, status in statuses.items():
        if status:
            what = "some benchmarks failed" if status == SOME_FAILED else "asv could not run"
            print(f"{commit[:8]}: {what}; the graphs have a gap there.", file=sys.stderr)
    if not {0, SOME_FAILED} & set(statuses.values()) or asv(config, "publish", "--no-pull"):
        return 1
    offline.install(output / "html", output / "npm")
    print(f"To see it: python -m http.server --bind 127.0.0.1 --directory {output / 'html'}")
    return 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.dashboard", description=__doc__)
    parser.add_argument("--range", default="HEAD", help="a git revision or range, as in v1..main")
    parser.add_argument("--last", type=options.positive, default=5, help="commits; 5 by default")
    parser.add_argument("--filter", type=options.regex, default="", help="asv's --bench")
    parser.add_argument("--quick", action="store_true", help="5 samples a benchmark")
    hardware = re.sub(r"\W+", "-", f"{machine.processor()} {os.cpu_count()} cores")
    parser.add_argument("--machine", default=hardware, help="the name that results are kept under")
    parser.add_argument("--output", type=Path, default=trees.WORK, help="gets results/ and html/")
    parser.add_argument("--repo", type=Path, default=trees.ROOT)
    parser.add_argument("--suite", type=Path, default=trees.SUITE, help="a folder of benchmarks")
    try:
        return build(parser.parse_args(arguments))
    except trees.UsageError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
