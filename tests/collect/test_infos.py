"""Infos: kept where they are asked for, and otherwise never in the way."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

import rlstore
from rlstore import Collector, errors, rollout
from tests.collect.support import Counting, Sampling, assert_as_by_hand, contents, joined


class Telling(Counting):
    """`tell(step, last)` is the info of a step. That of a reset must never be stored."""

    def __init__(self, tell, length=3):
        super().__init__(length)
        self.tell = tell

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"success": True, "score": -1.0}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, self.tell(int(self.state[1]), outcome[3])


def report(step, last):
    """Values that come and go, and whose types and shapes differ from step to step."""
    return {
        "score": [None, 1, 2.5, np.float32(3)][step],
        "path": np.arange(step),
        "note": "x" * step,
        "deep": {"pair": np.array([step, 0.5])} if step != 2 else None,
        **({"success": True} if last else {}),
    }


KEPT = {"success": False, "score": 0.0, "path": np.zeros(0, int), "note": ""}
KEPT["deep"] = {"pair": [-1.0, -1.0]}
PAIR = [partial(Telling, report, 3), partial(Telling, report, 2)]
BATCHES = {
    "singles": lambda: {"env": iter([make() for make in PAIR]).__next__, "num_envs": 2},
    "next step": lambda: {"env": SyncVectorEnv(PAIR)},
    "same step": lambda: {"env": SyncVectorEnv(PAIR, autoreset_mode="SameStep")},
    "processes": lambda: {"env": lambda: AsyncVectorEnv(PAIR, autoreset_mode="SameStep")},
    "idling": lambda: {"env": VectorWrapper(SyncVectorEnv(PAIR))},
    "lists": lambda: {"env": wrappers.DictInfoToList(SyncVectorEnv(PAIR))},
}
batches = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)


@batches
def test_the_values_that_are_asked_for_are_those_of_each_step(batch):
    steps = rollout(**batch(), n_steps=7, info=KEPT)
    counts = steps["next", "step_count"][..., 0]
    kept = {key[2:]: steps[key] for key in steps.keys() if "info" in key}  # noqa: SIM118
    assert list(kept) == [("success",), ("score",), ("path",), ("note",), ("deep", "pair")]
    assert kept["success",].dtype is torch.bool and kept["score",].dtype is torch.float32
    assert torch.equal(kept["success",], counts == torch.tensor([3, 2]))
    assert torch.equal(kept["score",], torch.tensor([0, 1, 2.5, 3])[counts])
    assert [x.tolist() for x in kept["path",].rows()] == [[*range(n)] for n in counts.flatten()]
    assert kept["note",] == [["x" * n for n in row] for row in counts.tolist()]
    pairs = torch.tensor([[0, 0], [1, 0.5], [-1, -1], [3, 0.5]])
    assert torch.equal(kept["deep", "pair"], pairs[counts])


@pytest.mark.parametrize("batch", ["singles", "next step", "same step", "processes"])
def test_infos_that_arent_kept_may_be_anything(batch):
    assert_as_by_hand(rollout(**BATCHES[batch](), n_steps=7), [Counting(3), Counting(2)])


def test_graphs_may_have_an_info_as_long_as_their_nodes():
    class Graphs(Sampling):
        def step(self, action):
            graph, *rest, _ = super().step(action)
            self.latest = graph = graph._replace(nodes=np.tile(graph.nodes, (self.copies, 1)))
            return graph, *rest, {"degrees": np.ones(len(graph.nodes))}

    envs = [Graphs(spaces.Graph(spaces.Box(0, 1, (2,)), None)) for _ in range(4)]
    for i, env in enumerate(envs):
        env.copies = i + 1
    steps = rollout(iter(envs).__next__, 3, num_envs=4, seed=0, info={"degrees": []})
    sizes = [len(row) for row in steps["next", "observation", "nodes"].rows()]
    assert [len(row) for row in steps["next", "info", "degrees"].rows()] == sizes
    assert len(set(sizes)) > 1


def test_a_vector_environment_is_left_as_it_was():
    with closing(SyncVectorEnv(PAIR)) as env:
        singles = list(env.envs)
        rollout(env, 7)
        assert "_add_info" not in vars(env) and env.envs == singles


def test_what_a_vector_wrapper_adds_can_be_kept():
    env = wrappers.RecordEpisodeStatistics(SyncVectorEnv(PAIR))
    steps = rollout(env, 7, info={("episode", "r"): 0.0})
    expected = (steps["next", "episode_reward"] * steps["next", "done"])[..., 0]
    assert torch.equal(steps["next", "info", "episode", "r"], expected)


def test_a_step_that_max_steps_ends_keeps_its_own_values_and_dtypes_apply():
    options = {"info": {"score": 0.0}, "dtypes": {"info": torch.float64}, "max_steps": 2}
    data = joined(Collector(PAIR[0], frames_per_batch=3, total_frames=6, **options))
    assert data["next", "info", "score"].dtype is torch.float64
    assert data["next", "info", "score"].flatten().tolist() == [1, 2.5] * 3


def test_an_array_that_the_environment_reuses_is_kept_as_it_was():
    class Reusing(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"state": self.state}

    steps = rollout(Reusing, 7, info={"state": [0.0, 0.0]})
    assert torch.equal(steps["next", "info", "state"], steps["next", "observation"])


def test_kept_values_reach_a_buffer_and_its_checkpoint(tmp_path):
    steps = rollout(PAIR[0], 6, info=KEPT)
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(9, dedupe=["observation"]))
    buffer.extend(steps)
    buffer.save(tmp_path / "saved")
    info = rlstore.load(tmp_path / "saved")[:]["next", "info"]
    assert info["success"].tolist() == [False, False, True] * 2
    assert [len(row) for row in info["path"].unbind()] == [1, 2, 3] * 2


@pytest.mark.slow
def test_workers_keep_the_same():
    options = {"frames_per_batch": 14, "num_envs": 2, "seed": 0, "info": KEPT}
    with Collector(PAIR[0], workers=2, **options) as apart:
        theirs, ours = (
            dict(contents(next(apart))),
            dict(contents(next(Collector(PAIR[0], **options)))),
        )
    assert [key for key in ours if "info" in key and ours[key] == theirs[key]] == list(ours)[-12:-7]


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        ({"score": False}, r'\("info", "score"\) has the float64 value 2.5', {"score": 0.0}),
        ({"score": 0}, r'\("info", "score"\) has the float64 value 2.5', {"score": 0.0}),
        ({"path": [0]}, r'\("info", "path"\) has shape \(1, 2\)', {"path": []}),
        ({"note": 0}, r'\("info", "note"\)', {"note": ""}),
        ({"score": ""}, r'\("info", "score"\) is a int', {"score": 0.0}),
    ],
)
def test_a_value_unlike_its_default_is_refused_with_advice_that_works(wrong, message, right):
    with pytest.raises(errors.Error, match=rf"{message}.*\nIn info=, give .* a default like"):
        rollout(PAIR[0], 3, info=wrong)
    assert ("next", "info", *right) in rollout(PAIR[0], 3, info=right)


@pytest.mark.parametrize(
    "info", [["success"], True, {"success": None}, {"success": bool}, {"a": 0, ("a", "b"): 0}]
)
def test_info_must_give_defaults(info):
    with pytest.raises(errors.ArgumentError, match="info"):
        rollout(Counting, 1, info=info)


def test_a_policy_cant_write_over_a_kept_value():
    policy = lambda data: {"action": [0], ("next", "info", "score"): torch.ones(1)}  # noqa: E731
    with pytest.raises(errors.EntryError, match="the collector fills in"):
        rollout(PAIR[0], 1, policy, info={"score": 0.0})


def test_a_native_batch_gives_its_own_infos():
    pytest.importorskip("ale_py")
    make = partial(gymnasium.make_vec, "ale_py:ALE/Breakout-v5", 2, num_threads=1)
    steps = rollout(make, 3, seed=0, info={"lives": 0})
    assert steps["next", "info", "lives"].tolist() == [[5, 5]] * 3
