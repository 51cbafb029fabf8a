"""A team's steps as they are: in n-step buffers, beside those of version 0.1, and in the losses."""

import pytest
import torch
from tensordict.nn import TensorDictModule

import rlstore
from rlstore import Collector, errors, per_agent, rollout
from tests.collect.agents.support import Crowd, elements, factory

AGENTS = ("next", "agents")
TOTALS = [(*AGENTS, "step_count"), (*AGENTS, "episode_reward")]


def buffer(compress=None, **options):
    storage = rlstore.LazyTensorStorage(200, compress=compress)
    return rlstore.ReplayBuffer(storage=storage, **options)


def followed(stored, slot, group):
    """For each agent of a step: its sum over 3 steps, its last observation, and its steps."""
    found = []
    for agent in stored[slot][*group, "agent_id"].tolist():
        total, count = 0.0, 0
        for step in [x for x in stored[slot:] if x["stream"] == stored[slot]["stream"]][:3]:
            ids, outcome = step[*group, "agent_id"].tolist(), step[*AGENTS, *group]
            if agent not in ids:
                break
            row = ids.index(agent)
            total += 0.5**count * outcome["reward"][row].item()
            seen, count = outcome["observation"][row].tolist(), count + 1
            if outcome["done"][row] or step["next", "done"]:
                break
        found.append(([total], seen, [count]))
    return found


@pytest.mark.parametrize(
    ("unlike", "dtype"), [(False, torch.float32), (True, torch.float32), (False, torch.bfloat16)]
)
def test_n_step_sums_the_rewards_of_each_agent_and_of_the_team(unlike, dtype):
    rb, team = buffer(n_step=3, gamma=0.5), buffer(n_step=3, gamma=0.5)
    options = {"frames_per_batch": 10, "total_frames": 40, "num_envs": 2, "seed": 0}
    make = factory(Crowd, unlike=unlike)[0]
    for steps in Collector(make, dtypes={("next", "reward"): dtype}, **options):
        rb.extend(steps)
        team.extend(steps.exclude(AGENTS))
    stored, batch, alone = [rb[i] for i in range(len(rb))], rb.sample(60), team.sample(2000)
    sums = dict(zip(alone["index"].tolist(), elements(alone["next", "reward"]), strict=True))
    assert elements(batch["next", "reward"]) == [sums[slot] for slot in batch["index"].tolist()]
    for group in [("red",), ("blue",)] if unlike else [()]:
        names = ("reward", "observation", "steps_to_next_obs")
        columns = [elements(batch[*AGENTS, *group, name]) for name in names]
        for slot, *rows in zip(batch["index"].tolist(), *columns, strict=True):
            assert list(zip(*rows, strict=True)) == followed(stored, slot, group)


@pytest.mark.parametrize("compress", [None, [()]])
def test_n_step_gives_the_padding_of_slices_no_agents(compress):
    if compress:
        pytest.importorskip("lz4")
    sampler = rlstore.SliceSampler(slice_len=8, strict_length=False)
    rb = buffer(compress, n_step=3, gamma=0.5, sampler=sampler)
    rb.extend(next(Collector(Crowd, frames_per_batch=20, max_steps=5)))
    stored, batch = [rb[i] for i in range(len(rb))], rb.sample(4).reshape(-1)
    real, slots = batch["step_mask"].flatten().tolist(), batch["index"].flatten().tolist()
    assert not all(real)
    for is_real, slot, sums in zip(
        real, slots, elements(batch[*AGENTS, "reward"].nested()), strict=True
    ):
        assert sums == ([row[0] for row in followed(stored, slot, ())] if is_real else [])


def test_n_step_refuses_agents_that_it_cannot_follow():
    rb = buffer(n_step=2, gamma=1.0)
    rb.extend(rollout(Crowd, 9).exclude("agent_id"))
    with pytest.raises(errors.ShapeError, match=r'"agent_id".*\n.*per_agent.*keys='):
        rb.sample(4)
    assert rb.sample(4, keys=[("next", "reward")])["next", "reward"].shape == (4, 1)


@pytest.mark.parametrize("old_first", [True, False])
def test_steps_of_version_0_1_mix_with_new_ones(old_first):
    steps = next(Collector(Crowd, frames_per_batch=6, max_steps=3))
    parts = [steps.exclude(*TOTALS), steps][:: 1 if old_first else -1]
    rb = buffer()
    for part in parts:
        rb.extend(part)
    rb.add(rb[0].exclude(*TOTALS))
    assert elements(rb[:12][*AGENTS, "reward"]) == elements(rb[:6][*AGENTS, "reward"]) * 2
    assert per_agent(rb[6:12])["is_init"].equal(per_agent(steps)["is_init"])
    assert ("next", "step_count") not in per_agent(rb[:])
    assert set(rlstore.Workspace.cat_batch(parts).keys()) == set(steps.exclude(*TOTALS).keys())


def test_gae_does_not_take_the_agents_of_a_step_for_an_episode():
    rb = buffer()
    rb.extend(rollout(Crowd, 5))
    steps = rb[:]
    steps["next"].update(steps[AGENTS].exclude("observation"))
    steps["state_value"] = steps["next", "state_value"] = steps["next", "reward"]
    with pytest.raises(errors.ShapeError, match="per_agent"):
        rlstore.GAE(gamma=0.9, lmbda=0.9, value_network=None)(steps)


@pytest.mark.parametrize("role", ["reward", "agents", "index"])
def test_a_role_may_have_the_name_of_an_entry(role, monkeypatch):
    names = (f"{role}_0", f"{role}_1", "blue_0")
    monkeypatch.setattr("tests.collect.agents.support.NAMES", names)
    monkeypatch.setattr(Crowd, "possible_agents", names)
    rb = buffer()
    rb.extend(rollout(Crowd(unlike=True), 20))
    assert set(per_agent(rb[:], f"{role}s")["agent_id"].tolist()) == {0, 1}


@pytest.mark.parametrize("unlike", [False, True])
def test_losses_and_gae_name_per_agent(unlike):
    steps = rollout(Crowd(unlike=unlike), 20).to_tensordict()
    flat = per_agent(steps, "red" if unlike else None)
    values = TensorDictModule(torch.nn.Linear(3, 4), ["observation"], ["action_value"])
    critic = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["state_value"])
    gae = rlstore.GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    for module in (rlstore.losses.DQNLoss(values, gamma=0.9), gae):
        with pytest.raises(Exception, match=r"rlstore\.per_agent\(steps\)"):
            module(steps)
        module(flat)
    assert flat["td_error"].shape == flat["advantage"].shape[:1] == flat.shape
