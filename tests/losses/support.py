"""Small networks and batches for every loss, and a way to fix the random draws."""

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

from rlstore import losses

OBS, ACT = 5, 3
SPACE = Box(-1, 1, (ACT,))
CLASSES = {
    "dqn": losses.DQNLoss,
    "ddpg": losses.DDPGLoss,
    "td3": losses.TD3Loss,
    "sac": losses.SACLoss,
    "redq": losses.REDQLoss,
    "cql": losses.CQLLoss,
    "iql": losses.IQLLoss,
    "a2c": losses.A2CLoss,
    "ppo": losses.ClipPPOLoss,
    "reinforce": losses.ReinforceLoss,
}
ALL = list(CLASSES)
OFF_POLICY, ON_POLICY = ALL[:7], ALL[7:]
WITH_SPACE = ["td3", "sac", "redq", "cql"]


class Net(nn.Module):
    """An MLP over its joined inputs. `pool` first turns the observation into a vector."""

    def __init__(self, inputs, outputs, last=None, pool=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.last, self.pool = last or nn.Identity(), pool or nn.Identity()

    def forward(self, observation, *rest):
        return self.last(self.layers(torch.cat([self.pool(observation), *rest], -1)))


def observing(outputs, keys, last=None, pool=None):
    return TensorDictModule(Net(OBS, outputs, last, pool), ["observation"], keys)


def critic(pool=None):
    net = Net(OBS + ACT, 1, pool=pool)
    return TensorDictModule(net, ["observation", "action"], ["state_action_value"])


def policy(kind=losses.TanhNormal, pool=None):
    if kind in (torch.distributions.Categorical, torch.distributions.OneHotCategorical):
        body = observing(ACT, ["logits"], pool=pool)
    else:
        body = observing(2 * ACT, ["loc", "scale"], NormalParamExtractor(), pool)
    head = ProbabilisticTensorDictModule(
        body.out_keys, ["action"], distribution_class=kind, return_log_prob=True
    )
    return ProbabilisticTensorDictSequential(body, head)


def networks(name, kind=losses.TanhNormal, pool=None):
    if name == "dqn":
        return [observing(ACT, ["action_value"], pool=pool)]
    if name in ("ddpg", "td3"):
        return [observing(ACT, ["action"], nn.Tanh(), pool), critic(pool)]
    value = observing(1, ["state_value"], pool=pool)
    others = [value] if name in ON_POLICY else [critic(pool)] + [value] * (name == "iql")
    return [policy(kind, pool), *others]


def build(name, nets=None, **options):
    """The loss, with targets that differ from the networks that they follow."""
    if name in WITH_SPACE:
        options = {"action_space": SPACE} | options
    loss = CLASSES[name](*(nets or networks(name)), **options)
    for key, parameter in loss.named_parameters():
        if key.startswith("target_"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return loss


def steps(name, *shape):
    shape = shape or (12,)
    terminated, truncated = torch.rand(2, *shape, 1) < 0.3
    continuous = torch.rand(*shape, ACT) * 1.8 - 0.9
    entries = {
        "observation": torch.randn(*shape, OBS),
        "action": torch.randint(ACT, shape) if name == "dqn" else continuous,
        "next": {
            "observation": torch.randn(*shape, OBS),
            "reward": 2 * torch.randn(*shape, 1),
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
        },
    }
    if name in ON_POLICY:
        for key in ("advantage", "value_target", "state_value"):
            entries[key] = 2 * torch.randn(*shape, 1)
        entries["action_log_prob"] = 0.4 * torch.randn(shape) - 2
    return TensorDict(entries, shape)


def terms_of(result):
    return {key: value for key, value in result.items() if key.startswith("loss")}


def gradients(term, parameters):
    if not term.requires_grad:
        return [torch.zeros_like(p) for p in parameters]
    return torch.autograd.grad(
        term.sum(), parameters, retain_graph=True, allow_unused=True, materialize_grads=True
    )


def outcome(loss, data, seed=0):
    """Every term and the gradient of their sum, under a seed."""
    torch.manual_seed(seed)
    terms = terms_of(loss(data))
    trained = [p for p in loss.parameters() if p.requires_grad]
    return terms, gradients(sum(term.sum() for term in terms.values()), trained)


def silence(monkeypatch):
    """Make every draw a constant, so that a step's loss doesn't depend on its place."""
    monkeypatch.setattr(torch, "randn", lambda shape, **kw: torch.full(shape, 0.3, **kw))
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.3))
