"""`compress=`: exact values, the memory that it takes, damage, and the lock."""

import copy
import json
import sys
import threading

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.schema import blocks
from tests.buffer.support import RAGGED, assert_whole, buffer, flat, item, items_of

lz4 = pytest.importorskip("lz4.block")

HOSTS = ["list", "tensor", "memmap"]
FRAMES = {"dedupe": ["observation"], "frame_stack": {"observation": 4}}
COMPRESS = {"compress": ["observation"]}


def screens(count, noise=False, side=84):
    """A ball on a plain court, or noise."""
    rng = np.random.default_rng(0)
    if noise:
        return rng.integers(0, 256, (count, side, side), np.uint8)
    frames = np.full((count, side, side), 87, np.uint8)
    frames[np.arange(count), *rng.integers(0, side, (2, count))] = 236
    return frames


def episode(count, **options):
    stacks = screens(count + 4, **options)[np.arange(count + 1)[:, None] + np.arange(4)]
    done = np.arange(count) == count - 1
    return {"observation": stacks[:-1], "next": {"observation": stacks[1:], "done": done}}


@pytest.mark.parametrize("kind", HOSTS)
def test_every_kind_of_entry_comes_back_exactly(kind, tmp_path):
    rb = buffer(kind, size=9, ragged=RAGGED, compress=[()])
    rb.extend([item(n) for n in range(7)])
    for n in range(7, 20):
        rb.add(item(n))
    rb[2] = item(31)
    rb.update([3], {key: [value] for key, value in item(44).items() if key != "inner"})
    rb.update([3], {"inner": {"half": item(44)["inner"]["half"][None]}})
    rb.save(tmp_path)
    for each in (rb, copy.deepcopy(rb), rlstore.load(tmp_path), rlstore.load(tmp_path, max_size=5)):
        assert_whole(each[:])
        assert_whole(each.sample(7))
        assert "map" in repr(each)
    assert items_of(rb.get("map", [2])) == [flat({"map": item(31)["map"]})]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [67, 61_440, 61_441, 200_003])
