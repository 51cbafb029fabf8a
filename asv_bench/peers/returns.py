"""Value estimators, beside the faster of TorchRL's loop and its vectorised form."""

import importlib
from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Builder, Faster, Race, Row
from asv_bench.workloads import Operation, returns

TIMES = dict(zip(returns.SHAPES, (15, 10, 30), strict=True))
NAMES = {
    "gae": "GAE",
    "td_lambda": "TD(λ)",
    "td0": "TD(0)",
    "td1": "TD(1)",
    "vtrace": "V-trace",
    "reward2go": "reward-to-go",
}


def torchrl(estimator: str, shape: str, gamma: str, device: str = "cpu") -> list[Builder]:
    def build(prefix: str) -> Operation:
        library = importlib.import_module("torchrl.objectives.value.functional")
        return returns.estimate(estimator, shape, gamma, device, library, prefix)

    # With a tensor gamma, the vectorised form builds a [B, T, T] matrix: at the largest shape
    # it is over 50 times slower than the loop, and needs 2 GB.
    vectorised = estimator in ("gae", "td1", "td_lambda") and (gamma, shape) != (
        "tensor",
        "300x500",
    )
    return [partial(build, prefix) for prefix in (("", "vec_") if vectorised else ("",))]


def rows(device: str) -> Iterator[Row]:
    for estimator, name in NAMES.items():
        for shape in returns.SHAPES:
            times = {"gae": TIMES[shape], "td_lambda": TIMES[shape], "td0": 1}.get(estimator)
            for gamma in returns.GAMMAS if times else ["scalar"]:
                case = (estimator, shape, gamma)
                yield Race(
                    f"{name}, [{shape.replace('x', ', ')}, 1], {gamma} gamma",
                    {"rlstore": partial(returns.estimate, *case), "TorchRL": torchrl(*case)},
                    [Faster(times, "TorchRL")] if times else [],
                )
