"""A sampled batch of the graphs workload: 256 rows of 5 to 60 units, reduced and indexed."""

from collections.abc import Callable

import torch
from torch import Tensor

from asv_bench.workloads import Operation
from rlstore import ragged

ROWS = 256
FEATURES = {"sum": (16,), "softmax": ()}  # pooling node features; one logit a node
FORMS = ["jagged", "Ragged"]
PASSES = ["forward", "with backward"]
INDEXINGS = ["slice", "tensor", "reshape", "tensor, then read"]


def lengths(rows: int = ROWS, skewed: bool = False, device: str = "cpu") -> Tensor:
    """If `skewed`, the first row is 10,000 times as long as the others are on average."""
    counts = torch.randint(5, 61, (rows,), generator=torch.Generator().manual_seed(0))
    if skewed:
        counts[0] = 325_000
    return counts.to(device)


def jagged(values: Tensor, counts: Tensor) -> Tensor:
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    low, high = map(int, counts.aminmax())
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=low, max_seqlen=high)


def in_form(form: str, values: Tensor, counts: Tensor) -> Tensor:
    if form == "jagged":
        return jagged(values, counts)
    whole = ragged.Ragged.from_nested(jagged(values.detach(), counts))
    return ragged.map_values(lambda _: values, whole)


def flat_values(x: Tensor) -> Tensor:
    if isinstance(x, ragged.Ragged):
        return x._packed().values
    return x.values() if x.is_nested else x


def timed(call: Callable[[], Tensor], leaf: Tensor, passes: str) -> Operation:
    """`call`, or `call` and the backward pass from its flat values to `leaf`."""
    if passes == "forward":
        return call
    seed = torch.randn_like(flat_values(call()))
    return lambda: torch.autograd.grad(flat_values(call()), leaf, seed, retain_graph=True)


def inputs(name: str, passes: str, device: str, rows: int, skewed: bool) -> tuple[Tensor, Tensor]:
    counts = lengths(rows, skewed, device)
    values = torch.randn(int(counts.sum()), *FEATURES[name], device=device)
    return values.requires_grad_(passes != "forward"), counts


def segment(
    name: str, form: str, passes: str, device: str = "cpu", rows: int = ROWS, skewed: bool = False
) -> Operation:
    values, counts = inputs(name, passes, device, rows, skewed)
    x, function = in_form(form, values, counts), getattr(ragged, f"segment_{name}")
    return timed(lambda: function(x), values, passes)


def index(how: str, device: str = "cpu") -> Operation:
    """Rearrange a `[16, 16]` Ragged of node features."""
    x = in_form("Ragged", *inputs("sum", "forward", device, ROWS, False)).reshape(16, 16)
    order = torch.randperm(16, device=device)
    return {
        "slice": lambda: x[2:10],
        "tensor": lambda: x[order],
        "reshape": lambda: x.reshape(-1),
        "tensor, then read": lambda: x[order].nested(),
    }[how]
