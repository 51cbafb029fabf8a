"""What every loss promises, whatever its equations."""

import copy
import io

import pytest
import torch
from tensordict import lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

import rlstore
from rlstore.ragged import Ragged, segment_sum
from tests.losses.support import (
    ALL,
    OBS,
    OFF_POLICY,
    ON_POLICY,
    build,
    gradients,
    networks,
    outcome,
    silence,
    steps,
    terms_of,
)

OWNERS = {
    "loss": "value_network",
    "loss_actor": "actor_network",
    "loss_actor_bc": "actor_network",
    "loss_objective": "actor_network",
    "loss_entropy": "actor_network",
    "loss_qvalue": "qvalue_network",
    "loss_cql": "qvalue_network",
    "loss_value": "value_network",
    "loss_critic": "critic_network",
    "loss_alpha": "log_alpha",
    "loss_alpha_prime": "log_alpha_prime",
}


@pytest.mark.parametrize("name", ALL)
def test_each_term_trains_only_its_own_network(name):
    options = {"with_lagrange": True} if name == "cql" else {}
    loss = build(name, **options)
    trained = {key: p for key, p in loss.named_parameters() if p.requires_grad}
    assert not any(key.startswith("target_") for key in trained)
    covered = set()
    for key, term in terms_of(loss(steps(name))).items():
        found = gradients(term, list(trained.values()))
        reached = {k for k, gradient in zip(trained, found, strict=True) if gradient.any()}
        owner = "critic_network" if (name, key) == ("reinforce", "loss_value") else OWNERS[key]
        assert {k.split(".")[0] for k in reached} == {owner}
        covered |= reached
    assert covered == set(trained)
    assert all(p is dict(loss.named_parameters())[key] for key, p in trained.items())


@pytest.mark.parametrize("name", ALL)
def test_the_state_dict_restores_everything(name):
    saved, other, data = build(name), build(name), steps(name)
    if hasattr(saved, "log_alpha"):
        saved.log_alpha.data.fill_(-0.7)
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert_close(outcome(other, data), outcome(saved, data), rtol=0, atol=0)
    assert_close(outcome(copy.deepcopy(saved), data), outcome(saved, data), rtol=0, atol=0)


@pytest.mark.parametrize("name", ALL)
def test_only_the_error_is_written(name):
    data = steps(name, 4, 3)
    before = data.clone()
    build(name)(data)
    if name in OFF_POLICY:
        error = data.pop("td_error")
        assert error.shape == (4, 3) and error.min() > 0 and not error.requires_grad
    assert set(data.keys(True, True)) == set(before.keys(True, True))
    assert (data == before).all()


@pytest.mark.parametrize("name", ALL)
def test_the_last_dimension_of_one_is_optional(name):
    loss, data = build(name), steps(name)
    bare = data.apply(lambda x: x.squeeze(-1))
    assert bare["next", "reward"].shape == (12,)
    assert_close(outcome(loss, bare), outcome(loss, data))


@pytest.mark.parametrize("name", ALL)
def test_any_batch_shape_and_lazy_stacks_give_the_same(name, monkeypatch):
    loss, data = build(name), steps(name, 4, 3)
    silence(monkeypatch)
    flat = outcome(loss, data.reshape(12))
    for names in ([None, None], ["time", None], [None, "time"]):
        assert_close(outcome(loss, data.clone().refine_names(*names)), flat)
    assert_close(outcome(loss, lazy_stack([row.clone() for row in data])), flat)
    assert_close(outcome(loss, data[0, 0].clone()), outcome(loss, data[0, :1].clone()))


@pytest.mark.parametrize("name", ALL)
def test_padded_steps_count_for_nothing(name, monkeypatch):
    options = {"normalize_advantage": True, "clip_value": 0.3} if name == "ppo" else {}
    loss, data = build(name, **options), steps(name, 4, 3)
    silence(monkeypatch)
    mask = torch.arange(3) < torch.tensor([[3], [1], [2], [3]])
    real = data[mask].clone()
    wanted = outcome(loss, real)
    data["step_mask"] = mask
    for key in (("next", "reward"), "advantage", "value_target", "action_log_prob", "state_value"):
        if key in data:
            data[key][~mask] = torch.nan
    data["action"][~mask] = torch.nan if data["action"].is_floating_point() else -7
    data["observation"][~mask] = data["next", "observation"][~mask] = torch.nan
    assert_close(outcome(loss, data), wanted)
    if name in OFF_POLICY:
        assert_close(data["td_error"][mask], real["td_error"])
        assert not data["td_error"][~mask].any()

    data["step_mask"] = torch.zeros_like(mask)
    terms, found = outcome(loss, data)
    assert not any(x.any() for x in (*terms.values(), *found))


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_weight_of_two_is_a_step_taken_twice(name, monkeypatch):
    loss, data = build(name), steps(name, 3)
    silence(monkeypatch)
    twice = data[torch.tensor([0, 1, 1])]
    data["priority_weight"] = torch.tensor([0.5, 1, 0])
    assert_close(outcome(loss, data), outcome(loss, twice))
    assert data["td_error"][2] > 0


@pytest.mark.parametrize("name", OFF_POLICY)
def test_n_steps_discount_by_a_power_of_gamma(name):
    loss, data = build(name, gamma=0.5), steps(name)
    three = outcome(loss, data.clone().set("steps_to_next_obs", torch.full((12, 1), 3)))
    loss.gamma = 0.125
    assert_close(three, outcome(loss, data))


