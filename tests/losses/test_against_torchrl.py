"""With the same weights and draws, every term and its gradient must be TorchRL's."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch.distributions import Categorical

from rlstore.losses import TanhNormal
from tests.losses.support import (
    ACT,
    CLASSES,
    OFF_POLICY,
    build,
    gradients,
    networks,
    steps,
    terms_of,
)

objectives = pytest.importorskip("torchrl.objectives")
modules = pytest.importorskip("torchrl.modules")
pytestmark = pytest.mark.filterwarnings("ignore")

BATCH, DRAWS, GAMMA = 12, 4, 0.9
CASES = [
    ("dqn", {}),
    ("dqn", {"double_dqn": True, "loss_function": "smooth_l1"}),
    ("dqn", {"double_dqn": True, "action_space": "one_hot"}),
    ("dqn", {"delay_value": False, "loss_function": "l1"}),
    ("ddpg", {}),
    ("ddpg", {"delay_actor": True}),
    ("td3", {}),
    ("td3", {"policy_noise": 0.9, "noise_clip": 0.7, "num_qvalue_nets": 3, "delay_actor": False}),
    ("sac", {}),
    ("sac", {"alpha_init": 0.3, "loss_function": "l2", "num_qvalue_nets": 3}),
    ("sac", {"alpha_init": 0.3, "fixed_alpha": True, "delay_qvalue": False}),
    ("redq", {"alpha_init": 0.4}),
    ("redq", {"num_qvalue_nets": 5, "sub_sample_len": 3}),
    ("cql", {"alpha_init": 0.4}),
    ("cql", {"deterministic_backup": False, "temperature": 0.5, "min_q_weight": 3.0}),
    ("cql", {"max_q_backup": True, "with_lagrange": True, "lagrange_thresh": 2.0}),
    ("iql", {}),
    ("iql", {"expectile": 0.8, "temperature": 30.0}),
    ("a2c", {}),
    ("a2c", {"discrete": True, "critic_coeff": 0.5, "entropy_coeff": 0.2, "clip_value": 0.4}),
    ("ppo", {"samples_mc_entropy": DRAWS}),
    ("ppo", {"discrete": True, "normalize_advantage": True, "clip_epsilon": 0.3}),
    ("ppo", {"entropy_bonus": False, "clip_value": 0.4, "loss_critic_type": "l2"}),
    ("reinforce", {}),
    ("reinforce", {"discrete": True, "clip_value": 0.4}),
]


@pytest.fixture
def fixed_draws(monkeypatch):
    """Draw k for step b is the same in both libraries, though they lay draws out differently."""

    def drawing(table):
        def draw(shape, **_):
            if shape[0] == BATCH * DRAWS:  # TorchRL's CQL repeats each step
                return table.transpose(0, 1).reshape(shape).clone()
            return (table if shape[0] == DRAWS else table[0].expand(shape)).clone()

        return draw

    def fix():
        normal, uniform = drawing(torch.randn(DRAWS, BATCH, ACT)), drawing(table)
        monkeypatch.setattr(torch, "randn", normal)
        monkeypatch.setattr(torch.distributions.normal, "_standard_normal", normal)
        monkeypatch.setattr(torch, "randn_like", lambda x: normal(x.shape))
        monkeypatch.setattr(torch, "rand_like", lambda x: uniform(x.shape))
        monkeypatch.setattr(
            torch.Tensor, "uniform_", lambda x, a, b: a + (b - a) * uniform(x.shape)
        )
        monkeypatch.setattr(torch, "randperm", lambda n, **_: torch.arange(n).roll(2))

    table = torch.rand(DRAWS, BATCH, ACT)
    return fix


def reference(name, discrete, options):
    nets = networks(name, Categorical if discrete else modules.TanhNormal)
    options = dict(options)
    if name == "dqn":
        space = options.setdefault("action_space", "categorical")
        nets = [TensorDictSequential(*nets, modules.QValueModule(space))]
    elif name == "td3":
        options["bounds"] = (-1.0, 1.0)
    elif name in ("sac", "redq", "cql"):
        options["target_entropy"] = -float(ACT)
    loss = getattr(objectives, CLASSES[name].__name__)(*nets, **options)
    if name in OFF_POLICY:
        loss.make_value_estimator(objectives.ValueEstimators.TD0, gamma=GAMMA)
    return loss


def share_weights(ours, theirs):
    """Copy our weights into theirs. Return (our parameters, their stacked one) of those trained."""
    pairs = []
    for name, network in ours.named_children():
        members = list(network) if isinstance(network, torch.nn.ModuleList) else [network]
        mine = zip(*(member.parameters() for member in members), strict=True)
        params = getattr(theirs, f"{name}_params")
        by_layer = {key[-2:]: leaf for key, leaf in params.items(True, True)}
        keys = [tuple(key.split(".")[-2:]) for key, _ in members[0].named_parameters()]
        assert len(keys) == len(by_layer)
        for key, group in zip(keys, mine, strict=True):
            by_layer[key].data.copy_(torch.stack(group).view_as(by_layer[key]))
            if not name.startswith("target_"):
                pairs.append((group, by_layer[key]))
    return pairs + [((p,), getattr(theirs, key)) for key, p in ours.named_parameters(recurse=False)]


def compare(name, options, extras, fix):
    options = dict(options) | ({"num_random": DRAWS} if name == "cql" else {})
    discrete = options.pop("discrete", False)
    nets = networks(name, Categorical) if discrete else None
    ours = build(name, nets, **options, **({"gamma": GAMMA} if name in OFF_POLICY else {}))
    theirs, data = reference(name, discrete, options), steps(name, BATCH).update(extras)
    pairs = share_weights(ours, theirs)
    if discrete:
        data["action"], data["action_log_prob"] = (
            torch.randint(ACT, (BATCH,)),
            data["action_log_prob"] + 1,
        )
    if options.get("action_space") == "one_hot":
        data["action"] = torch.nn.functional.one_hot(data["action"], ACT)
    their_data = copy.deepcopy(data)
    if "step_mask" in data:
        their_data["collector", "mask"] = data["step_mask"]

    fix()
    got, wanted = terms_of(ours(data)), terms_of(theirs(their_data))
    assert got.keys() == wanted.keys()
    for key, term in got.items():
        torch.testing.assert_close(term, wanted[key].view_as(term), rtol=1e-4, atol=1e-5)
        mine = iter(gradients(term, [p for group, _ in pairs for p in group]))
        their = gradients(wanted[key], [p for _, p in pairs])
        for (group, _), gradient in zip(pairs, their, strict=True):
            stacked = torch.stack([next(mine) for _ in group]).view_as(gradient)
            torch.testing.assert_close(stacked, gradient, rtol=1e-3, atol=2e-5)
    if name in OFF_POLICY and "step_mask" not in data:
        error = their_data["td_error"].view(BATCH)  # which is squared, except in SAC
        torch.testing.assert_close(
            data["td_error"], error if name == "sac" else error.sqrt(), rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_terms_and_gradients(name, options, fixed_draws):
    compare(name, options, {}, fixed_draws)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", CLASSES)
def test_with_weights_n_steps_and_a_mask(name, reduction, fixed_draws):
    extras = TensorDict(step_mask=torch.arange(BATCH) % 4 > 0, batch_size=[BATCH])
    if name in OFF_POLICY:
        extras["priority_weight"] = torch.rand(BATCH)
    # TorchRL's REDQ and IQL drop the count of steps. test_contract.py has it for all.
    if name in OFF_POLICY and name not in ("redq", "iql"):
        extras["steps_to_next_obs"] = torch.randint(1, 4, (BATCH, 1))
    compare(name, {"reduction": reduction}, extras, fixed_draws)


def test_tanh_normal_is_torchrls_with_bounds():
    loc, scale = torch.randn(7, 2), torch.rand(7, 2) + 0.2
    bounds = {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 0.5])}
    ours, theirs = TanhNormal(loc, scale, **bounds), modules.TanhNormal(loc, scale, **bounds)
    action = ours.sample()
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action))
    torch.testing.assert_close(ours.deterministic_sample, theirs.deterministic_sample)
