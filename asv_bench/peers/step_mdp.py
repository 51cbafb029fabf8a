"""`step_mdp` in all 32 settings."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import step_mdp


def rows(device: str) -> Iterator[Row]:
    for layout, *flags in product(step_mdp.LAYOUTS, *[(True, False)] * len(step_mdp.FLAGS)):
        ours = partial(step_mdp.advance, layout, *flags)
        contenders = {"rlstore": ours, "TorchRL": partial(ours, module="torchrl.envs.utils")}
        chosen = [name for name, flag in zip(step_mdp.FLAGS, flags, strict=True) if flag]
        yield Race(", ".join([layout, *chosen]), contenders, [Faster(2, "TorchRL")])
