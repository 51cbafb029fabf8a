"""`rlstore.sb3.ReplayBuffer`, held against Stable-Baselines3's own buffers."""

import copy
import pickle

import numpy as np
import pytest
import torch

from rlstore.errors import (
    ArgumentError,
    DtypeError,
    EmptyError,
    EntryError,
    ShapeError,
    UnsupportedError,
)
from tests.interrupts import POINTS, sweep

sb3 = pytest.importorskip("stable_baselines3")

import gymnasium as gym  # noqa: E402
from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers, vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402

from rlstore.sb3 import ReplayBuffer  # noqa: E402

VECTOR, ACTION = spaces.Box(-1, 1, (9,), np.float32), spaces.Box(-1, 1, (2,), np.float64)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Noise(gym.Env):
    """Random observations that now and then stand still, in episodes that end in both ways."""

    def __init__(self, observation_space, action_space=ACTION, length=7):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space, self.length = action_space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time, self.seen = 0, self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        self.time += 1
        if self.np_random.random() < 0.8:
            self.seen = self.observation_space.sample()
        ended = bool(self.np_random.random() < 1 / self.length)
        return self.seen, self.np_random.normal(), ended, self.time == self.length, {}


def environments(space, count=1, stack=1, transpose=False, **arguments):
    env = vec_env.DummyVecEnv([lambda: Noise(space, **arguments)] * count)
    env = vec_env.VecFrameStack(env, stack) if stack > 1 else env
    env = vec_env.VecTransposeImage(env) if transpose else env
    env.seed(0)
    env.action_space.seed(0)
    return env


def steps(env, count):
    """The arguments of `add`, as Stable-Baselines3's algorithms pass them."""
    observation = env.reset()
    for _ in range(count):
        observation = copy.deepcopy(observation)
        action = np.stack([env.action_space.sample() for _ in range(env.num_envs)])
        after, reward, done, infos = env.step(action)
        following = copy.deepcopy(after)
        for i in done.nonzero()[0]:
            final = infos[i]["terminal_observation"]
            if isinstance(final, dict):
                for key in final:
                    following[key][i] = final[key]
            else:
                following[i] = final
        yield observation, following, action, reward, done, infos
        observation = after


def pair(env, size=20, ours=None, **arguments):
    given = size, env.observation_space, env.action_space, "cpu", env.num_envs
    kind = buffers.NStepReplayBuffer if "n_steps" in arguments else buffers.ReplayBuffer
    kind = buffers.DictReplayBuffer if isinstance(given[1], spaces.Dict) else kind
    return ReplayBuffer(*given, **arguments, **ours or {}), kind(*given, **arguments)


def filled(env, count=50, **arguments):
    both = pair(env, **arguments)
    for step in steps(env, count):
        for buffer in both:
            buffer.add(*step)
    return both


def drawn(buffer, env=None):
    np.random.seed(0)
    return buffer.sample(100, env)


def assert_alike(ours, theirs, env=None):
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    found, expected = drawn(ours, env), drawn(theirs, env)
    assert type(found) is type(expected)
    torch.testing.assert_close(found._asdict(), expected._asdict(), rtol=0, atol=0)


