"""Each loss, forward and with its backward pass."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import losses


class Loss(Timed):
    """One call of the loss, and perhaps the gradient of its summed terms."""

    params = (list(losses.CLASSES), losses.PASSES, DEVICES)
    param_names = ("loss", "passes", "device")
    calls = 1
    operation = staticmethod(losses.update)
