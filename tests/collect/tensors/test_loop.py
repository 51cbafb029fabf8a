"""Simulators of batched tensors give the steps that single environments do, without a wait."""

import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.utils._python_dispatch import TorchDispatchMode

import rlstore
from rlstore import Collector, errors, rollout
from tests.collect.support import (
    Counting,
    assert_as_by_hand,
    by_step,
    contents,
    counting_pair,
    joined,
)
from tests.collect.tensors.support import LENGTHS, Grouped, Lab, Skill, Taking, twins
from tests.fused.support import cost

pytestmark = pytest.mark.filterwarnings("error")

KINDS = {
    "lab": Lab,
    "lab in place": partial(Lab, "in place"),
    "lab unseen": partial(Lab, "unseen"),
    "lab wrapped": lambda **options: gymnasium.wrappers.OrderEnforcing(Lab(**options)),
    "skill": Skill,
    "skill undeclared": partial(Skill, declared=False),
    "skill wrapped": lambda **options: VectorWrapper(Skill(**options)),
}
kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def counter(data):
    """Carries the number of steps that it has taken in an episode."""
    seen = {"saw_init": data["is_init"], "saw_stream": data["stream"]}
    return by_step(data) | seen | {("next", "age"): data["age"] + 1}


def stateful(env, steps, **options):
    frames, initial = steps * env.unwrapped.num_envs, {"age": torch.full((2,), 10.0)}
    return Collector(env, counter, frames_per_batch=frames, initial_state=initial, **options)


@kinds
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("policy", [None, by_step])
def test_the_steps_are_those_of_single_environments(make, steps, policy):
    data = joined(Collector(make, policy, frames_per_batch=3 * steps, total_frames=48))
    assert data.shape == (16, 3) and len(data["action"].unique()) == 3
    assert_as_by_hand(data, twins())


def test_a_batch_has_the_keys_and_dtypes_of_any_other():
    makers = iter(twins()).__next__
    assert contents(rollout(Lab(), 7, by_step)) == contents(rollout(makers, 7, by_step, num_envs=3))


@pytest.mark.parametrize("make", [Lab, Skill])
def test_a_batch_of_one(make):
    assert_as_by_hand(rollout(make(lengths=[3]), 7), twins([3]))


def test_a_batch_of_one_that_is_wrapped_as_a_single_environment_is_one():
    env = Counting()
    env.num_envs = 1
    env.single_observation_space, env.single_action_space = env.observation_space, env.action_space
    assert_as_by_hand(rollout(gymnasium.Wrapper(env), 7), [Counting()])


@kinds
def test_state_is_carried_and_restarts_with_each_episode(make):
    data = joined(stateful(make(), 4, total_frames=36, first_stream=7, init_random_frames=5))
    assert_as_by_hand(data, twins())
    assert torch.equal(data["age"], 10 + data["observation"][..., 1:].expand(-1, -1, 2))
    assert torch.equal(data["saw_init"], data["is_init"])
    assert data["saw_stream"].tolist() == data["stream"].tolist() == [[7, 8, 9]] * 12
    assert torch.equal(data["action"][2:], data["observation"][2:, :, 1].long() % 3)


