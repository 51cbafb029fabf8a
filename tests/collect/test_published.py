"""Published environments and wrappers: collected, stored, saved, loaded and held to a bare loop."""

import copy
import importlib
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

import rlstore
from rlstore import Collector

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS, LIMIT = 8, 5  # so that an episode ends, and a batch does in the middle of another


def flat(value, key):
    """The leaves of nested dicts and tuples, by key."""
    if not isinstance(value, (dict, tuple)):
        return {key: copy.deepcopy(value)}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: x for name, part in members for k, x in flat(part, (*key, str(name))).items()}


def action_of(space, step, key=("action",)):
    if isinstance(space, spaces.Dict):
        return {name: action_of(part, step, (*key, name)) for name, part in space.items()}
    return step[key].numpy().astype(space.dtype)[()]


def defaults_for(make):
    """A default for each number, array and string in the info of a step."""
    with closing(make()) as env:
        env.reset(seed=0)
        info = flat(env.step(env.action_space.sample())[4], ())
    numeric = {k: x for k, x in info.items() if np.asarray(x).dtype.kind in "biuf" and np.size(x)}
    return {key: np.zeros(np.shape(x)) for key, x in numeric.items() if key[-1] != "t"}  # a clock


def bare_loop(env, stored, defaults, seed):
    """What `env` does with the stored actions, step by step."""
    seen, count = flat(env.reset(seed=seed)[0], ("observation",)), 0
    for step in stored.unbind(0):
        arrived, reward, terminated, truncated, info = env.step(action_of(env.action_space, step))
        count, info = count + 1, flat(info, ())
        truncated = truncated or count == LIMIT
        signals = {"reward": [reward], "terminated": [terminated], "truncated": [truncated]}
        kept = {("next", "info", *key): info.get(key, x) for key, x in defaults.items()}
        yield step, seen | flat({"observation": arrived, **signals}, ("next",)) | kept
        if terminated or truncated:
            arrived, count = env.reset()[0], 0
        seen = flat(arrived, ("observation",))


def check(make, folder):
    defaults = defaults_for(make)
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(99, dedupe=["observation"]))
    options = {"frames_per_batch": STEPS, "total_frames": 2 * STEPS, "max_steps": LIMIT}
    options["dtypes"] = {"action": torch.float64}  # some environments take doubles
    for batch in Collector(make, num_envs=2, seed=3, info=defaults, **options):
        buffer.extend(batch)
    buffer.save(folder / "saved")
    loaded = rlstore.load(folder / "saved")
    for stream in range(2):
        stored = loaded[torch.nonzero(loaded[:]["stream"] == stream)[:, 0]]
        assert len(stored) == STEPS
        with closing(make()) as env:
            for step, expected in bare_loop(env, stored, defaults, 3 + stream):
                for key, value in expected.items():
                    if isinstance(value, str):
                        assert step[key] == value, key
                    else:
                        ours = step[key].numpy()
                        np.testing.assert_array_equal(ours, np.asarray(value, ours.dtype), str(key))
                        assert ours.shape == np.shape(value), key


def maker(package, name, **options):
    module = pytest.importorskip(package)
    if package == "ale_py":
        gymnasium.register_envs(module)
    return partial(gymnasium.make, name, **options)


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("gymnasium", "Blackjack"),
        ("gymnasium", "Taxi"),
        ("minigrid", "MiniGrid-Fetch-5x5-N2"),
        ("gymnasium_robotics", "PointMaze_UMaze"),
    ],
)
def test_one_of_each_kind(package, name, tmp_path):
    check(maker(package, name), tmp_path)


def made_by(package):
    """For each class of environment in `package`, the maker of its newest id."""
    importlib.import_module(package.partition(".")[0])
    newest = {}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(package):
            newest[spec.entry_point] = spec.id
    return {name: partial(gymnasium.make, name) for name in newest.values()}


