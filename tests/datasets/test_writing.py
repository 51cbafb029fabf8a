import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from rlstore.datasets import from_minari, to_minari, writing

minari = pytest.importorskip("minari")
gym = pytest.importorskip("gymnasium")
pytest.importorskip("h5py")


def buffer(size=500, **options):
    return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(size), **options)


def counting(lengths, start=0.0):
    """Episodes whose observation counts up, and that terminate."""
    done = torch.cat([torch.arange(n) == n - 1 for n in lengths])
    count = start + torch.arange(len(done), dtype=torch.float32)
    following = {"observation": count + 1, "reward": count, "terminated": done, "done": done}
    steps = {"observation": count, "action": count.long(), "next": following}
    return TensorDict(steps, [len(done)])


def holding(steps, size=500, **options):
    rb = buffer(size, **options)
    rb.extend(steps)
    return rb


def observed(dataset):
    return [episode.observations.tolist() for episode in dataset]


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, (tuple, list)):
        return type(a) is type(b) and len(a) == len(b) and all(map(same, a, b))
    return np.array_equal(a, b) and np.asarray(a).dtype == np.asarray(b).dtype


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "gamma": 0.5}])
def test_a_recording_comes_back_unchanged(record, walk, options):
    original = record(walk(), 5)
    dtypes = {("observation", "position"): torch.float64, ("next", "reward"): torch.float64}
    rb = from_minari(original, buffer(**options), infos=True, dtypes=dtypes)
    copy = to_minari(rb, "other/copy-v1", env=walk(), metadata={"author": "A", "seeds": [1]})
    assert (copy.total_episodes, copy.total_steps) == (5, original.total_steps)
    assert copy.observation_space == original.observation_space
    for ours, theirs in zip(copy, original, strict=True):
        assert same(vars(ours), vars(theirs))
    assert minari.list_local_datasets()["other/copy-v1"]["author"] == ["A"]
    assert "other" in minari.namespace.list_local_namespaces()


def test_spaces_are_inferred_without_an_environment(record, walk):
    rb = from_minari(record(walk(), 4), buffer())
    copy = to_minari(rb, "copy-v0")
    space = copy.observation_space
    assert space["position"] == gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    assert all(
        name in space["goal"]["name"] for e in copy for name in e.observations["goal"]["name"]
    )
    assert (from_minari(copy, buffer())[:] == rb[:]).all()


@pytest.mark.parametrize("linked", [False, True])
def test_interleaved_environments_are_told_apart(linked, monkeypatch):
    monkeypatch.setattr("rlstore.storage.relinking.CHUNK", 7)
    steps = rlstore.rollout("CartPole-v1", 100, num_envs=3, seed=0).to_tensordict()
    rb = holding(steps, 200, sampler=rlstore.EpisodeSampler() if linked else None)
    expected = []
    for column in range(3):
        ends = (steps["next", "done"][:, column, 0].nonzero()[:, 0] + 1).tolist()
        spans = zip([0, *ends], ends, strict=False)
        expected += [(a, column, b) for a, b in spans if 3 * a + column >= 100]  # not evicted
    dataset = to_minari(rb, "cartpole-v0", env="CartPole-v1")
    assert len(dataset) == len(expected) > 3
    for episode, (a, column, b) in zip(dataset, sorted(expected), strict=True):
        assert np.array_equal(episode.observations[:-1], steps["observation"][a:b, column])
        assert np.array_equal(episode.observations[1:], steps["next", "observation"][a:b, column])
        assert np.array_equal(episode.actions, steps["action"][a:b, column])
    assert dataset.recover_environment().spec.id == "CartPole-v1"


def test_only_whole_episodes_are_written():
    rb = holding(counting([3, 2, 2, 3])[:-1], 8)  # the first has lost a step, the last isn't over
    assert observed(to_minari(rb, "whole-v0")) == [[3, 4, 5], [5, 6, 7]]