@pytest.mark.parametrize(
    "output",
    [
        lambda t: torch.full((3, 2), t, dtype=torch.float64),
        lambda t: torch.ones(3, 1 + t // 2),
        lambda t: [t, 0, 1],
        lambda t: ["a", "b", "c" * t],
    ],
)
def test_a_policys_other_outputs_are_kept_as_on_the_host(output):
    def run(env, **options):
        times, reused = iter(range(5)), torch.zeros(3)

        def policy(data):
            return by_step(data) | {("a", "reused"): reused.add_(1), "b": output(next(times))}

        return contents(rollout(env, 5, policy, **options))

    assert run(Lab()) == run(iter(twins()).__next__, num_envs=3)


def test_an_output_must_keep_its_dtype():
    values = iter([torch.ones(3), torch.ones(3).half()])
    with pytest.raises(errors.DtypeError, match='"value" has dtype float16'):
        rollout(Lab(), 2, lambda data: by_step(data) | {"value": next(values)})


def test_outputs_must_be_one_for_each_environment():
    with pytest.raises(errors.ShapeError, match="batch size 2, but there are 3"):
        rollout(Lab(), 2, lambda data: by_step(data) | {"value": torch.ones(2)})


def test_a_policy_may_edit_its_input_and_the_caller_a_batch():
    def scribbling(data):
        action = by_step(data)
        for key in ("observation", "is_init", "stream"):
            data[key].zero_()
        return action

    batches = []
    for batch in Collector(Lab(), scribbling, frames_per_batch=6, total_frames=36):
        batches.append(batch.clone())
        for value in batch.values():
            value.zero_()
    assert_as_by_hand(joined(batches), twins())
    assert batches[-1]["stream"][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("wrap", [lambda env: env, Skill])
def test_nested_observations_keep_their_keys_and_dtypes(wrap):
    act = TensorDictModule(lambda x: x[:, 1].long() % 3, [("observation", "policy")], ["action"])
    steps, plain = rollout(wrap(Grouped()), 9, act), rollout(Lab(), 9, by_step)
    for key in (("observation",), ("next", "observation")):
        assert torch.equal(steps[*key, "policy"], plain[key])
        assert torch.equal(steps[*key, "critic", "half"], plain[key])
        assert steps[*key, "critic", "rgb"].dtype is torch.uint8
        assert torch.equal(steps[*key, "critic", "rgb"][..., 1, 0], plain[key][..., 1])


@pytest.mark.parametrize(
    ("shown", "key"),
    [
        (lambda x: TensorDict(a=x, batch_size=[3]), "a"),
        (lambda x: (x[:, 0], x), "1"),
        (lambda x: {"a": x[:, 0], "b": x.numpy()}, "b"),
        (lambda x: {"a": x.double().requires_grad_()}, "a"),
    ],
)
def test_other_forms_of_observation(shown, key):
    env = Lab()
    env.shown = shown
    following = rollout(env, 9)["next", "observation", key]
    assert torch.equal(following, rollout(Lab(), 9)["next", "observation"])
    assert following.dtype is torch.float32 and not following.requires_grad


def test_it_runs_in_inference_mode():
    with torch.inference_mode():
        assert_as_by_hand(rollout(Lab("in place"), 9, by_step), twins())


def test_a_collector_may_leave_inference_mode():
    collector = Collector(Lab(), by_step, frames_per_batch=3)
    with torch.inference_mode():
        first = next(collector)
    assert_as_by_hand(joined([first, *(next(collector) for _ in range(6))]), twins())


# The device.


@pytest.mark.parametrize(
    "make", [*KINDS.values(), partial(Lab, None, [99, 2, 99])], ids=[*KINDS, "no finals"]
)
@pytest.mark.parametrize("acts", [True, False])
def test_no_batch_waits_for_the_device(make, acts):
    collector = stateful(make(), 6) if acts else Collector(make(), frames_per_batch=18)
    next(collector)  # each alarm looks up the address of its flag once
    next(collector)
    assert cost(collector.__next__).waits == 0
    assert cost(partial(next, Collector(Counting, by_step, frames_per_batch=6))).waits >= 6


@kinds
@pytest.mark.parametrize("acts", [True, False])
def test_everything_stays_on_a_device_that_has_no_values_to_read(make, acts):
    env = make(device="meta")
    collector = stateful(env, 6, seed=0) if acts else Collector(env, frames_per_batch=18)
    with collector:
        for steps in (next(collector), next(collector)):
            assert {(x.device.type, *x.shape[:2]) for x in steps.values()} == {("meta", 6, 3)}


@pytest.mark.parametrize("dtypes", [{}, {"reward": torch.float64}])
def test_float64_comes_onto_a_device_only_on_request(dtypes):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                made.add(result.dtype)
            return result

    made = set()
    with Noting():
        steps = next(Collector(Lab(device="meta"), frames_per_batch=18, dtypes=dtypes))
    assert (torch.float64 in made) == bool(dtypes)
    assert steps["next", "reward"].dtype is dtypes.get("reward", torch.float32)


@pytest.mark.parametrize("make", [Lab, Skill])
def test_the_python_that_runs_doesnt_grow_with_the_environments(make):
    def lines_run(copies):
        collector, lines = stateful(make(lengths=LENGTHS * copies), 6), []
        next(collector)

        def trace(frame, event, _):
            lines.append(event)
            return trace if "rlstore" in frame.f_code.co_filename else None

        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            next(collector)
        finally:
            sys.settrace(outer)
        return len(lines)

    assert lines_run(300) <= lines_run(1)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_on_a_card_no_batch_synchronises():
    class Resident(Lab):
        def step(self, action):
            torch.cuda.set_sync_debug_mode("default")  # its own clock is copied from the host
            outcome = super().step(action)
            torch.cuda.set_sync_debug_mode("error")
            return outcome

    collector = stateful(Resident(device="cuda"), 6, seed=0)
    try:
        batches = [next(collector), next(collector)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda for value in batches[0].values())
    assert_as_by_hand(joined(batches).cpu(), twins())
    assert next(stateful(Lab(device="cuda"), 2, device="cpu"))["observation"].is_cpu


# Seeds, buffers and workers.


def test_a_seed_covers_a_simulator_that_uses_the_global_generator():
    class Noisy(Lab):
        def reset(self, *, seed=None, options=None):
            torch.manual_seed(seed)
            return super().reset()

        def shown(self, tensor):
            return tensor + torch.rand(3, 2)

    def run(seed):
        batches = []
        for batch in Collector(Noisy(), frames_per_batch=15, total_frames=45, seed=seed):
            batches.append(batch)
            torch.rand(1)
        return joined(batches)

    first = run(1)
    after = torch.rand(1)
    assert (first == run(1)).all()
    for key in ("observation", "action"):
        assert not torch.equal(first[key], run(2)[key])
    torch.manual_seed(0)
    assert torch.equal([torch.rand(1) for _ in range(4)][-1], after)


def test_batches_link_up_in_a_buffer():
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(99), n_step=3, gamma=1.0)
    for steps in Collector(Lab(), frames_per_batch=3, total_frames=90):
        buffer.extend(steps)
    batch = buffer.sample(100)
    ahead = (torch.tensor(LENGTHS)[batch["stream"]] - batch["observation"][:, 1]).clamp(max=3)
    assert torch.equal(batch["next", "observation"][:, 1], batch["observation"][:, 1] + ahead)


def test_a_worker_has_a_simulator_of_its_own():
    options = {"frames_per_batch": 12, "total_frames": 24, "workers": 1}
    assert_as_by_hand(joined(Collector(Lab, by_step, **options)), twins())


def test_only_a_simulator_from_a_factory_is_closed():
    passed, made = Lab(), Lab()
    rollout(gymnasium.Wrapper(passed), 1)
    rollout(lambda: made, 1, num_envs=3)
    assert (passed.closed, made.closed) == (0, 1) and "step" not in vars(passed)


def test_dtypes():
    dtypes = {"observation": torch.uint8, "reward": torch.float64}
    steps = next(Collector(Lab(), frames_per_batch=9, dtypes=dtypes))
    assert steps["next", "observation"].dtype is torch.uint8
    assert steps["next", "reward"].dtype is torch.float64
    env = Lab()
    env.shown = lambda tensor: tensor / 2
    with pytest.raises(errors.DtypeError, match='"observation" has the float32 value 0.5'):
        next(Collector(env, frames_per_batch=9, dtypes=dtypes))


# Actions.

INF = np.inf
SPACES = {
    "box": spaces.Box(np.float32([-2, 5]), np.float32([0, 6])),
    "unbounded": spaces.Box(np.float32([-INF, 1, -INF, 0]), np.float32([INF, INF, -1, 1])),
    "double": spaces.Box(-1, 1, (), np.float64),
    "integers": spaces.Box(250, 255, (2,), np.uint8),
    "wide": spaces.Box(-(2**40), 2**40, (2,), np.int64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 5], start=[0, -1]),
    "binary": spaces.MultiBinary(2),
}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_random_actions_are_distributed_as_gymnasiums(space):
    env = Taking(space, lengths=[9] * 2000)
    steps = rollout(env, 2, seed=0)
    ours = torch.cat(env.actions).numpy()
    assert ours.dtype == space.dtype and all(np.array(x) in space for x in ours[::40])
    assert np.allclose(steps["action"].flatten(0, 1), ours)
    env.action_space.seed(0)
    theirs = np.concatenate([env.action_space.sample() for _ in range(2)])
    for statistic in (np.mean, np.std):
        assert (abs(statistic(ours, 0) - statistic(theirs, 0)) < 0.1 * theirs.std(0)).all()


