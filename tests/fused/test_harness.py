"""The switch between kernels and their twins, and the tools that the kernels' tests rely on."""

import warnings

import pytest
import torch

import rlstore
from rlstore.kernels import fused
from tests.fused.support import TARGETS, card, compile_all, cost, kernels

triton = pytest.importorskip("triton")
tl = triton.language
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@triton.jit
def shift(values, by, sums, barrier: tl.constexpr):
    """Copy each value `by` places on, then add up those of this program."""
    at = values + tl.program_id(0) * 4 + tl.arange(0, 4)
    found = tl.load(at)
    tl.debug_barrier()
    tl.store(at + by[0], found * by[1])
    if barrier:
        tl.debug_barrier()
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(at)))


def shifted(programs, by, barrier=True):
    from rlstore.kernels.fused.launch import launch

    values, sums = torch.arange(12), torch.zeros(2, dtype=torch.int64)
    launch(shift, (programs, 1, 1), CPU, values, (by, 2**40), sums, barrier)
    return sums.tolist()


def test_a_kernel_is_interpreted_counted_and_compiled():
    with card() as seen:
        assert shifted(2, 0) == [6 * 2**40, 22 * 2**40]
        assert cost(lambda: shifted(2, 0)) == (4, 1)  # arange, zeros, the kernel, the download
    assert len(seen) == 1
    for target in TARGETS:
        assert f"sm_{target}" in compile_all(seen, target)[0][1]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [((2, 4), "a race"), ((1, 1, False), "a race"), ((1, 9), "outside"), ((1, -1), "outside")],
)
def test_what_a_card_would_get_wrong_is_seen(arguments, fault):
    with card(), pytest.raises(AssertionError, match=fault):
        shifted(*arguments)


def test_the_count_sees_each_kind_of_wait():
    x = torch.arange(3)
    calls = [x[0].item, x.tolist, x.nonzero, lambda: x[x > 0], x.numpy]
    assert [cost(call).waits for call in calls] == [1] * 5
    assert cost(x.sum) == (1, 0)
    assert cost(lambda: torch.empty_like(x[1:].view(2, 1))) == (0, 0)


def test_the_setting():
    for mode, on_cpu, on_card in [("", 0, 1), ("auto", 0, 1), ("torch", 0, 0), ("interpret", 1, 0)]:
        with kernels(mode):
            assert [fused.usable(lambda _: True, d) for d in (CPU, CUDA)] == [on_cpu, on_card]
    with kernels("triton"), pytest.raises(rlstore.Error, match="auto, torch or interpret"):
        fused.usable(bool, CPU)


@pytest.mark.parametrize(
    ("outcome", "reason"), [(lambda: False, "differ"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_a_failed_check_runs_once_and_warns_once(outcome, reason):
    calls = []

    def check(device):
        calls.append(device)
        return outcome()

    with kernels("auto"), warnings.catch_warnings(record=True, action="always") as caught:
        assert not fused.usable(check, CUDA) and not fused.usable(check, CUDA)
    assert calls == [CUDA] and [reason in str(w.message) for w in caught] == [True]


def test_without_triton_there_is_one_warning(monkeypatch, request):
    monkeypatch.setattr(fused, "find_spec", lambda name: None)
    fused._has_triton.cache_clear()
    request.addfinalizer(fused._has_triton.cache_clear)
    with kernels("auto"), warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(fused.usable(lambda _: True, CUDA) for _ in range(3))
    assert ["isn't installed" in str(w.message) for w in caught] == [True]
    with kernels("interpret"), pytest.raises(ImportError, match="needs Triton"):
        fused.mode()


def test_no_check_runs_during_a_capture(monkeypatch):
    def check(device):
        return True

    with kernels("auto"):
        with monkeypatch.context() as patch:
            patch.setattr(fused, "capturing", lambda: True)
            assert not fused.usable(check, CUDA)
        assert fused.usable(check, CUDA)
