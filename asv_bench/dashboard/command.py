"""Compare each of a range of commits with the one before it, and publish a site that works offline.

Results are kept, so a later run measures only what is new. Exit status: 0 the site is built,
2 a bad argument, 3 the site is built and a benchmark crashes at its newest commit.
After Ctrl-C it publishes the commits that are finished, and exits with 130.
"""

import argparse
import json
import sys
from pathlib import Path

from asv_bench import machine, offline, options, trees
from asv_bench.compare import report, rounds
from asv_bench.dashboard import history, pages
from asv_bench.dashboard.board import DEVICES, Board
from asv_bench.dashboard.measure import Measurer
from asv_bench.dashboard.store import Store
from asv_bench.runs import Run
from asv_bench.trees import UsageError

INTERRUPTED = 130  # as a shell reports Ctrl-C


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.dashboard", description=__doc__)
    option = parser.add_argument
    option("--range", default="HEAD", help="a git revision or range, as in v1..main")
    option("--last", type=options.positive, default=5, help="commits; 5 by default")
    option("--filter", type=options.regex, default="", help="a regex, sought in names")
    option("--quick", action="store_true", help="fewer and shorter rounds")
    option(
        "--limit",
        type=options.positive,
        default=480,
        help="seconds into a commit after which no case gets a further round; %(default)s",
    )
    option("--again", action="store_true", help="also measure what has been measured")
    option(
        "--add",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="take in the GPU script's folder, a --record file or another dashboard's results/",
    )
    option("--publish-only", action="store_true", help="measure nothing")
    option("--machine", default=machine.hardware(), help="the name that results are kept under")
    option("--output", type=Path, default=trees.WORK, help="gets results/ and html/")
    option("--repo", type=Path, default=trees.ROOT)
    option("--suite", type=Path, default=trees.SUITE, help="a folder of benchmarks")
    try:
        return build(parser.parse_args(arguments))
    except UsageError as error:
        print(error, file=sys.stderr)
        return report.USAGE


def build(given: argparse.Namespace) -> int:
    output, repo, suite = given.output.resolve(), given.repo.resolve(), given.suite.resolve()
    chosen = history.commits(repo, given.range, given.last)
    tip = history.tip(repo, chosen[-1])
    added = [run for path in given.add for run in runs_at(path, repo, tip)]
    offline.fetch(output / "npm")

    store = Store(output / "results")
    described = history.describe(repo, {run.commit for run in added})
    for run in added:
        store.add(run, described[run.commit].time)
    interrupted = False
    if not given.publish_only:
        if not (suite / "__init__.py").is_file():
            raise UsageError(f"--suite: {suite} is not a package of benchmarks.")
        effort = rounds.QUICK if given.quick else rounds.FULL
        measurer = Measurer(
            repo, suite, output / "trees", store, given.machine, effort, given.limit
        )
        try:
            measurer.run(chosen, given.filter, given.again)
        except KeyboardInterrupt:
            print("\nInterrupted. The next build goes on from this commit.", file=sys.stderr)
            interrupted = True
    if interrupted and not store.runs:
        return INTERRUPTED
    if not store.runs:
        raise UsageError(f"There is nothing to publish: {store.folder} has no results.")

    board = Board(store, repo, tip)
    pages.publish(board, output / "html", output / "npm")
    status = summarise(board)
    print(f"To see it: python -m http.server --bind 127.0.0.1 --directory {output / 'html'}")
    return INTERRUPTED if interrupted else status


def runs_at(path: Path, repo: Path, tip: str) -> list[Run]:
    """The runs in a folder of results, or in the files that `--record` wrote."""
    if (path / "benchmarks.json").is_file():
        return Store(path).runs
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    runs = []
    for file in files:
        try:
            if text := file.read_text("utf-8"):  # a step that didn't finish leaves it empty
                runs.append(history.locate(Run.from_json(json.loads(text)), repo, tip))
        except (OSError, UsageError) as error:
            raise UsageError(f"--add {file}: {error}.") from None
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"--add {file}: this is not a file that --record wrote.") from None
    if not runs:
        raise UsageError(f"--add {path}: there are no results in it.")
    return runs


def summarise(board: Board) -> int:
    """Print what the front page says first, and return the exit status."""
    for finding in board.findings:
        if finding.stands:
            point, reading = finding.first, finding.first.reading
            what = "crashed" if point.status == "crashed" else f"{reading.change:+.0%}"
            print(f"{point.case.name}: {what} at {point.commit.short} {point.commit.subject}")
    if not (newest := board.newest()):
        return 0
    verdicts = {name: board.verdict(newest, device) for device, name in DEVICES.items()}
    for name, verdict in verdicts.items():
        print(f"{newest.short} on the {name}: {verdict}")
    return report.CRASHED if any(each.level == "crashed" for each in verdicts.values()) else 0
