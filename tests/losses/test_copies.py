"""A target or a further critic is a true copy, or is refused. A target moves only at `step()`."""

import copy
import threading
import types
import warnings
import weakref
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from rlstore import errors
from rlstore.losses import DQNLoss, HardUpdate, SoftUpdate
from tests.losses.support import OBS, OFF_POLICY, build, critic, networks, policy, silence, steps

GLOBAL = nn.Linear(OBS, OBS)
SETTINGS = types.SimpleNamespace(scale=2.0, unused=GLOBAL)


class Calls(nn.Module):
    """Runs what `make(self)` returns, which is no submodule."""

    def __init__(self, make):
        super().__init__()
        self.net, self.scale = nn.Linear(OBS, OBS), 2.0
        vars(self)["call"] = make(self)

    def method(self, x):
        return self.net(x)

    def forward(self, x):
        return self.call(x)


class UsesGlobal(nn.Module):
    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        with torch.no_grad():
            return GLOBAL(x)


class Trainer:
    def __init__(self, net):
        self.net, self.scale = net, 3.0

    def __call__(self, x):
        return self.net(x)


def linear():
    return nn.Linear(OBS, OBS)


def changed(change):
    def make():
        layer = linear()
        with warnings.catch_warnings(action="ignore"):
            change(layer)
        return layer

    return make


def tied():
    layers = nn.Sequential(linear(), nn.Tanh(), linear())
    layers[2].weight = layers[0].weight
    return layers


def closing_over(value, function):
    return lambda x: function(value, x)


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Sequential(linear(), nn.Tanh()))


def after_a_pass():
    layer = linear()
    layer.latest = layer(torch.ones(OBS))
    return layer


def with_detached_row():
    layer = linear()
    layer.row = layer.weight.detach()[1]
    layer.register_forward_hook(lambda module, _, y: y * module.row)
    return layer


def with_optimizer():
    layer = linear()
    layer.optimizer = torch.optim.SGD([*layer.parameters(), *GLOBAL.parameters()])
    return layer


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


