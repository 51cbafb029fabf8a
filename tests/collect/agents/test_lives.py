"""Each agent's steps and returns, against the environment's own account and a plain loop."""

from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlstore
from rlstore import Collector, per_agent
from rlstore.ragged import map_values
from tests.collect.agents.support import NAMES, Crowd, Table, elements, factory, lives_in

GAMMA, LAMBDA = 0.9, 0.7

SCENES = st.fixed_dictionaries(
    {
        "kind": st.sampled_from([Crowd, Table]),
        "churn": st.sampled_from([0.05, 0.3, 0.7]),
        "unlike": st.booleans(),
        "num_envs": st.integers(1, 3),
        "length": st.integers(1, 7),
        "max_steps": st.sampled_from([None, 1, 3, 5]),
        "seed": st.integers(0, 2**16),
    }
)


def collected(kind, churn, unlike, num_envs, length, max_steps, seed, policy=None, **options):
    """Four batches, each through `per_agent`, and the environments."""
    make, envs = factory(lambda tag: kind(seed + tag, churn, unlike))
    options |= {"num_envs": num_envs, "max_steps": max_steps, "seed": seed}
    with Collector(make, policy, frames_per_batch=length * num_envs, **options) as collector:
        return [per_agent(steps) for steps in islice(collector, 4)], envs


def accounts(batches, envs):
    """For each stream, the steps that its environment noted: (seen, reward, seen next, end)."""
    by_tag, noted = {env.tag: env for env in envs}, {}
    for stream, lives in lives_in(batches).items():
        number, _, tag = lives[0].steps[0][0][:3]
        true = by_tag[tag].lives[NAMES[int(number)]]
        # A turn-based game may be a few moves ahead of the batches.
        *whole, last = lives
        assert whole == true[: len(whole)]
        assert last.steps == true[len(whole)].steps[: len(last.steps)]
        assert last.end in (None, true[len(whole)].end)
        noted[stream] = [
            (seen, reward, after, life.end if i == len(life.steps) else None)
            for life in true
            for i, (seen, _, reward, after) in enumerate(life.steps, 1)
        ][: sum(len(life.steps) for life in lives)]
    return noted


def value(seen):
    return seen[0] + seen[1] / 4


def critic(steps):
    return torch.tensor([value(seen) for seen in elements(steps["observation"])]).view(-1, 1)


def plain_advantages(steps):
    advantages, following = [], 0.0
    for seen, reward, after, end in reversed(steps):
        future = 0.0 if end == "terminated" else GAMMA * value(after)
        following = reward + future - value(seen) + (0.0 if end else GAMMA * LAMBDA * following)
        advantages.append(following)
    return advantages[::-1]


def plain_n_step(steps, n):
    total = 0.0
    for lag, (_, reward, after, end) in enumerate(steps[:n]):  # noqa: B007
        total += GAMMA**lag * reward
        if end:
            break
    return total, lag + 1, after


def check_returns(scene):
    batches, envs = collected(**scene)
    noted = accounts(batches, envs)
    assert len({(steps[0][0][0], steps[0][0][2]) for steps in noted.values()}) == len(noted)
    if scene["kind"] is Crowd:
        taken = sum(len(life.steps) for env in envs for x in env.lives.values() for life in x)
        assert sum(map(len, batches)) == taken
    else:
        assert {len(flat) for flat in batches} == {scene["length"] * scene["num_envs"]}

    gae = rlstore.GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
    storage = rlstore.LazyTensorStorage(500, dedupe=["observation"])
    sampler = rlstore.SamplerWithoutReplacement()
    rb = rlstore.ReplayBuffer(storage=storage, sampler=sampler, n_step=3, gamma=GAMMA)
    used, written = dict.fromkeys(noted, 0), []
    for flat in batches:
        rb.extend(flat)
        gae(flat)
        for stream in dict.fromkeys(flat["stream"].tolist()):
            found = flat["advantage"][flat["stream"] == stream, 0].tolist()
            start, used[stream] = used[stream], used[stream] + len(found)
            expected = plain_advantages(noted[stream][start : used[stream]])
            assert found == pytest.approx(expected, abs=1e-3)
            written += [noted[stream][i:] for i in range(start, used[stream])]

    sample = rb.sample(len(rb))
    keys = ("index", ("next", "reward"), "steps_to_next_obs", ("next", "observation"))
    for slot, (total,), (count,), after in zip(*(elements(sample[k]) for k in keys), strict=True):
        expected = plain_n_step(written[slot], 3)
        assert (total, count, after) == (pytest.approx(expected[0], abs=1e-3), *expected[1:])


