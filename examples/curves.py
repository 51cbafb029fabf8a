"""Draw the learning curves of several runs in one figure. Each is named after its folder."""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure


def main(runs: tyro.conf.Positional[list[Path]], out: Path = Path("curves.png")) -> Figure:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        if not (run / "curve.csv").is_file():
            raise SystemExit(f"{run} has no curve.csv. Pass the folders that runs wrote to.")
        curve = np.loadtxt(run / "curve.csv", delimiter=",", skiprows=1, ndmin=2)
        axes.plot(curve[:, 0], curve[:, 1], marker=".", label=run.name)
    axes.set(xlabel="steps", ylabel="mean return")
    axes.legend()
    figure.savefig(out)
    return figure


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