compiled = partial(torch.compile, backend="eager")
COPIED = {
    "a lambda over self": lambda: Calls(lambda m: lambda x: m.net(x / 255)),
    "a lambda over a layer": lambda: Calls(lambda m: closing_over(m.net, lambda n, x: n(x))),
    "a lambda over a weight": lambda: Calls(
        lambda m: closing_over(m.net.weight, lambda w, x: x @ w)
    ),
    "a lambda over a weight's data": lambda: Calls(
        lambda m: closing_over(m.net.weight.data.T, lambda w, x: m.net(x) + x @ w)
    ),
    "a detached row of a weight": with_detached_row,
    "a default argument": lambda: Calls(lambda m: lambda x, net=m.net: net(x)),
    "a keyword default": lambda: Calls(lambda m: lambda x, *, net=m.net: net(x)),
    "a comprehension": lambda: Calls(lambda m: lambda x: sum([m.net(x) for _ in range(2)])),
    "a closure over a list": lambda: Calls(lambda m: closing_over([m.net], lambda n, x: n[0](x))),
    "a partial": lambda: Calls(lambda m: partial(Calls.method, m)),
    "a partial of a lambda": lambda: Calls(lambda m: partial(lambda k, x: k * m.net(x), 2)),
    "a bound method": lambda: Calls(lambda m: m.method),
    "a callable object": lambda: Calls(lambda m: Trainer(m.net)),
    "a hook over its layer": changed(
        lambda n: n.register_forward_hook(lambda _, __, y: y * n.bias)
    ),
    "a replaced forward": changed(lambda n: setattr(n, "forward", lambda x: x @ n.weight)),
    "tied weights": tied,
    "weight norm": changed(parametrizations.weight_norm),
    "the old weight norm": changed(nn.utils.weight_norm),
    "an orthogonal weight": changed(parametrizations.orthogonal),
    "pruning": changed(lambda n: prune.l1_unstructured(n, "weight", 0.3)),
    "a recurrent layer": lambda: Recurrent(OBS, OBS),
    "a normed recurrent layer": lambda: parametrizations.weight_norm(
        Recurrent(OBS, OBS), "weight_ih_l0"
    ),
    "a compiled module": lambda: compiled(Calls(lambda m: m.method)),
    "a module compiled in place": changed(lambda n: n.compile(backend="eager")),
    "a compiled method": lambda: Calls(lambda m: compiled(m.method)),
    "a scripted module": scripted,
    "a kept activation": after_a_pass,
    "its optimizer": with_optimizer,
    "a number of another object": lambda: Calls(lambda m: lambda x: m.net(x) * SETTINGS.scale),
}
REFUSED = {
    "a lambda": lambda: Calls(lambda m: closing_over(linear(), lambda n, x: n(x))),
    "a tensor": lambda: Calls(lambda m: partial(torch.mul, torch.ones(OBS, requires_grad=True))),
    "a partial": lambda: Calls(lambda m: partial(Calls.method, Calls(id))),
    "a bound method": lambda: Calls(lambda m: linear().forward),
    "a callable object": lambda: Calls(lambda m: Trainer(linear())),
    "a hook": changed(lambda n: n.register_forward_hook(lambda _, __, y: GLOBAL(y))),
    "a global": UsesGlobal,
    "a global's attribute": lambda: Calls(lambda m: lambda x: SETTINGS.unused(x)),
    "its own layer as a global": lambda: nn.Sequential(GLOBAL, UsesGlobal()),
    "its own layer in a trainer": lambda: Calls(
        lambda m: closing_over(Trainer(m.net), lambda t, x: t.net(x))
    ),
    "a weak reference": lambda: Calls(
        lambda m: closing_over(weakref.ref(m.net), lambda ref, x: ref()(x))
    ),
    "a view of its own weight": lambda: Calls(
        lambda m: closing_over(m.net.weight.T, lambda w, x: x @ w)
    ),
    "a view of another's weight": lambda: Calls(
        lambda m: closing_over(linear().weight.T, lambda w, x: x @ w)
    ),
    "a plain list": changed(lambda n: setattr(n, "layers", [linear()])),
    "statistics": lambda: Calls(lambda m: nn.BatchNorm1d(OBS, affine=False).forward),
}


def shake(network):
    for parameter in network.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)


def rated(network, data):
    return network(data.copy())[network.out_keys[0]].detach()


def as_q(layer):
    return TensorDictModule(layer, ["observation"], ["action_value"])


@pytest.mark.parametrize("kind", COPIED)
def test_a_target_stays_until_its_update_and_then_follows(kind):
    network, data = as_q(COPIED[kind]()), steps("dqn")
    loss = DQNLoss(network)
    update, before = SoftUpdate(loss, tau=1), rated(network, data)
    shake(network)
    loss(data)["loss"].backward()
    assert not torch.allclose(rated(network, data), before)
    assert_close(rated(loss.target_value_network, data), before)
    update.step()
    assert_close(rated(loss.target_value_network, data), rated(network, data))


@pytest.mark.parametrize("kind", [kind for kind in COPIED if "compiled" not in kind])
def test_a_further_critic_has_new_weights_and_trains_only_those(kind):
    loss, data = build("sac", [policy(), critic(COPIED[kind]())]), steps("sac")
    first, second = (q.module.pool for q in loss.qvalue_network)
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        assert theirs.requires_grad and not torch.equal(ours, theirs)
    second(data["observation"]).square().sum().backward()
    assert all(p.grad is None for p in first.parameters())
    assert any(p.grad is not None for p in second.parameters())


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("name", OFF_POLICY)
def test_weights_outside_the_submodules_are_refused(name, kind):
    nets = networks(name)
    nets[name != "dqn"].module.pool = REFUSED[kind]()
    with pytest.raises(errors.ArgumentError, match=r"value_network can't be copied.*self\.net"):
        build(name, nets)


