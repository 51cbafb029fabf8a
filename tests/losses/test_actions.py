"""Actions of several numbers or parts, and action masks."""

import math

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_composite_lp_aggregate,
)
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal
from torch.testing import assert_close

import rlstore
from rlstore import Ragged, errors, losses
from tests.losses.support import (
    ACT,
    ALL,
    OBS,
    ON_POLICY,
    Net,
    build,
    networks,
    observing,
    outcome,
    policy,
    steps,
)
from tests.losses.test_values import table, transitions

MOVE, FIRE = ("action", "move"), ("action", "fire")
BOTH = Dict(move=Box(-9, 9, (2,)), fire=Discrete(3))


def head(inputs, key, kind, **options):
    return ProbabilisticTensorDictModule(
        inputs, [key], distribution_class=kind, return_log_prob=True, **options
    )


def collected(space, actor):
    class Env(gym.Env):
        observation_space, action_space = Box(-1, 1, (OBS,)), space

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 1.0, False, False, {}

    with rlstore.Collector(Env, actor, frames_per_batch=6, num_envs=2) as collector:
        return next(collector).to_tensordict().set("advantage", torch.randn(3, 2, 1))


def check_joint(actor, data, joint):
    """Each on-policy loss, against `joint(steps)`: log π and the entropy of the whole action."""
    assert_close(losses.ClipPPOLoss(actor)(data)["kl_approx"], torch.tensor(0.0))
    old = joint(data)[0].detach()
    for parameter in actor.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    (new, entropy), advantage = joint(data), data["advantage"][..., 0]
    ratio = (new - old).exp()
    clipped = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    for given in (data, data.reshape(-1)):
        terms = losses.ClipPPOLoss(actor)(given)
        assert_close(terms["loss_objective"], -clipped.mean())
        assert_close(terms["entropy"], entropy.mean())
        assert_close(losses.A2CLoss(actor)(given)["loss_objective"], -(advantage * new).mean())
        assert_close(losses.ReinforceLoss(actor)(given)["loss_actor"], -(advantage * new).mean())


@pytest.mark.parametrize(
    ("space", "size", "kind"),
    [
        (Box(-9, 9, (3,)), 3, lambda x: Normal(x, 0.5)),
        (Box(-9, 9, (2, 2)), 4, lambda x: Normal(x.unflatten(-1, (2, 2)), 0.5)),
        (MultiDiscrete([3, 3]), 6, lambda x: Categorical(logits=x.unflatten(-1, (2, 3)))),
        (MultiBinary(3), 3, lambda x: Bernoulli(logits=x)),
    ],
)
def test_the_numbers_of_an_action_are_summed(space, size, kind):
    body = observing(size, ["x"])
    actor = ProbabilisticTensorDictSequential(body, head(["x"], "action", kind))

    def joint(data):
        whole = Independent(kind(body.module(data["observation"])), len(space.shape))
        return whole.log_prob(data["action"].float()), whole.entropy()

    check_joint(actor, collected(space, actor), joint)


@pytest.mark.parametrize("name", ALL[3:7])
def test_a_plain_normal_is_an_independent_one_off_policy(name):
    loss, data = build(name, networks(name, Normal)), steps(name)
    plain = outcome(loss, data)
    loss.actor_network[-1].distribution_class = lambda **given: Independent(Normal(**given), 1)
    assert_close(plain, outcome(loss, data))


def move_of(loc):
    return Normal(loc, 0.5)


def composite(kinds, sizes):
    names = {"move": "loc", "fire": "logits" if kinds["fire"] is Categorical else "loc"}
    bodies = [observing(n, [("params", k, names[k])]) for k, n in zip(kinds, sizes, strict=True)]
    options = {"distribution_map": kinds, "name_map": {"move": MOVE, "fire": FIRE}}
    last = ProbabilisticTensorDictModule(
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )
    return ProbabilisticTensorDictSequential(*bodies, last)


def joint_of(move, fire, action):
    log_prob = move.log_prob(action["move"]).sum(-1) + fire.log_prob(action["fire"])
    return log_prob, move.entropy().sum(-1) + fire.entropy()


