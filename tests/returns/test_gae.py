"""`GAE` on TensorDicts and Workspaces."""

import math

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule

import rlstore
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError, StateError
from rlstore.returns import GAE
from tests.returns.reference import assert_close, expected, random_steps

NAME = "generalized_advantage_estimate"
REWARD, DONE, TERMINATED = (("next", name) for name in ("reward", "done", "terminated"))


def as_data(steps, batch_dims, names=None):
    """Each observation is its value, for a network that is the identity."""
    following = {name: steps[name] for name in ("reward", "done", "terminated")}
    following["observation"] = steps["next_state_value"]
    entries = {"observation": steps["state_value"], "next": following}
    return TensorDict(entries, steps["reward"].shape[:batch_dims], names=names)


def rollout(*features):
    steps = random_steps(6, 6, *features)
    return as_data(steps, 2, ["time", None]), expected(NAME, steps, 0)


def critic(module=None, out_key="state_value"):
    return TensorDictModule(module or torch.nn.Identity(), ["observation"], [out_key])


def gae(**options):
    return GAE(**{"gamma": 0.9, "lmbda": 0.8, "value_network": critic(), **options})


def results_of(data):
    return data["advantage"], data["value_target"]


def test_adds_two_entries_and_changes_nothing_else():
    data, wanted = rollout(1)
    before = data.clone()
    assert gae()(data) is data
    assert_close(results_of(data), wanted)
    assert (data.exclude("advantage", "value_target") == before).all()


@pytest.mark.parametrize("average", [False, True])
def test_matches_torchrl(average):
    reference = pytest.importorskip("torchrl.objectives.value").GAE
    data = as_data(random_steps(4, 9, 1), 2, [None, "time"])
    options = {"value_network": critic(torch.nn.Linear(1, 1)), "average_gae": average}
    theirs = reference(gamma=0.9, lmbda=0.8, **options)(data.clone())
    assert_close(results_of(gae(**options)(data)), results_of(theirs))


@pytest.mark.parametrize(
    ("names", "time_dim", "dim"),
    [([None, "time"], None, 1), (["time", "env"], -2, 0), (None, 0, 0), (None, -1, 1)],
)
def test_finds_time(names, time_dim, dim):
    steps = random_steps(5, 5, 1)
    data = gae(time_dim=time_dim)(as_data(steps, 2, names))
    assert_close(results_of(data), expected(NAME, steps, dim))


def test_one_unnamed_dimension_is_time():
    steps = random_steps(5, 3, 1)
    assert_close(results_of(gae()(as_data(steps, 1))), expected(NAME, steps, 0))


@pytest.mark.parametrize(
    ("batch_dims", "names", "time_dim", "message"),
    [
        (2, None, None, "can't tell which dimension is time"),
        (1, ["env"], None, "can't tell which dimension is time"),
        (2, ["time", None], 1, "contradicts time_dim=1"),
        (2, None, 2, r"batch size \(5, 3\), from -2 to 1"),
        (0, None, None, "no time dimension"),
    ],
)
def test_never_guesses_time(batch_dims, names, time_dim, message):
    with pytest.raises(rlstore.Error, match=message):
        gae(time_dim=time_dim)(as_data(random_steps(5, 3, 1), batch_dims, names))


@pytest.mark.parametrize("squeezed", [[REWARD], [DONE], [REWARD, DONE, TERMINATED], []])
@pytest.mark.parametrize("flat_values", [False, True])
def test_the_last_dimension_of_one_is_optional(squeezed, flat_values):
    data, wanted = rollout(1)
    for key in squeezed:
        data[key] = data[key].squeeze(-1)
    gae(value_network=critic(lambda x: x.squeeze(-1) if flat_values else x))(data)
    assert_close(results_of(data), [x.reshape(data[REWARD].shape) for x in wanted])


def test_agents_share_their_environments_flags():
    steps = random_steps(6, 6, 6, 1)
    for name in ("done", "terminated"):
        steps[name] = steps[name][:, :, :1]
    data = as_data(steps, 2, ["time", None])
    data[DONE], data[TERMINATED] = data[DONE][..., 0], data[TERMINATED][..., 0, 0]
    assert_close(results_of(gae()(data)), expected(NAME, steps, 0))


