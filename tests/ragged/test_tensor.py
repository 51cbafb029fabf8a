import copy
import io
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

from rlstore.errors import ArgumentError, DtypeError, ShapeError, UnsupportedError
from rlstore.ragged import Ragged, segment_sum
from rlstore.ragged.layout import Packed
from tests.ragged.support import coo, nested, operands, plains, raggeds, strided_rows


def grid():
    rows = [torch.full((n, 2), float(i)) for i, n in enumerate((3, 0, 1, 4, 2, 2))]
    return Ragged.from_list(rows, (2, 3)), rows


def holds(ragged, rows, numbers):
    """`ragged` has the shape of `numbers`, and the rows that it lists."""
    assert isinstance(ragged, Ragged)
    assert ragged.shape == ragged.size() == numbers.shape
    wanted = [rows[i] for i in numbers.flatten().tolist()]
    assert plains(ragged.rows()) == plains(wanted)
    assert ragged.sizes().shape == (*numbers.shape, rows[0].dim())
    assert ragged.sizes().flatten().tolist() == [size for row in wanted for size in row.shape]


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


MASK = torch.tensor([[True, False, True], [False, False, True]])
# Each takes a [2, 3] tensor or TensorDict.
SHARED = {
    "int": lambda x: x[1],
    "element": lambda x: x[-1, 2],
    "slice": lambda x: x[:, 1:],
    "step": lambda x: x[..., ::2],
    "nothing": lambda x: x[:0],
    "none": lambda x: x[None, :, None],
    "list": lambda x: x[[1, 1, 0]],
    "array": lambda x: x[np.array([1, 0])],
    "tensors": lambda x: x[torch.tensor([[0], [1]]), torch.tensor([2, 0])],
    "mask": lambda x: x[MASK],
    "masked_select": lambda x: x.masked_select(MASK),
    "reshape": lambda x: x.reshape(3, -1),
    "view": lambda x: x.view(-1),
    "flatten": lambda x: x.permute(1, 0).flatten(0, 1),
    "unflatten": lambda x: x.unflatten(1, (3, 1)),
    "transpose": lambda x: x.transpose(0, 1),
    "movedim": lambda x: x.movedim(0, 1),
    "squeeze": lambda x: x[:1].squeeze(0),
    "unsqueeze": lambda x: x.unsqueeze(-1),
    "expand": lambda x: x[:1].expand(2, 4, 3),
    "repeat": lambda x: x.repeat(2, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=1),
    "split": lambda x: x.split([1, 2], 1)[1],
    "chunk": lambda x: x.chunk(2, 0)[1],
    "unbind": lambda x: x.unbind(1)[2],
    "iter": lambda x: list(x)[1],
    "gather": lambda x: x.gather(1, torch.tensor([[2, 2], [0, 1]])),
    "flip": lambda x: x.flip((1,)),
    "roll": lambda x: x.roll(1, 1),
    "narrow": lambda x: x.narrow(1, 1, 2),
    "cat": lambda x: torch.cat([x[:, 2:], x], 1),
    "cat copies": lambda x: torch.cat([x[1:].clone(), x[:0].clone(), x]),
    "stack": lambda x: torch.stack([x[1], x[0]], 1),
    "stack copies": lambda x: torch.stack([x[1, 0].clone(), x[0, 2]]),
    "clone": lambda x: x[:, 1].clone(),
    "contiguous": lambda x: x.transpose(0, 1).contiguous(),
    "detach": lambda x: x[1].detach(),
    "to": lambda x: x[1].to("cpu"),
    "deepcopy": lambda x: copy.deepcopy(x[1]),
    "copy": lambda x: copy.copy(x[1]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x[:, 1:])),
}
ALONE = {
    "T": lambda x: x.T,
    "index_select": lambda x: torch.index_select(input=x, dim=1, index=torch.tensor([2, 0])),
    "keywords": lambda x: torch.cat(tensors=[x, x], dim=-1),
    "expand_as": lambda x: x[0].expand_as(x),
    "reversed": lambda x: reversed(x),
    "data": lambda x: x[0].data,
    "save": lambda x: saved(x[:, ::2]),
    "share_memory_": lambda x: x[:, 1:].share_memory_(),
}
NUMBERS = torch.arange(6).view(2, 3)