@pytest.mark.parametrize("aggregate", [False, True])
def test_a_composite_distribution(aggregate):
    with set_composite_lp_aggregate(aggregate):
        actor = composite({"move": move_of, "fire": Categorical}, (2, 3))

        def joint(data):
            loc, logits = (body.module(data["observation"]) for body in actor.module[:2])
            return joint_of(move_of(loc), Categorical(logits=logits), data["action"])

        check_joint(actor, collected(BOTH, actor), joint)


def test_a_part_that_depends_on_another_is_rated_given_the_stored_one():
    first = observing(2, ["loc"])
    second = TensorDictModule(Net(OBS + 2, 3), ["observation", MOVE], ["logits"])
    actor = ProbabilisticTensorDictSequential(
        first, head(["loc"], MOVE, move_of), second, head(["logits"], FIRE, Categorical)
    )

    def joint(data):
        fire = Categorical(logits=second.module(data["observation"], data[MOVE]))
        return joint_of(move_of(first.module(data["observation"])), fire, data["action"])

    check_joint(actor, collected(BOTH, actor), joint)
    with pytest.raises(errors.ArgumentError, match="Make them independent"):
        build("sac", [actor, networks("sac")[1]])


@pytest.mark.parametrize("name", ["sac", "redq", "iql"])
def test_an_action_in_two_parts_gives_the_loss_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(
        Normal, "rsample", lambda self, n: self.loc.expand(n + self.loc.shape) + 0.3
    )
    actor, (_, q, *rest) = composite({"move": move_of, "fire": move_of}, (2, 1)), networks(name)
    whole = ProbabilisticTensorDictSequential(
        *actor.module[:2],
        TensorDictModule(
            lambda *x: torch.cat(x, -1), actor[0].out_keys + actor[1].out_keys, ["loc"]
        ),
        head(["loc"], "action", move_of),
    )
    in_parts = TensorDictModule(q.module, ["observation", MOVE, FIRE], q.out_keys)
    space = Dict(move=Box(-1, 1, (2,)), fire=Box(-1, 1, (1,)))
    data = steps(name, 4, 3)
    torch.manual_seed(1)
    wanted = outcome(build(name, [whole, q, *rest]), data)
    data["action"] = dict(zip(("move", "fire"), data["action"].split([2, 1], -1), strict=True))
    torch.manual_seed(1)
    loss = build(name, [actor, in_parts, *rest], **({} if rest else {"action_space": space}))
    assert_close(outcome(loss, data), wanted)
    with pytest.raises(errors.ArgumentError, match="one distribution over all the numbers"):
        build("cql", [actor, in_parts])(data)


def test_an_actor_may_end_in_a_critic_but_not_change_its_action():
    actor, critic = networks("a2c", Normal)
    both, data = ProbabilisticTensorDictSequential(*actor, critic), steps("a2c")
    assert_close(
        outcome(build("a2c", [both, both]), data), outcome(build("a2c", [actor, critic]), data)
    )
    with pytest.raises(errors.EntryError, match='changes "action" after drawing'):
        squash = TensorDictModule(nn.Tanh(), ["action"], ["action"])
        losses.A2CLoss(ProbabilisticTensorDictSequential(*actor, squash))


def test_the_entropy_of_a_distribution_with_neither_a_formula_nor_rsample():
    class Bare(Categorical):
        def entropy(self):
            raise NotImplementedError

    actor, data = policy(Categorical), steps("a2c").set("action", torch.zeros(12).long())
    data["advantage"] = torch.zeros(12)
    loss = losses.A2CLoss(actor, entropy_coeff=1.0, samples_mc_entropy=20_000)
    exact = outcome(loss, data)
    actor[-1].distribution_class = Bare
    assert_close(outcome(loss, data), exact, atol=0.01, rtol=0)
    assert max(grad.abs().max() for grad in exact[1]) > 0.03


