"""Results that can be worked out by hand, and those that TorchRL has no counterpart of."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn
from torch.distributions import Categorical, OneHotCategorical
from torch.testing import assert_close

import rlstore
from rlstore import losses
from rlstore.ragged import Ragged, RaggedCategorical, map_values, segment_sum
from tests.losses.support import ACT, OBS, build, networks, outcome, policy, steps


def table():
    """A network whose action values are its observation."""
    return TensorDictModule(nn.Identity(), ["observation"], ["action_value"])


def transitions(now, action, following, reward=1.0, terminated=False):
    count = len(action)
    ends = torch.as_tensor(terminated).expand(count)
    after = {"observation": following, "reward": torch.full((count,), reward), "terminated": ends}
    return TensorDict({"observation": now, "action": action, "next": after}, [count])


@pytest.mark.parametrize("masked", [False, True])
def test_ppo_on_one_item_with_normalised_advantages_is_finite(masked):
    data = steps("ppo", 3 if masked else 1)
    if masked:
        data["step_mask"] = torch.tensor([False, True, False])
    loss = build("ppo", normalize_advantage=True)
    terms, gradients = outcome(loss, data)
    assert all(x.isfinite().all() for x in (*terms.values(), *gradients))
    loss.normalize_advantage = False
    assert_close(terms, outcome(loss, data)[0])


def test_ppo_with_equal_advantages_or_a_ratio_that_overflows_is_finite():
    data = steps("ppo").set("advantage", torch.ones(12, 1))
    terms, _ = outcome(build("ppo", normalize_advantage=True), data)
    assert terms["loss_objective"] == 0
    data["action_log_prob"] = torch.full((12,), -500.0)
    terms, gradients = outcome(build("ppo"), data)
    assert terms["loss_objective"].item() == pytest.approx(-1.2)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_ppo_on_its_own_actions_has_a_ratio_of_one():
    loss = build("ppo", networks("ppo", Categorical))
    result = loss(loss.actor_network(data := steps("ppo")).detach())
    assert result["clip_fraction"] == 0 and result["kl_approx"] == 0
    assert_close(result["loss_objective"], -data["advantage"].mean())


@pytest.mark.parametrize(
    ("ending", "targets"), [("terminated", [1.75, 1.5, 1]), ("truncated", [2.75, 3.5, 5])]
)
def test_targets_from_an_n_step_buffer(ending, targets):
    rb = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(3),
        sampler=rlstore.SamplerWithoutReplacement(shuffle=False),
        n_step=3,
        gamma=0.5,
    )
    values, last = torch.tensor([0.0, 8.0]).expand(3, 2), torch.tensor([False, False, True])
    data = transitions(values, torch.zeros(3, dtype=torch.int64), values)
    rb.extend(data.update({"next": {"truncated": last & False, ending: last, "done": last}}))
    losses.DQNLoss(table(), gamma=0.5)(batch := rb.sample(3))
    assert batch["td_error"].tolist() == targets


def test_dqn_ignores_masked_actions_and_what_follows_termination():
    now = torch.tensor([[2, -math.inf], [3, -math.inf]])
    following = torch.tensor([[-math.inf, 4], [math.nan, math.nan]])
    for action in (
        torch.tensor([0, 0]),
        torch.tensor([[0], [0]]),
        torch.tensor([[1.0, 0], [1, 0]]),
    ):
        data = transitions(now, action, following, terminated=[False, True])
        assert losses.DQNLoss(table(), gamma=0.5, double_dqn=True)(data)["loss"] == (1 + 4) / 2


def test_dqn_counts_actions_from_the_start_of_their_space():
    data = transitions(torch.tensor([[5.0, 7, 9]]), torch.tensor([-1]), torch.zeros(1, 3), 0.0)
    losses.DQNLoss(table(), action_space=Discrete(3, start=-1))(data)
    assert data["td_error"] == 5


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return map_values(lambda values: values * self.factor, x)


@pytest.mark.parametrize("kind", [Ragged.nested, Ragged.clone])
@pytest.mark.parametrize(("double", "errors"), [(False, [2, 5, 4]), (True, [3, 5, 5])])
def test_dqn_over_ragged_sets_of_actions(kind, double, errors):
    def rows(*values):
        return kind(Ragged.from_list([torch.tensor(row) for row in values]))

    network = TensorDictModule(Scaled(), ["observation"], ["action_value"])
    loss = losses.DQNLoss(network, gamma=0.5, double_dqn=double, loss_function="l1")
    loss.target_value_network.module.factor.fill_(-1)
    now, following = rows([1.0, 2], [6.0], [3.0, 4, 5]), rows([2.0, 4], [], [0.0, 2, 2])
    data = transitions(now, torch.tensor([1, 0, 2]), following)
    loss(data)["loss"].backward()
    assert data["td_error"].tolist() == errors
    assert network.module.factor.grad.item() == pytest.approx((2 + 6 + 5) / 3)


def test_policy_gradients_over_padded_slices_of_ragged_choices():
    logits = Ragged.from_list([torch.zeros(n) for n in (2, 0, 4, 8)], (2, 2))
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(Scaled(), ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(["logits"], ["action"], distribution_class=RaggedCategorical),
    )
    data = TensorDict(
        observation=logits,
        action=torch.tensor([[1, 0], [3, 7]]),
        advantage=torch.ones(2, 2),
        step_mask=torch.tensor([[True, False], [True, True]]),
        batch_size=[2, 2],
    )
    assert losses.ReinforceLoss(actor)(data)["loss_actor"].item() == pytest.approx(2 * math.log(2))


def test_padding_need_not_be_a_one_hot_action():
    loss, data = losses.A2CLoss(policy(OneHotCategorical)), steps("a2c", 4)
    data["action"] = torch.eye(4, ACT)
    wanted = outcome(loss, data[:3])
    assert_close(outcome(loss, data.set("step_mask", torch.arange(4) < 3)), wanted)


class Total(Scaled):
    def forward(self, observation, action):
        return segment_sum(super().forward(action))


@pytest.mark.parametrize("name", ["ddpg", "td3"])
def test_actions_may_be_ragged(name):
    actor = TensorDictModule(Scaled(), ["observation"], ["action"])
    critic = TensorDictModule(Total(), ["observation", "action"], ["state_action_value"])
    rows = Ragged.from_list([torch.full((n, 1), 2.0) for n in (1, 3)])
    data = transitions(rows, rows, rows, 0.0)
    if name == "ddpg":
        result = losses.DDPGLoss(actor, critic, gamma=0.5)(data)
    else:  # the noise can't bring 2 back within the bounds
        result = losses.TD3Loss(actor, critic, gamma=1, bounds=(-1, 1))(data)
    assert data["td_error"].tolist() == [1, 3]
    assert result["loss_actor"] == -4


def test_cql_draws_uniform_actions_from_the_action_space():
    seen, nets = [], networks("cql")
    nets[1].module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    loss = build("cql", nets, action_space=Box(2, 1002, (ACT,)), num_random=200)
    for parameter in loss.qvalue_network.parameters():
        parameter.data.zero_()
    result = loss(steps("cql", 2))
    uniform = torch.cat(seen)[torch.cat(seen)[:, 0] > 1]
    assert len(uniform) == 200 * 2 * 2  # draws, steps, critics
    assert 2 <= uniform.min() < 20 and 980 < uniform.max() <= 1002
    # Q is 0, so each draw adds 1/density, and the policy's draws add next to nothing.
    assert result["loss_cql"].item() == pytest.approx(2 * math.log(200 * 1000**ACT), abs=1e-4)


def test_the_temperature_stays_within_its_limits():
    loss = build("sac", min_alpha=0.5, max_alpha=2.0)
    for log_alpha, alpha in ((-9, 0.5), (9, 2)):
        loss.log_alpha.data.fill_(log_alpha)
        assert loss(steps("sac"))["alpha"].item() == pytest.approx(alpha)
        assert loss.log_alpha.item() == pytest.approx(math.log(alpha))


def test_redq_draws_another_subset_at_each_call(monkeypatch):
    loss, used = build("redq", num_qvalue_nets=4), []
    for i, critic in enumerate(loss.target_qvalue_network):
        critic.module.register_forward_hook(lambda *_, i=i: used.append(i))
    data = steps("redq", 2)
    for _ in range(40):
        loss(data, actor=False)
    subsets = {frozenset(used[i : i + 2]) for i in range(0, 80, 2)}
    assert len(used) == 80 and len(subsets) == 6 and {len(s) for s in subsets} == {2}


def test_a_recurrent_critic_gets_no_gradient_from_the_actors_term():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(OBS + ACT, 1, batch_first=True)

        def forward(self, observation, action):
            return self.gru(torch.cat([observation, action], -1))[0]

    critic = TensorDictModule(Recurrent(), ["observation", "action"], ["state_action_value"])
    loss = build("cql", [policy(), critic])
    for _ in range(2):
        loss.zero_grad()
        result = loss(steps("cql", 2, 4).refine_names(None, "time"))
        result["loss_actor"].backward()
        assert all(p.grad is None for p in critic.parameters())
        result["loss_qvalue"].backward()
        assert all(p.grad.any() for p in critic.parameters())
