"""Ragged rows that are the agents of a step aren't silently scanned as if they were episodes."""

import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import Ragged, Workspace
from rlstore.returns import reward2go, td0_return_estimate, td1_return_estimate

pytestmark = pytest.mark.filterwarnings("error:.*per_agent")


def team():
    """Two agents are paid 1 and 2 for three steps, in one environment."""
    steps = Workspace()
    for t in range(3):
        own = {"reward": torch.tensor([[1.0], [2.0]]), "done": torch.full((2, 1), t == 2)}
        following = {"agents": {key: Ragged.from_list([x]) for key, x in own.items()}}
        following |= {"reward": torch.tensor([[3.0]]), "done": torch.tensor([[t == 2]])}
        steps[t] = {"agent_id": Ragged.from_list([torch.arange(2)]), "next": following}
    return steps


def stored(steps):
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(8))
    rb.extend(steps)
    return rb


FLAT = {
    "a column": lambda steps: steps[:, 0],
    "reshaped": lambda steps: steps.to_tensordict().reshape(-1),
    "a step": lambda steps: steps[1],
    "a buffer's items": lambda steps: stored(steps)[:],
    "a sample": lambda steps: stored(steps).sample(4),
}


@pytest.mark.parametrize("flat", FLAT.values(), ids=FLAT)
def test_a_flat_batch_gets_a_warning(flat):
    own = flat(team())["next", "agents"]
    reward, done = own["reward"], own["done"]
    with pytest.warns(UserWarning, match="per_agent"):
        reward2go(reward, done, 0.5)
    with pytest.warns(UserWarning, match="per_agent"):
        td1_return_estimate(0.5, reward * 0, reward * 2, done)
    assert td0_return_estimate(0.5, reward * 0, reward, done).values()[:2].tolist() == [[1], [2]]
    assert reward2go(reward, done & False, 0.5, time_dim=1).values()[:2].tolist() == [[2], [2]]


def test_whole_episodes_under_that_key_are_scanned():
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(8))
    for length in (3, 2):
        own = {"reward": torch.ones(length, 1), "done": torch.zeros(length, 1, dtype=torch.bool)}
        rb.add(TensorDict({"next": {"agents": own}}, [length], names=["time"]))
    own = rb[:]["next", "agents"]
    with pytest.warns(UserWarning, match="time_dim=1"):
        found = reward2go(own["reward"], own["done"], 0.5)
    assert found.values().flatten().tolist() == [1.75, 1.5, 1, 1.5, 1]


def test_a_view_that_makes_time_the_varying_dimension_is_scanned():
    own, offsets = stored(team())[:]["next", "agents"], torch.tensor([0, 3])
    reward, done = (
        torch.nested.nested_tensor_from_jagged(own[key].values().view(3, 2), offsets)
        for key in ("reward", "done")
    )
    with pytest.warns(UserWarning, match="time_dim=1"):
        found = reward2go(reward, done, 0.5)
    assert found.values().tolist() == [[1.75, 3.5], [1.5, 3], [1, 2]]


def test_the_advice_gives_each_agents_return():
    own = rlstore.per_agent(team())["next"]
    found = reward2go(own["reward"], own["done"] | own["cut"], 0.5)
    assert found.flatten().tolist() == [1.75, 1.5, 1, 3.5, 3, 2]
