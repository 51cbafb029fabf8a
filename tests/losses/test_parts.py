"""Target updates, ensembles and TanhNormal."""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, set_interaction_type
from torch import nn
from torch.distributions import (
    AffineTransform,
    Independent,
    Normal,
    TanhTransform,
    TransformedDistribution,
)
from torch.testing import assert_close

from rlstore import errors
from rlstore.losses import DQNLoss, HardUpdate, SoftUpdate, TanhNormal
from tests.losses.support import OBS, OFF_POLICY, build, critic, policy, steps


def pairs(loss):
    state = loss.state_dict()
    return [(state[k], state[k.removeprefix("target_")]) for k in state if k.startswith("target_")]


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_soft_update_moves_every_target(name):
    loss = build(name)
    update = SoftUpdate(loss, tau=0.25)
    loss.double()  # the update must follow a conversion
    wanted = [(0.75 * target + 0.25 * source, source.clone()) for target, source in pairs(loss)]
    update.step()
    assert wanted
    assert_close(pairs(loss), wanted)


def test_tied_weights_move_once_and_buffers_are_copied():
    layers = nn.Sequential(nn.Linear(OBS, OBS), nn.BatchNorm1d(OBS), nn.Linear(OBS, OBS))
    layers[2].weight = layers[0].weight
    layers.register_buffer("limit", torch.tensor(math.inf))
    loss = DQNLoss(TensorDictModule(layers, ["observation"], ["action_value"]))
    target, start = loss.target_value_network.module, layers[0].weight.detach().clone()
    layers(torch.randn(4, OBS))
    layers[0].weight.data += 1
    SoftUpdate(loss, eps=0.5).step()
    assert_close(target[2].weight, start + 0.5)
    assert_close(dict(target.named_buffers()), dict(layers.named_buffers()))


def test_a_hard_update_copies_at_its_interval_also_after_loading():
    loss = build("td3")
    first = HardUpdate(loss, value_network_update_interval=3)
    first.step()
    update = HardUpdate(loss, value_network_update_interval=3)
    update.load_state_dict(first.state_dict())
    copied = []
    for _ in range(5):
        for target, _ in pairs(loss):
            target += 1
        update.step()
        copied.append(all(torch.equal(*pair) for pair in pairs(loss)))
    assert copied == [False, True, False, False, True]


def test_an_ensemble_starts_with_the_given_network_and_its_members_differ():
    given = critic()
    given.module.gain = nn.Parameter(torch.arange(20.0))  # no reset_parameters covers this
    given.module.layers[0].requires_grad_(False)
    first, second = build("sac", [policy(), given]).qvalue_network
    assert first is given
    assert not torch.equal(first.module.layers[2].weight, second.module.layers[2].weight)
    assert torch.equal(first.module.layers[0].weight, second.module.layers[0].weight)
    assert not torch.equal(first.module.gain, second.module.gain)
    assert torch.equal(first.module.gain, second.module.gain.sort().values)


def test_a_layer_shared_with_the_actor_stays_shared_and_unchanged():
    actor, given = policy(), critic()
    encoder = actor[0].module.pool = given.module.pool = nn.Linear(OBS, OBS)
    weight = encoder.weight.detach().clone()
    loss = build("sac", [actor, given])
    assert all(member.module.pool is encoder for member in loss.qvalue_network)
    assert loss.target_qvalue_network[0].module.pool is not encoder
    assert torch.equal(encoder.weight, weight)
    loss(steps("sac"))["loss_actor"].backward()
    assert encoder.weight.grad.any() and given.module.layers[0].weight.grad is None


def test_a_list_of_critics_is_used_as_it_is():
    given = [critic() for _ in range(3)]
    assert list(build("redq", [policy(), given]).qvalue_network) == given


def test_critics_keep_their_parameters_when_one_raises():
    loss = build("sac")
    before = list(loss.parameters())

    def fail(module, inputs):
        if inputs[1].requires_grad:
            raise ZeroDivisionError

    loss.qvalue_network[1].module.register_forward_pre_hook(fail)
    with pytest.raises(ZeroDivisionError):
        loss(data := steps("sac"))
    assert all(a is b for a, b in zip(before, loss.parameters(), strict=True))
    assert "td_error" not in data