@given(SCENES)
@settings(max_examples=20, deadline=None, derandomize=True)
def test_returns_equal_those_of_a_plain_loop_for_each_agent(scene):
    check_returns(scene)


@pytest.mark.slow
@given(SCENES)
@settings(max_examples=200, deadline=None)
def test_returns_equal_those_of_a_plain_loop_in_many_more_scenes(scene):
    check_returns(scene)


def counting(step):
    """For a dense batch of agents: count each one's steps, from 10 times its number."""
    hidden = step.get("hidden", torch.zeros(len(step), 1))
    hidden = hidden + 10 * step["agent_id"][:, None] * step["is_init"]
    return {"action": step["agent_id"], ("next", "hidden"): hidden + 1}


def counting_jointly(step):
    """The same, for a batch of environments."""
    written = {}
    for group in [()] if "agent_id" in step else [("red",), ("blue",)]:
        ids = step[*group, "agent_id"]
        hidden = step.get((*group, "hidden"), None)
        before = torch.zeros(len(ids.values()), 1) if hidden is None else hidden.values()
        after = before + 1 + 10 * ids.values()[:, None] * (before <= 0)
        written[*group, "action"] = ids
        written["next", *group, "hidden"] = map_values(lambda _, x=after: x, ids)
    return written


@pytest.mark.parametrize("start", [None, -0.5])
@pytest.mark.parametrize("unlike", [False, True])
@pytest.mark.parametrize(
    ("kind", "policy"),
    [
        (Crowd, counting_jointly),
        (Crowd, {"red": counting, "blue": counting}),
        (Table, counting),
        (Table, {"red_0": counting, "red_1": counting, "blue": counting}),
    ],
)
def test_state_follows_its_agent_and_a_newcomer_starts_afresh(kind, policy, unlike, start):
    initial = None if start is None else {"hidden": torch.tensor([start])}
    if initial and unlike and policy is counting_jointly:
        initial = {"red": initial, "blue": initial}
    batches, envs = collected(kind, 0.25, unlike, 3, 6, 9, 1, policy, initial_state=initial)
    accounts(batches, envs)
    for flat in batches:
        counts, ids = flat["next", "step_count"], flat["agent_id"][:, None]
        after = (start or 0) + 10 * ids + counts
        assert torch.equal(flat["next", "hidden"], after.float())
        assert torch.equal(flat["hidden"], torch.where(flat["is_init"], start or 0.0, after - 1.0))
        assert torch.equal(flat["action"], flat["agent_id"])
    assert max(flat["next", "step_count"].max() for flat in batches) > 2


@pytest.mark.parametrize("unlike", [False, True])
@pytest.mark.parametrize("kind", [Crowd, Table])
def test_the_global_state_comes_along_with_each_agents_step(kind, unlike):
    def policy(step):
        return {"action": step["agent_id"], "told": step["state"]}

    policies = {"red": policy, "blue": policy} if unlike or kind is Crowd else policy
    for flat in collected(kind, 0.3, unlike, 2, 5, None, 0, policies, state=True)[0]:
        for step in (flat, flat["next"]):
            assert elements(step["state"]) == [x[1:3] for x in elements(step["observation"])]
        assert torch.equal(flat["told"], flat["state"])


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_slices_and_episodes_run_through_batches_and_stay_in_one_life(kind):
    batches, _ = collected(kind, 0.2, False, 3, 3, None, 0)

    def drawn(sampler):
        rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(500), sampler=sampler)
        for flat in batches:
            rb.extend(flat)
        return rb.sample(64)

    slices = drawn(rlstore.SliceSampler(slice_len=4))
    assert (slices["next", "step_count"][..., 0].diff() == 1).all()
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    assert slices["next", "cut"][:, :-1].any()
    episodes = drawn(rlstore.EpisodeSampler())
    totals = torch.zeros(64).index_add(
        0, episodes["episode"].view(-1), episodes["next", "reward"][:, 0]
    )
    assert torch.equal(totals, episodes["next", "episode_reward"][episodes["next", "done"]])


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_gae_scans_through_a_cut_whose_life_goes_on_in_the_next_row(kind):
    batches, envs = collected(kind, 0.1, False, 2, 4, None, 0)
    noted = accounts(batches, envs)
    gae = rlstore.GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
    joined = torch.cat(batches)
    for flat in (joined[joined["stream"].argsort(stable=True)], per_agent(joined)):
        gae(flat)
        for stream, steps in noted.items():
            found = flat["advantage"][flat["stream"] == stream, 0].tolist()
            assert found == pytest.approx(plain_advantages(steps), abs=1e-3)