@pytest.mark.parametrize("name", [*SHARED, *ALONE])
@settings(max_examples=12)
@given(raggeds(st.just((2, 3))))
def test_operations_move_rows_as_they_move_numbers(name, case):
    ragged, rows = case
    operation = {**SHARED, **ALONE}[name]
    holds(operation(ragged), rows, operation(NUMBERS))
    holds(ragged, rows, NUMBERS)


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("sparse", [False, True])
def test_it_follows_its_tensordict(name, sparse):
    rows = [row.to_sparse() if sparse else row for row in grid()[1]]
    td = TensorDict({"next": {"x": Ragged.from_list(rows, (2, 3))}, "n": NUMBERS}, [2, 3])
    result = SHARED[name](td)
    holds(result["next", "x"], rows, result["n"])


@given(raggeds(st.just((2, 3))), st.lists(st.sampled_from(sorted(SHARED)), max_size=4))
def test_chains_of_operations(case, names):
    (ragged, rows), numbers = case, NUMBERS
    for name in names:
        if not (count := SHARED[name](numbers).numel()):
            continue
        refill = torch.arange(6).view(2, 3) % count
        ragged, numbers = (SHARED[name](x).flatten()[refill] for x in (ragged, numbers))
    holds(ragged, rows, numbers)


@given(strided_rows(2, rank=3), strided_rows(2, rank=3))
def test_joining_rows_that_vary_differently(first, second):
    parts = [Ragged.from_list(rows, dims=dims) for rows, dims in (first, second)]
    rows = first[0] + second[0]
    holds(torch.cat(parts), rows, torch.arange(4))
    holds(torch.stack(parts, 1), rows, torch.tensor([[0, 2], [1, 3]]))
    lazy = lazy_stack([TensorDict(x=part, batch_size=[2]) for part in parts])
    holds(lazy["x"], rows, torch.arange(4).view(2, 2))


def test_rearranging_copies_no_values_and_copies_hold_only_their_rows():
    big = Ragged.from_list([torch.ones(100_000), torch.ones(2), torch.ones(3)])
    assert torch.stack([big[1:], big[:2]]).T._pool is big._pool
    assert len(pickle.dumps(big[1:])) < 2_000
    assert big[1:].clone()._pool.values.untyped_storage().nbytes() == 20
    big.clone().rows()[1].zero_()
    assert big[1].rows()[0].tolist() == [1, 1]


def test_rows_at_any_place_in_a_pool():
    values = torch.arange(10)
    pool = Packed(values, torch.tensor([[2], [0], [3], [1]]), (0,))
    ragged = Ragged._from_pool(pool, torch.tensor([7, 0, 1, 7]), (2, 2))
    rows = [values[7:9], values[:0], values[1:4], values[7:8]]
    holds(ragged, rows, torch.arange(4).view(2, 2))
    holds(ragged.T.clone(), rows, torch.arange(4).view(2, 2).T)
    in_order = Ragged._from_pool(pool, torch.tensor([1, 3, 3, 6]), (4,))._packed()
    assert in_order.values.tolist() == [1, 2, 3, 4, 5, 6]
    assert in_order.values.data_ptr() == values[1:].data_ptr()


@given(operands())
def test_padded(case):
    x, rows, dims, batch = case
    tensor, mask = (x if isinstance(x, Ragged) else Ragged.from_nested(x)).padded(-7)
    largest = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    assert tensor.shape == (*batch, *largest)
    assert mask.shape == (*batch, *(largest[d] for d in dims))
    for at, row in zip(itertools.product(*map(range, batch)), rows, strict=True):
        wanted, real = torch.full(largest, -7.0).double(), torch.zeros_like(mask[at])
        wanted[tuple(map(slice, row.shape))] = row
        real[tuple(slice(row.shape[d]) for d in dims)] = True
        assert torch.equal(tensor[at], wanted)
        assert torch.equal(mask[at], real)


