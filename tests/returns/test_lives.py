"""`per_agent` on steps that no collector made, and the errors that lead to it."""

import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import Ragged, Workspace, errors, per_agent
from rlstore.returns import reward2go


def steps_of(ids, rewards, dones, outcomes=("next",)):
    """One environment. Each argument has a list for each step, with a number for each agent."""
    steps = Workspace()
    for t, (agents, reward, done) in enumerate(zip(ids, rewards, dones, strict=True)):
        seen = torch.tensor([[agent, t] for agent in agents]).float()
        rows = {
            "agent_id": torch.tensor(agents),
            "observation": seen,
            (*outcomes, "observation"): seen + torch.tensor([0, 1]),
            (*outcomes, "reward"): torch.tensor(reward).float()[:, None],
            (*outcomes, "done"): torch.tensor(done).bool()[:, None],
        }
        for key, row in rows.items():
            steps.set(key, t, torch.nested.nested_tensor([row], layout=torch.jagged))
        steps.set("weather", t, torch.tensor([[t, -t]]))
    return steps


def no_values(steps):
    return torch.zeros(len(steps), 1)


def test_an_agent_that_dies_early_leaves_the_others_return_alone():
    steps = steps_of([[0, 1], [1], [1]], [[0, 1], [1], [1]], [[1, 0], [0], [1]])
    gae = rlstore.GAE(gamma=1.0, lmbda=1.0, value_network=no_values)
    with pytest.raises(errors.ShapeError, match="per_agent") as refused:
        gae(steps)
    assert "pad" not in str(refused.value)
    with pytest.raises(errors.ArgumentError, match="per_agent") as refused:
        reward2go(steps["next", "reward"], steps["next", "done"], 1.0, time_dim=0)
    assert "pad" not in str(refused.value)

    flat = gae(per_agent(steps))
    assert flat["value_target"][flat["is_init"]].tolist() == [0, 3]
    ends = flat["next", "done"] | flat["next", "cut"]
    assert reward2go(flat["next", "reward"], ends, 1.0).flatten().tolist() == [0, 3, 2, 1]
    assert flat["agent_id"].tolist() == flat["next", "agent_id"].tolist() == [0, 1, 1, 1]
    assert flat["weather"].tolist() == [[0, 0], [0, 0], [1, -1], [2, -2]]
    assert flat["next", "terminated"].flatten().tolist() == [1, 0, 0, 1]


def test_n_step_gives_the_returns_of_the_team_and_of_each_agent():
    script = [[0, 1], [0, 1], [1]], [[1, 1], [2, 2], [3]], [[0, 0], [1, 0], [1]]
    steps = steps_of(*script, outcomes=("next", "agents"))
    steps["next", "reward"] = torch.tensor([2.0, 4, 3]).view(3, 1, 1)
    steps["next", "done"] = torch.tensor([False, False, True]).view(3, 1, 1)

    def sums(data, key=("next", "reward"), **options):
        sampler = rlstore.SamplerWithoutReplacement(shuffle=False)
        storage = rlstore.LazyTensorStorage(9)
        rb = rlstore.ReplayBuffer(storage=storage, sampler=sampler, n_step=3, gamma=1.0)
        rb.extend(data)
        found = rb.sample(len(rb), **options)[key]
        return (found.values() if found.is_nested else found).flatten().tolist()

    assert sums(steps, ("next", "agents", "reward")) == [3, 6, 2, 5, 3]
    with pytest.raises(errors.DtypeError, match="per_agent"):
        sums(steps_of(*script))
    assert sums(per_agent(steps)) == sums(per_agent(steps_of(*script))) == [3, 2, 6, 5, 3]
    team = sums(steps.exclude(("next", "agents")))
    assert team == sums(steps) == sums(steps, keys=[("next", "reward")]) == [9, 7, 3]


def test_a_name_that_comes_back_begins_a_new_life_and_a_silent_exit_truncates():
    ids = [[0, 1], [1], [1, 0], [0]]
    flat = per_agent(steps_of(ids, ids, [[0] * len(row) for row in ids]))
    assert flat["observation"].tolist() == [[0, 0], [0, 2], [0, 3], [1, 0], [1, 1], [1, 2]]
    assert flat["is_init"].flatten().tolist() == [1, 1, 0, 1, 0, 0]
    assert flat["next", "truncated"].flatten().tolist() == [1, 0, 0, 0, 0, 1]
    assert flat["next", "cut"].flatten().tolist() == [0, 0, 1, 0, 0, 0]


