"""Convolutional, normalised, recurrent and shared networks, through every loss and `GAE`."""

import copy
import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

import rlstore
from rlstore import Ragged, errors, losses
from rlstore.ragged import segment_sum
from tests.losses.support import (
    ACT,
    ALL,
    OBS,
    OFF_POLICY,
    ON_POLICY,
    build,
    networks,
    observing,
    outcome,
    silence,
    steps,
)
from tests.losses.test_compile import check as check_compiled

pytestmark = pytest.mark.filterwarnings("error:A network")
SMALL = {"redq": {"num_qvalue_nets": 2}, "cql": {"num_random": 2}}


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def convolution(*more):
    return nn.Sequential(nn.Conv2d(1, 2, 3), *more, nn.Flatten(), nn.Linear(18, OBS))


# Networks that rate each step alone, with the shape of their observation.
STEPWISE = {
    "conv2d": (convolution, (1, 5, 5)),
    "conv2d and norms": (lambda: convolution(nn.BatchNorm2d(2), nn.GroupNorm(1, 2)), (1, 5, 5)),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(2, OBS, 3), nn.Flatten()), (2, 3)),
    "batch norm": (lambda: nn.BatchNorm1d(OBS), (OBS,)),
    "group norm": (lambda: nn.GroupNorm(1, OBS), (OBS,)),
    "layer norm": (lambda: nn.LayerNorm(OBS), (OBS,)),
    "view": (lambda: Calls(lambda x: x.reshape(-1, OBS)), (OBS,)),
    "a cell": (lambda: nn.GRUCell(2, OBS), (2,)),
    "a GRU over words": (lambda: Calls(lambda gru, x: gru(x)[1][0], gru(2)), (3, 2)),
}


def gru(inputs=OBS, batch_first=True):
    return nn.GRU(inputs, OBS, batch_first=batch_first)


def observed(name, shape, size):
    data = steps(name, *shape)
    data["observation"], data["next", "observation"] = torch.randn(2, *shape, *size)
    return data


def gae(critic):
    return rlstore.GAE(gamma=0.9, lmbda=0.0, value_network=critic)


def next_values(critic, data):
    """V(s′), as `GAE` works it out."""
    data = data.copy()
    data["next", "reward"] = torch.zeros(*data.shape, 1)
    data["next", "terminated"] = torch.zeros(*data.shape, 1, dtype=torch.bool)
    return gae(critic)(data)["value_target"] / 0.9


@pytest.mark.parametrize("kind", STEPWISE)
@pytest.mark.parametrize("name", ALL)
def test_slices_give_the_loss_of_their_steps(name, kind, monkeypatch):
    pool, size = STEPWISE[kind]
    loss = build(name, networks(name, pool=pool()), **SMALL.get(name, {}))
    twin = copy.deepcopy(loss)
    data = observed(name, (2, OBS), size).refine_names(None, "time")  # as long as a step is wide
    flat = data.reshape(-1).clone()
    silence(monkeypatch)
    for _ in range(2):  # the second call knows which shape to give
        assert_close(outcome(loss, data), outcome(twin, flat))
    assert_close(loss.state_dict(), twin.state_dict())
    if name in OFF_POLICY:
        assert_close(data["td_error"].flatten(), flat["td_error"])


@pytest.mark.parametrize("kind", STEPWISE)
@pytest.mark.parametrize("shape", [(4, 2), (3, OBS), (4, 1), (3, 2, 2)])
@pytest.mark.parametrize("as_function", [False, True])
def test_gae_gives_the_values_of_the_flattened_batch(kind, shape, as_function):
    pool, size = STEPWISE[kind]
    critic = observing(1, ["state_value"], pool=pool())
    data = observed("dqn", shape, size).refine_names("time", ...)
    wanted = critic.module(data["next", "observation"].reshape(-1, *size)).view(*shape, 1)
    given = (lambda step: critic.module(step["observation"])) if as_function else critic
    assert_close(next_values(given, data), wanted)


