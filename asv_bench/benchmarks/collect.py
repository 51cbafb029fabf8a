"""1,000-step rollouts and 100-frame batches, with the policy on each device."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import collect


class Rollout(Timed):
    """`rollout` for 1,000 steps, with a small MLP as the policy."""

    params, param_names = (collect.TASKS, collect.ROLLOUTS, DEVICES), ("task", "kind", "device")
    calls, repeat = 1, (3, 10, 5.0)
    operation = staticmethod(collect.rollout)


class Batch(Timed):
    """One batch of 100 frames from a `Collector` with two environments."""

    params = (collect.TASKS, list(collect.COLLECTORS), DEVICES)
    param_names = ("task", "collector", "device")
    calls, repeat = 6, (3, 10, 5.0)  # more than the two batches that async workers have ready
    operation = staticmethod(collect.batch)


class MaskedStep(Timed):
    """One random step of Taxi under its action mask, with the values that `info=` keeps."""

    params, param_names = (list(collect.TAXI_INFOS),), ("kept",)
    calls, per = 1, collect.TAXI_STEPS
    operation = staticmethod(collect.taxi)