PLACES = [("action_mask",), ("observation", "action_mask"), ("info", "action_mask")]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float32])
@pytest.mark.parametrize("place", PLACES)
def test_dqn_bootstraps_from_legal_actions_only(double, dtype, place):
    following = torch.tensor([[1, 50], [-3, math.nan], [1, 50], [math.inf, -math.inf]])
    data = transitions({"q": torch.zeros(4, 2)}, torch.zeros(4).long(), {"q": following}, 0.0)
    data["next", *place] = torch.tensor([[1, 0], [1, 0], [1, 1], [0, 0]]).to(dtype)
    network = TensorDictModule(nn.Identity(), [("observation", "q")], ["action_value"])
    losses.DQNLoss(network, gamma=1.0, double_dqn=double)(data)
    assert data["td_error"].tolist() == [1, 3, 50, 0]


@pytest.mark.parametrize("double", [False, True])
def test_a_ragged_action_mask(double):
    def ragged(*rows):
        return Ragged.from_list([torch.tensor(row, dtype=torch.float32) for row in rows])

    following = ragged([1, 50, 2], [], [7])
    data = transitions(ragged([0], [0], [0]), torch.zeros(3).long(), following, 0.0)
    data["next", "legal"] = ragged([1, 0, 1], [], [0]).bool()
    loss = losses.DQNLoss(table(), gamma=1.0, double_dqn=double, action_mask_key="legal")
    loss(data)
    assert data["td_error"].tolist() == [2, 0, 0]
    with pytest.raises(errors.ShapeError, match='"legal"'):
        loss(data.set(("next", "legal"), ragged([1], [1], [1, 1])))


def test_a_mask_that_is_missing_or_doesnt_fit_and_their_advice(recwarn):
    data = transitions(torch.zeros(1, 2), torch.zeros(1).long(), torch.tensor([[1.0, 50]]), 0.0)
    with pytest.warns(UserWarning, match='"next" has none'):
        losses.DQNLoss(table())(data.set("action_mask", torch.ones(1, 2)))
    with pytest.raises(errors.ShapeError, match="action_mask_key=None"):
        losses.DQNLoss(table())(data.set(("next", "action_mask"), torch.ones(1, 3)))
    assert losses.DQNLoss(table(), gamma=1.0, action_mask_key=None)(data)["loss"] == 2500
    assert not recwarn


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_masked_policy_on_padded_slices(name):
    def masked(logits, mask):
        return Categorical(logits=logits.masked_fill(~mask, -math.inf))

    last = head({"logits": "logits", "mask": "action_mask"}, "action", masked)
    actor = ProbabilisticTensorDictSequential(observing(ACT, ["logits"]), last)
    data, real = steps(name, 2, 3), torch.tensor([[1, 0, 0], [1, 1, 1]]).bool()
    data["action"] = torch.zeros(2, 3).long()
    data["action_mask"] = real[..., None] & torch.tensor([True, False, True])
    loss = build(name, [actor, networks(name)[1]])
    wanted = outcome(loss, data[real])
    assert_close(outcome(loss, data.set("step_mask", real)), wanted)


def test_a_composite_action_from_padded_slices_and_with_one_summed_log_probability():
    actor = composite({"move": move_of, "fire": Categorical}, (2, 3))
    sampler = rlstore.SliceSampler(slice_len=5, strict_length=False)
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(10), sampler=sampler)
    buffer.extend(collected(BOTH, actor))
    data, loss = buffer.sample(4), losses.ClipPPOLoss(actor)
    real = data[data["step_mask"].reshape(4, 5)]
    assert len(real) == 12
    assert_close(outcome(loss, data), outcome(loss, real))
    assert_close(losses.ClipPPOLoss(actor[-1])(data), loss(real))  # from the stored "params"
    parts = [real.pop(("action", f"{name}_log_prob")) for name in ("move", "fire")]
    with pytest.raises(errors.EntryError, match="move_log_prob.*return_log_prob=True"):
        loss(real)
    real["action_log_prob"] = parts[0].sum(-1) + parts[1]
    assert_close(outcome(loss, data), outcome(loss, real))