def repeats(make):
    """Whether an environment runs here, and does the same again under the same seed."""
    runs = []
    for _ in range(2):
        try:
            with closing(make()) as env:
                env.action_space.seed(0)
                steps = [env.reset(seed=0)[0], env.step(env.action_space.sample())[0]]
                runs.append([flat(copy.deepcopy(x), ()) for x in (*steps, env.reset()[0])])
        except Exception:  # it lacks a library, a screen or a file
            return False
    return all(np.array_equal(x[k], y[k]) for x, y in zip(*runs, strict=True) for k in x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "needs"),
    [
        ("gymnasium.envs.classic_control", "gymnasium"),
        ("gymnasium.envs.toy_text", "gymnasium"),
        ("gymnasium.envs.mujoco", "mujoco"),
        ("gymnasium.envs.box2d", "Box2D"),
        ("ale_py", "ale_py"),
        ("minigrid", "minigrid"),
        ("gymnasium_robotics", "gymnasium_robotics"),
    ],
)
def test_every_class_of_environment(package, needs, tmp_path):
    pytest.importorskip(needs)
    makers = made_by(package)
    usable = {name: make for name, make in makers.items() if repeats(make)}
    print(f"{package}: {len(usable)} checked, and left out: {sorted(makers.keys() - usable)}")
    assert usable
    for number, (name, make) in enumerate(usable.items()):
        (folder := tmp_path / str(number)).mkdir()
        try:
            check(make, folder)
        except Exception as error:
            error.add_note(f"The environment is {name}.")
            raise


def wrapper(name, *args, **options):
    if not hasattr(wrappers, name):
        pytest.skip(f"this Gymnasium has no {name}")
    return lambda env: getattr(wrappers, name)(env, *args, **options)


PONG, GRID = ("ale_py", "ALE/Pong-v5"), ("minigrid", "MiniGrid-Fetch-5x5-N2")
PENDULUM, JACK = ("gymnasium", "Pendulum"), ("gymnasium", "Blackjack")
WRAPPED = [
    *((PENDULUM, name, ()) for name in ("Autoreset", "ClipAction", "NormalizeObservation")),
    *((PENDULUM, name, ()) for name in ("NormalizeReward", "RecordEpisodeStatistics")),
    (PENDULUM, "ClipReward", (-1, 0)),
    (PENDULUM, "DelayObservation", (2,)),
    (PENDULUM, "DiscretizeAction", (5,)),
    (PENDULUM, "DiscretizeObservation", (5,)),
    (PENDULUM, "DtypeObservation", (np.float16,)),
    (PENDULUM, "RescaleAction", (0.0, 1.0)),
    (PENDULUM, "RescaleObservation", (0.0, 1.0)),
    (PENDULUM, "ReshapeObservation", ((1, 3),)),
    (PENDULUM, "StickyAction", (0.5,)),
    (PENDULUM, "TimeAwareObservation", (False,)),
    (JACK, "FlattenObservation", ()),
    (JACK, "FrameStackObservation", (3,)),
    (GRID, "FilterObservation", (["mission", "direction"],)),
    (PONG, "GrayscaleObservation", ()),
    (PONG, "MaxAndSkipObservation", ()),
    (PONG, "ResizeObservation", ((20, 20),)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "name", "args"), WRAPPED, ids=[name for _, name, _ in WRAPPED])
def test_gymnasiums_wrappers(env, name, args, tmp_path):
    make, wrap = maker(*env), wrapper(name, *args)
    check(lambda: wrap(make()), tmp_path)


@pytest.mark.slow
def test_the_usual_preprocessing_of_atari(tmp_path):
    pytest.importorskip("cv2")
    make = maker(*PONG, frameskip=1)
    check(lambda: wrappers.FrameStackObservation(wrappers.AtariPreprocessing(make()), 4), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("DictObservationSpaceWrapper", "DirectionObsWrapper", "FlatObsWrapper"),
        *("FullyObsWrapper", "ImgObsWrapper", "OneHotPartialObsWrapper", "PositionBonus"),
        *("RGBImgPartialObsWrapper", "ReseedWrapper", "SymbolicObsWrapper", "ViewSizeWrapper"),
    ],
)
def test_minigrids_wrappers(name, tmp_path):
    make, wrap = maker("minigrid", "MiniGrid-Empty-5x5"), pytest.importorskip("minigrid.wrappers")
    check(lambda: getattr(wrap, name)(make()), tmp_path)