def test_a_lambda_is_refused_only_where_it_is_copied_and_the_advice_works():
    net, data = linear(), steps("dqn")
    with pytest.raises(errors.ArgumentError, match=r"self\.net = net"):
        DQNLoss(as_q(lambda o: net(o / 255)))
    DQNLoss(as_q(lambda o: net(o / 255)), delay_value=False)(data)
    with pytest.raises(errors.ArgumentError, match="qvalue_network"):
        build("sac", [policy(), critic(UsesGlobal())], delay_qvalue=False)
    actor, q = networks("td3")
    actor.module.pool = UsesGlobal()
    with pytest.raises(errors.ArgumentError, match="actor_network"):
        build("td3", [actor, q])

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x / 255)

    loss = DQNLoss(as_q(Scaled()))
    shake(net)
    HardUpdate(loss, value_network_update_interval=1).step()
    assert_close(rated(loss.target_value_network, data), net(data["observation"] / 255))


def test_functions_in_a_tensordict_module_are_rebound_and_frozen_layers_are_shared():
    frozen, head, data = linear().requires_grad_(False), linear(), steps("dqn")
    network = TensorDictSequential(
        TensorDictModule(lambda o: frozen(o), ["observation"], ["a"]),
        TensorDictModule(head, ["a"], ["b"]),
        TensorDictModule(lambda b: b * head.bias, ["b"], ["action_value"]),
    )
    network[1].compile(backend="eager")
    loss = DQNLoss(network)
    shake(frozen)
    before = network(data.copy())["action_value"].detach()
    shake(head)
    assert_close(loss.target_value_network(data.copy())["action_value"], before)


def test_a_hook_that_only_records_goes_on_recording():
    layer, seen = linear(), []
    layer.register_forward_hook(lambda _, __, y: seen.append(y))
    layer(torch.ones(OBS))
    DQNLoss(as_q(layer))(steps("dqn"))
    assert len(seen) == 3


def test_cached_parametrizations_dont_serve_the_target_the_original():
    loss, data = DQNLoss(as_q(parametrizations.weight_norm(linear()))), steps("dqn")
    shake(loss.value_network)
    wanted = loss(data)["loss"]
    with parametrize.cached():
        assert_close(loss(data)["loss"], wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (changed(lambda n: setattr(n, "lock", threading.Lock())), "Keep locks"),
        (changed(lambda n: setattr(n, "turned", n.weight.T)), "views of parameters"),
        (lambda: nn.LazyBatchNorm1d(affine=False), "Call it once first"),
        (lambda: nn.BatchNorm1d(OBS, track_running_stats=False), "track_running_stats=True"),
    ],
)
def test_what_else_cant_be_a_target(make, message):
    with pytest.raises(errors.ArgumentError, match=message):
        DQNLoss(as_q(make()))


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(OBS))
        self.register_buffer("calls", torch.zeros(()))


class Centred(nn.Module):
    """Updates a child's statistics while training, and its count in any mode."""

    def __init__(self):
        super().__init__()
        self.seen = Mean()

    def forward(self, x):
        self.seen.calls += 1
        if self.training:
            self.seen.mean = self.seen.mean.lerp(x.mean(0), 0.5)
        return x - self.seen.mean


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(OBS),
    "a normaliser": Centred,
    "spectral norm": changed(parametrizations.spectral_norm),
    "the old spectral norm": changed(nn.utils.spectral_norm),
}
OPTIONS = {
    "dqn": [{"double_dqn": True}, {"delay_value": False}],
    "td3": [{"delay_actor": False, "delay_qvalue": False}],
    "cql": [{"max_q_backup": True}],
}
VARIANTS = [(name, each) for name in OFF_POLICY for each in [{}, *OPTIONS.get(name, [])]]


