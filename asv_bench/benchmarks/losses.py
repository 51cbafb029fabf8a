"""Each loss, forward and with its backward pass, and the update of its targets."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import losses


class Loss(Timed):
    """One call of the loss, and perhaps the gradient of its summed terms."""

    params = (list(losses.CLASSES), losses.PASSES, DEVICES)
    param_names = ("loss", "passes", "device")
    calls = 1
    operation = staticmethod(losses.update)


class TargetUpdate(Timed):
    """One step of a soft update of TD3's three targets."""

    params = (losses.PRECISIONS, DEVICES)
    param_names = ("precision", "device")
    calls = 20
    operation = staticmethod(losses.soft_update)
