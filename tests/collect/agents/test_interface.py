"""Groups, masks, infos, workers, and what is refused."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

import rlstore
from rlstore import Collector, errors, per_agent, rollout
from tests.collect.agents.support import Crowd, Table, elements, lives_in, pettingzoo
from tests.collect.agents.test_lives import counting
from tests.collect.support import contents


def zero(step):
    return {"action": torch.zeros(len(step), dtype=torch.long)}


def test_unlike_agents_have_their_entries_under_their_roles():
    steps = rollout(Crowd(unlike=True), 9)
    assert {row.shape[1] for row in steps["red", "observation"].rows()} == {3}
    assert {row.shape[1] for row in steps["next", "agents", "blue", "observation"].rows()} == {4}
    assert per_agent(steps, "blue")["observation"].shape[1:] == (4,)
    assert set(per_agent(steps, "red")["agent_id"].tolist()) == {0, 1}
    assert {len(seen) for seen in elements(per_agent(steps)["observation"])} == {3, 4}
    with pytest.raises(errors.ArgumentError, match="no group 'green'.*\n.*'red', 'blue'"):
        per_agent(steps, "green")


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_what_groups_cannot_share_stays_under_their_names(kind):
    class Mixed(kind):
        def action_space(self, name):
            return spaces.Box(0, 1, (2,)) if name == "red_1" else spaces.Discrete(4)

        def step(self, action):
            if isinstance(action, dict):
                return super().step({name: int(np.sum(x)) for name, x in action.items()})
            return super().step(None if action is None else int(np.sum(action)))

    steps = rollout(Mixed(), 30, seed=0)
    flat = per_agent(steps)
    assert flat["observation"].shape == (len(flat), 3)
    for number, group in enumerate(["red_0", "red_1", "blue"]):
        assert torch.equal(flat[group, "action"].offsets().diff() == 1, flat["agent_id"] == number)
        assert torch.equal(flat[group, "action"].values(), per_agent(steps, group)["action"])


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_a_group_that_has_not_come_yet_has_its_policys_keys(kind):
    class Late(kind):
        def begin(self):
            self.agents = ["red_0"]

        def births(self, absent):
            return ["blue_0"] if self.clock == 4 else []

    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(99))
    with Collector(Late(churn=0), {"red": counting, "blue": counting}, frames_per_batch=2) as each:
        batches = list(islice(each, 8))
    for steps in batches:
        rb.extend(per_agent(steps, "blue"))
        assert set(steps.keys()) == set(batches[-1].keys())
    assert rb[:]["next", "hidden"][:2, 0].tolist() == [21, 22]


def test_a_policy_plays_against_a_random_one():
    flat = partial(per_agent, rollout(Table, 60, {"red": zero, "blue": None}, seed=0))
    assert set(flat("red")["action"].tolist()) == {0}
    assert set(flat("blue")["action"].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_random_frames_replace_the_action_and_its_log_probability(kind):
    def policy(step):
        return zero(step) | {"action_log_prob": torch.zeros(len(step))}

    policies = {"red": policy, "blue": policy}
    options = {"frames_per_batch": 20, "init_random_frames": 20, "seed": 0}
    first, _, last = map(per_agent, islice(Collector(kind, policies, **options), 3))
    assert first["action"].any() and first["action_log_prob"].isnan().sum() >= 18
    assert not last["action"].any() and not last["action_log_prob"].any()


class InfoMasks(Table):
    """Only the action numbered like the time, modulo 4, is legal."""

    def last(self, observe=True):
        *rest, _ = super().last()
        return *rest, {"action_mask": np.eye(4, dtype=np.int8)[self.clock % 4]}


def test_masks_in_infos_are_obeyed_and_kept():
    def policy(step):
        return {"action": step["info", "action_mask"].argmax(1)}

    for steps in (rollout(InfoMasks, 20, num_envs=2), rollout(InfoMasks, 20, policy)):
        assert torch.equal(steps["action"], steps["observation"][..., 1].long() % 4)
        later = steps["next", "info", "action_mask"].argmax(-1)
        assert torch.equal(later, steps["next", "observation"][..., 1].long() % 4)


def test_the_agents_of_a_parallel_environment_obey_masks_and_keep_infos():
    class Masked(Crowd):
        def masks(self, seen):
            mask = np.eye(4, dtype=bool)[self.clock % 4]
            return {name: {"action_mask": mask, "clock": self.clock} for name in seen}

        def reset(self, seed=None, options=None):
            seen, _ = super().reset()
            return seen, self.masks(seen)

        def step(self, actions):
            *rest, _ = super().step(actions)
            return *rest, self.masks(rest[0])

    info = {"clock": 0, "success": False, "action_mask": np.ones(4, bool)}
    flat = per_agent(rollout(Masked, 20, num_envs=2, info=info))
    assert torch.equal(flat["action"], flat["observation"][:, 1].long() % 4)
    assert torch.equal(flat["action"], flat["info", "action_mask"].byte().argmax(1))
    assert torch.equal(flat["next", "info", "clock"], flat["next", "observation"][:, 1].long())
    assert not flat["next", "info", "success"].any()


def test_dtypes_name_a_groups_entries():
    dtypes = {("red", "observation"): torch.float64}
    seen = []

    def policy(step):
        seen.append(step["observation"].dtype)
        return zero(step)

    steps = next(Collector(Crowd, {"red": policy, "blue": None}, frames_per_batch=9, dtypes=dtypes))
    assert set(seen) == {torch.float64}
    assert per_agent(steps, "red")["next", "observation"].dtype == torch.float64
    assert per_agent(steps, "blue")["next", "observation"].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("kind", [Table, Crowd])
def test_workers_give_the_batches_of_one_process(kind):
    class Seeded(kind):
        def reset(self, seed=None, options=None):
            if seed is not None:
                self.random, self.tag = np.random.default_rng(seed), seed
            return super().reset()

    def batches(workers):
        policy = {"red": counting, "blue": counting}
        options = {"num_envs": 2, "workers": workers, "seed": 5, "state": True}
        with Collector(partial(Seeded, unlike=True), policy, frames_per_batch=8, **options) as each:
            first = next(each)
            each.update_policy_weights_()
            return [first, *islice(each, 2)]

    apart, together = batches(2), batches(0)
    assert list(map(contents, apart)) == list(map(contents, together))
    assert len(lives_in(map(per_agent, apart))) > 3


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_a_reward_of_none_is_refused_and_one_in_an_array_is_taken(kind):
    class Paying(kind):
        def __init__(self, pay):
            super().__init__(churn=0)
            self.pay = pay

        def last(self, observe=True):
            seen, _, *rest = super().last()
            return seen, self.pay, *rest

        def step(self, action):
            if kind is Table:
                return super().step(action)
            seen, rewards, *rest = super().step(action)
            return seen, dict.fromkeys(rewards, self.pay), *rest

    assert set(
        per_agent(rollout(Paying(np.array([2.0])), 3))["next", "reward"].flatten().tolist()
    ) == {2}
    with pytest.raises(errors.DtypeError, match='None as the "reward" of the agent .* step 0'):
        rollout(Paying(None), 3)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"red": zero}, "'blue_0' is in none of the groups .*\n.* the key 'blue'"),
        ({"red": zero, "blue": zero, "green": zero}, "the key 'green', but the agents are"),
        ({"red": zero, "blue": 3}, "must be callable or None"),
        ({}, "must be callable or None"),
    ],
)
def test_a_dict_of_policies_must_fit_the_agents(policy, message):
    with pytest.raises(errors.ArgumentError, match=message):
        rollout(Crowd, 1, policy)


def test_what_is_for_several_agents_is_refused_for_one():
    with pytest.raises(errors.ArgumentError, match="dict of policies .* PettingZoo"):
        rollout("CartPole-v1", 1, {"agent": zero})
    with pytest.raises(errors.ArgumentError, match="state=True .* PettingZoo"):
        rollout("CartPole-v1", 1, state=True)


def test_a_missing_state_is_named():
    class Stateless(Crowd):
        state = pettingzoo.ParallelEnv.state

    with pytest.raises(errors.UnsupportedError, match=r"state\(\)"):
        rollout(Stateless, 1, state=True)


def test_a_game_that_ends_without_last_turns_gives_each_agent_its_outcome():
    class Abrupt(Table):
        def step(self, action):
            super().step(action)
            if self.clock % 5 == 0:
                self.terminations, self.agents = dict.fromkeys(self.agents, True), []

    env = Abrupt(churn=0)
    for lives in lives_in([per_agent(rollout(env, 20))]).values():
        name = env.possible_agents[int(lives[0].steps[0][0][0])]
        assert lives[0] == env.lives[name][0] and lives[0].end == "terminated"


def test_a_game_that_forgets_an_agent_or_never_begins_is_refused():
    class Forgetful(Table):
        def step(self, action):
            self.agents, self.terminations = [], {}

    class Empty(Table):
        def begin(self):
            self.agents = []

    with pytest.raises(errors.EntryError, match="left the game without the outcome"):
        rollout(Forgetful, 1)
    with pytest.raises(errors.EntryError, match="over before anyone had moved"):
        rollout(Empty, 1)


def test_state_of_another_shape_is_refused():
    def policy(step):
        ids = step["agent_id"]
        return {"action": ids, ("next", "hidden"): ids * 1.0}

    with pytest.raises(errors.ShapeError, match=r"a row for each agent, of shape \(2,\)"):
        next(Collector(Crowd, policy, frames_per_batch=1, initial_state={"hidden": torch.ones(2)}))


def test_dense_state_stays_the_environments():
    def policy(step):
        return {"action": step["agent_id"], ("next", "calls"): step["calls"] + 1}

    options = {"frames_per_batch": 5, "max_steps": 3, "initial_state": {"calls": torch.ones(())}}
    steps = next(Collector(Crowd(churn=0), policy, **options))
    assert steps["calls"].flatten().tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_a_plain_module_gets_its_arguments_in_order_and_may_edit_them(kind):
    def choose(state, seen):
        action = (2 * state[:, 0] + seen[:, 0]).long() % 4
        seen.zero_()
        return action

    module = TensorDictModule(choose, ["state", "observation"], ["action"])
    flat = per_agent(rollout(kind, 20, {"red": module, "blue": module}, state=True))
    assert flat["action"].equal((2 * flat["state"][:, 0].long() + flat["agent_id"]) % 4)
    assert flat["observation"][:, 1].equal(flat["state"][:, 0])
