import warnings

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.datasets import from_minari, reading, to_minari

minari = pytest.importorskip("minari")
gym = pytest.importorskip("gymnasium")
pytest.importorskip("h5py")


def buffer(size=500, storage=rlstore.LazyTensorStorage, **options):
    return rlstore.ReplayBuffer(storage=storage(size), **options)


def written(*episodes):
    """A dataset of episodes that Minari's collector would never record."""
    defaults = {
        "observations": np.arange(4.0)[:, None],
        "actions": np.zeros(3, np.int64),
        "rewards": [1, 2, 3],
        "terminations": [False] * 3,
        "truncations": [False] * 3,
    }
    with warnings.catch_warnings(action="ignore"):
        return minari.create_dataset_from_buffers(
            "odd-v0",
            [minari.data_collector.EpisodeBuffer(**defaults | episode) for episode in episodes],
            observation_space=gym.spaces.Box(-np.inf, np.inf, (1,), np.float64),
            action_space=gym.spaces.Discrete(2),
        )


@pytest.mark.parametrize(
    "storage", [rlstore.ListStorage, rlstore.LazyTensorStorage, rlstore.LazyMemmapStorage]
)
@pytest.mark.parametrize("write_bytes", [1, 1 << 20])
def test_every_step_is_what_was_recorded(record, walk, storage, write_bytes, monkeypatch):
    monkeypatch.setattr(reading, "WRITE_BYTES", write_bytes)
    dataset = record(walk(), 4, extra_steps=2)
    steps = from_minari("test/recorded-v0", buffer(storage=storage), infos=True)[:]
    assert len(steps) == dataset.total_steps == 15
    for episode in dataset:
        ours, seen = steps[steps["stream"] == -1 - episode.id], episode.observations
        for side, span in ((ours, slice(-1)), (ours["next"], slice(1, None))):
            observation = side["observation"]
            assert np.array_equal(observation["position"], seen["position"][span].astype("f4"))
            assert np.array_equal(observation["goal", "cell"], seen["goal"]["cell"][span])
            assert list(observation["goal", "name"]) == seen["goal"]["name"][span]
            assert np.array_equal(observation["pair", "0"], seen["pair"][0][span])
            assert np.array_equal(observation["pair", "1"], seen["pair"][1][span])
            assert np.array_equal(side["info", "t"], episode.infos["t"][span])
            assert list(side["info", "deep", "word"]) == [f"t{t}" for t in side["info", "t"]]
        assert np.array_equal(ours["action"], episode.actions)
        assert np.array_equal(ours["next", "reward"][:, 0], episode.rewards)
        assert np.array_equal(ours["next", "episode_reward"][:, 0], episode.rewards.cumsum())
        assert ours["next", "step_count"][:, 0].tolist() == list(range(1, len(episode) + 1))

    def where(key):
        return steps[key][:, 0].nonzero()[:, 0].tolist()

    assert where("is_init") == [0, 3, 8, 9, 13]
    assert where(("next", "terminated")) == [7, 12]
    assert where(("next", "truncated")) == [2, 8, 14]
    assert where(("next", "done")) == [2, 7, 8, 12, 14]


def test_a_collector_can_go_on_writing_to_the_buffer(record, walk):
    for make in (walk, lambda: gym.make("CartPole-v1")):
        rb = from_minari(record(make(), 2), buffer())
        collected = rlstore.rollout(make, 3).to_tensordict()[0]
        layouts = [
            {key: getattr(steps.get(key), "dtype", None) for key in steps.keys(True, True)}
            for steps in (collected, rb[:1])
        ]
        assert layouts[0] == {key: dtype for key, dtype in layouts[1].items() if key != "index"}
        before = len(rb)
        rb.extend(rlstore.rollout(make, 3))
        assert len(rb) == before + 3
        minari.delete_dataset("test/recorded-v0")


def test_episodes_slices_and_n_step_follow_the_recording(record, walk):
    dataset = record(walk(), 4)
    episodes = from_minari(dataset, buffer(sampler=rlstore.EpisodeSampler())).sample(100)
    assert set(episodes["episode"].bincount().tolist()) == {1, 3, 4, 5}
    slices = from_minari(dataset, buffer(sampler=rlstore.SliceSampler(slice_len=5))).sample(8)
    assert (slices["stream"] == -2).all()
    batch = from_minari(dataset, buffer(n_step=9, gamma=1.0)).sample(200)
    first = batch[batch["is_init"][:, 0]]
    assert torch.equal(first["next", "reward"], first["next", "episode_reward"])


