"""What ("next", "observation") holds where a simulator has already begun the next episode."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from rlstore import Collector, errors, rollout
from tests.collect.support import assert_as_by_hand, by_step, joined
from tests.collect.tensors.support import Grouped, Lab, Skill, twins

pytestmark = pytest.mark.filterwarnings("error")
WARNING = r"no final observation[\s\S]*compute_final_obs"


def assert_repeats_where_done(data, since=0):
    """From step `since` on, an episode's last step repeats its observation. All else is true."""
    true = rollout(Lab(), len(data), by_step).to_tensordict()
    done = true["next", "done"] & (torch.arange(len(data)) >= since)[:, None, None]
    true["next", "observation"] = true["observation"].where(done, true["next", "observation"])
    assert done.any() and (data == true).all()


@pytest.mark.parametrize("finals", [None, "alias"])
@pytest.mark.parametrize("wrap", [lambda env: env, Skill])
def test_without_a_final_observation_the_one_before_stands_in_with_one_warning(finals, wrap):
    with pytest.warns(UserWarning, match=WARNING) as caught:
        data = joined(Collector(wrap(Lab(finals)), by_step, frames_per_batch=6, total_frames=36))
    assert len(caught) == 1
    assert_repeats_where_done(data)


def test_episodes_that_terminate_need_no_final_observation():
    steps = rollout(Lab(None, lengths=[99, 2]), 9)
    assert steps["next", "terminated"].sum() == 4


@pytest.mark.parametrize("finals", ["new", "in place", "unseen"])
@pytest.mark.parametrize("since", [2, 6])
def test_a_final_observation_from_an_earlier_step_isnt_used(finals, since):
    env = Lab(finals)
    collector = Collector(env, by_step, frames_per_batch=3 * since)
    batches, env.finals = [next(collector)], None
    with pytest.warns(UserWarning, match=WARNING):
        batches += [next(collector), next(collector)]
    assert "final_obs" in env.extras
    assert_repeats_where_done(joined(batches), since)


@pytest.mark.parametrize("form", [torch.Tensor.numpy, list])
def test_nor_is_one_in_an_array_or_a_list(form):
    class Converting(Lab):
        def step(self, action):
            outcome = super().step(action)
            if isinstance(self.extras.get("final_obs"), torch.Tensor):
                self.extras["final_obs"] = form(self.extras["final_obs"])
            return outcome

    collector = Collector(env := Converting(), by_step, frames_per_batch=18)
    batches, env.finals = [next(collector)], None
    with pytest.warns(UserWarning, match=WARNING):
        batches.append(next(collector))
    assert_repeats_where_done(joined(batches), 6)


@pytest.mark.parametrize("finals", ["new", "in place"])
def test_a_batched_env_of_arrays_is_refused_when_its_final_observation_is_left_over(finals):
    env = Lab(finals)
    env.shown = torch.Tensor.numpy
    env.pay = lambda action: Lab.pay(env, torch.tensor(action))
    collector = Collector(env, frames_per_batch=18)
    assert_as_by_hand(next(collector), twins())
    env.finals = None
    with pytest.raises(errors.UnsupportedError, match="last observation of an episode is lost"):
        next(collector)


def test_a_key_that_the_final_observation_lacks_is_repeated():
    class Partial(Grouped):
        def step(self, action):
            outcome = super().step(action)
            self.extras.get("final_obs", {}).pop("critic", None)
            return outcome

    with pytest.warns(UserWarning, match=WARNING):
        steps = rollout(Partial(), 9).to_tensordict()
    before, after = steps["observation"], steps["next", "observation"]
    assert torch.equal(after["policy"], rollout(Lab(), 9)["next", "observation"])
    repeated = before["policy"].where(steps["next", "done"], after["policy"])
    assert torch.equal(after["critic", "half"], repeated)


def test_a_final_observation_from_before_the_reset_isnt_used():
    env = Lab(None)
    env.extras["final_obs"] = torch.full((3, 2), torch.nan)
    with pytest.warns(UserWarning, match=WARNING):
        assert_repeats_where_done(rollout(env, 9, by_step).to_tensordict())


@pytest.mark.parametrize("finals", ["new", "in place"])
def test_episodes_may_all_end_in_the_same_observation(finals):
    class Timeless(Lab):
        def restart(self, rows):
            self.clock[rows, 0] = -1
            return super().restart(rows)

    steps = rollout(Timeless(finals, lengths=[2]), 6)
    assert steps["next", "observation"][:, 0].tolist() == [[0, 1], [0, 2]] * 3


def test_rows_outside_the_mask_arent_used():
    class Masking(Skill):
        def step(self, actions):
            *outcome, info = super().step(actions)
            return *outcome, info | {"_final_observation": torch.zeros(3, dtype=torch.bool)}

    with pytest.warns(UserWarning, match=WARNING):
        assert_repeats_where_done(rollout(Masking(), 9, by_step).to_tensordict())


def test_final_observations_may_be_listed_as_gymnasium_lists_them():
    class Listing(Skill):
        def step(self, actions):
            *outcome, info = super().step(actions)
            finals = np.full(3, None)
            for row in np.flatnonzero(info.get("_final_observation", ())):
                finals[row] = info["final_observation"][row]
            return *outcome, {"final_obs": finals}

    assert_as_by_hand(rollout(Listing(), 9), twins())


def test_with_no_final_observation_a_vector_environment_must_declare_its_mode():
    with pytest.raises(errors.UnsupportedError, match="autoreset_mode"):
        rollout(Skill(finals=None, declared=False), 9)
    env = Skill(finals=None, declared=False)
    env.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with pytest.warns(UserWarning, match=WARNING):
        assert_repeats_where_done(rollout(env, 9, by_step).to_tensordict())


class Changing(gymnasium.ObservationWrapper):
    def __init__(self, observation, finals=False):
        super().__init__(Lab())
        self.observation, self.finals = observation, finals

    def step(self, action):
        *outcome, info = super().step(action)
        if self.finals and "final_obs" in info:
            info = {"final_obs": self.observation(info["final_obs"])}
        return *outcome, info


@pytest.mark.parametrize("change", [lambda x: x + 100, lambda x: x.add_(100)])
def test_a_wrapper_that_overlooks_final_observations_is_refused(change):
    with pytest.raises(errors.UnsupportedError, match=r'Changing.* not info\["final_obs"\]'):
        rollout(Changing(change), 9)


def test_a_wrapper_may_change_both_or_only_copy():
    true = rollout(Lab(), 9)["next", "observation"]
    assert torch.equal(rollout(Changing(torch.neg, True), 9)["next", "observation"], -true)
    assert torch.equal(rollout(Changing(torch.clone), 9)["next", "observation"], true)


def selecting(select):
    env = Changing(select)
    env.env = Grouped()
    return env


def test_a_wrapper_may_leave_keys_out():
    steps = rollout(selecting(lambda x: {"policy": x["policy"]}), 9)
    true = rollout(Lab(), 9)["next", "observation"]
    assert torch.equal(steps["next", "observation", "policy"], true)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda x: {"policy": x["policy"] + 1}, "changes the observations but not"),
        (lambda x: x["policy"], r'final observation has \("observation", "policy"\)'),
    ],
)
def test_but_not_change_or_move_the_others(select, message):
    with pytest.raises(errors.Error, match=message):
        rollout(selecting(select), 9)
