"""`Schema.encode_quickly` takes, refuses and stores exactly what `Schema.encode` does."""

from collections import namedtuple
from itertools import product

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlstore.errors import Error
from rlstore.schema.field import Spec
from rlstore.schema.gate import Schema, read_leaves
from rlstore.schema.parts import Rows, as_batch, on_host

Pair = namedtuple("Pair", "a b")
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32]
SHAPES = {"dense": [(), (2,), (2, 2)], "ragged": [(None,), (None, 2), (2, None)]}
SPECS = [
    *(Spec((), kind, t, shape) for kind in SHAPES for shape in SHAPES[kind] for t in DTYPES),
    Spec((), "sparse", torch.float32, (2,), 1),
    Spec((), "text", torch.uint8, ()),
]


def values():
    yield from (True, 1, -1, 256, 2**24 + 1, 2**70, 0.5, 1e39, float("nan"), 1j, "a", None)
    yield from (np.True_, np.int8(-1), np.float32(0.1), np.float64(0.1), np.float64(1e5))
    yield from ([], [1, 2], [0.5, 2], ["a", "b"], Pair(1, 0), {"a": 1}, [[1, 2], [3]])
    yield [torch.ones(1, 2), torch.ones(3, 2)]
    for shape in [(), (2,), (3,), (0, 2), (2, 2), (3, 2), (2, 3), (2, 2, 2)]:
        numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        yield from (numbers.astype(dtype) for dtype in (bool, "u1", "i8", "f4", ">f4"))
        yield from (np.asarray(numbers * scale) for scale in (0.1, 1e39))
        yield from (torch.tensor(numbers).to(dtype) for dtype in DTYPES)
    square = torch.arange(4.0).view(2, 2)
    yield from (square.T, square.numpy()[::-1], square.to("meta"), square.clone().requires_grad_())
    yield from (square.to_sparse(), square[1].to_sparse())


def stored(payload):
    arrays = [array for part in payload for array in (part if type(part) is Rows else [part])]
    arrays = [np.asarray(on_host(array)) for array in arrays]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def assert_same(schema, data, batch):
    """Return whether `data` was taken."""
    quick = schema.encode_quickly(data, batch)
    try:
        leaves = read_leaves(data, len(batch))
        fits = all(leaf.batch == batch for leaf in leaves.values())
        general = schema.encode(leaves) if fits else None
    except Error:
        general = None
    assert (quick is None) == (general is None), (data, batch)
    if quick is not None:
        quick = quick if batch else map(as_batch, quick, schema.parts)
        assert stored(quick) == stored(general), (data, batch)
    return quick is not None


@pytest.mark.parametrize("spec", SPECS, ids=lambda s: f"{s.kind}-{s.dtype}-{s.shape_text}")
@pytest.mark.parametrize("key", [(), ("next", "x")], ids=["bare", "nested"])
def test_each_value_has_one_outcome_by_both_routes(spec, key):
    schema = Schema([spec._replace(key=key)], None)
    taken = {
        assert_same(schema, {"next": {"x": value}} if key else value, batch)
        for value, batch in product(values(), [(), (2,), (2, 2)])
    }
    assert taken == {True, False}


def test_the_keys_have_one_outcome_by_both_routes():
    specs = [Spec((name,), "dense", torch.float32, ()) for name in "ab"]
    schema, a, b = Schema(specs, None), torch.ones(2), torch.tensor([2, 3])
    for data in ({"b": b, "a": a}, Pair(a, b), TensorDict(a=a, b=b, batch_size=[2])):
        assert assert_same(schema, data, (2,))
    for data in ({"a": a}, {"a": a, "c": b}, {"a": a, "b": b, "c": b}, {"a": a, "b": b[:1]}, a):
        assert not assert_same(schema, data, (2,))
