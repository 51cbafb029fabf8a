"""Compare two commits or source trees on this checkout's asv suite, and write a Markdown report.

Exit status: 0 no regression, 1 a regression, 2 an unknown revision or a bad argument,
3 a benchmark crashed on the head, the time limit left one unrun, or none could run.
"""

import argparse
import math
import sys
from pathlib import Path

from asv_bench import options, trees
from asv_bench.compare import record, report, rounds


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.compare", description=__doc__)
    either = "a git revision, or a folder that holds rlstore/ (. is the working tree)"
    parser.add_argument("--base", required=True, help=either)
    parser.add_argument("--head", default=".", help="the same; the working tree by default")
    parser.add_argument("--filter", type=options.regex, default="", help="a regex, sought in names")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="both by default")
    parser.add_argument(
        "--device-cases", action="store_true", help="only benchmarks that have a device parameter"
    )
    parser.add_argument(
        "--limit",
        type=options.positive,
        default=math.inf,
        help="seconds; then report what is known",
    )
    parser.add_argument("--output", type=Path, default=trees.WORK / "compare.md")
    parser.add_argument("--record", type=options.new_file, help=options.RECORD)
    parser.add_argument("--suite", type=Path, default=trees.SUITE, help="a folder of benchmarks")
    parser.add_argument(
        "--timeout", type=options.positive, default=120, help="seconds for a set-up or a sample"
    )
    given = parser.parse_args(arguments)
    try:
        given.output.parent.mkdir(parents=True, exist_ok=True)
        given.output.write_text("## Benchmarks\n\nThe comparison did not finish.\n")
    except OSError as error:
        parser.error(f"--output: {error}")
    try:
        comparison = rounds.Comparison(
            trees.resolve(given.base),
            trees.resolve(given.head),
            given.suite.resolve(),
            rounds.QUICK if given.quick else rounds.FULL,
            given.timeout,
            given.limit,
        ).run(given.filter, [given.device] if given.device else ["cpu", "cuda"], given.device_cases)
    except trees.UsageError as error:
        given.output.write_text(f"## Benchmarks\n\n**Nothing was compared.** {error}\n", "utf-8")
        print(error, file=sys.stderr)
        return report.USAGE
    if given.record:
        record.as_run(comparison).write(given.record)
    text = report.render(comparison)
    given.output.write_text(text, "utf-8")
    print(text)
    print(f"Written to {given.output}", file=sys.stderr)
    return report.exit_status(comparison.results, comparison.pending())


if __name__ == "__main__":
    sys.exit(main())
