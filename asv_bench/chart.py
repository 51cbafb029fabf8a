"""Draw the README's chart from the tables in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"TorchRL": "#3b75af", "cpprb": "#e1812c"}
# A label, a family, and the rows of which the least ratio is drawn.
BARS = [
    ("sample small images", "pixels", "sample|iterate"),
    ("sample control steps", "control", "uniform sample"),
    ("prioritized sample + update", "control", "prioritized sample"),
    ("add one step", "control", "add"),
    ("sample graphs", "graphs", "sample"),
    ("write 8 steps, sample slices", "episodes", "write 8 steps, sample slices"),
    ("GAE", "returns", "GAE"),
    ("collect a frame", "collect", r"Pendulum, \d env\(s\)"),
    ("a loss, with backward", "losses", ".*with backward"),
]


def table(page: str, family: str) -> list[dict[str, str]]:
    section = page.split(f"\n### {family}\n")[1].split("\n#")[0]
    header, _, *lines = (line[2:-2].split(" | ") for line in re.findall(r"^\|.*", section, re.M))
    return [dict(zip(header, line, strict=True)) for line in lines]


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rlstore"}
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for y, (_, family, pattern) in enumerate(BARS):
        rows = [row for row in table(page, family) if re.match(pattern, row["Operation"])]
        peers = [peer for peer in PEERS if rows[0].get(peer)]
        for place, peer in enumerate(peers):
            ratio = min(number(row[peer]) / number(row["rlstore"]) for row in rows)
            at = y + 0.4 * place - 0.2 * (len(peers) - 1)
            bars = axes.barh(at, ratio, 0.38, color=PEERS[peer], label=peer if y == 1 else None)
            axes.bar_label(bars, [f"{ratio:.1f}×"], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(BARS)), [label for label, _, _ in BARS])
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over rlstore's; the least, where there are several cases")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
