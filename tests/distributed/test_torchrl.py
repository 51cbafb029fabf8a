"""The parts of `rlstore.torchrl` in shards: each is right or is refused."""

import pytest
import torch

import rlstore
import rlstore.torchrl as torchrl
from rlstore.distributed import RayReplayBuffer
from rlstore.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("sharded")  # for its stand-ins


def shard(sampler=None, ndim=1, **arguments):
    storage = torchrl.LazyTensorStorage(10, ndim=ndim)
    return torchrl.TensorDictReplayBuffer(storage=storage, sampler=sampler, **arguments)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: shard(torchrl.SliceSampler(slice_len=2)), "rlstore.SliceSampler"),
        (lambda: shard(torchrl.PrioritizedSliceSampler(slice_len=2)), "rlstore.SliceSampler"),
        (lambda: shard(torchrl.SliceSamplerWithoutReplacement(slice_len=2)), "rlstore.SliceS"),
        (lambda: shard(ndim=2), "ndim="),
        (lambda: shard(collate_fn=list), "collate_fn="),
    ],
)
def test_what_a_shard_would_ignore_is_refused(make, words, shards):
    with pytest.raises(ArgumentError, match=words):
        RayReplayBuffer(make, shards)


def test_the_slices_that_the_error_advises():
    with RayReplayBuffer(lambda: shard(rlstore.SliceSampler(slice_len=2)), 2) as rb:
        steps = torch.arange(8)
        rb.extend({"n": steps, "stream": steps % 2, "next": {"done": steps > 5}})
        assert (rb.sample(20)["n"].diff() == 2).all()


def test_passes_need_one_shard():
    def make():
        return shard(torchrl.SamplerWithoutReplacement(), batch_size=4)

    with pytest.raises(ArgumentError, match="num_shards=1"):
        RayReplayBuffer(make, 2)
    with RayReplayBuffer(make, 1) as rb:
        rb.extend({"n": torch.arange(6)})
        assert sorted(torch.cat([batch["n"] for batch in rb]).tolist()) == list(range(6))