def test_a_single_step_and_a_failed_attempt_leave_the_statistics_right():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x

    counts = Counts()
    loss = build("dqn", networks("dqn", pool=nn.Sequential(counts, convolution())))
    data = observed("dqn", (2, 3), (1, 5, 5))
    loss(data)
    assert counts.calls == 1
    assert_close(outcome(loss, data[0, 0].clone()), outcome(loss, data[0, :1].clone()))


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_actor_with_its_own_get_dist_and_padded_slices(name, monkeypatch):
    class Actor(nn.Module):
        in_keys, out_keys = ["observation"], ["action"]

        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(convolution(), nn.Linear(OBS, ACT))

        def get_dist(self, data):
            return losses.TanhNormal(self.body(data["observation"]), 0.5)

    loss = build(name, [Actor(), networks(name, pool=convolution())[1]])
    data, mask = observed(name, (2, 3), (1, 5, 5)), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()
    silence(monkeypatch)
    wanted = outcome(loss, data[mask])
    assert_close(outcome(loss, data.set("step_mask", mask)), wanted)


def test_ragged_observations_and_values_are_flattened_too():
    values = Calls(lambda linear, nodes: linear(nodes.nested()), nn.Linear(2, 1))
    loss = losses.DQNLoss(TensorDictModule(values, ["observation"], ["action_value"]))
    data = steps("dqn", 2, 3)
    for states in (data, data["next"]):
        states["observation"] = Ragged.from_list([torch.randn(3 + i, 2) for i in range(6)], (2, 3))
    assert_close(outcome(loss, data), outcome(loss, data.reshape(-1)))


def test_a_network_that_fits_neither_shape_gets_both_errors():
    loss = build("dqn", networks("dqn", pool=convolution()))
    with pytest.raises(errors.ShapeError, match='"observation"') as caught:
        loss(observed("dqn", (2, 3), (3, 5, 5)))
    assert "channels" in caught.value.__cause__.__notes__[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_convolution_on_slices_compiles(name):
    loss = build(name, networks(name, pool=convolution()))
    with torch._functorch.config.patch(donated_buffer=False):
        check_compiled(loss, observed(name, (2, 3), (1, 5, 5)), "aot_eager", seeds=[0])


# Networks that need the time dimension.


@pytest.mark.parametrize(
    "pool",
    [
        lambda: Calls(lambda gru, x: gru(x)[0], gru()),
        lambda: Calls(lambda x: x.cumsum(1)),
        lambda: nn.TransformerEncoderLayer(OBS, 1, 4, dropout=0, batch_first=True),
        lambda: Calls(lambda norm, x: norm(x.mT).mT.cumsum(1), nn.BatchNorm1d(OBS)),
    ],
)
def test_a_network_that_takes_the_batch_as_it_is_gets_it_so(pool):
    critic, data = observing(1, ["state_value"], pool=pool()), steps("dqn", 2, OBS)
    wanted = critic.module(data["next", "observation"])
    assert_close(next_values(critic, data.refine_names(None, "time")), wanted)


@pytest.mark.parametrize(
    "memory",
    [
        lambda: Calls(lambda gru, x: gru(x)[0], gru()),
        lambda: nn.TransformerEncoderLayer(OBS, 1, 4, dropout=0, batch_first=True),
    ],
)
def test_a_convolution_before_a_memory_is_refused_and_both_fixes_work(memory):
    conv, head = convolution(), observing(1, ["state_value"], pool=memory())
    data = observed("dqn", (2, 3), (1, 5, 5)).refine_names(None, "time")
    wanted = head.module(conv(data["next", "observation"].flatten(0, 1)).unflatten(0, (2, 3)))
    joined = TensorDictModule(nn.Sequential(conv, head.module), ["observation"], ["state_value"])
    with pytest.raises(errors.ShapeError, match=r"x.flatten\(0, 1\).*TensorDictSequential"):
        next_values(joined, data)
    joined.module[0] = Calls(lambda x: conv(x.flatten(0, 1)).unflatten(0, x.shape[:2]))
    assert_close(next_values(joined, data), wanted)
    parts = TensorDictSequential(TensorDictModule(conv, ["observation"], ["observation"]), head)
    assert_close(next_values(parts, data), wanted)


def test_mixing_steps_by_mistake_warns_and_the_advice_works():
    data = steps("dqn", 4, 2).refine_names("time", None)
    critic = observing(1, ["state_value"], pool=nn.Softmax(dim=1))
    with pytest.warns(UserWarning, match="softmax along dim=1.*dim=-1"):
        next_values(critic, data)
    next_values(observing(1, ["state_value"], pool=nn.Softmax(dim=-1)), data)
    for mix in (
        lambda _, x: x - x.mean(axis=1, keepdims=True),
        lambda _, x: x - x.amin((1,), keepdim=True),
        lambda _, x: x / x.norm(dim=1, keepdim=True),
    ):
        with pytest.warns(UserWarning, match="along dim=1"):
            next_values(observing(1, ["state_value"], pool=Calls(mix, nn.Identity())), data)

    critic = observing(1, ["state_value"], pool=Calls(lambda gru, x: gru(x)[0], gru()))
    with pytest.warns(UserWarning, match=r"time is dimension 0.*transpose\(0, 1\)"):
        next_values(critic, data)
    next_values(critic, data.transpose(0, 1))


class Memory(nn.Module):
    """A running sum of the observations along `dim`, which starts again where `is_init` is set."""

    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, observation, is_init):
        state, states = 0, []
        for x, start in zip(observation.unbind(self.dim), is_init.unbind(self.dim), strict=True):
            states.append(state := 0.5 * state * ~start + x)
        return torch.stack(states, self.dim)