def test_nested_actions_arrive_as_the_space_has_them():
    env = Taking(spaces.Dict(arm=SPACES["box"], hand=spaces.Tuple([SPACES["discrete"]])))
    action = {"arm": torch.ones(3, 2, dtype=torch.float64), "hand": {"0": [1, 0, -1]}}
    rollout(env, 1, lambda _: {"action": action})
    rollout(env, 1)
    assert env.actions[0]["hand"][0].tolist() == [1, 0, -1]
    for taken in env.actions:
        assert (taken["arm"].dtype, type(taken["hand"])) == (torch.float32, tuple)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (torch.tensor([0, 3, 1]), 'wrote 3 in "action", but the actions run from 0 to 2'),
        (torch.tensor([0, 0.5, 1]), '"action" has the float32 value 0.5'),
        (torch.zeros(3, 1), r"shape \(3, 1\), but 3 environment\(s\) take \(3,\)"),
    ],
)
def test_a_bad_action_is_refused(action, message):
    env = Taking(spaces.Discrete(3))
    with pytest.raises(errors.Error, match=message):
        rollout(env, 2, lambda _: {"action": action})
    assert not env.actions


# Other interfaces.


def altered(change):
    env = Lab()
    env.step = lambda action: change(*Lab.step(env, action))
    return env


