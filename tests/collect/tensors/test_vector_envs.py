"""A VectorEnv that returns tensors is given NumPy actions if it takes them, and tensors if not."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rlstore import Collector, errors, rollout
from tests.collect.support import Counting, assert_as_by_hand, by_step, contents, joined
from tests.collect.tensors.support import Lab, Skill, twins

pytestmark = pytest.mark.filterwarnings("error")
SAME, NEXT = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


class Native(VectorEnv):
    """The twins behind a VectorEnv of its own, which takes arrays and returns `convert`'s."""

    def __init__(self, mode, declared, convert=torch.tensor, device="cpu"):
        self.inner = inner = SyncVectorEnv([lambda x=x: x for x in twins()], autoreset_mode=mode)
        self.metadata, self.convert = {"autoreset_mode": mode} if declared else {}, convert
        self.num_envs, self.action_space = 3, inner.action_space
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space
        if device:
            self.device = device

    def reset(self, **options):
        return self.convert(self.inner.reset(**options)[0]), {}

    def step(self, actions):
        assert type(actions) is np.ndarray
        *outcome, info = self.inner.step(actions)
        return *map(self.convert, outcome), info


class Adapter(Native):
    unwrapped = property(lambda self: self.inner.envs[0])


class Repeating(Native):
    def step(self, actions):
        *outcome, _ = super().step(actions)
        return *outcome, {"final_observation": outcome[0]}


class Tolerant(Lab):
    def pay(self, action):
        self.actions.append(type(action))
        super().pay(torch.as_tensor(action).clone())


def batches(env, policy=None):
    collector = Collector(env, policy, frames_per_batch=12, total_frames=48, seed=3)
    return [contents(batch) for batch in collector]


@pytest.mark.parametrize(("mode", "declared"), [(NEXT, False), (NEXT, True), (SAME, True)])
@pytest.mark.parametrize("device", ["cpu", None])
@pytest.mark.parametrize("policy", [None, by_step])
@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper])
def test_one_that_takes_arrays_gives_what_it_would_if_it_returned_them(
    mode, declared, device, policy, wrap
):
    tensors = batches(wrap(Native(mode, declared, device=device)), policy)
    assert tensors == batches(Native(mode, True, np.array), policy)


@pytest.mark.parametrize("kind", [Adapter, Repeating])
@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_an_undeclared_mode_is_next_step_without_a_sign_of_another(kind, convert):
    assert batches(kind(NEXT, False, convert)) == batches(Native(NEXT, True, np.array))


class Noisy(Native):
    def __init__(self):
        super().__init__(NEXT, True, lambda x: x + torch.rand(()).item() if x.ndim == 2 else x)

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(seed)
        return super().reset()


def test_one_that_seeds_the_global_generator_goes_on_drawing_from_it():
    noise = rollout(Noisy(), 1, seed=5)["next", "observation"][0, 0, 0]
    torch.manual_seed(5)
    assert noise == [torch.rand(()) for _ in range(2)][1]


@pytest.mark.parametrize("declared", [True, False])
def test_final_observations_of_the_whole_batch_are_read_on_the_host(declared):
    env = Skill(Tolerant(), declared)
    assert_as_by_hand(joined(Collector(env, frames_per_batch=12, total_frames=48)), twins())
    assert set(env.inner.actions) == {np.ndarray}


@pytest.mark.parametrize("finals", [None, "alias"])
def test_the_host_has_a_simulators_rule_for_missing_final_observations(finals):
    def run(env):
        with pytest.warns(UserWarning, match="no final observation") as caught:
            steps = batches(env, by_step)
        assert len(caught) == 1
        return steps

    assert run(Skill(Tolerant(finals))) == run(Lab(finals))


@pytest.mark.filterwarnings("error")
def test_a_simulator_doesnt_take_the_mode_that_an_older_gymnasium_left_in_its_metadata(monkeypatch):
    expected = batches(Lab())
    monkeypatch.setattr("gymnasium.__version__", "1.3.0")
    monkeypatch.setitem(Lab.metadata, "autoreset_mode", "NextStep")
    with pytest.warns(UserWarning, match="a dict of its own"):
        assert batches(Lab()) == expected
    monkeypatch.setattr(Lab, "metadata", {"autoreset_mode": "SameStep"})
    assert batches(Lab()) == expected


def test_one_that_fails_on_arrays_starts_again_as_a_simulator():
    class Strict(Tolerant):
        def pay(self, action):  # its clock has moved by now
            super().pay(action.clone())

    env = VectorWrapper(Skill(Strict()))
    assert batches(env) == batches(Lab())
    assert set(env.env.inner.actions) == {torch.Tensor} and "step" not in vars(env.env)


@pytest.mark.parametrize("space", ["action_space", "single_observation_space"])
def test_one_that_lacks_a_space_of_gymnasiums_is_a_simulator_at_once(space):
    env = Skill(Tolerant())
    delattr(env, space)
    assert_as_by_hand(rollout(env, 9), twins())
    assert set(env.inner.actions) == {torch.Tensor}


@pytest.mark.parametrize("failing", [1, 4])
def test_a_later_failure_is_raised(failing):
    env, calls = Native(SAME, True), itertools.count()
    env.step = lambda actions: Native.step(env, actions) if next(calls) != failing else 1 / 0
    with pytest.raises(ZeroDivisionError):
        batches(env)


def test_a_failure_with_both_kinds_of_action_shows_both():
    def step(actions):
        raise KeyError(type(actions).__name__)

    env = Native(SAME, True)
    env.step = step
    with pytest.raises(KeyError, match="Tensor") as caught:
        rollout(env, 1)
    assert "ndarray" in str(caught.value.__context__)


def test_a_policys_mistake_isnt_given_a_second_try():
    actions = iter([7, 0])
    with pytest.raises(errors.RangeError):
        rollout(Native(SAME, True), 1, lambda _: {"action": torch.full((3,), next(actions))})


def test_maniskills_own_has_tensors_from_its_first_step():
    bare = type("BaseEnv", (Tolerant,), {"__module__": "mani_skill.envs.sapien_env"})()
    members = {"__module__": "mani_skill.vector", "auto_reset": True, "unwrapped": bare}
    steps = rollout(type("ManiSkillVectorEnv", (Skill,), members)(bare, declared=False), 9)
    assert_as_by_hand(steps, twins())
    assert set(bare.actions) == {torch.Tensor}


def one_of_a_batch():
    env = Counting()
    env.num_envs = 1
    env.single_observation_space, env.single_action_space = env.observation_space, env.action_space
    return env


def test_a_single_environment_with_a_batchs_attributes_may_be_wrapped():
    def stacked(env):
        return batches(gymnasium.wrappers.FrameStackObservation(env, 2))

    assert stacked(one_of_a_batch()) == stacked(Counting())


def test_a_simulator_of_one_needs_no_spaces_of_its_batch():
    env = Lab(lengths=[3])
    del env.observation_space, env.action_space
    assert_as_by_hand(rollout(env, 7), twins([3]))
