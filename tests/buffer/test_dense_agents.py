"""n-step returns of agents whose rewards are dense, as in steps made by hand."""

import pytest
import torch
from tensordict import TensorDict

import rlstore
from tests.buffer.support import buffer

T, AGENTS = 7, 3
DEATHS = torch.tensor([6, 2, 4])  # the last step of each agent


def team(group, places=None):
    """At step t, agent a is paid 10 a + t and sees 100 a + t. `places` has the a of each row."""
    who = torch.arange(AGENTS).expand(T, AGENTS) if places is None else places
    t = torch.arange(T)[:, None]
    outcomes = {"reward": 10 * who + t, "observation": 100 * who + t, "done": t >= DEATHS[who]}
    outcomes = TensorDict({k: x[..., None] for k, x in outcomes.items()}, [T, AGENTS])
    following = {group: outcomes, "reward": t + 0.0, "done": t == T - 1, "info": {"reward": t}}
    steps = {"t": t[:, 0], group: {"action": who}, "next": following}
    return TensorDict(steps if places is None else steps | {"agent_id": who}, [T]), who


@pytest.mark.parametrize("draws", ["passes", "padded"])
@pytest.mark.parametrize(
    ("group", "shuffled"), [("agents", False), ("agents", True), ("wolves", False)]
)
def test_each_agent_gets_its_own_sum_until_it_is_done(kind, draws, group, shuffled):
    steps, who = team(group, torch.rand(T, AGENTS).argsort(1) if shuffled else None)
    sampler = rlstore.SliceSampler(slice_len=9, strict_length=False) if draws == "padded" else draws
    rb = buffer(kind, sampler, n_step=3, gamma=0.5)
    rb.extend(steps)
    for row in rb.sample(1 if draws == "padded" else T).cpu().reshape(-1):
        own, t = row["next", group], int(row["t"])
        found = [own[key].flatten().tolist() for key in ("reward", "observation", "done")]
        found.append(own["steps_to_next_obs"].flatten().tolist())
        if not row.get("step_mask", True):
            assert found == [[0] * AGENTS] * 4
            continue
        assert row["next", "info", "reward"] == min(t + 2, T - 1)
        for agent, *values in zip(who[t].tolist(), *found, strict=True):
            last = max(min(t + 2, int(DEATHS[agent])), t)
            total = sum(0.5 ** (k - t) * (10 * agent + k) for k in range(t, last + 1))
            assert values == [total, 100 * agent + last, last >= DEATHS[agent], last - t + 1]


def test_a_group_keeps_its_batch_size_and_can_be_read_in_part():
    storage = rlstore.LazyTensorStorage(T, keep_batch_dims=True)
    in_order = rlstore.SamplerWithoutReplacement(shuffle=False)
    rb = rlstore.ReplayBuffer(storage=storage, sampler=in_order, n_step=2, gamma=1.0)
    rb.extend(team("agents")[0])
    own = rb.sample(T, keys=[("next", "agents", "reward")])["next", "agents"]
    assert own.batch_size == (T, AGENTS) and set(own.keys()) == {"reward", "steps_to_next_obs"}
    assert own[0]["reward"].tolist() == [[1], [21], [41]]
