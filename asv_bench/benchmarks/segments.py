"""Segment operations and `Ragged` indexing, on a batch of graphs."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import segments


class Segment(Timed):
    """One sum or softmax over the units of each row, and perhaps its backward pass."""

    params = (list(segments.FEATURES), segments.FORMS, segments.PASSES, DEVICES)
    param_names = ("operation", "form", "passes", "device")
    calls = 4
    operation = staticmethod(segments.segment)


class Index(Timed):
    params, param_names = (segments.INDEXINGS, DEVICES), ("how", "device")
    calls = 30
    operation = staticmethod(segments.index)