MIXED = spaces.Dict(camera=image(16, 16, 1), state=VECTOR, mode=spaces.Discrete(3))
CASES = {
    "vector": (VECTOR, {}),
    "discrete": (spaces.Discrete(5), {"action_space": spaces.Discrete(3)}),
    "multi": (spaces.MultiDiscrete([3, 4]), {"action_space": spaces.MultiDiscrete([2, 5])}),
    "binary": (spaces.MultiBinary([2, 3]), {"action_space": spaces.MultiBinary(3)}),
    "matrix actions": (VECTOR, {"action_space": spaces.Box(-1, 1, (2, 3))}),
    "stacked vectors": (VECTOR, {"stack": 3}),
    "frames last": (image(16, 16, 1), {"stack": 4}),
    "frames transposed": (image(16, 16, 1), {"stack": 4, "transpose": True}),
    "frames first": (image(1, 16, 16), {"stack": 4}),
    "colour last": (image(16, 16, 3), {"stack": 3}),
    "colour transposed": (image(16, 16, 3), {"stack": 3, "transpose": True}),
    "colour": (image(16, 16, 3), {}),
    "depth": (spaces.Box(0, 1, (16, 16, 1), np.float32), {"stack": 4}),
    "grey": (image(20, 20), {}),
    "dict": (MIXED, {}),
    "stacked dict": (spaces.Dict(camera=image(16, 16, 1), state=VECTOR), {"stack": 4}),
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_the_samples_are_those_of_sb3(name, count):
    env = environments(CASES[name][0], count, **CASES[name][1])
    ours, theirs = pair(env)
    lean = pair(env, ours={"optimize_memory_usage": True})[0]
    for time, step in enumerate(steps(env, 50)):
        for buffer in ours, lean, theirs:
            buffer.add(*step)
        if time in (0, 4, 19, 49):
            assert_alike(ours, theirs)
            assert_alike(lean, theirs)


@pytest.mark.parametrize("size", [1, 2, 300])
@pytest.mark.parametrize("shuffled", [False, True])
def test_nothing_is_lost_as_the_pool_grows_and_laps(size, shuffled):
    env = environments(image(16, 16, 3), 2, stack=3)
    ours, theirs = pair(env, size)
    written = list(steps(env, 400))
    for position in np.random.default_rng(0).permutation(400) if shuffled else range(400):
        ours.add(*written[position])
        theirs.add(*written[position])
    assert np.array_equal(ours.observations, theirs.observations)
    assert np.array_equal(ours.next_observations, theirs.next_observations)


@pytest.mark.parametrize(
    ("frame", "transpose"),
    [((32, 32, 1), True), ((32, 32, 1), False), ((1, 32, 32), False), ((32, 32, 3), True)],
)
def test_each_frame_is_stored_once(frame, transpose):
    env = environments(image(*frame), 2, stack=4, transpose=transpose, length=100)
    ours, _ = filled(env, 350, size=200)
    assert ours.nbytes / 200 < 1.05 * np.prod(frame)


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("name", ["vector", "frames transposed"])
@pytest.mark.parametrize("written", [5, 50])
def test_n_steps(name, timeouts, written):
    env = environments(CASES[name][0], 2, **CASES[name][1])
    assert_alike(*filled(env, written, n_steps=3, gamma=0.9, handle_timeout_termination=timeouts))


def test_n_steps_of_dict_observations():
    env = environments(spaces.Dict(state=VECTOR), 2)
    ours, _ = pair(env, ours={"n_steps": 3})
    theirs = buffers.NStepReplayBuffer(20, VECTOR, ACTION, "cpu", 2, n_steps=3)
    for observation, following, *rest in steps(env, 30):
        ours.add(observation, following, *rest)
        theirs.add(observation["state"], following["state"], *rest)
    found, expected = drawn(ours), drawn(theirs)
    assert torch.equal(found.next_observations["state"], expected.next_observations)
    assert torch.equal(found.rewards, expected.rewards)
    assert torch.equal(found.discounts, expected.discounts)


@pytest.mark.parametrize(
    ("space", "arguments"), [(VECTOR, {}), (VECTOR, {"n_steps": 3}), (MIXED, {})]
)
def test_vec_normalize(space, arguments):
    keys = ["state"] if space is MIXED else None
    normalizer = vec_env.VecNormalize(environments(space, 2), norm_obs_keys=keys)
    list(steps(normalizer, 20))
    assert_alike(*filled(environments(space, 2), **arguments), normalizer)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_subclass_converts_every_array_with_its_own_to_torch(n_steps):
    class InDoubles(ReplayBuffer):
        def to_torch(self, array):
            return super().to_torch(array).double()

    space = spaces.Dict({"position": VECTOR, "pixels": image(3, 36, 36)})
    rb, env = InDoubles(8, space, ACTION, "cpu", n_steps=n_steps), environments(space)
    seen = env.reset()
    rb.add(seen, seen, np.zeros((1, 2)), np.ones(1), np.zeros(1), [{}])
    now, action, later, *others = rb.sample(2)
    tensors = [*now.values(), action, *later.values(), *(x for x in others if x is not None)]
    assert {x.dtype for x in tensors} == {torch.float64} and len(tensors) == 7 + (n_steps > 1)


def test_the_arrays_read_as_those_of_sb3():
    ours, theirs = filled(environments(image(16, 16, 1), 2, stack=4), 7)
    mask, rows = theirs.rewards > 0, np.array([3, 0, -1])
    indices = [3, -1, slice(7), rows, mask, (rows, 1), (rows, rows % 2, slice(None)), (..., 0)]
    for index in [*indices, (slice(None), 0, 2), (mask, 1), (None, 1), (1, 0, rows)]:
        assert np.array_equal(ours.observations[index], theirs.observations[index]), index
    for name in "next_observations", "actions", "rewards", "dones", "timeouts":
        assert getattr(ours, name).dtype == getattr(theirs, name).dtype
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))


