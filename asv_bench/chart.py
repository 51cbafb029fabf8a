"""Draw the README's chart from the tables in docs/performance.md."""

import re

import matplotlib.pyplot as plt

from asv_bench.figures import PAGE, tables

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


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def main() -> None:
    page = tables(PAGE.read_text(encoding="utf-8"))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rlstore"}
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for y, (_, family, pattern) in enumerate(BARS):
        rows = [row for row in page[family] if re.match(pattern, row["Operation"])]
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
    figure.savefig(PAGE.with_name("ratios.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
