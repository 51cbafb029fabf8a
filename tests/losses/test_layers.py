"""The short cut through an `nn.Sequential` gives what calling it gives."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from rlstore.losses import DQNLoss
from rlstore.returns import layers
from tests.losses.support import ACT, OBS, steps


def mlp():
    return nn.Sequential(nn.Linear(OBS, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def doubling(place):
    def change(net):
        place(net).register_forward_hook(lambda module, inputs, output: 2 * output)

    return change


def own_forward(net):
    net[1].forward = torch.sin


CHANGES = {
    "none": lambda net: None,
    "an activation first": lambda net: net.insert(0, nn.ReLU()),
    "two activations": lambda net: net.insert(4, nn.ReLU()),
    "a layer that returns its input": lambda net: net.insert(0, nn.ReLU()).insert(0, nn.Identity()),
    "a layer that needs its output": lambda net: net.insert(1, nn.Softmax(-1)),
    "no bias": lambda net: net.append(nn.Linear(3, 3, bias=False)),
    "a repeated layer": lambda net: net.insert(2, net[2]),
    "a hook on the whole": doubling(lambda net: net),
    "a hook on a linear layer": doubling(lambda net: net[0]),
    "a hook on an activation": doubling(lambda net: net[1]),
    "a replaced forward": own_forward,
    "a parametrization": lambda net: parametrizations.weight_norm(net[0]),
    "a pruned bias": lambda net: prune.l1_unstructured(net[0], "bias", 0.5),
}


@pytest.mark.parametrize("shape", [(), (4,), (4, 2)])
@pytest.mark.parametrize("change", CHANGES)
def test_values_and_gradients_are_the_modules_own(change, shape):
    net, x = mlp(), torch.randn(*shape, OBS, requires_grad=True)
    CHANGES[change](net)
    before = x.detach().clone()
    results = [
        (y, torch.autograd.grad(y.square().sum(), [x, *net.parameters()]))
        for y in (layers.call(net, x), net(x))
    ]
    assert_close(*results, rtol=0, atol=0)
    assert torch.equal(x, before)


def test_a_global_hook_sees_every_layer():
    net, seen = mlp().append(nn.Linear(3, ACT)), []
    loss = DQNLoss(TensorDictModule(net, ["observation"], ["action_value"]))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        loss(steps("dqn"))
    assert set(net) <= set(seen)
