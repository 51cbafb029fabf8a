"""Stacks along any dimension, compression, burn-in and slices across episodes, on shards."""

import pytest
import torch

import rlstore
from tests.buffer.support import flat, items_of
from tests.buffer.test_stacks import steps

pytest.importorskip("lz4")


@pytest.mark.parametrize("compress", [None, ["observation"]], ids=["whole", "compressed"])
def test_shards_give_what_one_buffer_would(sharded, compress, tmp_path):
    def sampler():
        slices = {"slice_len": 5, "burn_in": 2, "cross_episodes": True}
        return rlstore.PrioritizedSliceSampler(alpha=1, beta=1, eps=0, **slices)

    given = [{**one, "id": n} for n, one in enumerate(steps("joined last", 60))]
    for one in given[1::2]:  # so that one shard's frames compress
        for side in (one, one["next"]):
            side["observation"] = side["observation"] // 250
    options = {"frame_stack": {"observation": (3, -1)}, "compress": compress}
    rb = sharded((40, 40), sampler(), **options)
    rb.extend(given)
    batch = rb.sample(600)
    real, ids = batch["step_mask"], batch["id"]
    assert items_of(batch[:20][real[:20]]) == [flat(given[n]) for n in ids[:20][real[:20]].tolist()]
    assert not batch["observation"][~real].any() and torch.equal(real[:, 0], ids[:, 2] >= 4)
    assert (ids.diff()[real[:, :-1]] == 2).all() and batch["next", "done"][:, :-1].any()

    batch["td_error"] = (ids[:, 2:3] + 1.0) * torch.tensor([99, 99, 1, 1, 1])
    rb.update_tensordict_priority(batch)
    rb.save(tmp_path / "saved")
    (other := sharded((40, 40), sampler(), **options)).loads(tmp_path / "saved")
    batch = other.sample(50)
    torch.testing.assert_close(batch["priority_weight"][:, 0], 1 / (batch["id"][:, 2] + 1))
    assert items_of(batch[:, 2]) == [flat(given[n]) for n in batch["id"][:, 2].tolist()]
