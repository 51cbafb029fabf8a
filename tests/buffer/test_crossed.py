"""Storage × sampler × links × shared × saved and loaded, with every kind of entry in each item."""

from functools import cache

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import ADDED, RAGGED, STORAGES, buffer, flat, item, items_of
from tests.support import in_fork

DRAWS = ["random", "passes", "prioritized", "slices", "padded", "prioritized slices", "episodes"]
FRAMES = {"dedupe": ["observation", "trail"], "frame_stack": {"observation": 2}}
N_STEP = {"n_step": 2, "gamma": 0.5}
LINKS = {"none": {}, "n-step": N_STEP, "frames": FRAMES, "both": FRAMES | N_STEP}
SIZE, WRITTEN = 17, 26


def ends(n):
    """Step n is in stream n % 2, whose episodes have 3 or 4 steps."""
    return (n // 2 + 1) % (3 + n % 2) == 0


@cache
def step(n):
    def seen(n):
        return {"observation": torch.tensor([[n], [n + 2]]), "trail": torch.full((n % 3, 2), n)}

    following = {"reward": torch.tensor([n + 0.0]), "done": torch.tensor([ends(n)])}
    return {**item(n), **seen(n), "stream": n % 2, "next": {**seen(n + 2), **following}}


@cache
def expected(n, n_step):
    if not n_step:
        return flat(step(n))
    last = n if ends(n) or n + 2 >= WRITTEN else n + 2
    reward = torch.tensor([n + 0.5 * last * (last != n)])
    steps = {"steps_to_next_obs": torch.tensor([1 + (last != n)])}
    return flat({**step(n), **steps, "next": {**step(last)["next"], "reward": reward}})


def check(batch, n_step):
    real = batch.get("step_mask", torch.ones(batch.shape, dtype=torch.bool))
    numbers = batch["id"][real].tolist()
    found = [one for one, kept in zip(items_of(batch, ADDED), real.flatten(), strict=True) if kept]
    assert found == [expected(n, n_step) for n in numbers]
    assert batch["index"][real].tolist() == [n % SIZE for n in numbers]
    assert min(numbers) >= WRITTEN - SIZE
    if batch.ndim == 2:
        assert (batch["id"].diff()[real[:, 1:]] == 2).all()


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared"])
@pytest.mark.parametrize("links", LINKS)
@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("kind", STORAGES)
def test_it_works_or_is_refused_when_it_is_made(kind, draws, links, shared, tmp_path):
    def make():
        ragged = {**RAGGED, "trail": 0}
        return buffer(kind, draws, SIZE, ragged=ragged, batch_size=3, shared=shared, **LINKS[links])

    if kind == "list" and "dedupe" in LINKS[links]:
        with pytest.raises(TypeError, match="dedupe"):
            make()
        return
    if shared and kind in ("list", "device"):
        with pytest.raises(errors.ArgumentError, match="can't be shared"):
            make()
        return

    with make() as rb:
        rb.extend([step(n) for n in range(14)])
        rb.extend([step(n) for n in range(14, WRITTEN - 1)])
        if shared:
            in_fork(lambda: rb.add(step(WRITTEN - 1)))
        else:
            rb.add(step(WRITTEN - 1))
        first = rb.sample()
        check(first, "n_step" in LINKS[links])
        rb.update_priority(first["index"], first["id"] + 1)
        rb.save(tmp_path)
        if kind == "device":
            (loaded := make()).loads(tmp_path)
        else:
            loaded = rlstore.load(tmp_path)
        with loaded:
            batch = loaded.sample()
        check(batch, "n_step" in LINKS[links])
        assert items_of(batch, skip=()) == items_of(rb.sample(), skip=())
