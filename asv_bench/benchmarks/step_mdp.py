"""`step_mdp` in all 32 settings."""

from typing import Any

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import Operation, step_mdp


class Advance(Timed):
    """One call of `step_mdp`."""

    params = (step_mdp.LAYOUTS, *[[True, False]] * len(step_mdp.FLAGS), DEVICES)
    param_names = ("layout", *step_mdp.FLAGS, "device")
    calls = 200

    def operation(self, *params: Any) -> Operation:
        return step_mdp.advance(*params[:-1], device=params[-1])
