"""PettingZoo's parallel environments."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlstore
from rlstore import Collector, errors, rollout
from rlstore.ragged import map_values
from tests.collect.support import contents

pettingzoo = pytest.importorskip("pettingzoo")


class Lives(pettingzoo.ParallelEnv):
    """Each agent lives from one step to another. It sees its number and the time."""

    def __init__(self, spans=((0, 1), (0, 3), (2, 3)), truncates=False):
        self.spans, self.truncates = dict(zip("abc", spans, strict=False)), truncates
        self.possible_agents = list(self.spans)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def seen(self, names):
        return {name: np.array(["abc".index(name), self.t], np.float32) for name in names}

    def advance(self, t):
        self.t = t
        self.agents = [name for name, (born, dies) in self.spans.items() if born <= t < dies]

    def reset(self, seed=None, options=None):
        self.advance(0)
        return self.seen(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.advance(self.t + 1)
        names = list(dict.fromkeys([*actions, *self.agents]))
        flags = {name: name not in self.agents for name in names}, dict.fromkeys(names, False)
        rewards = {name: 10.0 * actions.get(name, 0) for name in names}
        return self.seen(names), rewards, *(flags[::-1] if self.truncates else flags), {}


def own_number(data):
    return {"action": data["agent_id"]}


def rows(value):
    return [row.tolist() for row in value.rows()]


def test_agents_that_die_and_are_born_spelled_out():
    steps = rollout(Lives, 4, own_number)
    assert rows(steps["agent_id"]) == rows(steps["action"]) == [[0, 1], [1], [1, 2], [0, 1]]
    assert rows(steps["next", "agent_id"]) == [[1], [1, 2], [1, 2], [1]]
    assert rows(steps["observation"])[:2] == [[[0, 0], [1, 0]], [[1, 1]]]
    assert rows(steps["next", "observation"])[:2] == [[[1, 1]], [[1, 2], [2, 2]]]
    assert rows(steps["next", "agents", "observation"])[:2] == [[[0, 1], [1, 1]], [[1, 2]]]
    assert rows(steps["next", "agents", "reward"])[:3] == [[[0], [10]], [[10]], [[10], [20]]]
    assert rows(steps["next", "agents", "terminated"])[:3] == [[[1], [0]], [[0]], [[1], [1]]]
    assert steps["next", "reward"].flatten().tolist() == [10, 10, 30, 10]
    assert steps["next", "episode_reward"].flatten().tolist() == [10, 20, 50, 10]
    assert steps["next", "terminated"].flatten().tolist() == [False, False, True, False]
    assert not steps["next", "truncated"].any()


def test_an_episode_whose_last_agents_are_truncated_is_truncated():
    steps = rollout(Lives(truncates=True), 3)
    assert steps["next", "truncated"].flatten().tolist() == [False, False, True]
    assert not steps["next", "terminated"].any()


def test_max_steps_truncates_every_agent():
    steps = next(Collector(partial(Lives, [(0, 5), (0, 5)]), frames_per_batch=3, max_steps=2))
    assert steps["next", "truncated"].flatten().tolist() == [False, True, False]
    assert rows(steps["next", "agents", "truncated"]) == [[[0], [0]], [[1], [1]], [[0], [0]]]
    assert rows(steps["observation"])[2] == [[0, 0], [1, 0]]


def test_one_network_serves_all_agents_and_the_steps_fit_a_buffer():
    net = torch.nn.Linear(2, 3)

    def policy(data):
        values = net(data["observation"])
        return {"values": values, "action": map_values(lambda x: x.argmax(-1), values)}

    steps = rollout(Lives, 5, policy, num_envs=2)
    for seen, values, action in zip(
        *(x.rows() for x in steps[["observation", "values", "action"]]), strict=True
    ):
        torch.testing.assert_close(values, net(seen))
        assert torch.equal(action, values.argmax(-1))
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(10))
    stored = buffer[buffer.extend(steps)]["next", "agents", "reward"]
    assert [row.tolist() for row in stored.unbind()] == rows(steps["next", "agents", "reward"])


def test_a_seed_reproduces_random_actions():
    runs = [contents(rollout(Lives, 9, num_envs=2, seed=seed)) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


def zombies():
    pytest.importorskip("pygame")
    module = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
    return pytest.importorskip(module)


def test_knights_archers_zombies_equals_a_hand_written_loop():
    make = partial(zombies().parallel_env, line_death=True, spawn_delay=2, max_cycles=40)
    steps = rollout(make, 100, own_number, seed=4)  # action 1 backs into the deadly line
    env, expected = make(), {}
    seen, _ = env.reset(seed=4)
    for action in rows(steps["action"]):
        acting = list(env.agents)
        after, rewards, ended, cut, _ = env.step(dict(zip(acting, action, strict=True)))
        step = {
            "agent_id": [env.possible_agents.index(name) for name in acting],
            "observation": [np.float32(seen[name]).tolist() for name in acting],
            ("next", "agents", "observation"): [np.float32(after[a]).tolist() for a in acting],
            ("next", "agents", "reward"): [[rewards[name]] for name in acting],
            ("next", "agents", "terminated"): [[ended[name]] for name in acting],
            ("next", "agents", "truncated"): [[cut[name]] for name in acting],
            "done": not env.agents,
        }
        for key, value in step.items():
            expected.setdefault(key, []).append(value)
        seen = after if env.agents else env.reset()[0]
    assert steps["next", "done"].flatten().tolist() == expected.pop("done")
    assert {key: rows(steps[key]) for key in expected} == expected
    assert len({len(ids) for ids in expected["agent_id"]}) > 1
    assert steps["next", "done"].sum() > 1


def test_an_action_for_each_living_agent_is_required():
    with pytest.raises(errors.ShapeError, match='2 rows of "action" .* 1 living agents'):
        rollout(Lives, 2, lambda data: {"action": torch.zeros(1, 2, dtype=torch.long)})


def test_an_agent_that_vanishes_without_a_report_is_named():
    class Forgetful(Lives):
        def seen(self, names):
            return super().seen(self.agents)

    with pytest.raises(errors.EntryError, match="no observation for the agent 'a'"):
        rollout(Forgetful, 1)


def test_each_agent_is_held_to_its_own_actions():
    class Unequal(Lives):
        def action_space(self, agent):
            return spaces.Discrete(2, start=-1) if agent == "a" else spaces.Discrete(5)

    steps = rollout(Unequal, 1, lambda _: {"action": [torch.tensor([-1, 4])]})
    assert rows(steps["action"]) == [[-1, 4]]
    with pytest.raises(errors.RangeError, match="4 .* the agent 'a', .* from -1 to 0"):
        rollout(Unequal, 1, lambda _: {"action": [torch.tensor([4, 4])]})


def test_a_collector_whose_agents_were_reset_by_another_stops():
    env = Lives()
    collector = Collector(env, frames_per_batch=1)
    rollout(env, 1)
    with pytest.raises(errors.StateError, match="has reset this collector's environment"):
        next(collector)