def test_shared_frames_are_not_assigned_and_the_advice_works():
    env = environments(image(16, 16, 1), stack=4)
    with pytest.raises(UnsupportedError, match="dedupe=False"):
        filled(env)[0].observations[0] = 1
    both = filled(env, ours={"dedupe": False})
    for buffer in both:
        buffer.observations[0] = 1
    assert_alike(*both)


def test_a_data_set_put_in_place_of_the_arrays():
    source = filled(environments(VECTOR))[1]
    ours = ReplayBuffer(20, VECTOR, ACTION, "cpu")
    for name in "observations next_observations actions rewards dones timeouts pos full".split():  # noqa: SIM905
        setattr(ours, name, getattr(source, name))
    assert_alike(ours, source)


def test_reset_extend_and_copies():
    env = environments(image(16, 16, 1), 2, stack=4)
    ours, theirs = filled(env)
    ours.reset(), theirs.reset()
    with pytest.raises(EmptyError):
        ours.sample(1)
    columns = list(zip(*steps(env, 4), strict=True))
    ours.extend(*columns), theirs.extend(*columns)
    copies = [ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours, 5))]
    for step in steps(env, 25):
        theirs.add(*step)
        for each in copies:
            each.add(*step)
            assert_alike(each, theirs)


def test_a_pickle_has_only_the_frames_that_were_written():
    ours, _ = filled(environments(image(32, 32, 1), stack=4), 10, size=2000)
    assert len(pickle.dumps(ours)) < 200 * 1024


def test_a_box_of_one_number():
    space = spaces.Box(0, 9, ())
    rb, seen = ReplayBuffer(2, space, spaces.Discrete(2), n_envs=2), np.float32([1, 2])
    rb.add(seen, seen + 2, np.zeros(2, int), np.zeros(2), np.zeros(2), [{}, {}])
    batch = rb.sample(20)
    assert (batch.next_observations - batch.observations).tolist() == [2] * 20


def test_a_cleanrl_loop():
    envs = gym.make_vec("Pendulum-v1", 2, "sync")
    envs.single_observation_space.dtype = np.float32
    given = 1e2, envs.single_observation_space, envs.single_action_space, torch.device("cpu")
    ours = ReplayBuffer(*given, n_envs=2, handle_timeout_termination=False)
    theirs = buffers.ReplayBuffer(100, *given[1:], n_envs=2, handle_timeout_termination=False)
    observation, _ = envs.reset(seed=0)
    for _ in range(60):
        action = envs.action_space.sample()
        after, reward, terminated, _, infos = envs.step(action)
        step = observation.astype(np.float64), after, action, reward, terminated, infos
        ours.add(*step), theirs.add(*step)
        observation = after
    assert_alike(ours, theirs)
    with pytest.raises(ArgumentError, match="handle_timeout_termination=False"):
        ReplayBuffer(*given, n_envs=2).add(*step)