@pytest.mark.parametrize("absent", [DONE, TERMINATED])
def test_two_flags_give_the_third(absent):
    data, wanted = rollout(1)
    data["next", "truncated"] = (data[DONE] & ~data[TERMINATED]).float()
    assert_close(results_of(gae()(data.exclude(absent))), wanted)


@pytest.mark.parametrize(
    "network",
    [critic(out_key="v"), lambda step: step["observation"], None],
    ids=["module", "function", "stored"],
)
def test_other_sources_of_values(network):
    data, wanted = rollout(1)
    for part in (data, data["next"]):
        part["state_value"] = part["observation"] + (network is not None)
    assert_close(results_of(gae(value_network=network)(data)), wanted)


def test_a_stored_value_is_not_taken_for_the_networks():
    data, _ = rollout(1)
    data["state_value"] = data["next", "state_value"] = torch.zeros(6, 6, 1)
    with pytest.raises(EntryError, match="value_network must return"):
        gae(value_network=lambda step: step)(data)


def test_a_bare_network_gets_a_hint():
    with pytest.raises(TypeError, match="Wrap a network of tensors"):
        gae(value_network=torch.nn.Linear(1, 1))(rollout(1)[0])


def test_gradients_only_on_request():
    data, _ = rollout(1)
    linear = torch.nn.Linear(1, 1)
    assert not gae(value_network=critic(linear))(data)["advantage"].requires_grad
    gae(value_network=critic(linear), differentiable=True)(data)["advantage"].sum().backward()
    assert linear.weight.grad.item() != 0


@pytest.mark.parametrize("average", [False, True])
def test_padding_is_left_out(average):
    data = as_data(random_steps(1, 6, 1, ends=0), 2, [None, "time"])
    wanted = results_of(gae(average_gae=average)(data[:, :4].clone()))
    data["step_mask"] = torch.arange(6).unsqueeze(0) < 4
    data["stream"] = data["step_mask"] * 7
    data[REWARD][:, 4:] = math.nan
    results = results_of(gae(average_gae=average)(data))
    assert_close([x[:, :4] for x in results], wanted)
    assert not any(x[:, 4:].any() for x in results)


def test_averaging_one_step_is_finite():
    assert gae(average_gae=True)(as_data(random_steps(1, 1), 1))["advantage"].item() == 0


def test_never_joins_two_streams():
    data, wanted = rollout(1)
    data["stream"] = torch.arange(6).expand(6, 6)
    assert_close(results_of(gae()(data)), wanted)
    with pytest.raises(ArgumentError, match='"stream" changes along time'):
        gae()(data.rename(None).reshape(-1))


def test_a_lazy_stack():
    data, wanted = rollout(1)
    stack = lazy_stack([step.clone() for step in data.rename(None)])
    assert_close(results_of(gae(time_dim=0)(stack)), wanted)