@pytest.mark.parametrize("name", OFF_POLICY)
def test_only_termination_stops_bootstrapping(name):
    loss, data = build(name), steps(name)
    wanted = outcome(loss, data)
    only = data.exclude(("next", "done"), ("next", "truncated"))
    assert_close(outcome(loss, only), wanted)

    data["next", "truncated"] &= ~data["next", "terminated"]
    assert_close(outcome(loss, data.exclude(("next", "terminated"))), wanted)
    only["next", "terminated"] = data["next", "done"]
    assert_close(
        outcome(loss, data.exclude(("next", "terminated"), ("next", "truncated"))),
        outcome(loss, only),
    )


@pytest.mark.parametrize("name", OFF_POLICY[1:])
def test_without_the_actor_the_critics_terms_are_the_same(name):
    loss, data = build(name), steps(name)
    whole = outcome(loss, data)[0]
    torch.manual_seed(0)
    critics = terms_of(loss(data, actor=False))
    assert set(critics) == {k for k in whole if "actor" not in k and k != "loss_alpha"}
    assert_close(critics, {key: whole[key] for key in critics})


@pytest.mark.parametrize("name", ALL)
def test_unreduced_terms_average_to_the_reduced(name):
    loss, data = build(name), steps(name, 4, 3)
    means = outcome(loss, data)[0]
    loss.reduction = "none"
    each = outcome(loss, data)[0]
    assert all(term.shape[-2:] == (4, 3) for term in each.values())
    assert_close({key: term.mean() for key, term in each.items()}, means)


class Pool(torch.nn.Module):
    def forward(self, x):
        return segment_sum(x) if x.is_nested or isinstance(x, Ragged) else x


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize("name", ALL)
def test_ragged_observations_reach_the_networks(name, shape):
    loss, dense = build(name, networks(name, pool=Pool())), steps(name, *shape)
    ragged = dense.clone()
    for key in ("observation", ("next", "observation")):
        rows = Ragged.from_list([torch.randn(n, OBS) for n in (3, 0, 1, 4, 2, 2)], shape)
        dense[key], ragged[key] = segment_sum(rows), rows.nested() if len(shape) == 1 else rows
    assert_close(outcome(loss, ragged), outcome(loss, dense))


@pytest.mark.parametrize("name", ALL)
def test_calling_modules_directly_equals_calling_them_on_a_tensordict(name):
    nets, data, calls = networks(name), steps(name), []
    loss = build(name, nets)
    direct = outcome(loss, data)
    for module in loss.modules():
        if hasattr(module, "in_keys"):
            module.register_forward_hook(lambda *_: calls.append(1))
    assert_close(outcome(loss, data), direct, rtol=0, atol=0)
    assert len(calls) >= len(nets)


@pytest.mark.parametrize("name", ALL)
def test_double_precision_networks_take_single_precision_rewards(name):
    loss, data = build(name).double(), steps(name)
    for key in ("observation", ("next", "observation"), "action"):
        data[key] = data[key].double() if data[key].is_floating_point() else data[key]
    terms, _ = outcome(loss, data)
    assert {term.dtype for term in terms.values()} == {torch.float64}


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_error_updates_a_prioritized_buffer(name):
    rb = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(12),
        sampler=rlstore.PrioritizedSampler(alpha=1, beta=1, eps=0),
    )
    rb.extend(steps(name))
    batch = rb.sample(400)
    build(name)(batch)
    rb.update_tensordict_priority(batch)
    sample = rb.sample(20)
    error = torch.zeros(12)
    for index, each in zip(batch["index"], batch["td_error"], strict=True):
        error[index] = each
    assert_close(sample["priority_weight"], error.min() / error[sample["index"]])


@pytest.mark.parametrize("name", ON_POLICY)
def test_given_gamma_advantages_are_estimated(name):
    loss = build(name, gamma=0.9, lmbda=0.8)
    data = steps(name, 5, 2).exclude("advantage", "value_target").refine_names("time", None)
    got = outcome(loss, data)
    assert "advantage" not in data
    rlstore.GAE(gamma=0.9, lmbda=0.8, value_network=loss.critic_network)(data)
    assert_close(got, outcome(loss, data))


def test_a_network_that_writes_under_next_leaves_the_batch_alone():
    extra = TensorDictModule(torch.nn.Identity(), ["observation"], [("next", "hidden")])
    data = steps("dqn")
    build("dqn", [TensorDictSequential(extra, *networks("dqn"))])(data)
    assert ("next", "hidden") not in data


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALL)
def test_on_cuda(name, monkeypatch):
    loss, data = build(name), steps(name)
    silence(monkeypatch)
    wanted = outcome(loss, data)
    got = outcome(loss.cuda(), data.cuda())
    assert_close(got, wanted, check_device=False, rtol=1e-3, atol=1e-4)


def test_a_target_keeps_a_discount_near_one_in_half_precision():
    layer = torch.nn.Linear(OBS, 2).bfloat16()
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.constant_(layer.bias, 100)
    network = TensorDictModule(layer, ["observation"], ["action_value"])
    data = steps("dqn").apply(lambda x: x.bfloat16() if x.is_floating_point() else x * False)
    data["next", "reward"].zero_()
    rlstore.losses.DQNLoss(network, gamma=0.999)(data)["loss"].backward()
    assert_close(data["td_error"], torch.full((12,), 0.1), atol=1e-4, rtol=0)