@pytest.mark.parametrize("kind", STATEFUL)
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_call_moves_no_target_and_no_step_sees_another(name, options, kind, monkeypatch):
    nets = networks(name)
    for net in nets:
        (net[0] if hasattr(net, "get_dist") else net).module.pool = STATEFUL[kind]()
    loss, data = build(name, nets, **options).train(), steps(name)
    silence(monkeypatch)
    targets = []
    close = type(loss)._close
    monkeypatch.setattr(type(loss), "_close", lambda *a: targets.append(a[4]) or close(*a))
    state, modes = copy.deepcopy(loss.state_dict()), [m.training for m in loss.modules()]
    for _ in range(2):
        loss.load_state_dict(state)
        torch.manual_seed(0)
        loss(data)
        after = loss.state_dict()
        moved = {key for key in state if not torch.equal(state[key], after[key])}
        assert moved and not any(key.startswith("target_") for key in moved)
        data["next", "observation"][6:] += 5
    assert_close(targets[0][:6], targets[1][:6])
    assert [m.training for m in loss.modules()] == modes


def test_dropout_and_noise_follow_the_mode_of_the_loss_and_statistics_never_do():
    noisy = linear()
    noisy.register_buffer("weight_epsilon", torch.randn(OBS, OBS))
    loss = DQNLoss(as_q(nn.Sequential(nn.Dropout(), noisy, nn.BatchNorm1d(OBS))))
    target = loss.target_value_network.module
    assert [layer.training for layer in target] == [True, True, False]
    assert not any(module.training for module in loss.eval().modules())
    assert all(module.training for module in loss.train().value_network.modules())
    assert [layer.training for layer in target] == [True, True, False]


@pytest.mark.parametrize("name", ["u", "obs_bias", "running_weight"])
def test_a_buffer_of_any_other_name_is_taken_for_a_statistic(name):
    layer = linear()
    layer.register_buffer(name, torch.zeros(OBS))
    assert not DQNLoss(as_q(layer)).target_value_network.module.training


def test_modes_and_buffers_come_back_when_a_network_raises():
    loss = DQNLoss(as_q(nn.BatchNorm1d(OBS)), delay_value=False)
    buffers, data = list(loss.buffers()), steps("dqn").set(("next", "observation"), torch.ones(12))
    with pytest.raises(ValueError, match="2D or 3D"):
        loss(data)
    assert all(module.training for module in loss.modules())
    assert all(a is b for a, b in zip(buffers, loss.buffers(), strict=True))


class Annealed(nn.Linear):
    scale = 1.0

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def test_an_update_follows_replaced_layers_and_all_of_the_state():
    layers = nn.Sequential(linear(), Annealed(OBS, OBS))
    layers.register_buffer("table", torch.zeros(0))
    layers.order = nn.Parameter(torch.arange(3), requires_grad=False)
    loss = DQNLoss(as_q(layers))
    update, target = SoftUpdate(compiled(loss), tau=0.5), loss.target_value_network.module
    old, new = layers[0], linear()
    layers[0], layers[1].scale, layers.table = compiled(new), 0.1, torch.ones(2)
    layers.order += 1
    update.step()
    assert_close(target[0].weight, (old.weight + new.weight) / 2)
    assert (target[1].scale, target.table.tolist(), target.order.tolist()) == (
        0.1,
        [1, 1],
        [1, 2, 3],
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.append(linear()),
        lambda layers: layers.__setitem__(0, nn.Linear(OBS, 1)),
        lambda layers: layers.__delitem__(1),
        lambda layers: setattr(layers[0].bias, "data", torch.zeros(1)),
        lambda layers: prune.l1_unstructured(layers[0], "weight", 0.5),
    ],
)
def test_an_update_refuses_a_network_that_was_rebuilt(change):
    layers = nn.Sequential(linear(), linear())
    loss = DQNLoss(as_q(layers))
    update = HardUpdate(loss, value_network_update_interval=1)
    before = copy.deepcopy(loss.target_value_network.state_dict())
    shake(layers)
    change(layers)
    with pytest.raises(errors.StateError, match="build a new loss"):
        update.step()
    assert_close(loss.target_value_network.state_dict(), before)