@given(strided_rows(most_dims=1))
def test_to_and_from_nested(case):
    rows, dims = case
    ragged = Ragged.from_nested(nested(rows, dims[0]))
    holds(ragged, rows, torch.arange(len(rows)))
    assert plains(ragged.flip(0)[None].nested().unbind()) == plains(rows[::-1])


def test_from_padded():
    ragged, rows = grid()
    tensor, mask = ragged.padded()
    holds(Ragged.from_padded(tensor, mask.sum(-1)), rows, NUMBERS)
    holds(Ragged.from_padded(tensor[0], [3, 0, 1]), rows, NUMBERS[0])
    holds(Ragged.from_padded(tensor[0, 0], 3), rows, NUMBERS[0, 0])


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.uint16, torch.uint64, torch.bfloat16, torch.complex64],
)
def test_other_dtypes(dtype):
    rows = [torch.ones(2).to(dtype), torch.zeros(1).to(dtype)]
    ragged = Ragged.from_list(rows).flip(0)
    holds(ragged, rows, torch.tensor([1, 0]))
    assert ragged.padded()[0].dtype == ragged.dtype == dtype
    assert ragged.padded()[0].tolist() == [[0, 0], [1, 1]]


def test_conversions():
    ragged, rows = grid()
    assert ragged.to("cpu") is ragged.float() is ragged
    td = TensorDict(x=ragged, batch_size=[2, 3])
    for double in ragged.double(), ragged.to(torch.ones(1).double()), td.to(torch.float64)["x"]:
        assert double.dtype == double.rows()[0].dtype == ragged.to(double).dtype == torch.float64
        holds(double, rows, NUMBERS)
    moved = td.to("meta")["x"][1]
    assert moved.is_meta and moved.sizes().is_meta and moved.shape == (3,)


@pytest.mark.cuda
def test_cuda():
    ragged, rows = grid()
    pinned = ragged.pin_memory()
    assert pinned.is_pinned()
    moved = pinned.to("cuda", non_blocking=True).T
    holds(moved.cpu(), rows, NUMBERS.T)
    assert torch.equal(segment_sum(moved).cpu(), segment_sum(ragged.T))


def test_gradients():
    def through(a, b):
        first = Ragged.from_list([a, b])
        second = Ragged.from_padded(b.T[None], [1])
        return torch.cat([first[[1, 0, 1]].clone(), second]).padded()[0]

    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (1, 3)]
    assert torch.autograd.gradcheck(through, inputs)
    ragged = Ragged.from_list(inputs)
    td = TensorDict(x=ragged, batch_size=[2])
    assert ragged.requires_grad and ragged[0].requires_grad and td.requires_grad
    assert ragged.nested().requires_grad and copy.deepcopy(ragged).requires_grad
    assert not ragged.detach().requires_grad and not td.detach()["x"].rows()[0].requires_grad


def test_use_in_inference_mode_doesnt_spoil_later_gradients():
    row = torch.ones(2, requires_grad=True)
    ragged = Ragged.from_list([row, row * 2])
    with torch.inference_mode():
        assert ragged[[1, 0]].nested().values().tolist() == [2, 2, 1, 1]
    segment_sum(ragged.flip(0)).sum().backward()
    assert row.grad.tolist() == [3, 3]


def echo(inbox, outbox):
    outbox.put(inbox.get().flip(0))
    inbox.get()


def test_through_torch_multiprocessing():
    ragged, rows = grid()
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    worker = context.Process(target=echo, args=(inbox, outbox), daemon=True)
    worker.start()
    inbox.put(ragged)
    holds(outbox.get(timeout=120), rows, NUMBERS.flip(0))
    inbox.put(None)
    worker.join()
    assert not ragged.is_shared()


def test_repr():
    assert f"{grid()[0]}" == "Ragged(shape=(2, 3), rows=[0..4, 2], dtype=torch.float32)"
    assert repr(grid()[0][:0]) == "Ragged(shape=(0, 3), dtype=torch.float32)"
    sparse = Ragged.from_list([coo([[1]], [1], (10**10,))])
    assert str(sparse[0]) == "Ragged(shape=(), rows=[10000000000], dtype=torch.int64, sparse)"


