"""The device path in torch operations, on CPU tensors where its waits can be counted; and cards."""

import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore.schema import parts
from rlstore.schema.parts import on_host
from tests.buffer.support import RAGGED, assert_whole, buffer, item, items_of, step
from tests.fused.support import cost


def waits(call):
    return cost(call).waits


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


def test_a_priority_update_waits_once(monkeypatch):
    monkeypatch.setattr(parts, "_is_away", torch.is_tensor)
    rb = buffer("device", "prioritized", 300)
    rb.extend({"x": torch.rand(200)})
    batch = rb.sample(63)
    batch["td_error"] = batch["index"] / 4
    assert waits(lambda: rb.update_tensordict_priority(batch)) == 1
    masses = rb.sampler.tree.leaves[batch["index"]]
    np.testing.assert_allclose(masses, (batch["index"].numpy() / 4 + 1e-8) ** 0.6)
    rb.update_priority(batch["index"][:0], torch.zeros(0))
    rb.update_priority(batch["index"][::99], torch.zeros(9, 2)[:1, 0])
    assert rb.sampler.tree.leaves[batch["index"][0]] == 1e-8**0.6


@pytest.mark.parametrize("place", ["device", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("draws", ["passes", "prioritized", "padded", "prioritized slices"])
def test_a_seed_gives_the_samples_that_it_gives_on_the_host(place, draws):
    seen = {"tensor": [], place: []}
    for kind, batches in seen.items():
        torch.manual_seed(0)
        rb = buffer(kind, draws, 30, ragged=RAGGED, n_step=2, gamma=0.5)
        for start in range(0, 80, 8):
            rb.extend([item(n) | step(n, done=n % 7 == 6) for n in range(start, start + 8)])
            batch = rb.sample(5)
            rb.update_tensordict_priority(batch.set("td_error", batch["id"] % 5 / 2))
            batches.append(items_of(batch, skip=()))
    assert seen[place] == seen["tensor"]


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


def real_waits(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.cuda
def test_the_waits_for_a_real_card(draws):
    dense, ragged = buffer("cuda", draws, 300), buffer("cuda", draws, ragged=["x"])
    dense.extend({"x": torch.rand(200, 3, device="cuda")})
    ragged.extend([{"x": torch.rand(n, 3)} for n in range(9)])
    assert real_waits(lambda: dense.add({"x": np.zeros(3, np.float32)})) == 0
    assert real_waits(lambda: dense.sample(64)) == 0
    assert real_waits(lambda: ragged.sample(64)) == 0
    batch = dense.sample(64).set("td_error", torch.rand(64, device="cuda"))
    assert real_waits(lambda: dense.update_tensordict_priority(batch)) == (draws == "prioritized")


def keep_busy():
    """Queue some tens of milliseconds of work on the current stream."""
    torch.cuda._sleep(50_000_000)


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [3, 100_000])
def test_a_value_can_be_reused_as_soon_as_it_is_written(size, pinned):
    rb, value = buffer("cuda"), torch.zeros(size, pin_memory=pinned)
    for number in range(6):
        keep_busy()
        value.fill_(number)
        rb.add({"x": value.numpy() if number % 2 else value})
    value.fill_(-1)
    assert [row.unique().item() for row in rb[:]["x"]] == list(range(6))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["tensor", "cuda"])
def test_prefetching_follows_the_callers_stream(kind):
    streams = []

    def transform(batch):
        streams.append(torch.cuda.current_stream())
        return batch

    options = {"device": "cuda", "pin_memory": True, "prefetch": 2, "transform": transform}
    with torch.cuda.stream(side := torch.cuda.Stream()), buffer(kind, size=99, **options) as rb:
        keep_busy()
        rb.extend({"x": torch.arange(99)[:, None].expand(99, 10_000)})
        right = []
        for _ in range(8):
            batch = rb.sample(32)
            keep_busy()  # so the batch is freed before it is read
            right.append((batch["x"] == batch["index"][:, None]).all())
        assert all(right) and set(streams) == {side}


@pytest.mark.cuda
def test_a_checkpoint_goes_between_the_card_and_the_host(draws, tmp_path):
    rb = buffer("cuda", draws, ragged=RAGGED)
    rb.extend([item(n) for n in range(14)])
    rb.sample(3)
    rb.save(tmp_path)
    same, host = rlstore.load(tmp_path), rlstore.load(tmp_path, device="cpu")
    assert same.storage.device.type == "cuda" and host.storage.device.type == "cpu"
    assert items_of(same.sample(4), skip=()) == items_of(rb.sample(4), skip=())
    assert items_of(host[:]) == items_of(rb[:])


def test_a_meta_tensor_is_refused_by_name(kind):
    rb, meta = buffer(kind), torch.zeros(2, device="meta")
    rb.add({"x": torch.zeros(2)})
    for write in (
        lambda: rb.add({"x": meta}),
        lambda: rb.extend(TensorDict(x=meta[None], batch_size=[1])),
    ):
        with pytest.raises(rlstore.errors.DtypeError, match='"x" is a meta'):
            write()
    assert len(rb) == 1