@pytest.mark.parametrize("nested", [False, True])
def test_a_batch_of_jagged_episodes(nested):
    rows = [random_steps(n, 1) for n in (3, 1, 5)]
    steps = {}
    for key in ("state_value", "next_state_value", "reward", "done", "terminated"):
        parts = [row[key].squeeze(-1) if key == "done" else row[key] for row in rows]
        steps[key] = rlstore.Ragged.from_list(parts)
        steps[key] = steps[key].nested() if nested else steps[key]
    data = as_data(steps, 1).set("stream", torch.arange(3))
    results = [x.unbind() if nested else x.rows() for x in results_of(gae()(data))]
    for row, *found in zip(rows, *results, strict=True):
        assert_close(found, expected(NAME, row, 0))
    with pytest.raises(ShapeError, match='ragged, but time is the batch dimension named "time"'):
        gae()(data.refine_names("time"))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda d: d.exclude("next"), EntryError, r'needs \("next", "reward"\)'),
        (lambda d: d.exclude(REWARD), EntryError, r'needs \("next", "reward"\).*"observation"'),
        (lambda d: d.exclude(DONE, TERMINATED), EntryError, r'needs \("next", "done"\)'),
        (lambda d: d.exclude(("next", "observation")), EntryError, r'\("next", "observation"\), b'),
        (lambda d: d.set(REWARD, torch.ones(6, 6, 2)), ShapeError, r'"state_value" \(6, 6, 1\)'),
        (lambda d: d.set(DONE, torch.ones(6, 6, 2)), ShapeError, r'"done"\) must have the reward'),
        (lambda d: d.set(DONE, torch.rand(6, 6)), ArgumentError, r'"done"\) must hold booleans'),
        (lambda d: d.set(REWARD, {"a": torch.ones(6, 6)}), DtypeError, "must be a tensor"),
        (lambda d: d.set("steps_to_next_obs", d[REWARD]), ArgumentError, "n-step"),
        (lambda d: d.lock_(), StateError, "locked"),
        (lambda d: d.to_dict(), DtypeError, "a Workspace or a TensorDict, but got a dict"),
    ],
)
def test_bad_data_is_refused_and_left_alone(spoil, error, message):
    data = spoil(rollout(1)[0])
    with pytest.raises(error, match=message):
        gae()(data)
    assert "advantage" not in data


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 1.1},
        {"lmbda": torch.tensor(-0.1)},
        {"value_network": "critic"},
        {"time_dim": "time"},
        {"average_gae": "yes"},
    ],
)
def test_bad_arguments_are_refused_at_construction(options):
    with pytest.raises(ArgumentError, match=f"{next(iter(options))} must be"):
        gae(**options)


def filled(data, times):
    workspace = rlstore.Workspace()
    for t in times:
        workspace[t] = data[t]
    return workspace


def test_a_workspace_twice_over():
    data, wanted = rollout(1)
    workspace = filled(data, range(6))
    earlier = gae(gamma=0.1)(workspace)["advantage"]
    before = earlier.clone()
    assert gae()(workspace) is workspace
    assert_close(results_of(workspace), wanted)
    assert torch.equal(earlier, before)


def test_a_workspace_that_grew_since_the_last_call():
    data, wanted = rollout(1)
    workspace = gae()(filled(data, range(3)))
    for t in range(3, 6):
        workspace[t] = data[t]
    assert_close(results_of(gae()(workspace)), wanted)


def test_a_workspace_with_ragged_observations():
    data, wanted = rollout(1)
    for part in (data, data["next"]):
        values = part["observation"].reshape(-1, 1)
        rows = [value.expand(1 + i % 3, 1) for i, value in enumerate(values)]
        part["observation"] = rlstore.Ragged.from_list(rows, (6, 6))
    workspace = filled(data, range(6))
    gae(value_network=critic(rlstore.ragged.segment_mean))(workspace)
    assert_close(results_of(workspace), wanted)


def test_a_workspace_with_a_skipped_step():
    data, _ = rollout(1)
    workspace = filled(data.exclude(REWARD), range(6))
    for t in (0, 1, 3, 4, 5):
        workspace.set(REWARD, t, data[REWARD][t])
    with pytest.raises(rlstore.Error, match=r'"reward"\).*\b2\b'):
        gae()(workspace)


def test_a_workspace_takes_both_results_or_neither():
    workspace = filled(rollout(1)[0], range(6))
    workspace["value_target"] = torch.zeros(6, 6, 1, dtype=torch.int64)
    with pytest.raises(DtypeError, match='"value_target"'):
        gae()(workspace)
    assert "advantage" not in workspace


def test_a_lazy_stack_of_unequal_episodes_is_refused():
    episodes = [TensorDict(a=torch.zeros(n), batch_size=[n]) for n in (2, 3)]
    with pytest.raises(rlstore.errors.ShapeError, match="each episode"):
        rlstore.GAE(gamma=0.9, lmbda=0.9, value_network=None)(TensorDict.lazy_stack(episodes))