def episodes(name, dim, names):
    """Linked steps of 3 streams, and the same with what `Memory` should make of each state."""
    data = steps(name, 6, 3)
    done = data["next", "done"]
    data["is_init"] = torch.cat([torch.tensor([[[True], [False], [True]]]), done[:-1]])
    linked = data["next", "observation"][:-1]
    data["observation"][1:] = torch.where(done[:-1], data["observation"][1:], linked)
    remembered = data.clone()
    remembered["observation"] = Memory(0)(data["observation"], data["is_init"])
    remembered["next", "observation"] += 0.5 * remembered["observation"]
    return [x.transpose(0, dim).clone().refine_names(*names) for x in (data, remembered)]


def with_memory(network, dim):
    memory = TensorDictModule(Memory(dim), ["observation", "is_init"], ["observation"])
    return (
        type(network)(memory, *network)
        if hasattr(network, "get_dist")
        else (TensorDictSequential(memory, network))
    )


LAYOUTS = [(0, ("time", None)), (1, (None, "time")), (0, (None, None)), (1, (None, None))]


@pytest.mark.parametrize(("dim", "names"), LAYOUTS)
@pytest.mark.parametrize("name", ALL)
def test_a_network_that_reads_is_init_remembers_its_own_episode(name, dim, names, monkeypatch):
    nets, options = networks(name), SMALL.get(name, {})
    data, remembered = episodes(name, dim, names)
    silence(monkeypatch)
    torch.manual_seed(1)
    plain = build(name, nets, **options)
    torch.manual_seed(1)
    recurrent = build(name, [with_memory(net, dim) for net in nets], **options)
    if name == "cql" and names == (None, None) and dim == 0:
        data.names = ("time", None)  # it repeats states along a first dimension that has no name
    assert_close(outcome(recurrent, data), outcome(plain, remembered))
    if name in OFF_POLICY:
        mask = (torch.arange(6)[:, None] < torch.tensor([6, 2, 4])).transpose(0, dim)
        data["step_mask"] = remembered["step_mask"] = mask
        assert_close(outcome(recurrent, data), outcome(plain, remembered))