def test_an_episode_with_a_gap_is_not_whole():
    steps = counting([4, 2])
    assert observed(to_minari(holding(steps[[0, 1, 3, 4, 5]]), "gap-v0")) == [[4, 5, 6]]
    with pytest.raises(errors.EmptyError, match='longest part of one has 3 steps.*\n.*"stream"'):
        to_minari(holding(steps[:3]), "none-v0")
    with pytest.raises(errors.EmptyError, match="empty"):
        to_minari(buffer(), "none-v0")


def test_a_step_that_is_done_and_not_terminated_is_truncated():
    steps = counting([2])
    steps["next", "terminated"] = torch.zeros(2, dtype=torch.bool)
    (episode,) = to_minari(holding(steps), "cut-v0")
    assert (episode.terminations.tolist(), episode.truncations.tolist()) == ([0, 0], [0, 1])


def test_deduplicated_images_stay_exact():
    frames = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    steps = counting([3])
    steps["observation"], steps["next", "observation"] = frames[:-1], frames[1:]
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyMemmapStorage(9, dedupe=["observation"]))
    rb.extend(steps)
    assert np.array_equal(to_minari(rb, "images-v0")[0].observations, frames)


def with_entry(key, value, twin=None):
    steps = counting([2]).to_dict()
    steps[key] = value
    if twin is not None:
        steps["next"][key] = twin
    return steps


def with_state(value):
    return with_entry("observation", value, value)


def with_next(**entries):
    steps = counting([2]).to_dict()
    steps["next"] = {k: v for k, v in (steps["next"] | entries).items() if v is not None}
    return steps


@pytest.mark.parametrize(
    ("steps", "options", "match"),
    [
        (with_state([torch.zeros(1), torch.zeros(2)]), {}, '"observation" is ragged'),
        (with_state(torch.eye(2).to_sparse()), {}, '"observation" is sparse'),
        (with_state(torch.zeros(2, dtype=torch.bfloat16)), {}, '"observation" is bfloat16'),
        (with_state(torch.zeros(2, dtype=torch.complex64)), {}, '"observation" is complex64'),
        (with_state(torch.zeros(2, 0)), {}, '"observation" has the empty shape'),
        (with_state({"a/b": torch.zeros(2)}), {}, '"a/b"'),
        (with_entry("action", ["a", "b\0"]), {}, '"action" has the text'),
        (with_entry("action", ["a", "\ud800"]), {}, '"action" has the text'),
        (with_entry("logits", torch.zeros(2)), {}, 'exclude=\\["logits"\\]'),
        (with_entry("info", {"a": [1, 2]}), {}, 'has no \\("next", "info", "a"\\)'),
        (with_entry("info", {"a": [1, 2]}, {"a": [3, 4]}), {}, '"info", "a"\\) isn\'t always'),
        (with_next(reward=torch.zeros(2, 3, 2)), {}, '"reward"\\) isn\'t one number'),
        (with_next(terminated=None), {}, 'need \\("next", "terminated"\\)'),
        (with_next(observation=None), {}, 'has no \\("next", "observation"\\)'),
        (torch.zeros(2), {}, 'need "observation"'),
        (counting([2]), {"exclude": ["logit"]}, 'exclude= names "logit"'),
        (counting([2]), {"exclude": ["action"]}, 'need "action"'),
        (counting([2]), {"env": "CartPole-v1"}, '"observation" has shape \\(\\)'),
        (counting([2]), {"env": "Blackjack-v1"}, '"observation" has the keys none'),
        (counting([2]), {"env": "Nothing-v9"}, "can't make env"),
        (counting([2], 0.5), {"observation_space": gym.spaces.Discrete(9)}, '"observation".*0.5'),
        (counting([2]), {"action_space": gym.spaces.Text(3)}, '"action" is dense'),
        (counting([2]), {"action_space": gym.spaces.Sequence(gym.spaces.Discrete(2))}, "can't h"),
        (counting([2]), {"action_space": 3}, "action_space must be"),
        (counting([2]), {"metadata": {"total_steps": 1}}, "total_steps"),
        (counting([2]), {"metadata": {"author": 1}}, "author"),
        (counting([2]), {"metadata": {"note": object()}}, "JSON"),
    ],
)
def test_what_minari_cannot_hold_is_refused_first(steps, options, match, root, monkeypatch):
    monkeypatch.setattr(writing, "_write", lambda *_: pytest.fail("it began to write"))
    with pytest.raises(errors.Error, match=match):
        to_minari(holding(steps), "space/refused-v0", **options)
    assert not list(root.iterdir())