def test_frames_of_any_size_and_dtype(size, dtype):
    values = torch.rand(3, size).mul(200).to(dtype)
    values[0], values[1, : size // 2] = 0, 1
    rb = buffer(compress=[()])
    rb.extend(values)
    assert torch.equal(rb[[2, 0, 1, 0]], values[[2, 0, 1, 0]]) and torch.equal(rb[1], values[1])
    assert rb[:0].shape == (0, size)


def test_stacks_of_frames_that_take_several_blocks():
    rb, steps = buffer(size=4, **FRAMES, **COMPRESS), episode(6, side=300)
    rb.extend(steps)
    assert np.array_equal(rb[:]["next", "observation"], steps["next"]["observation"][2:])


def test_threads_give_the_same_bytes():
    steps, made = episode(150), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        (rb := buffer(size=150, **COMPRESS)).extend(steps)
        assert np.array_equal(rb[:]["observation"], steps["observation"])
        made.append(rb.state_dict()["arrays"]["0.values"])
    assert torch.equal(*made)


@pytest.mark.parametrize("options", [{}, FRAMES], ids=["whole", "frames"])
@pytest.mark.parametrize("noise", [False, True], ids=["screens", "noise"])
def test_the_memory_that_it_takes(noise, options):
    steps = episode(50, noise=noise)
    plain, rb = (buffer(size=500, **options, **more) for more in ({}, COMPRESS))
    for _ in range(25):
        plain.extend(steps)
        rb.extend(steps)
        assert len(rb) < 500 or rb.nbytes <= (1.02 if noise else 0.06) * plain.nbytes
    assert items_of(rb[:9]) == items_of(plain[:9])


def test_the_manifest_names_it_and_a_block_is_plain_lz4(tmp_path):
    rb, steps = buffer(**COMPRESS), episode(3)
    rb.extend(steps)
    rb.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    storage = manifest["content"]["storage"]
    assert (manifest["version"], storage["compress"]) == (2, [["observation"]])
    assert [entry["kind"] for entry in storage["entries"]] == ["lz4", "lz4", "dense"]
    data = np.load(tmp_path / manifest["arrays"]["0.values"]["file"])
    size, length = data[:4].view("<u2").tolist()
    assert lz4.decompress(data[12 : 12 + size], length) == steps["observation"][0].tobytes()
    words = np.append(data[12 : 12 + size], np.zeros(-size % 4, np.uint8)).view("<u4").tolist()
    total = sum(word * (i**3 * 0x9E3779B1 % 2**32 | 1) for i, word in enumerate(words, 1))
    assert (total + size + (length << 16)) % 2**64 == data[4:12].view("<u8").item()


@pytest.mark.parametrize("options", [{}, FRAMES], ids=["whole", "frames"])
@pytest.mark.parametrize("noise", [False, True], ids=["screens", "noise"])
def test_any_damaged_byte_is_an_error(noise, options):
    rb = buffer(size=2, **options, **COMPRESS)
    rb.extend(episode(2, noise=noise, side=9))
    pool = rb.storage.contents.owners[0]
    for at in range(pool.ends[0]):
        pool.values[at] ^= (bit := 1 << at % 8)
        with pytest.raises(errors.DiskError, match='"observation".* is damaged'):
            rb[:]
        pool.values[at] ^= bit
    for change in (1, -1, -pool.spans[0, :, 1]):
        pool.spans[0, :, 1] += change
        with pytest.raises(errors.DiskError, match="damaged"):
            rb[:]
        pool.spans[0, :, 1] -= change
    pool.values[:] = 0
    with pytest.raises(errors.DiskError, match="damaged"):
        rb.sample(1)
    assert rb.sample(3, keys=[("next", "done")]).shape == (3,)


@pytest.mark.parametrize("shared", [False, True])
def test_the_lock_is_free_meanwhile(shared, monkeypatch):
    rb, free = buffer(shared=shared, **FRAMES, **COMPRESS), []

    def watched(function):
        def call(*arguments):
            (other := threading.Thread(target=len, args=[rb])).start()
            other.join(5)
            free.append(not other.is_alive())
            return function(*arguments)

        return call

    for name in ("packed", "unpacked"):
        monkeypatch.setattr(blocks, name, watched(getattr(blocks, name)))
    rb.extend(episode(3))
    rb.extend(episode(3))
    assert rb.add(rb.sample(1)[0].exclude("index")) == 6
    assert free == [True] * 8


def test_a_refused_write_says_why_and_changes_nothing():
    (rb := buffer(**COMPRESS)).extend(episode(3))
    with pytest.raises(errors.ShapeError, match=r'"observation" has shape \(4, 9, 9\)'):
        rb.extend(episode(3, side=9))
    assert len(rb) == 3
    with pytest.raises(errors.EntryError, match='compress= names "pixels"'):
        buffer(compress=["pixels"]).extend(episode(3))
    with pytest.raises(errors.DtypeError, match="text"):
        buffer(ragged=RAGGED, compress=["text"]).add(item(1))
    with pytest.raises(errors.ArgumentError, match="list of keys"):
        buffer(compress="observation")
    with pytest.raises(errors.ArgumentError, match='late key "score"'):
        rlstore.LazyTensorStorage(5, late=["score"], compress=["score"])


def test_beside_a_late_key():
    storage, frames = rlstore.LazyTensorStorage(5, late=["score"], **COMPRESS), screens(3)
    rb = rlstore.ReplayBuffer(storage=storage)
    rb.extend({"observation": frames[:2]})
    rb.add({"observation": frames[2], "score": 1.0})
    rb.update([0], {"score": [2.0]})
    assert np.array_equal(rb[rb.slots(has="score")]["observation"], frames[::2])


def test_loads_takes_over_the_saved_argument_or_refuses(tmp_path):
    (rb := buffer(**COMPRESS)).extend(episode(3))
    rb.save(tmp_path)
    (other := buffer("memmap")).loads(tmp_path)
    other.extend(episode(2))
    assert items_of(other[:3]) == items_of(rb[:]) and other.nbytes < 20_000
    with pytest.raises(errors.ArgumentError, match="compress="):
        buffer(compress=[("next", "observation")]).loads(tmp_path)
    with pytest.raises(errors.ArgumentError, match="LZ4 runs on the CPU"):
        buffer("device").loads(tmp_path)


def test_it_is_refused_on_a_card(monkeypatch):
    monkeypatch.setattr("rlstore.storage.presets.as_device", torch.device)
    with pytest.raises(errors.ArgumentError, match=r'ReplayBuffer\(device="cuda"\)'):
        rlstore.LazyTensorStorage(5, device="cuda", **COMPRESS)


def test_without_lz4_the_extra_is_named(tmp_path, monkeypatch):
    (rb := buffer(**COMPRESS)).extend(episode(3))
    rb.save(tmp_path)
    monkeypatch.setitem(sys.modules, "lz4.block", None)
    blocks.library.cache_clear()
    for call in (lambda: buffer(**COMPRESS), lambda: rlstore.load(tmp_path)):
        with pytest.raises(errors.ExtraError, match=r"\[lz4\]"):
            call()


def test_a_sampler_of_your_own_reads_it():
    class Brightest(rlstore.Sampler):
        def draw(self, items, n, rng):
            return np.full(n, items.get("observation").sum((1, 2, 3)).argmax())

    steps = episode(5)
    steps["observation"] = steps["observation"] + np.uint8([0, 0, 0, 1, 0])[:, None, None, None]
    (rb := buffer(draws=Brightest(), **COMPRESS)).extend(steps)
    assert rb.sample(2)["index"].tolist() == [3, 3]


def test_a_batch_that_is_held_keeps_its_pixels():
    (rb := buffer(size=40, **COMPRESS)).extend(steps := episode(40))
    held = [rb[[n] * 8]["observation"][0] for n in range(6)]  # views of batches that are dropped
    rb[[39] * 8]["observation"].zero_()
    assert np.array_equal(torch.stack(held), steps["observation"][:6])


@pytest.mark.parametrize("noise", [False, True], ids=["screens", "noise"])
def test_padding_is_zeros_in_memory_that_was_used(noise):
    (rb := buffer(draws="padded", **FRAMES, **COMPRESS)).extend(steps := episode(3, noise=noise))
    assert rb[[0, 1, 2, 0] * 2]["observation"].any()
    pixels = rb.sample(2)["observation"]
    assert not pixels[:, 3].any() and np.array_equal(pixels[1, :3], steps["observation"])


def test_items_that_leave():
    rb, frames = buffer(size=6, eviction="reservoir", **COMPRESS), screens(200, side=20)
    for n, frame in enumerate(frames):
        rb.add({"observation": frame, "id": n})
        if n % 9 == 0:
            rb.remove(rb.slots()[:1])
    batch = rb.sample(30)
    assert np.array_equal(batch["observation"], frames[batch["id"]])


def test_minari_gets_the_pixels(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    steps = episode(5, side=9) | {"action": np.arange(5)}
    steps["next"] |= {"reward": np.ones(5), "terminated": steps["next"]["done"]}
    (rb := buffer(**FRAMES, **COMPRESS)).extend(steps)
    dataset = rlstore.datasets.to_minari(rb, "screens-v0")
    assert np.array_equal(dataset[0].observations[1:], steps["next"]["observation"])


def test_small_frames_of_noise_cost_under_2_percent_more():
    plain, rb = buffer(size=300), buffer(size=300, compress=[()])
    for _ in range(20):
        for each in (plain, rb):
            each.extend(torch.from_numpy(screens(37, noise=True, side=50)))
    assert plain.nbytes < rb.nbytes < 1.02 * plain.nbytes


def test_compressed_rewards_are_summed():
    rb = buffer(compress=[()], n_step=2, gamma=0.5)
    rewards = torch.arange(48.0).view(3, 16)
    rb.extend([{"next": {"reward": reward, "done": False}} for reward in rewards])
    batch = rb.sample(20)
    sums = rewards + 0.5 * torch.cat([rewards[1:], torch.zeros(1, 16)])
    assert torch.equal(batch["next", "reward"], sums[batch["index"]])


@pytest.mark.parametrize("ragged", [None, ["td_error"]])
def test_compressed_errors_give_priorities(ragged):
    storage = rlstore.LazyTensorStorage(2, compress=[()], ragged=ragged)
    rb = rlstore.TensorDictPrioritizedReplayBuffer(storage=storage, alpha=1, beta=1)
    rb.add({"td_error": torch.linspace(0, 1, 16)})
    rb.add({"td_error": torch.linspace(0, 4, 16)})
    batch = rb.sample(50)
    assert torch.allclose(batch["priority_weight"], torch.tensor([1, 0.25])[batch["index"]])
