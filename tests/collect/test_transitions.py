"""Only real transitions, whatever steps the environments."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from tensordict.nn import TensorDictModule

import rlstore
from rlstore import Collector, errors, rollout
from tests.collect.support import (
    Counting,
    assert_as_by_hand,
    by_hand,
    by_step,
    contents,
    counting_pair,
    joined,
)

modes = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)


def test_a_rollout_spelled_out():
    steps = rollout(Counting(2, terminates=True), 3, by_step)
    expected = {
        "observation": (torch.float32, [[0, 0], [0, 1], [1, 0]]),
        "action": (torch.int64, [0, 1, 0]),
        "stream": (torch.int64, [0, 0, 0]),
        "is_init": (torch.bool, [[True], [False], [True]]),
        ("next", "observation"): (torch.float32, [[0, 1], [0, 2], [1, 1]]),
        ("next", "reward"): (torch.float32, [[1], [3], [1]]),
        ("next", "terminated"): (torch.bool, [[False], [True], [False]]),
        ("next", "truncated"): (torch.bool, [[False]] * 3),
        ("next", "done"): (torch.bool, [[False], [True], [False]]),
        ("next", "episode_reward"): (torch.float32, [[1], [4], [1]]),
        ("next", "step_count"): (torch.int64, [[1], [2], [1]]),
    }
    assert {key: (steps[key].dtype, steps[key][:, 0].tolist()) for key in steps.keys()} == expected  # noqa: SIM118
    assert steps.to_tensordict().names == ["time", None]


@modes
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("steps", [1, 5])
def test_every_autoreset_mode_gives_the_same_transitions(mode, kind, steps):
    with closing(counting_pair(mode, kind)) as env:
        data = joined(Collector(env, by_step, frames_per_batch=2 * steps, total_frames=30))
    assert data.shape == (15, 2)
    assert_as_by_hand(data, [Counting(3), Counting(2)])
    assert (data["next", "observation"] - data["observation"] == torch.tensor([0, 1])).all()
    assert (data["stream"] == torch.tensor([0, 1])).all()


@modes
@pytest.mark.parametrize("copy", [True, False])
def test_an_observation_changed_in_place_is_kept_as_it_was(mode, copy):
    env = counting_pair(mode, in_place=True, copy=copy)
    singles = list(env.envs)
    data = joined(Collector(env, by_step, frames_per_batch=4, total_frames=24))
    assert_as_by_hand(data, [Counting(3), Counting(2)])
    assert env.envs == singles


def test_a_single_environment_may_change_its_observation_and_its_action_in_place():
    class Scribbling(Counting):
        action_space = gymnasium.spaces.Box(0, 9, (1,))

        def step(self, action):
            action += 1
            return super().step(0)

    steps = rollout(Scribbling(in_place=True), 4, lambda _: {"action": torch.ones(1, 1)})
    assert steps["next", "observation"][:, 0].tolist() == [[0, 1], [0, 2], [0, 3], [1, 1]]
    assert steps["observation"][:, 0].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]
    assert (steps["action"] == 1).all()


@modes
@pytest.mark.parametrize("limit", [1, 2])
def test_max_steps_truncates(mode, limit):
    batches = Collector(
        counting_pair(mode), by_step, frames_per_batch=6, total_frames=18, max_steps=limit
    )
    assert_as_by_hand(joined(batches), [Counting(3), Counting(2)], max_steps=limit)


@pytest.mark.parametrize(
    ("name", "needs", "steps", "limit"),
    [
        ("CartPole-v1", "gymnasium", 150, None),
        ("FrozenLake-v1", "gymnasium", 60, None),
        ("HalfCheetah-v5", "mujoco", 1_020, None),
        ("ALE/Pong-v5", "ale_py", 60, 25),
    ],
)
def test_real_environments_equal_a_hand_written_loop(name, needs, steps, limit):
    pytest.importorskip(needs)
    options = {"frames_per_batch": 2 * steps // 3, "total_frames": 2 * steps, "max_steps": limit}
    data = joined(Collector(name, num_envs=2, seed=5, **options))
    assert data["next", "done"].any(0).all()
    assert_as_by_hand(data, [gymnasium.make(name) for _ in range(2)], 5, limit)


def test_wrappers_of_single_environments_apply():
    def make():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=4)
        return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.ClipAction(env), 3)

    assert_as_by_hand(rollout(make, 10, num_envs=2, seed=1), [make(), make()], 1)


@modes
def test_vector_wrappers_apply_to_final_observations_too(mode):
    env, scale = counting_pair(mode), 1
    if mode is not AutoresetMode.SAME_STEP:  # Gymnasium's observation wrappers refuse that
        env, scale = wrappers.TransformObservation(env, lambda seen: 2 * seen), 2
    env = wrappers.DictInfoToList(wrappers.TransformReward(env, lambda reward: -reward))
    steps = rollout(env, 7, by_step)
    for column, length in enumerate((3, 2)):
        expected = by_hand(Counting(length), steps["action"][:, column])
        for key in ("observation", ("next", "observation")):
            assert torch.equal(steps[key][:, column], scale * expected[key])
        assert torch.equal(steps["next", "reward"][:, column], -expected["next", "reward"])


@modes
def test_resetting_one_environment_leaves_the_statistics_of_the_others(mode):
    env = wrappers.RecordEpisodeStatistics(counting_pair(mode))
    if mode is AutoresetMode.SAME_STEP and gymnasium.__version__ < "1.2.2":
        pytest.skip("this Gymnasium's wrapper miscounts under same-step autoreset")
    steps = rollout(env, 9, by_step)
    done = steps["next", "done"]
    assert list(env.length_queue) == steps["next", "step_count"][done].tolist()
    assert list(env.return_queue) == steps["next", "episode_reward"][done].tolist()


# Environments that can't be reset singly.


def test_surplus_steps_are_dropped_and_the_cut_is_marked():
    env = VectorWrapper(SyncVectorEnv([partial(Counting, 9), partial(Counting, 2)]))
    first, second = Collector(env, by_step, frames_per_batch=6, total_frames=12)
    assert first["observation"].transpose(0, 1).tolist() == [
        [[0, 0], [0, 1], [0, 2]],
        [[0, 0], [0, 1], [1, 0]],
    ]
    assert first["next", "cut"][..., 0].T.tolist() == [[False, False, True], [False] * 3]
    for flag in ("truncated", "done"):
        assert first["next", flag][..., 0].T.tolist() == [[0, 0, 1], [0, 1, 0]]
    assert second["observation"][0].tolist() == [[0, 4], [1, 1]]
    assert second["next", "step_count"][0].tolist() == [[5], [2]]


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("how", ["wrapper", "unshared"])
def test_what_is_kept_is_real_and_every_gap_ends_an_episode(how, steps):
    def policy(data):
        return by_step(data) | {("next", "age"): data.get("age", torch.zeros(2)) + 1}

    unshared = partial(counting_pair, kind=AsyncVectorEnv, shared_memory=False)
    with closing(VectorWrapper(counting_pair()) if how == "wrapper" else unshared()) as env:
        data = joined(Collector(env, policy, frames_per_batch=2 * steps, total_frames=56))
    before, after = data["observation"], data["next", "observation"]
    assert (after - before == torch.tensor([0, 1])).all()
    assert torch.equal(data["age"], before[..., 1])
    assert torch.equal(data["is_init"], before[..., 1:] == 0)
    assert torch.equal(data["next", "step_count"], after[..., 1:].long())
    ended = after[..., 1] == torch.tensor([3, 2])
    assert torch.equal(data["next", "done"][..., 0] & ~data["next", "cut"][..., 0], ended)
    assert torch.equal(data["next", "done"][:-1, :, 0], (after[:-1] != before[1:]).any(-1))


def test_natively_vectorised_cartpole_equals_a_hand_written_loop():
    def lean(seen):
        return (seen[:, 2] > 0).long()

    make = partial(gymnasium.make_vec, "CartPole-v1", 3, "vector_entry_point")
    steps = rollout(make, 120, TensorDictModule(lean, ["observation"], ["action"]), seed=2)
    env, columns, resetting = make(), [[], [], []], np.zeros(3, bool)
    seen = env.reset(seed=2)[0]
    while min(map(len, columns)) < 120:
        arrived, reward, ended, cut, _ = env.step(lean(torch.tensor(seen)).numpy())
        for i in np.flatnonzero(~resetting):
            columns[i].append([*seen[i], *arrived[i], reward[i], ended[i]])
        seen, resetting = arrived, ended | cut
    keys = ["observation", *(("next", name) for name in ("observation", "reward", "terminated"))]
    expected = torch.tensor(np.array([column[:120] for column in columns], np.float32))
    assert torch.equal(torch.cat(steps[keys], -1), expected.transpose(0, 1))
    assert steps["next", "terminated"].any(0).all()


def test_natively_vectorised_atari_gives_the_same_in_both_of_its_modes():
    make = partial(
        pytest.importorskip("ale_py").AtariVectorEnv,
        "pong",
        2,
        num_threads=1,
        noop_max=0,
        max_num_frames_per_episode=60,
    )
    same, following = (
        rollout(make(autoreset_mode=mode), 40, seed=0).to_tensordict()
        for mode in (AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP)
    )
    length = int(same["next", "done"][:, 0, 0].int().argmax()) + 1
    assert 1 < length < 40
    assert (same[:length] == following[:length].exclude(("next", "cut"))).all()
    for data in (same, following):  # a stack moves on by one frame, also at an episode's end
        assert torch.equal(data["observation"][:, :, 1:], data["next", "observation"][:, :, :-1])
        assert data["is_init"][length].all()


def test_max_steps_is_refused_where_it_cant_be_honoured():
    with pytest.raises(errors.ArgumentError, match="NormalizeObservation prevents"):
        Collector(wrappers.NormalizeObservation(counting_pair()), frames_per_batch=2, max_steps=2)


class Undeclared(gymnasium.vector.VectorEnv):
    """Has no mode in its metadata. `form` rewrites the info of a step that ends an episode."""

    def __init__(self, mode, form=lambda seen, info: info):
        self.inner, self.form = counting_pair(mode), form
        self.reset, self.num_envs, self.metadata = self.inner.reset, 2, {}
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space

    def step(self, actions):
        seen, *rest, info = self.inner.step(actions)
        return seen, *rest, self.form(seen, info) if info else {}


def whole_batch(seen, info):
    finals = np.array([-seen[i] if x is None else x for i, x in enumerate(info["final_obs"])])
    return {"final_observation": finals, "_final_observation": info["_final_obs"]}


@pytest.mark.parametrize(
    "form",
    [
        lambda seen, info: info,
        lambda seen, info: {"final_observation": info["final_obs"]},
        lambda seen, info: [
            {} if x is None else {"final_observation": x} for x in info["final_obs"]
        ],
        whole_batch,
    ],
)
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper])
def test_final_observations_show_an_undeclared_same_step_autoreset(form, steps, wrap):
    env = wrap(Undeclared("SameStep", form))
    data = joined(Collector(env, frames_per_batch=2 * steps, total_frames=30))
    assert data.shape == (15, 2) and not data["next", "cut"].any()
    assert_as_by_hand(data, [Counting(3), Counting(2)])


def test_without_final_observations_an_undeclared_mode_is_next_step():
    steps = rollout(Undeclared("NextStep"), 9)
    assert (steps["next", "observation"] - steps["observation"] == torch.tensor([0, 1])).all()


def test_a_wrapper_that_overlooks_a_batch_of_final_observations_is_refused():
    class Shifting(VectorWrapper):
        def step(self, actions):
            seen, *rest = self.env.step(actions)
            return seen + 1, *rest

    with pytest.raises(errors.UnsupportedError, match="Shifting.* changes the observations"):
        rollout(Shifting(Undeclared("SameStep", whole_batch)), 5)


def test_a_mode_that_is_declared_wrongly_is_noticed():
    env = Undeclared("SameStep", whole_batch)
    env.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
    with pytest.raises(errors.UnsupportedError, match=r"final observation[\s\S]*autoreset_mode"):
        rollout(env, 5)
    env = Undeclared("NextStep")
    env.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with pytest.raises(errors.UnsupportedError, match="last observation of an episode is lost"):
        rollout(env, 5)


# Batches.


def test_a_seed_reproduces_a_run_and_leaves_the_global_generator_alone():
    def run(seed):
        noisy = lambda data: {"action": torch.randn(2, 1)}  # noqa: E731
        options = {"frames_per_batch": 6, "total_frames": 18, "init_random_frames": 4}
        batches = []
        for batch in Collector("Pendulum-v1", noisy, num_envs=2, seed=seed, **options):
            batches.append(batch)
            torch.rand(1)
        return batches

    first = run(1)
    after = torch.rand(1)
    assert list(map(contents, first)) == list(map(contents, run(1)))
    assert not torch.equal(first[1]["action"], first[2]["action"])
    for key in ("observation", "action"):
        assert (joined(first)[key] != joined(run(2))[key]).all()
    torch.manual_seed(0)
    assert torch.equal([torch.rand(1) for _ in range(4)][-1], after)


def test_first_stream_continues_the_streams_and_seeds_of_another_collector():
    data = next(Collector("CartPole-v1", frames_per_batch=40, num_envs=2, first_stream=7, seed=3))
    assert data["stream"][0].tolist() == [7, 8]
    assert_as_by_hand(data, [gymnasium.make("CartPole-v1") for _ in range(2)], 10)


def test_total_frames_is_rounded_up_to_whole_batches():
    assert [
        len(list(Collector(Counting, frames_per_batch=4, total_frames=n))) for n in (0, 8, 9)
    ] == [0, 2, 3]


def test_memory_is_reused_only_when_nothing_of_a_batch_is_left():
    class Large(Counting):
        observation_space = gymnasium.spaces.Box(0, np.inf, (2**15,), np.float32)

        def seen(self):
            return np.full(2**15, self.state[1], np.float32)

    collector = Collector(Large(100), frames_per_batch=2)
    kept = [
        next(collector)["observation"][1, 0, :3],
        next(collector)["observation"].numpy()[1:, 0, 5:][0, :3],
        next(collector).subtime(1, 2),
    ]
    addresses = {next(collector)["observation"].data_ptr() for _ in range(5)}
    assert len(addresses) == 1
    assert [kept[0].tolist(), kept[1].tolist()] == [[1] * 3, [3] * 3]
    assert (kept[2]["observation"] == 5).all()


def test_dtypes():
    dtypes = {"observation": torch.float64, "reward": torch.float16, "action": torch.uint8}
    policy = lambda data: by_step(data) | {"seen": data["observation"]}  # noqa: E731
    steps = next(Collector(Counting, policy, frames_per_batch=2, dtypes=dtypes))
    keys = ["observation", ("next", "observation"), "seen", ("next", "reward"), "action"]
    assert [x.dtype for x in steps[keys]] == [torch.float64] * 3 + [torch.float16, torch.uint8]
    with pytest.raises(errors.DtypeError, match='"observation" has the float32 value'):
        next(Collector("CartPole-v1", frames_per_batch=2, dtypes={"observation": torch.int64}))
    with pytest.raises(errors.Error, match="obs"):
        next(Collector(Counting, frames_per_batch=2, dtypes={"obs": torch.float64}))


def test_batches_link_up_in_a_buffer():
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(100, dedupe=["observation"]),
        sampler=rlstore.SliceSampler(slice_len=3),
    )
    for batch in Collector(counting_pair(), frames_per_batch=2, total_frames=24):
        buffer.extend(batch)
    slices = buffer.sample(20)
    assert (slices["stream"] == 0).all()
    assert (slices["next", "observation"][..., 1] == torch.tensor([1, 2, 3])).all()
