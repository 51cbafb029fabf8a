"""A comparison as Markdown for a pull request, and as an exit status."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from asv_bench import machine
from asv_bench.compare.rounds import BASE, HEAD, QUICK, SIDES, Comparison, Result
from asv_bench.compare.verdict import THRESHOLD
from asv_bench.units import duration, figure, markdown

WORSENED, USAGE, CRASHED = 1, 2, 3
MOST_LISTED, MOST_TRACEBACKS = 30, 5  # a comment on GitHub holds 65,536 characters
OTHER_COUNTS = {
    "unsure": "Too noisy to tell",
    "crashed": "Crashed",
    "new": "New",
    "gone": "On the base only",
    "unavailable": "On neither commit",
    "unrun": "Not reached in time",
}


def exit_status(results: list[Result], cut: Sequence[Result] = ()) -> int:
    """`cut` are the results that the time limit left short of rounds."""
    nothing_ran = not any(samples for result in results for samples in result.samples.values())
    if nothing_ran or any(result.status in ("crashed", "unrun") for result in results):
        return CRASHED
    if any(result.status == "worsened" for result in results):
        return WORSENED
    unconfirmed = [r.estimate for r in cut if r.status == "unsure" and r.estimate]
    return CRASHED if any(estimate.shift > 0 for estimate in unconfirmed) else 0


def render(comparison: Comparison) -> str:
    quick = " Quick mode." if comparison.effort == QUICK else ""
    parts = [
        f"## Benchmarks: `{comparison.head.label}` against `{comparison.base.label}`",
        f"{machine.describe()}. A change counts when it exceeds {THRESHOLD:.0%} and the noise "
        f"(±, a 99.8% interval); above zero is worse. Max and mean are the head's.{quick}",
    ]
    if cut := comparison.pending():
        parts.append(
            f"**The time limit of {comparison.limit:g} s left {len(cut)} of the benchmarks short "
            "of rounds, so a change in those may have been missed.**"
        )
    for device, title in [("cpu", "CPU"), ("cuda", "GPU")]:
        parts.append(f"### {title}")
        if device == "cuda" and comparison.gpu:
            parts.append(f"{comparison.gpu}.")
        parts += section([r for r in comparison.results if r.case.device == device])
    return "\n\n".join(parts) + "\n"


def section(selected: list[Result]) -> list[str]:
    results = [result for result in selected if result.status != "skipped"]
    if not results:
        why = selected[0].faults[HEAD].detail if selected else "no benchmark was selected"
        return [f"Not run: {why}."]
    counts = Counter(result.status for result in results)
    summary = [f"Total: {len(results)}", f"Improved: {counts['improved']}"]
    summary.append(f"Worsened: {counts['worsened']}")
    summary += [f"{label}: {counts[key]}" for key, label in OTHER_COUNTS.items() if counts[key]]
    parts = [f"**{'. '.join(summary)}.**"]

    notable = [r for r in results if r.status != "same"]
    notable.sort(key=lambda r: ["crashed", "worsened", "improved", r.status].index(r.status))
    if notable:
        lines = [f"- `{r.case.name}`: {change(r)}{reason(r)}" for r in notable[:MOST_LISTED]]
        if len(notable) > MOST_LISTED:
            lines.append(f"- and {len(notable) - MOST_LISTED} more in the table")
        parts.append("\n".join(lines))
    tables = [
        timings([result for result in results if result.case.timed]),
        figures([result for result in results if not result.case.timed]),
    ]
    parts.append(folded("All results", "\n\n".join(filter(None, tables))))

    crashes: dict[str, str] = {}
    for result in results:
        if result.status == "crashed":
            crashes.setdefault(result.faults[HEAD].detail[-2000:], f"`{result.case.name}` on head")
    if crashes:
        shown = list(crashes.items())[:MOST_TRACEBACKS]
        text = "\n\n".join(f"{where}:\n\n````text\n{detail}\n````" for detail, where in shown)
        parts.append(folded("Tracebacks", text))
    return parts


def folded(summary: str, text: str) -> str:
    return f"<details>\n<summary>{summary}</summary>\n\n{text}\n\n</details>"


def change(result: Result) -> str:
    if result.status == "unrun":
        return "**not reached in time**"
    if estimate := result.estimate:
        text = f"{math.expm1(estimate.shift):+.1%}"
        if math.isfinite(estimate.noise):
            text += f" ± {estimate.noise * math.exp(estimate.shift):.1%}"
        if estimate.changed:
            return f"**{text}, {result.status}**"
        return f"{text}, too noisy to tell" if estimate.large else text
    if result.status == "crashed":
        return f"**crashed on {' and '.join(filter(result.crashed_on, SIDES))}**"
    words = {"new": "new: only head can run it", "gone": "only base can run it"}
    return words.get(result.status, "neither can run it")


def reason(result: Result) -> str:
    if not (fault := result.faults.get(HEAD) or result.faults.get(BASE)):
        return ""
    last_line = fault.detail.strip().rpartition("\n")[2]
    return f" (`{last_line[:160].replace('`', chr(39))}`)"


def timings(results: list[Result]) -> str:
    rows = [
        ["Name", "Max", "Mean", "Ops/s on base", "Ops/s on head", "Change in time"],
        ["---", *["--:"] * 5],
    ]
    for result in results:
        head = [] if HEAD in result.faults else result.samples[HEAD]
        spread = [duration(of(head)) if head else "" for of in (max, statistics.fmean)]
        rates = [figure(1 / time) if (time := result.median(side)) else "" for side in SIDES]
        rows.append([f"`{result.case.name}`", *spread, *rates, change(result)])
    return markdown(rows) if results else ""


def figures(results: list[Result]) -> str:
    def shown(value: float | None, unit: str) -> str:
        if value is None:
            return ""
        return f"{figure(value / 2**20)} MiB" if unit == "bytes" else f"{figure(value)} {unit}"

    rows = [["Name", "On base", "On head", "Change"], ["---", *["--:"] * 3]]
    for result in results:
        values = [shown(result.median(side), result.case.unit) for side in SIDES]
        rows.append([f"`{result.case.name}`", *values, change(result)])
    return markdown(rows) if results else ""