@pytest.mark.parametrize("bounds", [(-1, 1), (-2.0, 0.5), (np.array([0, -3]), np.array([1, 3]))])
def test_tanh_normal_is_torchs_transformed_normal(bounds):
    loc, scale = (torch.rand(2, 6, 2, dtype=torch.float64) + 0.1).requires_grad_()
    low, high = (torch.as_tensor(x, dtype=torch.float64) for x in bounds)
    stretch = AffineTransform((high + low) / 2, (high - low) / 2)
    slow = Independent(TransformedDistribution(Normal(loc, scale), [TanhTransform(), stretch]), 1)
    fast = TanhNormal(loc, scale, *bounds)
    action, log_prob = fast.rsample_and_log_prob((5,))
    assert action.shape == (5, 6, 2) and fast.support.check(action).all()
    stored = action.detach()
    for got, wanted in (
        (log_prob, slow.log_prob(action)),
        (fast.log_prob(stored), slow.log_prob(stored)),
        (fast.log_prob(action), slow.log_prob(action)),
    ):
        assert_close(got, wanted)
        weights = torch.randn_like(got)
        found = [torch.autograd.grad(x, (loc, scale), weights, True) for x in (got, wanted)]
        assert_close(*found)


def test_tanh_normal_draws_from_its_density():
    normal = TanhNormal(torch.tensor([0.4]), 0.8, -1, 3)
    grid = torch.linspace(-1, 1.5, 2001).unsqueeze(1)
    mass = torch.trapezoid(normal.log_prob(grid).exp(), grid[:, 0])
    assert (normal.sample((40_000,)) < 1.5).float().mean() == pytest.approx(mass.item(), abs=0.01)


def test_tanh_normal_is_finite_where_tanh_saturates():
    loc = torch.tensor([[-300.0], [300.0]], requires_grad=True)
    normal = TanhNormal(loc, 1.0, 0.1, 0.7)
    action, log_prob = normal.rsample_and_log_prob()
    assert normal.support.check(action).all()
    total = log_prob + normal.log_prob(action.detach())
    total.sum().backward()
    assert total.isfinite().all() and loc.grad.isfinite().all()


def test_tanh_normal_in_a_probabilistic_module():
    actor, data = policy(), TensorDict(observation=torch.randn(4, OBS), batch_size=[4])
    assert_close(actor(data)["action"], data["loc"].tanh())
    with set_interaction_type(InteractionType.RANDOM):
        actor(data)
    assert_close(data["action_log_prob"], actor.get_dist(data).log_prob(data["action"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: TanhNormal(x, -x.exp()), "positive scale"),
        (lambda x: TanhNormal(x, x * math.nan), "positive scale"),
        (lambda x: TanhNormal(x * math.nan, 1.0), "finite loc"),
        (lambda x: TanhNormal(x * math.inf, 1.0), "finite loc"),
        (lambda x: TanhNormal(x[:, :1], x.exp()), "scale has shape"),
        (lambda x: TanhNormal(x.long(), 1.0), "floating tensor"),
        (lambda x: TanhNormal(x, 1.0, 1, -1), "low < high"),
        (lambda x: TanhNormal(x, 1.0, [0, 0], [1, math.inf]), "must be finite"),
        (lambda x: TanhNormal(x, 1.0, [0, 0, 0], 1), "low has shape"),
        (lambda x: TanhNormal(x, 1.0).log_prob(x * 0 + 2), "within the bounds"),
        (lambda x: TanhNormal(x, 1.0).log_prob(x * math.nan), "within the bounds"),
        (lambda x: TanhNormal(x, 1.0).log_prob(x[:, :1]), "must end in the shape"),
    ],
)
def test_tanh_normal_refuses(call, message):
    with pytest.raises(errors.Error, match=message):
        call(torch.randn(3, 2))