@pytest.mark.parametrize(("dim", "names"), LAYOUTS[:2])
@pytest.mark.parametrize("as_function", [False, True])
def test_gae_with_a_critic_that_reads_is_init(dim, names, as_function):
    critic, (data, remembered) = observing(1, ["state_value"]), episodes("dqn", dim, names)

    def function(step):
        return critic.module(Memory(dim)(step["observation"], step["is_init"]))

    found = gae(function if as_function else with_memory(critic, dim))(data)
    assert ("next", "is_init") not in found
    assert_close(found["advantage"], gae(critic)(remembered)["advantage"])


def test_is_init_with_text_and_ragged_entries_and_with_shuffled_steps():
    def values(nodes, name, is_init):
        return segment_sum(nodes).expand(*is_init.shape[:-1], ACT) + is_init

    loss = losses.DQNLoss(TensorDictModule(values, ["nodes", "name", "is_init"], ["action_value"]))
    data = steps("dqn", 2, 3).set("is_init", torch.rand(2, 3, 1) < 0.5)
    for states in (data, data["next"]):
        states["nodes"] = Ragged.from_list([torch.randn(i, 1) for i in range(6)], (2, 3))
        states["name"] = "text"
    explicit = data.clone().set(("next", "is_init"), torch.zeros(2, 3, 1, dtype=torch.bool))
    wanted = loss(explicit)["loss"]
    assert_close(loss(data.clone().refine_names(None, "time"))["loss"], wanted)
    flat = data.reshape(-1).apply(lambda x: x.nested() if isinstance(x, Ragged) else x)
    assert_close(loss(flat)["loss"], wanted)
    assert_close(loss(data[0, 0].clone())["loss"], loss(explicit[0, 0].clone())["loss"])

    data["is_init"] = torch.ones(2, 3, 1, dtype=torch.bool)
    data["next"].update(dict.fromkeys(("done", "terminated", "truncated"), ~data["is_init"]))
    with pytest.raises(errors.ArgumentError, match=r'data.names = \[None, "time"\]'):
        loss(data)
    data.names = [None, "time"]
    assert loss(data)["loss"].isfinite()


def test_a_stored_state_from_a_collector_through_gae_and_slices():
    cell = nn.GRUCell(4, OBS)

    def act(step):
        hidden = cell(step["observation"], step["hidden"])
        return {"action": torch.randint(2, step.shape), ("next", "hidden"): hidden}

    options = {
        "frames_per_batch": 120,
        "num_envs": 2,
        "initial_state": {"hidden": torch.zeros(OBS)},
    }
    with rlstore.Collector("CartPole-v1", act, seed=0, **options) as collector:
        data = next(collector).to_tensordict()
    body = Calls(lambda cell, x, hidden, is_init: cell(x, hidden * ~is_init)[:, :2], cell)
    q = TensorDictModule(body, ["observation", "hidden", "is_init"], ["action_value"])
    v = TensorDictSequential(q, TensorDictModule(lambda x: x[..., :1], q.out_keys, ["state_value"]))

    def wanted(batch):
        following = batch["next"].reshape(-1)
        return cell(following["observation"], following["hidden"]).view(*batch.shape, OBS)

    assert data["is_init"][1:].any()
    assert_close(next_values(v, data), wanted(data)[..., :1])
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(200), sampler=rlstore.SliceSampler(slice_len=4)
    )
    buffer.extend(data)
    losses.DQNLoss(q, gamma=1.0)(batch := buffer.sample(20))
    value = batch["next", "hidden"].gather(-1, batch["action"][..., None])[..., 0]
    target = 1 + wanted(batch)[..., :2].amax(-1) * ~batch["next", "terminated"][..., 0]
    assert_close(batch["td_error"], (value - target).abs())


