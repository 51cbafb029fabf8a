"""Lives that run through the batches of Ray's collectors, into a buffer's n-step sums."""

from functools import partial

import numpy as np
import pytest
import torch

import rlstore
from rlstore.distributed import RayCollector, RayReplayBuffer
from tests.collect.agents.support import Crowd, Table
from tests.collect.agents.test_lives import counting
from tests.distributed.test_cluster import cluster  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_a_life_is_linked_through_the_batches_of_each_collector(kind):
    class Seeded(kind):
        def reset(self, seed=None, options=None):
            if seed is not None:
                self.random, self.tag = np.random.default_rng(seed), seed
            return super().reset()

    def make_buffer():
        return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(999), n_step=3, gamma=1.0)

    options = {"num_collectors": 2, "frames_per_batch": 2, "num_envs": 2, "state": True, "seed": 0}
    make, team = partial(Seeded, churn=0.1, unlike=True), {"red": counting, "blue": counting}
    with (
        RayReplayBuffer(make_buffer) as rb,
        RayCollector(make, team, buffer=rb, postproc=rlstore.per_agent, **options) as collector,
    ):
        collector.start(120)
        collector.wait(timeout=200)
        batch = rb.sample(300)
    # A batch has one step of each environment, so every longer sum has crossed into another.
    assert batch["steps_to_next_obs"].float().mean() > 2
    assert torch.equal(
        batch["next", "hidden"], 10.0 * batch["agent_id"][:, None] + batch["next", "step_count"]
    )
    first = batch["next", "step_count"] == batch["steps_to_next_obs"]
    assert torch.equal(first, batch["is_init"]) and first.any()
    assert torch.equal(batch["next", "reward"][first], batch["next", "episode_reward"][first])
    assert torch.equal(batch["state"][:, 1], (batch["stream"] % 2**32).float())
