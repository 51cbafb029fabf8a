"""The device path runs on CPU tensors here, where its waits for the device can be counted."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import rlstore
from rlstore.schema.parts import on_host
from tests.buffer.support import RAGGED, assert_whole, buffer, item

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}
WAITING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}


class Waits(TorchDispatchMode):
    """Counts the operations that need a value from the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        packet, kwargs = func.overloadpacket, kwargs or {}
        indexes = packet in (aten.index, aten.index_put_, aten.index_put)
        by_mask = indexes and any(i is not None and i.dtype is torch.bool for i in args[1])
        unsized = packet is aten.repeat_interleave and kwargs.get("output_size") is None
        self.count += packet in WAITING or by_mask or unsized
        return func(*args, **kwargs)


class Downloads(TorchFunctionMode):
    """Counts the copies to the host, which the dispatcher doesn't see on CPU tensors."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("numpy", "tolist", "cpu", "__array__")
        return func(*args, **(kwargs or {}))


def waits(call):
    with Downloads() as downloads, Waits() as others:
        call()
    return downloads.count + others.count


def test_the_count_sees_each_kind_of_wait():
    x = torch.arange(3)
    calls = [x.sum().item, x.tolist, x.nonzero, lambda: x[x > 0], lambda: on_host(x)]
    assert [waits(call) for call in calls] == [1] * 5
    assert waits(x.sum) == 0


def test_dense_samples_never_wait(draws):
    rb = buffer("device", draws, 300)
    for _ in range(2):
        rb.extend({"x": torch.rand(200, 3), "next": {"done": torch.rand(200) > 0.5}})
        assert waits(lambda: rb.sample(64)) == 0


def test_ragged_samples_wait_at_most_once(draws):
    rb = buffer("device", draws, ragged=RAGGED)
    rb.extend([item(n) for n in range(10)])
    assert waits(lambda: rb.sample(8)) <= 1


def test_a_priority_update_waits_once():
    rb = buffer("device", "prioritized", 300)
    rb.extend({"x": torch.rand(200)})
    batch = rb.sample(64).set("td_error", torch.rand(64))
    assert waits(lambda: rb.update_tensordict_priority(batch)) == 1


def test_the_device_keeps_the_priorities_that_the_compiled_path_does():
    both, rng = (
        [buffer(kind, "prioritized", 300) for kind in ("tensor", "device")],
        np.random.default_rng(0),
    )
    for _ in range(20):
        update = rng.integers(-1, 40, 64), rng.random(64) * 3
        for rb in both:
            rb.extend({"x": torch.zeros(40)})
            rb.update_priority(*update)
    host, device = (rb.sampler.tree for rb in both)
    assert isinstance(device.leaves, torch.Tensor)
    np.testing.assert_allclose(device.leaves[:300], host.leaves[:300], rtol=1e-14)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_card():
    with pytest.raises(ValueError, match="cuda"):
        rlstore.LazyTensorStorage(4, device="cuda")
    with pytest.warns(UserWarning, match="pin_memory"):
        rb = buffer(pin_memory=True)
    rb.add(1.0)
    assert rb.sample(2).tolist() == [1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_samples_reach_the_card(draws, prefetch, pin_memory):
    options = {"device": "cuda", "pin_memory": pin_memory, "prefetch": prefetch}
    rb = buffer("tensor", draws, ragged=RAGGED, **options)
    rb.extend([item(n) for n in range(10)])
    for _ in range(4):
        batch = rb.sample(5)
        assert batch["index"].is_cuda and batch["nodes"].is_cuda and batch["map"].is_cuda
        assert_whole(batch)
        rb.update_priority(batch["index"], torch.rand(5, device="cuda"))


@pytest.mark.cuda
def test_dense_samples_never_wait_for_a_real_card(draws):
    rb = buffer("cuda", draws, 300)
    rb.extend({"x": torch.rand(200, 3, device="cuda")})
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert rb.sample(64)["x"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
