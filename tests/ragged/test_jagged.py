import gc
import subprocess
import sys
import weakref

import pytest
import torch
from hypothesis import given

from rlstore.errors import UnsupportedError
from rlstore.ragged.jagged import jagged_of, make_jagged, open_jagged
from rlstore.ragged.packed import pack_rows
from tests.ragged.support import jagged, nested, plains, strided_rows

OFFSETS = torch.tensor([0, 2, 2, 5])


@given(strided_rows(most_dims=1))
def test_the_private_constructor_agrees_with_the_public_one(case):
    rows, dims = case
    public = nested(rows, dims[0])
    ours = jagged_of(pack_rows(rows, dims), public.offsets())
    assert ours.offsets() is public.offsets()
    assert (ours.shape, ours.dtype, ours.layout) == (public.shape, public.dtype, public.layout)
    assert (ours._min_seqlen, ours._max_seqlen) == (public._min_seqlen, public._max_seqlen)
    assert vars(ours).keys() >= {"_values", "_offsets", "_lengths", "_metadata_cache"}
    assert ours._metadata_cache.keys() == public._metadata_cache.keys()
    assert plains(ours.unbind()) == plains(rows)
    assert torch.equal((ours + public).values(), 2 * public.values())


def test_padding_uses_the_exact_longest_row():
    edges = make_jagged(torch.ones(2, 5), OFFSETS, 1, 0, 3)
    assert edges.to_padded_tensor(0.0).shape == (3, 2, 3)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("used", [False, True])
def test_inference_mode(stored, built, used):
    with torch.inference_mode(stored):
        values, offsets = torch.randn(5, 2), OFFSETS.clone()
    with torch.inference_mode(built):
        nt = make_jagged(values, offsets, 0, 0, 3)
    with torch.inference_mode(used):
        assert torch.equal(nt.values(), values)
        assert torch.equal((nt * 2).unbind()[2], values[2:] * 2)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ours_in", [False, True])
@pytest.mark.parametrize("ours_out", [False, True])
def test_gradients_in_and_out(dim, ours_in, ours_out):
    def through(v):
        if ours_in:
            nt = make_jagged(v, OFFSETS, dim, 0, 3).sin()
        else:
            nt = jagged(v, OFFSETS, jagged_dim=dim + 1).sin()
        return (open_jagged(nt)[0] if ours_out else nt.values()).sin()

    values = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(through, values, fast_mode=True)
    if ours_in and ours_out:  # torch's own views have no second derivative
        assert torch.autograd.gradgradcheck(through, values, fast_mode=True)


def test_gradients_reach_a_nested_leaf_and_skip_holes():
    leaf = jagged(torch.randn(5), OFFSETS).detach().requires_grad_()
    (open_jagged(leaf)[0] * torch.arange(5)).sum().backward()
    assert leaf.grad.values().tolist() == [0, 1, 2, 3, 4]
    values = torch.randn(5, requires_grad=True)
    open_jagged(jagged(values, OFFSETS, lengths=torch.tensor([1, 0, 2])))[0].sum().backward()
    assert values.grad.tolist() == [1, 0, 1, 1, 0]


def test_editing_the_result_in_place_leaves_earlier_gradients_right():
    x = torch.randn(5, requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        assert not make_jagged(y, OFFSETS, 0, 0, 3).requires_grad
    make_jagged(y, OFFSETS, 0, 0, 3).detach().mul_(2)
    y.sum().backward()
    assert torch.equal(x.grad, x.exp())


def test_nothing_outlives_the_result():
    gc.disable()
    try:
        values, offsets = torch.ones(5), OFFSETS.clone()
        nt = make_jagged(values, offsets, 0, 0, 3)
        alive = [weakref.ref(part) for part in (nt, values, offsets)]
        del nt, values, offsets
        assert [ref() for ref in alive] == [None] * 3
    finally:
        gc.enable()


def test_only_one_strided_varying_dimension_fits():
    for packed in pack_rows([torch.ones(1, 2)], (0, 1)), pack_rows([torch.ones(2).to_sparse()]):
        with pytest.raises(UnsupportedError, match="one varying dimension"):
            jagged_of(packed)


def test_the_layer_imports_nothing_heavy():
    code = (
        "import sys, torch; before = set(sys.modules); import rlstore.ragged;"
        "heavy = {'tensordict', 'numba', 'torch._dynamo'} & (set(sys.modules) - before);"
        "sys.exit(str(heavy) if heavy else 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
