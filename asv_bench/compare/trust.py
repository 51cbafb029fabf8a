"""Measure how far the comparison can be trusted on this machine.

Each try compares a tree with a copy of itself, and with a copy whose `ReplayBuffer.sample` is 20%
slower. It passes if the slowdown shows in every benchmark of `sample` in every try, and at most 1%
of the benchmarks are flagged between the equal copies.
"""

import argparse
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from asv_bench import options, trees
from asv_bench.compare import report, rounds

SLOWED = r"^(pixels|control|graphs)\.Sample\("  # each times one call of `sample` and nothing else
PLANT = """

def _slowed(method):
    from time import perf_counter

    def slower(*arguments, **options):
        start = perf_counter()
        result = method(*arguments, **options)
        end = start + 1.2 * (perf_counter() - start)
        while perf_counter() < end:
            pass
        return result

    return slower


ReplayBuffer.sample = _slowed(ReplayBuffer.sample)
"""


def copy(tree: trees.Tree, folder: Path, plant: bool) -> trees.Tree:
    shutil.copytree(tree.path / "rlstore", folder / "rlstore")
    if plant:
        with (folder / "rlstore" / "buffer" / "replay.py").open("a") as file:
            file.write(PLANT)
    return trees.Tree(folder.name, folder)


def one_try(tree: trees.Tree, plant: bool, pattern: str) -> tuple[int, int]:
    """Print the try. Return how many verdicts were wrong, and out of how many."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        base, head = (
            copy(tree, Path(folder, "base"), False),
            copy(tree, Path(folder, "head"), plant),
        )
        results = rounds.Comparison(base, head).run(pattern, ["cpu"]).results
    if broken := [r.case.name for r in results if r.faults and r.status != "skipped"]:
        raise trees.UsageError(f"These benchmarks don't run on {tree.label}: {', '.join(broken)}")
    judged = [r for r in results if r.estimate and (not plant or re.search(SLOWED, r.case.name))]
    if not judged:
        raise trees.UsageError(f"--filter {pattern!r} leaves no benchmark to judge by.")
    if plant:
        wrong = [result for result in judged if result.status != "worsened"]
        line = f"planted: found in {len(judged) - len(wrong)} of {len(judged)}"
    else:
        wrong = [result for result in judged if result.status in ("improved", "worsened")]
        line = f"itself: flagged {len(wrong)} of {len(judged)}"
    judged.sort(key=lambda result: result.estimate.shift)
    print(
        f"{line}; changes from {report.change(judged[0])} to {report.change(judged[-1])}; "
        f"{time.monotonic() - start:.0f} s",
        *(f"  {result.case.name}: {report.change(result)}" for result in wrong),
        sep="\n",
        flush=True,
    )
    return len(wrong), len(judged)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.compare.trust", description=__doc__)
    parser.add_argument("--tree", default=".", help="a git revision or a folder")
    parser.add_argument("--tries", type=options.positive, default=5)
    parser.add_argument("--only", choices=["itself", "planted"])
    parser.add_argument("--filter", type=options.regex, default="")
    given = parser.parse_args()
    passed = True
    try:
        tree = trees.resolve(given.tree)
        for kind in [given.only] if given.only else ["itself", "planted"]:
            tries = [one_try(tree, kind == "planted", given.filter) for _ in range(given.tries)]
            wrong, total = map(sum, zip(*tries, strict=True))
            good = wrong <= (0 if kind == "planted" else 0.01 * total)
            print(f"{kind}: {wrong} wrong verdicts of {total}: {'passed' if good else 'FAILED'}")
            passed &= good
    except trees.UsageError as error:
        parser.error(str(error))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