def test_signals_may_be_columns_numbers_or_arrays():
    env = altered(lambda x, r, a, b, info: (x, r[:, None], a.long(), b.numpy(), info))
    assert_as_by_hand(rollout(env, 9), twins())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, r, a, b, info: (x, r, a | b, info), "returned 4 values"),
        (lambda x, r, *rest: (x, r.sum(), *rest), r'"reward" with shape \(\)'),
        (lambda x, r, *rest: (x, r.double() * 1e300, *rest), r'"reward"\) has the float64 value'),
        (lambda x, r, *rest: (x, r * 0 + 3e38, *rest), r'"episode_reward"\) has the float64'),
        (lambda x, r, *rest: (x, None, *rest), '"reward" as None'),
        (lambda x, *rest: (x[:1], *rest), r'"observation" has shape \(1, 2\)'),
        (lambda x, *rest: ({"a": x}, *rest), 'its first observation had "observation"'),
        (lambda x, *rest: ("text", *rest), "must be dense tensors"),
        (lambda x, *rest: (x, *rest[:3], {"final_obs": x[:1]}), "in the simulator's final"),
    ],
)
def test_a_simulator_that_breaks_its_contract_is_told_how(change, message):
    with pytest.raises(errors.Error, match=message):
        rollout(altered(change), 2)


def test_a_flag_that_is_never_set_may_be_false():
    env = altered(lambda x, r, a, b, info: (x, r, False, a | b, info))
    assert_as_by_hand(rollout(env, 9), [Counting(length) for length in LENGTHS])
    with pytest.raises(errors.ShapeError, match='"truncated" with shape'):
        rollout(gymnasium.wrappers.TimeLimit(Lab(), 2), 3)


@pytest.mark.parametrize("shown", [torch.Tensor.numpy, lambda x: [x, x]])
def test_other_observations_than_tensors_need_a_space(shown):
    env = Lab()
    env.shown, env.single_observation_space = shown, None
    with pytest.raises(errors.UnsupportedError, match="has no single_observation_space"):
        rollout(env, 1)


def test_max_steps_and_another_number_of_environments_are_refused():
    with pytest.raises(errors.ArgumentError, match="Lab prevents"):
        Collector(Lab(), frames_per_batch=3, max_steps=2)
    with pytest.raises(errors.ArgumentError, match="has 3"):
        Collector(Lab(), frames_per_batch=6, num_envs=2)


@pytest.mark.parametrize("name", ["box", "double", "discrete"])
def test_a_simulator_may_have_only_the_action_space_of_its_batch(name):
    told, untold = Taking(SPACES[name]), Taking(SPACES[name])
    untold.single_action_space = untold.single_observation_space = None
    assert contents(rollout(untold, 4, seed=0)) == contents(rollout(told, 4, seed=0))


def test_a_simulator_that_shows_no_single_action_space_is_told_to():
    env = Taking(spaces.Dict(arm=SPACES["box"]))
    env.single_action_space = None
    with pytest.raises(errors.Error, match="give it a single_action_space"):
        rollout(env, 1)


def test_maniskill_must_be_wrapped_to_restart_its_episodes():
    class Wrapped(Skill):
        unwrapped = property(lambda self: self.inner)

    bare = type("BaseEnv", (Lab,), {"__module__": "mani_skill.envs.sapien_env"})
    env = Wrapped(bare())
    env.auto_reset = False
    for refused in (bare(), env):
        with pytest.raises(errors.UnsupportedError, match=r"ManiSkillVectorEnv\(env\)"):
            rollout(refused, 1)
    env.auto_reset = True
    assert_as_by_hand(rollout(env, 9), twins())


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED, None])
def test_tensors_under_the_other_modes_go_through_the_host(mode):
    class Converting(VectorEnv):
        def __init__(self):
            self.inner = inner = counting_pair(mode or AutoresetMode.NEXT_STEP)
            self.num_envs, self.action_space = 2, inner.action_space
            self.single_observation_space = inner.single_observation_space
            self.single_action_space = inner.single_action_space
            if mode:
                self.metadata, self.device = {"autoreset_mode": mode}, "cpu"

        def reset(self, **options):
            return torch.tensor(self.inner.reset(**options)[0]), {}

        def step(self, actions):
            assert type(actions) is np.ndarray
            return *map(torch.tensor, self.inner.step(actions)[:4]), {}

    steps = rollout(Converting(), 9)
    assert steps["next", "done"].any()
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 1])).all()
