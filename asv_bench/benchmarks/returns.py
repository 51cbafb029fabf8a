"""Each value estimator on the three shapes."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import returns


class Estimate(Timed):
    """One call of the estimator on a whole batch."""

    params = (list(returns.ESTIMATORS), returns.SHAPES, returns.GAMMAS, DEVICES)
    param_names = ("estimator", "shape", "gamma", "device")
    calls = 20
    operation = staticmethod(returns.estimate)