class Words(gym.Space):
    def __init__(self):
        super().__init__(dtype=str)


class Unusual(gym.Env):
    """Has spaces that Minari lacks, a vector of rewards, and an info only at its last step."""

    observation_space = gym.spaces.Dict(mission=Words(), place=gym.spaces.Discrete(3))
    action_space = gym.spaces.OneOf([gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (2,))])

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return {"mission": "go", "place": 0}, {}

    def step(self, action):
        self.place += 1
        over = self.place == 2
        seen = {"mission": "go on", "place": self.place}
        return seen, [self.place, -1], over, False, {"success": True} if over else {}


def test_what_a_collector_gives_comes_back_from_a_dataset():
    rb = holding(rlstore.rollout(Unusual, 6, seed=0, info={"success": False}))
    dataset = to_minari(rb, "unusual-v0", env=Unusual())
    assert dataset.observation_space["place"] == gym.spaces.Discrete(3)
    ours, theirs = (
        x[:].exclude("stream") for x in (from_minari(dataset, buffer(), infos=True), rb)
    )
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    assert (ours == theirs).all()


def test_exclude_covers_leaves_and_twins():
    state = {"h": [torch.zeros(1), torch.zeros(2)]}
    rb = holding(with_entry("state", state, state))
    assert observed(to_minari(rb, "less-v0", exclude=["state"])) == [[0, 1, 2]]


def test_an_existing_dataset_is_kept_and_ids_are_checked():
    to_minari(holding(counting([1])), "mine-v0")
    with pytest.raises(errors.DiskError, match="exists already"):
        to_minari(holding(counting([2])), "mine-v0")
    assert observed(minari.load_dataset("mine-v0")) == [[0, 1]]
    with pytest.raises(errors.ArgumentError, match="name-v0"):
        to_minari(holding(counting([2])), "../mine-v0")
    with pytest.raises(errors.ArgumentError, match="local ReplayBuffer"):
        to_minari(counting([2]), "other-v0")


def test_an_interrupted_export_leaves_nothing(root, monkeypatch):
    whole = writing._Episodes.episode

    def episode(self, slots):
        if slots[0]:
            assert not minari.list_local_datasets()
            raise KeyboardInterrupt
        return whole(self, slots)

    monkeypatch.setattr(writing._Episodes, "episode", episode)
    rb = holding(counting([2, 2]))
    with pytest.raises(KeyboardInterrupt):
        to_minari(rb, "space/half-v0")
    assert not list(root.iterdir())
    assert len(rb) == 4


def test_the_folder_of_datasets_may_be_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "here")
    assert observed(to_minari(holding(counting([2])), "space/near-v0")) == [[0, 1, 2]]


def test_an_episode_that_a_collector_cut_is_not_whole():
    steps = counting([2, 3, 2])
    steps["next", "cut"] = torch.arange(7)[:, None] == 4
    assert observed(to_minari(holding(steps), "cut-v0")) == [[0, 1, 2], [5, 6, 7]]


def test_an_environment_that_minari_cannot_describe_still_gives_its_spaces():
    from gymnasium.envs.classic_control import CartPoleEnv

    env = gym.make(gym.envs.registration.EnvSpec("ByClass-v0", CartPoleEnv))
    rb = holding(rlstore.rollout(env, 200, seed=0))
    with pytest.warns(UserWarning, match="recover_environment"):
        assert to_minari(rb, "class-v0", env=env).action_space == env.action_space


@pytest.mark.parametrize("options", [{"env": "nomodule:X-v0"}, {"metadata": {"eval_env_spec": 3}}])
def test_what_minari_would_trip_over_is_refused(options):
    with pytest.raises(errors.ArgumentError, match=next(iter(options))):
        to_minari(holding(counting([2])), "bad-v0", **options)
    assert not minari.list_local_datasets()
