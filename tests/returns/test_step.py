"""`step_mdp`."""

import subprocess
import sys
from itertools import product

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack, tensorclass

import rlstore
from rlstore import Ragged
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError
from rlstore.returns import step_mdp
from rlstore.schema.tensordicts import tensordict_like

FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
SETTINGS = [dict(zip(FLAGS, flags, strict=True)) for flags in product([True, False], repeat=4)]


def make_step(*prefix, size=3):
    step = TensorDict({"other": torch.randn(2), ("memory", "h"): torch.randn(2, 4)}, [2])
    for name in ("observation", "reward", "done", "terminated"):
        step[*prefix, name] = torch.randn(2, size)
        step["next", *prefix, name] = torch.randn(2, size)
    step[*prefix, "action"] = torch.randn(2, 1)
    step[*prefix, "log_prob"] = torch.randn(2)
    return step


def keys_of(data):
    return set(data.keys(include_nested=True))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    assert keys_of(ours) == keys_of(theirs)
    assert (ours.batch_size, ours.device, ours.names) == (
        theirs.batch_size,
        theirs.device,
        theirs.names,
    )
    assert (ours == theirs).all()


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("prefix", [(), ("agent",), ("team", "agent")])
def test_matches_torchrl(settings, prefix):
    reference = pytest.importorskip("torchrl.envs.utils").step_mdp
    keys = {}
    if prefix:
        keys = {f"{name}_keys": (*prefix, name) for name in ("reward", "action")}
        keys["done_keys"] = [(*prefix, "done"), (*prefix, "terminated")]
    step = make_step(*prefix).to("cpu").refine_names("env")
    before = step.clone()
    assert_same(step_mdp(step, **settings, **keys), reference(step, **settings, **keys))
    assert_same(step, before)

    stack = lazy_stack([make_step(*prefix), make_step(*prefix, size=5)], 1)
    ours, theirs = (function(stack, **settings, **keys) for function in (step_mdp, reference))
    assert (type(ours), ours.stack_dim) == (LazyStackedTensorDict, 1)
    for pair in zip(ours.tensordicts, theirs.tensordicts, strict=True):
        assert_same(*pair)


def test_the_defaults():
    step = make_step()
    result = step_mdp(step)
    assert set(result.keys()) == {
        "observation",
        "done",
        "terminated",
        "other",
        "memory",
        "log_prob",
    }
    assert result["observation"] is step["next", "observation"]
    assert result["other"] is step["other"]


def test_editing_the_result_leaves_the_step_alone():
    step = make_step("agent").refine_names("env").lock_()
    before = step.clone()
    result = step_mdp(step)
    for key in ("new", ("memory", "h"), ("agent", "observation")):
        result[key] = torch.zeros(2)
    result.rename_(env="other")
    assert_same(step, before)


def test_writes_into_a_destination():
    step, destination = make_step(), TensorDict({"mine": torch.ones(2)}, [2])
    assert step_mdp(step, destination) is destination
    assert_same(destination.exclude("mine"), step_mdp(step))


def test_a_key_may_name_a_whole_branch_and_emptied_branches_go():
    step = make_step("agent")
    assert "agent" not in step_mdp(step, action_keys=[("agent", "action"), "agent"])
    assert "memory" not in step_mdp(step, action_keys=("memory", "h"))
    kept = step_mdp(step, keep_other=False, exclude_action=False, action_keys="memory")
    assert kept["memory", "h"] is step["memory", "h"]


def test_an_absent_action_is_no_error():
    step = make_step()
    keys = ["nothing", ("other", "nothing"), ("memory", "nothing")]
    result = step_mdp(step, keep_other=False, exclude_action=False, action_keys=keys)
    assert set(result.keys()) == {"observation", "done", "terminated"}


def test_next_wins_when_a_leaf_and_a_branch_share_a_name():
    one = torch.ones(())
    step = TensorDict({"a": one, "b": {"x": one}, "next": {"a": {"y": one}, "b": one}})
    assert keys_of(step_mdp(step)) == {"a", ("a", "y"), "b"}


def test_ragged_sparse_and_text_entries_move_untouched():
    rows = [torch.randn(3, 4), torch.randn(1, 4)]
    entries = {
        "ragged": Ragged.from_list(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "sparse": torch.eye(2).to_sparse(),
    }
    step = TensorDict({"old": entries, "next": {"new": entries, **entries}}, [2])
    step["task"], step["next", "message"] = "stack", "go"
    result = step_mdp(step)
    for name, value in entries.items():
        assert result[name] is result["old", name] is result["new", name] is value
    assert (result["task"], result["message"]) == ("stack", "go")


def test_tensorclasses_and_views():
    @tensorclass
    class Pose:
        angle: torch.Tensor

    step = make_step()
    step["pose"], step["next", "pose"] = (Pose(torch.rand(2), batch_size=[2]) for _ in range(2))
    result = step_mdp(step)
    assert type(result["pose"]) is Pose
    assert result["pose"].angle is step["next", "pose"].angle
    view = make_step()._get_sub_tensordict(0)
    assert_same(step_mdp(view), step_mdp(view.to_tensordict()))


def test_a_group_of_agents_that_changes_size():
    step = TensorDict({}, [2])
    step["agents"] = TensorDict({"obs": torch.zeros(2, 3), "action": torch.zeros(2, 3)}, [2, 3])
    step["next", "agents"] = TensorDict({"obs": torch.ones(2, 4)}, [2, 4])
    assert step_mdp(step, action_keys=("agents", "action"))["agents"].batch_size == (2, 4)
    with pytest.raises(ShapeError, match=r'"action" has shape \(2, 3\).*\(2, 4\)'):
        step_mdp(step)


def test_bad_arguments():
    step = make_step()
    with pytest.raises(DtypeError, match="takes a TensorDict, but got a dict"):
        step_mdp(step.to_dict())
    with pytest.raises(EntryError, match='under "next", but that is missing.*"observation"'):
        step_mdp(step["next"])
    with pytest.raises(EntryError, match="isn't a TensorDict"):
        step_mdp(TensorDict({"next": torch.ones(())}))
    with pytest.raises(DtypeError, match="next_tensordict must be"):
        step_mdp(step, False)
    with pytest.raises(ArgumentError, match="keep_other must be True or False"):
        step_mdp(step, keep_other="no")
    for keys in (3, None, {"done"}, [["done"]], ()):
        with pytest.raises(EntryError, match="A key is a string"):
            step_mdp(step, done_keys=keys)


def test_under_compile():
    torch.compiler.reset()
    step = make_step("agent")
    assert_same(torch.compile(step_mdp, backend="eager", fullgraph=True)(step), step_mdp(step))


def test_the_fast_constructor_gives_what_the_public_one_does():
    model, entries = TensorDict({}, [2], device="cpu", names=["env"]), {"x": torch.ones(2)}
    assert_same(tensordict_like(model, entries), model.empty().update(entries))
    for other in (TensorDict({}, [2]), TensorDict({}, [2, 1], device="cpu")):
        assert tensordict_like(model, entries, other) is None


def test_loads_no_numba():
    script = """
import sys, tensordict
from rlstore.returns import step_mdp
assert step_mdp(tensordict.TensorDict({"next": {"x": 1}}))["x"] == 1
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("target", "words"),
    [(TensorDict(batch_size=[3]), "batch size"), (TensorDict().lock_(), "locked")],
)
def test_a_next_tensordict_that_cannot_take_the_result(target, words):
    step = TensorDict(next={"observation": torch.zeros(2)}, batch_size=[2])
    with pytest.raises(rlstore.Error, match=words):
        rlstore.step_mdp(step, target)