@pytest.mark.parametrize("name", ALL[1:])
def test_a_shared_trunk_gets_both_gradients_and_is_updated_once(name, monkeypatch):
    trunk, options = convolution(), SMALL.get(name, {})
    shared = build(name, networks(name, pool=trunk), **options)
    apart = copy.deepcopy(shared)
    for module in list(apart.modules()):
        if hasattr(module, "pool"):
            module.pool = copy.deepcopy(module.pool)
    data = observed(name, (2, 3), (1, 5, 5))
    silence(monkeypatch)
    for loss in (shared, apart):
        sum(term for key, term in loss(data).items() if key.startswith("loss")).backward()
    found = [m.pool[0].weight.grad for m in apart.modules() if hasattr(m, "pool")]
    found = [grad for grad in found if grad is not None]
    assert len(found) >= 2
    assert_close(trunk[0].weight.grad, sum(found))
    if name not in ON_POLICY:
        targets = [p for key, p in shared.named_parameters() if "target" in key and p.ndim == 4]
        wanted = [(p + trunk[0].weight) / 2 for p in targets]
        losses.SoftUpdate(shared, tau=0.5).step()
        assert_close(targets, wanted)


def test_torchrls_recurrent_module():
    modules = pytest.importorskip("torchrl.modules")
    memory = modules.GRUModule(
        input_size=OBS, hidden_size=OBS, in_key="observation", out_key="observation"
    )
    critic = TensorDictSequential(memory, observing(1, ["state_value"]))
    data = episodes("dqn", 1, (None, "time"))[0]
    data["recurrent_state"], data["next", "recurrent_state"] = torch.randn(2, 3, 6, 1, OBS)
    following = TensorDict(data["next"].to_dict(), data.shape)
    following["is_init"] = torch.zeros_like(data["is_init"])
    with warnings.catch_warnings(action="ignore"):
        assert_close(next_values(critic, data), critic(following)["state_value"])


def test_torchrls_shared_operators_and_its_recurrent_mode():
    modules = pytest.importorskip("torchrl.modules")
    both = modules.ActorValueOperator(
        TensorDictModule(convolution(), ["observation"], ["hidden"]),
        modules.ProbabilisticActor(
            TensorDictModule(nn.Linear(OBS, ACT), ["hidden"], ["logits"]),
            ["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
        modules.ValueOperator(nn.Linear(OBS, 1), ["hidden"]),
    )
    loss = losses.ClipPPOLoss(both.get_policy_operator(), both.get_value_operator())
    data = observed("ppo", (2, 3), (1, 5, 5)).set("action", torch.randint(ACT, (2, 3)))
    assert_close(outcome(loss, data), outcome(loss, data.reshape(-1)))

    memory = modules.LSTMModule(OBS, OBS, in_key="observation", out_key="observation")
    critic = TensorDictSequential(memory, observing(1, ["state_value"]))
    data = episodes("dqn", 1, (None, "time"))[0]
    for key in memory.in_keys[1:3]:
        data[key] = data["next", key] = torch.zeros(3, 6, 1, OBS)
    goes_on = ~data["next", "done"][:, :-1]
    with modules.set_recurrent_mode(True):
        found, wanted = next_values(critic, data), critic(data.clone())["state_value"]
    assert_close(found[:, :-1][goes_on], wanted[:, 1:][goes_on])


def test_streams_laid_end_to_end_with_a_nested_observation():
    critic, (data, remembered) = observing(1, ["state_value"]), episodes("dqn", 1, (None, "time"))
    data["is_init"][:, 0] = True
    data["next", "done"][:, -1] = remembered["next", "done"][:, -1] = True
    data["stream"] = torch.arange(3)[:, None].expand(3, 6)
    for states in (data, data["next"]):
        states["state"] = {"x": states.pop("observation")}
    first = TensorDictModule(Memory(0), [("state", "x"), "is_init"], ["observation"])
    found = next_values(TensorDictSequential(first, critic), data.reshape(-1))
    assert_close(found.view(3, 6, 1), next_values(critic, remembered))


@pytest.mark.slow
def test_a_network_that_reads_is_init_compiles():
    loss = build("dqn", [with_memory(networks("dqn")[0], 1)])
    with torch._functorch.config.patch(donated_buffer=False):
        check_compiled(loss, episodes("dqn", 1, (None, "time"))[0], "aot_eager", seeds=[0])