def in_td(x):
    return TensorDict(x=x, batch_size=x.shape)


DENSE = torch.zeros(2, 3)
REFUSED = {
    "iadd": lambda x: operator.iadd(x, 1),
    "dense add_": lambda x: DENSE.clone().add_(x),
    "in": lambda x: 1 in x,
    "bool": lambda x: bool(x[0, 0]),
    "float": lambda x: float(x[0, 0]),
    "item": lambda x: x[0, 0].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "equal": lambda x: torch.equal(x, x),
    "sum": lambda x: x.sum(),
    "data_ptr": lambda x: x.data_ptr(),
    "nbytes": lambda x: x.nbytes,
    "view dtype": lambda x: x.view(torch.int32),
    "backward": lambda x: x.backward(),
    "as index": lambda x: DENSE[x],
    "setitem": lambda x: operator.setitem(x, 0, x[1]),
    "into dense": lambda x: operator.setitem(DENSE.clone(), 0, x[1]),
    "copy_": lambda x: DENSE.clone().copy_(x),
    "zero_": lambda x: x.zero_(),
    "squeeze_": lambda x: x.squeeze_(),
    "requires_grad_": lambda x: x.requires_grad_(),
    "set requires_grad": lambda x: setattr(x, "requires_grad", True),
    "set data": lambda x: setattr(x, "data", DENSE),
    "out": lambda x: torch.cat([x, x], out=torch.zeros(4, 3)),
    "cat dense": lambda x: torch.cat([DENSE, x]),
    "constructor": lambda x: Ragged([1.0]),
    "td setitem": lambda x: operator.setitem(in_td(x), 0, in_td(x)[1]),
    "td update_": lambda x: in_td(x).update_(in_td(x.clone())),
    "td zero_": lambda x: in_td(x).zero_(),
    "td memmap": lambda x: in_td(x).memmap(),
    "td consolidate": lambda x: in_td(x).consolidate(),
    "td bytes": lambda x: in_td(x).bytes(),
    "td numpy": lambda x: in_td(x).numpy(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_everything_else_is_refused(name):
    ragged, rows = grid()
    with pytest.raises(UnsupportedError, match="Ragged"):
        REFUSED[name](ragged)
    holds(ragged, rows, NUMBERS)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Ragged.from_list(torch.ones(2, 3)), ArgumentError),
        (lambda: Ragged.from_list([torch.ones(1)] * 3, (2, 2)), ShapeError),
        (lambda: Ragged.from_list([torch.ones(1)], (-1, -1)), ArgumentError),
        (lambda: Ragged.from_nested(torch.ones(2, 3)), DtypeError),
        (lambda: Ragged.from_padded([[1.0]], [1]), DtypeError),
        (lambda: Ragged.from_padded(DENSE, [1, 4]), ShapeError),
        (lambda: Ragged.from_padded(DENSE, [1, -1]), ShapeError),
        (lambda: Ragged.from_padded(DENSE, [1]), ShapeError),
        (lambda: Ragged.from_padded(DENSE, [1.0, 2.0]), DtypeError),
        (lambda: Ragged.from_padded(DENSE, None), ArgumentError),
        (lambda: grid()[0].long().padded(0.5), DtypeError),
        (lambda: grid()[0].long().padded(-math.inf), DtypeError),
        (lambda: grid()[0].byte().padded(-1), DtypeError),
        (lambda: grid()[0].padded("0"), ArgumentError),
        (lambda: Ragged.from_list([DENSE.to_sparse()]).padded(), UnsupportedError),
        (lambda: torch.cat([grid()[0], grid()[0].double()]), DtypeError),
        (lambda: grid()[0][2], IndexError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_a_pickle_of_unsigned_integers_loads(dtype):
    x = Ragged.from_list([torch.tensor(row, dtype=dtype) for row in ([1, 65_535], [2])])
    for copied in (pickle.loads(pickle.dumps(x)), saved(x), copy.copy(x), copy.deepcopy(x)):
        assert copied.dtype is dtype and copied.values().tolist() == [1, 65_535, 2]
