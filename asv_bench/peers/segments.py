"""Segment sum and softmax beside hand-written `index_add_` versions, and how they scale.

"by hand" takes and returns what rlstore does: flat tensors stand in for a Ragged, and a jagged
tensor is opened and built with torch's public calls. "bare" is the same code on flat tensors, so
on a jagged row it shows what going through a NestedTensor costs.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from asv_bench.rows import Race, Row, Within
from asv_bench.workloads import Operation, segments

LINEAR = 2  # the time for a unit may double as the data outgrows the caches


def hand_sum(values: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.repeat_interleave(offsets.diff())
    return values.new_zeros(len(offsets) - 1, *values.shape[1:]).index_add_(0, rows, values)


def hand_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.repeat_interleave(offsets.diff())
    peaks = values.new_full((len(offsets) - 1,), -torch.inf)
    peaks.scatter_reduce_(0, rows, values.detach(), "amax")
    weights = (values - peaks.index_select(0, rows)).exp()
    return weights / torch.zeros_like(peaks).index_add_(0, rows, weights).index_select(0, rows)


def by_hand(name: str, form: str, passes: str) -> Operation:
    values, counts = segments.inputs(name, passes, "cpu", segments.ROWS, False)
    x, function = segments.jagged(values, counts), {"sum": hand_sum, "softmax": hand_softmax}[name]
    offsets, (low, high) = x.offsets(), map(int, counts.aminmax())

    def through_jagged() -> Tensor:
        result = function(x.values(), offsets)
        if name == "sum":
            return result
        return torch.nested.nested_tensor_from_jagged(
            result, offsets, min_seqlen=low, max_seqlen=high
        )

    call = through_jagged if form == "jagged" else partial(function, values, offsets)
    return segments.timed(call, values, passes)


def index_dense() -> Operation:
    x, order = torch.zeros(16, 16, 60, 16), torch.randperm(16)
    return lambda: x[order]


def rows(device: str) -> Iterator[Row]:
    for name, form, passes in product(segments.FEATURES, segments.FORMS, segments.PASSES):
        contenders = {
            "rlstore": partial(segments.segment, name, form, passes),
            "by hand": partial(by_hand, name, form, passes),
        }
        if form == "jagged":
            contenders["bare"] = partial(by_hand, name, "Ragged", passes)
        yield Race(f"{name}, {form}, {passes}", contenders, [Within(1.5, "by hand")])

    usual, many = int(segments.lengths().sum()), 10 * segments.ROWS
    for name, skewed in product(segments.FEATURES, (False, True)):
        operation = partial(segments.segment, name, "Ragged", "with backward")
        units = int(segments.lengths(many, skewed).sum())
        yield Race(
            f"{name} with backward, 1,000 units of {many:,} rows" + ", one 10,000× long" * skewed,
            {"rlstore": partial(operation, rows=many, skewed=skewed), "256 rows": operation},
            [Within(LINEAR, "256 rows")],
            per={"rlstore": round(units / 1000), "256 rows": round(usual / 1000)},
        )

    for how in "tensor", "tensor, then read":
        contenders = {"rlstore": partial(segments.index, how), "padded": index_dense}
        yield Race(f"index a [16, 16] Ragged by a {how}", contenders)