def test_agents_may_be_a_dense_dimension_and_time_may_come_second():
    seen = torch.arange(12.0).view(2, 3, 2, 1)
    following = {"observation": seen + 2, "reward": seen, "done": torch.zeros(2, 3, 1).bool()}
    ids = torch.tensor([1, 0]).expand(2, 3, 2)
    steps = TensorDict({"agent_id": ids, "observation": seen, "next": following}, [2, 3])
    with pytest.raises(errors.ShapeError, match="which dimension is time"):
        per_agent(steps)
    steps.names = [None, "time"]
    flat = per_agent(steps)
    assert flat["next", "reward"].flatten().tolist() == [1, 3, 5, 0, 2, 4, 7, 9, 11, 6, 8, 10]
    assert flat["stream"].unique_consecutive(return_counts=True)[1].tolist() == [3] * 4


def test_the_rows_of_agents_may_vary_in_size_and_keep_their_gradient():
    steps = steps_of([[1, 0], [1]], [[0, 0], [0]], [[0, 1], [0]]).to_tensordict()
    rows = [torch.arange(6.0).view(2, 3).requires_grad_(), torch.ones(1, 2)]
    steps["map"] = Ragged.from_list(rows).view(2, 1)
    steps["text"] = [["a"], ["b"]]
    flat = per_agent(steps)
    assert [row.tolist() for row in flat["map"].unbind()] == [[3, 4, 5], [0, 1, 2], [1, 1]]
    assert flat.get("text").tolist() == ["a", "a", "b"]
    flat["map"].values().sum().backward()
    assert rows[0].grad.tolist() == [[1] * 3] * 2


def test_samples_of_a_buffer_are_not_joined_where_they_are_not_consecutive():
    from tests.collect.agents.support import Crowd

    steps = rlstore.rollout(Crowd(churn=0.1), 30)
    whole = per_agent(steps)
    sampler = rlstore.SliceSampler(slice_len=40, strict_length=False)
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(30), sampler=sampler)
    rb.extend(steps)

    def ends(flat):
        marks = torch.cat([flat["is_init"], flat["next", "done"], flat["next", "reward"]], 1)
        return dict(zip(map(str, flat["observation"].tolist()), marks.tolist(), strict=True))

    assert ends(per_agent(rb[:])) == ends(whole)
    assert ends(per_agent(rb.sample(3))).items() <= ends(whole).items()
    gaps = per_agent(rb[::2])
    assert ends(gaps).items() <= ends(whole).items()
    assert (gaps["next", "cut"] | gaps["next", "done"]).all()


def test_the_moves_of_a_game_are_refused_by_gae_until_they_are_sorted():
    from tests.collect.agents.support import Table

    steps = rlstore.rollout(Table(churn=0.1), 30)
    gae = rlstore.GAE(gamma=1.0, lmbda=1.0, value_network=lambda x: x["observation"][..., :1])
    with pytest.raises(errors.ArgumentError, match="per_agent"):
        gae(steps)
    flat = gae(per_agent(steps))
    with pytest.raises(errors.ArgumentError, match="shuffling"):
        gae(flat[torch.randperm(30, generator=torch.Generator().manual_seed(0))])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.exclude("agent_id"), errors.EntryError, 'needs "agent_id"'),
        (lambda x: x.set("agent_id", x["agent_id"] * 0), errors.EntryError, "0 twice"),
        (lambda x: x.set("agent_id", x["agent_id"] - 1), errors.RangeError, "holds -1"),
        (lambda x: x.set("agent_id", x["agent_id"] / 2), errors.DtypeError, "integers"),
        (lambda x: x.set("stream", torch.full((2, 1), 2**40)), errors.RangeError, "first_stream"),
        (lambda x: x.set("steps_to_next_obs", torch.ones(2, 1)), errors.ArgumentError, "n-step"),
        (
            lambda x: x.set(("next", "reward"), x["next", "reward"][[1, 0]]),
            errors.ShapeError,
            "rows",
        ),
        (lambda x: x.to_dict(), errors.DtypeError, "got a dict"),
    ],
)
def test_what_cannot_be_lined_up_is_refused(change, error, message):
    steps = steps_of([[0, 1], [1]], [[0, 0], [0]], [[1, 0], [0]]).to_tensordict()
    with pytest.raises(error, match=message):
        per_agent(change(steps))