def test_the_values_of_one_plain_environment():
    ours, theirs = pair(environments(VECTOR, action_space=spaces.Discrete(3)))
    ours.add(torch.ones(9), [0.5] * 9, 2, 1, True, [{}])
    theirs.add(np.ones(9), np.full(9, 0.5), np.array(2), 1, True, [{}])
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    ("position", "spoil", "error", "words"),
    [
        (0, lambda x: {**x, "state": x["state"][0]}, ShapeError, r'obs\["state"\] has shape \(9,'),
        (1, lambda x: {**x, "state": x["state"].T}, ShapeError, "next_obs"),
        (1, lambda x: {**x, "camera": x["camera"] / 255}, DtypeError, "uint8"),
        (1, lambda x: {**x, "mode": [None, 1]}, DtypeError, "mode"),
        (1, lambda x: {"state": x["state"]}, EntryError, "camera"),
        (0, lambda x: x["state"], EntryError, "dict"),
        (2, lambda x: x + 0.5, DtypeError, "action"),
        (2, lambda x: x[0], ShapeError, "action"),
        (3, lambda x: [1, [2]], DtypeError, "reward"),
        (4, lambda x: x[:1], ShapeError, "done"),
        (5, lambda x: x[:1], ArgumentError, "infos"),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(position, spoil, error, words):
    env = environments(MIXED, 2, action_space=spaces.Discrete(3))
    ours, theirs = filled(env, 12)
    step = list(next(steps(env, 1)))
    step[position] = spoil(step[position])
    with pytest.raises(error, match=words):
        ours.add(*step)
    assert_alike(ours, theirs)


def test_a_value_that_needs_a_cast_is_checked_every_time():
    ours = ReplayBuffer(9, image(16, 16, 4), spaces.Discrete(3))
    frame, zero = np.ones((1, 16, 16, 4), np.uint8), np.zeros(1)
    for _ in range(2):
        ours.add(frame, frame > 0, zero.astype(int), zero, zero, [{}])
    for _ in range(2):
        ours.add(frame, frame, zero + 2, zero, zero, [{}])
    with pytest.raises(DtypeError, match="0.5"):
        ours.add(frame, frame, zero + 0.5, zero, zero, [{}])
    assert ours.pos == 4 and (ours.next_observations[:4] == 1).all()


def test_a_buffer_larger_than_the_memory_is_warned_of(monkeypatch):
    monkeypatch.setattr("rlstore.sb3.buffer.memory_limit", lambda: 1e6)
    with pytest.warns(UserWarning, match="Lower buffer_size"):
        ReplayBuffer(2000, image(4, 32, 32), ACTION)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("size", [4, 22])  # full; about to grow its pool
def test_an_interrupted_add(points, size):
    env = environments(spaces.Dict(camera=image(16, 16, 3), state=VECTOR), 2, stack=2)
    written = list(steps(env, 20))

    def make():
        ours = pair(env, size)[0]
        ours.extend(*zip(*written[:4], strict=True))
        return ours

    def look(ours):
        before = pickle.dumps([np.asarray(column).tolist() for column in ours._all_columns()])
        ours.extend(*zip(*written[5:], strict=True))
        return before, ours.pos, np.asarray(ours.next_observations["camera"]).tobytes()

    sweep(make, lambda ours: ours.add(*written[4]), look, points)


SMALL = {"buffer_size": 60, "learning_starts": 20, "batch_size": 8, "train_freq": 8, "seed": 0}


@pytest.mark.parametrize(
    ("algorithm", "policy", "space", "wrapping"),
    [
        ("DQN", "CnnPolicy", image(36, 36, 1), {"stack": 4, "action_space": spaces.Discrete(3)}),
        ("SAC", "MultiInputPolicy", spaces.Dict(state=VECTOR, mode=spaces.Discrete(3)), {}),
    ],
)
def test_an_algorithm_ends_with_the_same_weights(algorithm, policy, space, wrapping, tmp_path):
    def trained(kind):
        env, small = environments(space, 2, **wrapping), {"net_arch": [8]}
        model = getattr(sb3, algorithm)(
            policy, env, replay_buffer_class=kind, policy_kwargs=small, **SMALL
        )
        model.learn(50).save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
        assert kind is None or type(model.replay_buffer) is kind
        return model.learn(50, reset_num_timesteps=False).policy.state_dict()

    torch.testing.assert_close(trained(ReplayBuffer), trained(None), rtol=0, atol=0)


def test_learning_anew_with_optimize_memory_usage():
    env = environments(VECTOR, action_space=spaces.Discrete(3))
    model = sb3.DQN(
        "MlpPolicy", env, replay_buffer_class=ReplayBuffer, optimize_memory_usage=True, **SMALL
    ).learn(16)
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(8)
    assert model.replay_buffer.dones[15] == 1 and model.replay_buffer.pos == 24


@pytest.mark.slow
def test_sac_learns_pendulum():
    settings = {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
    model = sb3.SAC(
        "MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, seed=0, tau=0.02, **settings
    )
    mean, _ = evaluate_policy(model.learn(5_000), model.get_env(), 10)
    print("SAC", mean)
    assert mean > -400  # random actions get about -1,200


@pytest.mark.slow
def test_dqn_learns_cartpole():
    model = sb3.DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99},
        learning_rate=2e-3,
        batch_size=64,
        train_freq=2,
        target_update_interval=200,
        exploration_fraction=0.3,
        seed=0,
    )
    mean, _ = evaluate_policy(model.learn(10_000), model.get_env(), 10)
    print("DQN", mean)
    assert mean > 120  # random actions get about 22
