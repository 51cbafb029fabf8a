"""What a policy is given, and what becomes of what it writes."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_interaction_type,
)
from torch import nn

from rlstore import Collector, Ragged, errors, rollout
from rlstore.collect.shortcut import shortcut_of
from tests.collect.support import (
    Counting,
    assert_as_by_hand,
    by_step,
    contents,
    counting_pair,
    joined,
)


def categorical():
    return ProbabilisticTensorDictSequential(
        TensorDictModule(nn.Linear(2, 3), ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )


@pytest.mark.parametrize(
    "policy",
    [
        lambda data: data.update(by_step(data)),
        lambda data: data.__setitem__("action", by_step(data)["action"]),
        lambda data: TensorDict(by_step(data), [2]),
        lambda data: {"action": by_step(data)["action"].numpy()},
        lambda data: {"action": by_step(data)["action"].tolist()},
        lambda data: {"action": by_step(data)["action"].float()},
        TensorDictModule(lambda seen: seen[:, 1].long(), ["observation"], ["action"]),
    ],
)
def test_the_ways_to_write_an_action(policy):
    assert contents(rollout(counting_pair(), 5, policy)) == contents(
        rollout(counting_pair(), 5, by_step)
    )


def test_the_policy_is_given_a_copy_of_the_step():
    given = []

    def policy(data):
        given.append(data.clone())
        action = by_step(data)
        data.zero_()
        return action

    steps = rollout(counting_pair(), 6, policy)
    assert_as_by_hand(steps, [Counting(3), Counting(2)])
    assert (torch.stack(given) == steps.to_tensordict().exclude("action", "next")).all()


def test_all_that_the_policy_writes_is_kept_without_a_graph():
    weight, scratch = torch.ones(1, requires_grad=True), torch.zeros(2)

    def policy(data):
        count = int(scratch.add_(1)[0])
        extras = {"scaled": data["observation"] * weight, ("a", "count"): scratch}
        return by_step(data) | extras | {"grows": torch.ones(2, count), "word": ["x" * count, ""]}

    steps = rollout(counting_pair(), 3, policy)
    assert torch.equal(steps["scaled"], steps["observation"])
    assert not steps["scaled"].requires_grad
    assert steps["a", "count"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert isinstance(steps["grows"], Ragged)
    assert [len(row) for row in steps["grows"].rows()] == [1, 1, 2, 2, 3, 3]
    assert steps["word"] == [["x", ""], ["xx", ""], ["xxx", ""]]


def test_a_probabilistic_policy_samples_unless_told_otherwise():
    policy = categorical()
    steps = rollout(Counting, 30, policy)
    law = torch.distributions.Categorical(logits=steps["logits"])
    torch.testing.assert_close(steps["action_log_prob"], law.log_prob(steps["action"]))
    assert not torch.equal(steps["action"], law.mode)
    with set_interaction_type(InteractionType.MODE):
        steps = rollout(Counting, 30, policy)
    assert torch.equal(steps["action"], steps["logits"].argmax(-1))


def test_random_frames_keep_the_keys_and_have_no_log_probability():
    policy = categorical()
    nn.init.constant_(policy[0].module.bias[:1], 1e4)
    options = {"frames_per_batch": 20, "total_frames": 60, "init_random_frames": 29}
    data = joined(Collector(counting_pair(), policy, seed=0, **options))
    assert data["action_log_prob"].isnan().tolist() == [[t < 15] * 2 for t in range(30)]
    assert data["action"][:15].unique().tolist() == [0, 1, 2]
    assert not data["action"][15:].any()
    assert data["logits"].isfinite().all()
    assert_as_by_hand(data, [Counting(3), Counting(2)])


def remembering(data, key):
    age = data.get(key, torch.zeros(2, 1))
    return by_step(data) | {("next", *key): age.add_(1)}


@pytest.mark.parametrize("key", [("age",), ("memory", "age")])
@pytest.mark.parametrize("start", [None, 10])
def test_state_is_carried_across_batches_and_reset_at_episode_ends(key, start):
    initial = start and {key: torch.tensor([10.0])}
    options = {"frames_per_batch": 4, "total_frames": 16, "initial_state": initial}
    data = joined(Collector(counting_pair(), partial(remembering, key=key), **options))
    assert torch.equal(data[key], data["observation"][..., 1:] + (start or 0))
    assert torch.equal(data["next", key], data[key] + 1)


def test_a_recurrent_network_can_be_replayed_from_what_was_kept():
    cell = nn.GRUCell(2, 4)

    def step(seen, hidden):
        hidden = cell(seen, hidden)
        return hidden[:, :3].argmax(1), hidden

    policy = TensorDictModule(step, ["observation", "hidden"], ["action", ("next", "hidden")])
    initial = {"hidden": torch.randn(4)}
    steps = next(Collector(counting_pair(), policy, frames_per_batch=14, initial_state=initial))
    hidden = torch.zeros(2, 4)
    for t in range(7):
        hidden = torch.where(steps[t]["is_init"], initial["hidden"], hidden)
        assert torch.equal(steps[t]["hidden"], hidden)
        hidden = cell(steps[t]["observation"], hidden)
        assert torch.equal(steps[t]["next", "hidden"], hidden)


def test_without_workers_the_policy_acts_with_its_latest_weights():
    net = nn.Linear(3, 1)
    policy = TensorDictModule(net, ["observation"], ["action"])
    collector = Collector("Pendulum-v1", policy, frames_per_batch=3)
    for value in (0.5, -1.0):
        net.weight.data.zero_()
        net.bias.data.fill_(value)
        collector.update_policy_weights_()
        assert (next(collector)["action"] == value).all()


ZEROS = torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ({}, errors.EntryError, 'wrote no "action": it wrote nothing'),
        ({"act": ZEROS}, errors.EntryError, 'wrote no "action": it wrote "act"'),
        (ZEROS, errors.EntryError, "Tensor that the policy returned.*\n.*TensorDictModule"),
        ({"action": ZEROS[:, None]}, errors.ShapeError, r"shape \(2, 1\), but 2 .* take \(2,\)"),
        ({"action": ZEROS[:1]}, errors.ShapeError, r"shape \(1,\), but 2"),
        ({"action": [0, 1, 2]}, errors.ShapeError, "3 actions for 2"),
        ({"action": ZEROS + 0.5}, errors.DtypeError, '"action" has the float32 value 0.5'),
        ({"action": ZEROS + 3}, errors.RangeError, "wrote 3 .* from 0 to 2"),
        ({"action": ZEROS - 1}, errors.RangeError, "wrote -1"),
        ({"action": ["a", "b"]}, errors.DtypeError, '"action" is text'),
        ({"action": ZEROS, "x": torch.ones(3)}, errors.ShapeError, '"x" has batch size 3'),
        ({"action": ZEROS, ("next", "reward"): ZEROS}, errors.EntryError, "collector fills in"),
        ({"action": ZEROS, ("observation", "x"): ZEROS}, errors.EntryError, "observation"),
    ],
)
def test_a_wrong_output_is_refused(result, error, message):
    with pytest.raises(error, match=message):
        rollout(counting_pair(), 2, lambda data: result)


def test_the_keys_may_not_change():
    results = iter([{"action": ZEROS}, {"action": ZEROS, "late": ZEROS}])
    with pytest.raises(errors.EntryError, match='"late" at some steps and not at others'):
        rollout(counting_pair(), 2, lambda data: next(results))


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ({"hidden": torch.zeros(1)}, r'wrote no \("next", "hidden"\)'),
        ({"observation": torch.zeros(2)}, "collector fills in"),
        ({"age": 0.0}, "must be a dense tensor"),
        ({"age": torch.zeros(2, 1)}, "no batch dimension"),
        (torch.zeros(1), "must be a dict"),
    ],
)
def test_a_wrong_initial_state_is_refused(initial, message):
    policy = lambda data: by_step(data) | {("next", "age"): torch.ones(2, 1)}  # noqa: E731
    with pytest.raises(errors.Error, match=message):
        next(Collector(counting_pair(), policy, frames_per_batch=2, initial_state=initial))


# The short cut through a plain TensorDictModule.


class Net(nn.Module):
    def forward(self, seen, is_init=None, stream=None, scale=1):
        return seen[:, 1].long(), seen * scale + sum(
            x.sum() for x in (is_init, stream) if x is not None
        )

    def other(self, seen):
        return self(seen, scale=5)


class Subclass(TensorDictModule):
    def forward(self, data):
        return super().forward(data).set("more", ZEROS)


def module(
    net=None, in_keys=("observation",), out_keys=("action", "x"), kind=TensorDictModule, **options
):
    in_keys = in_keys if isinstance(in_keys, dict) else list(in_keys)
    return kind(net or Net(), in_keys, list(out_keys), **options)


def hooked(before):
    policy = module()
    if before:
        policy.register_forward_pre_hook(lambda _, given: given[0].set("more", ZEROS))
    else:
        policy.register_forward_hook(lambda _, given, data: data.set("more", ZEROS))
    return policy


PLAIN = {
    "plain": module,
    "all inputs": partial(module, in_keys=["observation", "is_init", "stream"]),
    "overwrites its input": partial(module, out_keys=["action", "observation"]),
    "carries": partial(module, out_keys=["action", ("next", "x")]),
    "returns a dict": partial(module, lambda seen: {"x": seen, "action": ZEROS}),
    "returns a branch": partial(module, lambda seen: (ZEROS, TensorDict(y=seen, batch_size=[2]))),
}
OTHERS = {
    "keywords": partial(
        module, in_keys={"observation": "seen", "stream": "stream"}, out_to_in_map=False
    ),
    "method": partial(module, method="other"),
    "method_kwargs": partial(module, method_kwargs={"scale": 3}),
    "ignored output": partial(module, out_keys=["action", "_"]),
    "selected output": lambda: module().select_out_keys("action"),
    "absent input": partial(module, in_keys=["observation", "absent"]),
    "not in place": partial(module, inplace=False),
    "subclass": partial(module, kind=Subclass),
    "hook": partial(hooked, False),
    "pre-hook": partial(hooked, True),
}


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_a_module_acts_as_when_it_is_called_on_a_tensordict(name):
    policy = (PLAIN | OTHERS)[name]()
    available = [("observation",), ("is_init",), ("stream",)]
    assert (shortcut_of(policy, available) is not None) == (name in PLAIN)
    fast, slow = (rollout(counting_pair(), 5, each) for each in (policy, lambda data: policy(data)))
    assert dict(contents(fast)) == dict(contents(slow))


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_policy_on_cuda(workers, device):
    policy = TensorDictModule(nn.Linear(3, 1).cuda(), ["observation"], ["action"])
    options = {"frames_per_batch": 4, "workers": workers, "device": device}
    with Collector("Pendulum-v1", policy, **options) as collector:
        data = next(collector).to_tensordict()
    assert {value.device.type for value in data.values(True, True)} == {device}
    torch.testing.assert_close(data["action"].cuda(), policy.module(data["observation"].cuda()))


@pytest.mark.parametrize("network", [nn.Linear(3, 1), nn.Sequential(nn.Linear(3, 1), nn.Tanh())])
def test_a_bare_network_is_told_how_to_be_a_policy(network):
    with pytest.raises(errors.ArgumentError, match="TensorDictModule"):
        rollout("Pendulum-v1", 2, network)