def test_a_filtered_dataset_gives_only_its_episodes(record, walk):
    dataset = record(walk(), 4).filter_episodes(lambda episode: episode.terminations[-1])
    assert from_minari(dataset, buffer())[:]["stream"].tolist() == [-2] * 5 + [-4] * 4


def test_dtypes_keep_double_precision(record, walk):
    dataset = record(walk(), 1)
    steps = from_minari(dataset, buffer(), dtypes={("observation", "position"): torch.float64})[:]
    assert np.array_equal(
        steps["next", "observation", "position"], dataset[0].observations["position"][1:]
    )
    with pytest.raises(errors.EntryError, match='dtypes= names "obs"'):
        from_minari(dataset, buffer(), dtypes={"obs": torch.float64})


def test_it_streams(record, walk, monkeypatch):
    monkeypatch.setattr(reading, "WRITE_BYTES", 1)
    dataset, rb, lengths = record(walk(), 4), buffer(), []
    episodes = dataset.iterate_episodes
    monkeypatch.setattr(
        dataset, "iterate_episodes", lambda: (lengths.append(len(rb)) or e for e in episodes())
    )
    from_minari(dataset, rb)
    assert lengths == [0, 3, 8, 9]


def test_progress_shows_when_asked_and_not_in_a_pipe(capsys):
    dataset = written({})
    from_minari(dataset, buffer())
    assert not capsys.readouterr().err
    from_minari(dataset, buffer(), progress=True)
    assert "3/3" in capsys.readouterr().err


def test_a_buffer_that_is_too_small_is_reported():
    with pytest.warns(UserWarning, match="6 steps, but the buffer kept only the last 4"):
        from_minari(written({}, {}), buffer(4))


def test_an_episode_without_an_end_is_truncated_and_one_that_goes_on_is_two():
    steps = from_minari(written({}, {"terminations": [False, True, False]}), buffer())[:]
    assert steps["next", "truncated"][:, 0].tolist() == [False, False, True] * 2
    assert steps["next", "step_count"][:, 0].tolist() == [1, 2, 3, 1, 2, 1]
    assert steps["next", "episode_reward"][:, 0].tolist() == [1, 3, 6, 1, 3, 3]
    assert steps["next", "reward"].dtype is torch.float32


@pytest.mark.parametrize(
    ("episode", "error", "match"),
    [
        ({"observations": np.zeros((3, 1))}, errors.ShapeError, 'episode 1.*"observation".*4 v'),
        ({"observations": np.zeros((4, 2))}, errors.ShapeError, r'episode 1.*"observation".*\(2,'),
        ({"actions": np.zeros(4, np.int64)}, errors.ShapeError, 'episode 1.*"action"'),
        ({"actions": np.full(3, 0.5)}, errors.DtypeError, '"action".*0.5'),
        ({"observations": np.full((4, 1), 1e300)}, errors.DtypeError, '"observation".*1e\\+300'),
        ({"infos": {"a": np.zeros(2)}}, errors.ShapeError, '"info", "a"'),
        ({"infos": {"a": np.zeros(4)}}, errors.EntryError, '"info", "a"'),
    ],
)
def test_a_malformed_episode_is_named_and_not_written(episode, error, match, monkeypatch):
    monkeypatch.setattr(reading, "WRITE_BYTES", 1)
    rb = buffer()
    with pytest.raises(error, match=match):
        from_minari(written({}, episode), rb, infos=True)
    assert len(rb) == 3


def test_an_info_that_the_reset_lacks_goes_under_next_and_back():
    dataset = written({"infos": {"won": np.arange(3), "t": np.arange(4)}})
    rb = from_minari(dataset, buffer(), infos=True)
    assert list(rb[:]["info"].keys()) == ["t"]
    assert rb[:]["next", "info", "won"].tolist() == [0, 1, 2]
    assert rb[:]["next", "info", "t"].tolist() == [1, 2, 3]
    with warnings.catch_warnings(action="ignore"):
        infos = to_minari(rb, "test/again-v0")[0].infos
    assert (infos["won"].tolist(), infos["t"].tolist()) == ([0, 1, 2], [0, 1, 2, 3])


def test_bad_arguments_are_refused_and_nothing_is_downloaded(monkeypatch):
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    with pytest.raises(errors.DiskError, match="minari download absent-v0"):
        from_minari("absent-v0", buffer())
    for dataset in ("absent", "../up-v0", None):
        with pytest.raises(errors.ArgumentError, match="id"):
            from_minari(dataset, buffer())
    with pytest.raises(errors.ArgumentError, match="replay buffer"):
        from_minari("absent-v0", [])
