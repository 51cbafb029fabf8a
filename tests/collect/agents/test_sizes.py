"""Agents whose observations vary in size."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlstore
from rlstore import Collector, errors, per_agent, rollout
from tests.collect.agents.support import NAMES, Crowd, Table, elements, factory, lives_in


def varying(kind):
    class Varying(kind):
        def observation_space(self, name):
            if self.unlike and name == "blue_0":
                return super().observation_space(name)
            return spaces.Sequence(spaces.Box(0, np.inf, ()), stack=True)

        def observe(self, name):
            seen = super().observe(name)
            return seen if len(seen) > 3 else seen[: (self.clock + NAMES.index(name)) % 4]

    return Varying


def counting(step):
    lengths = torch.tensor([len(row) for row in step["observation"].unbind()])
    return {"action": lengths % 4, "doubled": step["observation"] * 2}


@pytest.mark.parametrize("kind", [Crowd, Table])
@pytest.mark.parametrize("unlike", [False, True])
@pytest.mark.parametrize("policy", [None, {"red": counting, "blue": counting}])
def test_each_agent_gets_its_own_observation_back(kind, unlike, policy):
    make, made = factory(varying(kind), unlike=unlike)
    batches = Collector(make, policy, frames_per_batch=4, total_frames=48, num_envs=2)
    flats = [per_agent(steps) for steps in batches]
    for stream, lives in lives_in(flats).items():
        expected = made[stream % 2**32].lives[NAMES[(stream >> 32) - 1]]
        assert lives[:-1] == expected[: len(lives) - 1]
        assert lives[-1].steps == expected[len(lives) - 1].steps[: len(lives[-1].steps)]
    for flat in flats if policy else ():
        seen = elements(flat["observation"])
        assert flat["action"].tolist() == [len(row) % 4 for row in seen]
        assert elements(flat["doubled"]) == [[2 * x for x in row] for row in seen]


def test_graphs_survive_a_buffer_of_the_teams_steps():
    class Graphs(Crowd):
        def observation_space(self, name):
            return spaces.Graph(spaces.Box(0, np.inf, (1,)), None)

        def observe(self, name):
            count = 1 + (self.clock + NAMES.index(name)) % 3
            links = np.array([(0, i) for i in range(1, count)], np.int32).reshape(-1, 2)
            return spaces.GraphInstance(np.full((count, 1), count, np.float32), None, links)

        def step(self, actions):
            self.clock += 1
            flags, seen = dict.fromkeys(actions, False), {x: self.observe(x) for x in actions}
            return seen, dict.fromkeys(actions, 0), flags, flags, {}

        def begin(self):
            self.agents = list(NAMES)

    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(9))
    rb.extend(rollout(Graphs, 3))
    seen = per_agent(rb[:])["observation"]
    counts = [1, 2, 3, 2, 3, 1, 3, 1, 2]
    assert elements(seen["nodes"]) == [[[n]] * n for n in counts]
    assert elements(seen["edge_index"]) == [[[0] * (n - 1), [*range(1, n)]] for n in counts]


def test_one_policy_for_whole_environments_is_told_to_become_a_dict():
    with pytest.raises(errors.UnsupportedError, match=r"is ragged.*\n.*policy=\{'red': actor\}"):
        rollout(varying(Crowd), 1, counting)


def test_sizes_that_no_longer_fit_their_entry_are_refused():
    steps = rollout(varying(Crowd), 5).to_tensordict()
    steps["observation"] = steps["agent_id"]
    with pytest.raises(errors.ShapeError, match='"agent_sizes", "observation".* add up'):
        per_agent(steps)


def test_n_step_takes_them_from_per_agent_only():
    steps = rollout(varying(Crowd)(churn=0), 5)
    raw, flat = (
        rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(20), n_step=9, gamma=1.0)
        for _ in range(2)
    )
    raw.extend(steps)
    with pytest.raises(errors.ShapeError, match="per_agent"):
        raw.sample(1)
    flat.extend(per_agent(steps))
    assert (flat.sample(9)["next", "step_count"] == 5).all()
