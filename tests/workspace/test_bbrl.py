"""What SaLinA's and BBRL's agents do with a workspace."""

import pytest
import torch

import rlstore
from rlstore import Workspace, errors


def filled(**options):
    ws = Workspace(**options)
    for t in range(3):
        ws[t] = {"a": torch.full((2,), t), "env/b": torch.ones(2, 4), "next": {"a": [1, 2]}}
    return ws


def test_variables_follow_the_workspace():
    ws = filled()
    variables, a = ws.variables, ws.variables["a"]
    assert list(variables) == ws.keys() and len(variables) == 3
    assert ("next", "a") in variables and "next" not in variables and "c" not in variables
    ws.set("a", 3, torch.tensor([7, 7]))
    assert (a.time_size(), a.batch_size(), a.get(3, None).tolist()) == (4, 2, [7, 7])
    assert torch.equal(a.get_full(None), ws["a"])
    assert variables.get("c") is None and variables.get("next") is None
    with pytest.raises(errors.ArgumentError, match="batch_dims"):
        a.get_full((0, 1))
    with pytest.raises(TypeError):
        variables["c"] = a


def test_a_tuple_that_begins_with_a_variable_names_several():
    ws = filled()
    a, b, following = ws["a", "env/b", ("next", "a")]
    assert (a.shape, b.shape, following[0].tolist()) == ((3, 2), (3, 2, 4), [1, 2])
    assert ws["next", "a"].shape == ws["a",].shape == (3, 2)
    with pytest.raises(errors.EntryError, match='"c" isn'):
        ws["a", "c"]


def test_a_copy_has_its_own_memory_and_keeps_the_graph():
    ws, weight = filled(ragged=()), torch.ones(2, requires_grad=True)
    ws.set("value", 0, weight * 2)
    copy = Workspace(ws)
    copy["a"].zero_()
    copy.clear("env/b")
    copy["value"].sum().backward()
    assert ws["a"].any() and "env/b" in ws and "env/b" not in copy
    assert weight.grad.tolist() == [2, 2]
    with pytest.raises(errors.ShapeError, match="ragged="):
        copy.set("value", 1, torch.ones(2)), copy.set("x", 0, [torch.ones(1), torch.ones(2)])
    assert isinstance(Workspace(ws, ragged=["env/b"])["env/b"], rlstore.Ragged)
    with pytest.raises(errors.ArgumentError, match=r"Workspace\(\).update"):
        Workspace({"a": ws["a"]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autoreset", [False, True])
def test_bbrl_agents_do_what_they_do_on_their_own_workspace(autoreset):
    theirs = pytest.importorskip("bbrl.workspace").Workspace
    from bbrl.agents import Agent, Agents, TemporalAgent
    from bbrl.agents.gymnasium import ParallelGymAgent, make_env
    from bbrl.utils.replay_buffer import ReplayBuffer

    class Policy(Agent):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 2)

        def forward(self, t, **kwargs):
            scores = self.net(self.get(("env/env_obs", t)))
            self.set(("q", t), scores)
            self.set(("action", t), scores.argmax(1))

    def run(ws):
        torch.manual_seed(0)
        envs = ParallelGymAgent(lambda: make_env("CartPole-v1", autoreset=autoreset), 3).seed(1)
        agent = TemporalAgent(Agents(envs, policy := Policy()))
        if autoreset:
            agent(ws, t=0, n_steps=20)
            ws.zero_grad()
            ws.copy_n_last_steps(1)
            agent(ws, t=1, n_steps=19)
        else:
            agent(ws, t=0, stop_variable="env/done")
        pairs = type(ws)(ws).get_transitions()
        q, reward = pairs["q", "env/reward"]
        (q.sum(-1) * reward).sum().backward()
        replay = ReplayBuffer(1000)
        replay.put(pairs)
        ws.clear("q")
        found = {key: ws[key] for key in ws.variables}
        return found | {"grad": policy.net.weight.grad, "drawn": replay.get_shuffled(8)["action"]}

    torch.testing.assert_close(run(Workspace()), run(original := theirs()))
    assert torch.equal(Workspace(original)["action"], original["action"])
