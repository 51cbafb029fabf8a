"""Time offsets and hindsight: known values, the calls around a sample, and refusals."""

import copy
import json
import multiprocessing
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import Hindsight, errors
from tests.buffer.support import (
    RAGGED,
    assert_frequencies,
    buffer,
    episodes,
    flat,
    item,
    items_of,
    storage,
)
from tests.distributed.conftest import sharded  # noqa: F401

ACHIEVED, DESIRED = (("observation", name) for name in ("achieved_goal", "desired_goal"))
REWARD, TERMINATED, DONE = (("next", name) for name in ("reward", "terminated", "done"))
LENGTH = 5


def distance(achieved, goal):
    return (goal - achieved).sum(-1)


def reached(achieved, goal):
    return (achieved == goal).all(-1)


def goal_steps(streams=4, **flags):
    """An episode of each stream, interleaved. A step has achieved `[stream, t]`."""

    def seen(stream, t):
        return {
            "achieved_goal": torch.tensor([float(stream), t]),
            "desired_goal": torch.tensor([-1.0, -1.0]),
            "nodes": torch.full((t % 3, 2), 10.0 * stream + t),
        }

    def one(stream, t):
        ends = {name: end and t == LENGTH - 1 for name, end in (flags or {"done": True}).items()}
        following = {"observation": seen(stream, t + 1), "reward": torch.tensor([9.0]), **ends}
        return {"stream": stream, "observation": seen(stream, t), "action": t, "next": following}

    return [one(stream, t) for t in range(LENGTH) for stream in range(streams)]


BOTH = {
    "ragged": [("observation", "nodes")],
    "time_offsets": {("observation", "nodes"): [-1, 0], "action": range(3), REWARD: [0, 1]},
    "hindsight": Hindsight(distance, share=1),
}


def assert_both(batch):
    """`batch` is a right sample of `goal_steps` with the options `BOTH`."""
    batch = batch.reshape(-1)
    (stream, t), goal = batch[ACHIEVED].T, batch[DESIRED]
    assert torch.equal(goal[:, 0], stream) and (goal[:, 1] > t).all() and goal.max() <= LENGTH
    assert torch.equal(batch["next", *DESIRED], goal)
    ahead = t[:, None] + torch.arange(3)
    assert torch.equal(batch["action"], ahead.clamp(max=LENGTH - 1).long())
    assert torch.equal(batch["is_pad", "action"], ahead >= LENGTH)
    assert torch.equal(batch[REWARD][..., 0], goal[:, 1:] - batch["action"][:, :2] - 1)
    wanted = [
        torch.full((int(at) % 3, 2), 10 * s + at).tolist()
        for s, now in zip(stream.tolist(), t.tolist(), strict=True)
        for at in (max(now - 1, 0), now)
    ]
    assert [row.tolist() for row in batch["observation", "nodes"].rows()] == wanted


def filled(size=20, draws="random", kind="tensor", steps=None, **options):
    rb = buffer(kind, draws, size, **{"ragged": BOTH["ragged"], **options})
    rb.extend(steps or goal_steps())
    return rb


# Time offsets.


def test_offsets_stop_at_episodes_evicted_steps_and_the_write_position(kind):
    rb = buffer(
        kind,
        rlstore.SamplerWithoutReplacement(shuffle=False),
        6,
        time_offsets={"observation": [-1, 0, 2]},
    )
    rb.extend(episodes(4, 9)[:8])
    batch = rb.sample(6)
    found = batch["observation"][..., 0].tolist()
    assert found == [[2, 2, 3], [2, 3, 3], [4, 4, 6], [4, 5, 7], [5, 6, 7], [6, 7, 7]]
    pads = [[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert batch["is_pad", "observation"].dtype is torch.bool
    assert batch["is_pad", "observation"].tolist() == pads
    assert batch["next", "observation"].shape == rb[:]["observation"].shape == (6, 1)


def test_every_kind_of_entry_has_offsets(kind):
    ragged = {("all", key): dims for key, dims in RAGGED.items()}
    rb = buffer(kind, ragged=ragged, time_offsets={"all": np.array([1, -1])})
    rb.extend([{"all": item(n), "n": n, "next": {"done": False}} for n in range(6)])
    batch = rb.sample(7)
    assert batch["all"].batch_size == (7, 2)
    numbers = [min(max(n + offset, 0), 5) for n in batch["n"].tolist() for offset in (1, -1)]
    assert items_of(batch["all"]) == [flat(item(n)) for n in numbers]


@pytest.mark.parametrize(("key", "size"), [("agents", (4, 3, 3)), (("agents", "seen"), (4,))])
def test_the_offsets_come_before_the_batch_dimensions_of_an_item(key, size):
    seen = torch.arange(6)[:, None] + torch.tensor([0, 10, 20])
    steps = {"agents": TensorDict(seen=seen, batch_size=[6, 3]), ("next", "done"): torch.zeros(6)}
    storage = rlstore.LazyTensorStorage(6, keep_batch_dims=True)
    rb = rlstore.ReplayBuffer(storage=storage, time_offsets={key: range(3)})
    rb.extend(TensorDict(steps, [6]))
    batch = rb.sample(4)
    assert batch["agents"].batch_size == size
    assert torch.equal(
        batch["agents", "seen"], seen[(batch["index"][:, None] + torch.arange(3)).clamp(max=5)]
    )


def test_keys_choose_among_the_entries_with_offsets():
    rb = filled(**BOTH)
    batch = rb.sample(4, keys=["action"])
    assert set(batch.keys(True, True)) == {"action", "index", ("is_pad", "action")}
    assert set(rb.sample(4, keys=["stream"]).keys()) == {"stream", "index"}
    batch = rb.sample(50, keys=[REWARD, "action", ("next", *DESIRED)])
    assert torch.equal(
        batch[REWARD][:, 0, 0], batch["next", *DESIRED][:, 1] - batch["action"][:, 0] - 1
    )


def test_slices_keep_the_name_of_their_time_dimension():
    batch = filled(draws="slices", time_offsets={"observation": [0], "action": [0]}).sample(2)
    assert batch["observation"].names == [None, "time", None]
    assert batch["is_pad"].names == batch.names == [None, "time"]
    assert batch[1, 2:]["observation"].batch_size == (1, 1)
    batch["is_pad", "action"].fill_(True)
    assert not batch["is_pad", "observation"].any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time_offsets": ["action"]}, "must be a dict"),
        ({"time_offsets": {"action": 50}}, "must be a list"),
        ({"time_offsets": {"action": []}}, "must be a list"),
        ({"time_offsets": {"action": range(10**12)}}, "must be a list"),
        ({"time_offsets": {"action": [0.5]}}, "must be an integer"),
        ({"time_offsets": {"observation": [0], ACHIEVED: [1]}}, "either the whole group"),
        ({"time_offsets": {REWARD: [0]}, "n_step": 2, "gamma": 1}, "Leave n_step out"),
        ({"time_offsets": {"action": [0]}, "max_uses": 1}, "time_offsets"),
        ({"hindsight": distance}, "must be a Hindsight"),
        ({"hindsight": Hindsight(distance), "n_step": 2, "gamma": 1}, "Leave n_step out"),
        ({"hindsight": Hindsight(distance), "eviction": "reservoir"}, "hindsight"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(options, words):
    with pytest.raises(errors.ArgumentError, match=words):
        buffer(**options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time_offsets": {"actions": [0]}}, 'names "actions"'),
        ({"hindsight": Hindsight(distance, achieved_key="reached")}, "achieved_key="),
        ({"hindsight": Hindsight(distance, desired_key="action")}, "one shape"),
        ({"hindsight": Hindsight(distance, achieved_key=("observation", "nodes"))}, "dense"),
        ({"hindsight": Hindsight(distance, terminated_fn=reached)}, "terminated"),
    ],
)
def test_steps_that_do_not_fit_are_refused_whole(options, words):
    rb = buffer(size=20, ragged=BOTH["ragged"], **options)
    with pytest.raises(rlstore.Error, match=words):
        rb.extend(goal_steps())
    assert not len(rb)


def test_is_pad_is_reserved_only_with_offsets():
    steps = [{**one, "is_pad": True} for one in episodes(2)]
    with pytest.raises(errors.EntryError, match="reserved"):
        buffer(time_offsets={"observation": [0]}).extend(steps)
    (rb := buffer(time_offsets={})).extend(steps)
    assert rb.sample(1)["is_pad"].all()


@pytest.mark.parametrize("option", ["time_offsets", "hindsight"])
def test_what_a_sample_has_changed_is_not_stored(option):
    rb = filled(**{option: BOTH[option]})
    before, batch = items_of(rb[:]), rb.sample(30)
    with pytest.raises(errors.ArgumentError, match="must not be stored"):
        rb.update(batch["index"], batch.exclude("observation", ("next", "observation")))
    with pytest.raises(rlstore.Error):
        rb[batch["index"]] = batch
    assert rb.update(batch["index"], batch.exclude("observation", "action", "next")).all()
    assert items_of(rb[:]) == before


# Hindsight.


@pytest.mark.parametrize(
    ("strategy", "chances"),
    [("future", [0, 0, 1, 1, 1]), ("final", [0, 0, 0, 0, 1]), ("episode", [0, 1, 1, 1, 1])],
)
def test_the_goals_of_a_strategy_are_equally_likely(strategy, chances):
    batch = filled(16, hindsight=Hindsight(distance, strategy, 0.5)).sample(20_000)
    new = batch[DESIRED][:, 0] >= 0
    assert new.sum() == 10_000 and (batch[REWARD][~new] == 9).all()
    goals = batch[DESIRED][new & (batch["action"] == 2), 1].long() - 1
    assert_frequencies(goals.bincount(minlength=5), chances)


def test_a_batch_of_one_has_the_share_over_time():
    rb = filled(hindsight=Hindsight(distance, share=0.25))
    new = sum(bool(rb.sample(1)[DESIRED][0, 0] >= 0) for _ in range(400))
    assert_frequencies([new, 400 - new], [1, 3])


def test_the_reward_function_is_called_once_with_the_whole_batch_outside_the_lock():
    calls = []

    def spy(achieved, goal):
        calls.append((achieved.clone(), goal.clone(), rb._guard.is_mine()))
        achieved.zero_(), goal.zero_()
        return np.arange(len(goal))[::-1].astype(np.float64)

    rb = filled(hindsight=Hindsight(spy))
    batch = rb.sample(10)
    ((achieved, goal, locked),) = calls
    assert not locked
    assert torch.equal(achieved, batch["next", *ACHIEVED]) and torch.equal(goal, batch[DESIRED])
    assert batch[REWARD].dtype is torch.float32
    assert batch[REWARD][:, 0].tolist() == [9 - i if g[0] >= 0 else 9 for i, g in enumerate(goal)]


@pytest.mark.parametrize(
    ("result", "words"), [(0.0, "axis=-1"), (torch.zeros(4, 4), r"need \(4, 1\)"), (None, "dtype")]
)
def test_a_reward_of_another_form_is_refused(result, words):
    with pytest.raises(rlstore.Error, match=f"(?s)reward_fn.*{words}"):
        filled(hindsight=Hindsight(lambda achieved, goal: result)).sample(4)


def test_a_reward_is_not_rounded_to_a_stored_integer():
    rb = filled(
        hindsight=Hindsight(lambda a, g: distance(a, g) + 0.5), dtypes={REWARD: torch.int64}
    )
    with pytest.raises(errors.DtypeError, match="dtypes="):
        rb.sample(4)


@pytest.mark.parametrize("offsets", [None, {DONE: [0]}])
@pytest.mark.parametrize(
    "flags",
    [
        {"done": True, "terminated": True, "truncated": False},
        {"done": True, "terminated": False, "truncated": True},
        {"done": True, "terminated": False},
    ],
)
def test_terminated_fn_sets_the_flags(flags, offsets):
    hindsight = Hindsight(reached, "episode", 0.5, terminated_fn=reached)
    batch = filled(steps=goal_steps(**flags), hindsight=hindsight, time_offsets=offsets).sample(400)
    new, last = batch[DESIRED][:, 0] >= 0, batch["action"] == LENGTH - 1
    there = reached(batch["next", *ACHIEVED], batch[DESIRED])
    assert torch.equal(batch[TERMINATED], torch.where(new, there, last & flags["terminated"]))
    assert torch.equal(batch[DONE].ravel(), batch[TERMINATED] | last & (not flags["terminated"]))


def test_goals_may_have_other_keys_no_twin_and_other_floats():
    place = np.arange(7.0)
    following = {"place": place[1:], "reward": np.zeros(6), "done": np.zeros(6, bool)}
    hindsight = Hindsight(torch.sub, "final", 1, achieved_key="place", desired_key="target")
    rb = buffer(hindsight=hindsight, dtypes={"target": torch.bfloat16, "place": torch.float64})
    rb.extend({"place": place[:-1], "target": np.zeros(6), "next": following})
    batch = rb.sample(9)
    assert batch["target"].dtype is torch.bfloat16 and (batch["target"] == 6).all()
    assert batch[REWARD].tolist() == (batch["place"] - 5).tolist()
    with pytest.raises(errors.ArgumentError, match="must not be stored"):
        rb[batch["index"]] = batch


@pytest.mark.parametrize(
    "arguments",
    [
        {"reward_fn": None},
        {"strategy": "random"},
        {"share": 4},
        {"terminated_fn": True},
        {"achieved_key": DESIRED},
        {"achieved_key": ("next", *ACHIEVED)},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(errors.ArgumentError, match=next(iter(arguments))):
        Hindsight(**{"reward_fn": distance, **arguments})


@pytest.mark.parametrize("name", ["PointMaze_UMaze-v3", "PointMaze_MediumDense-v3"])
def test_the_advice_takes_the_reward_of_a_robotics_environment(name):
    gym = pytest.importorskip("gymnasium")
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    with gym.make(name) as env:
        with pytest.raises(errors.ArgumentError) as refusal:
            Hindsight(env.unwrapped.compute_reward)
        wrapper = eval(str(refusal.value).partition(", pass ")[2].rstrip("."), {"env": env})
        rb = buffer(size=120, hindsight=Hindsight(wrapper, share=1))
        rb.extend(rlstore.rollout(name, 60, num_envs=2, seed=0))
        batch = rb.sample(200)
        pairs = zip(batch["next", *ACHIEVED].numpy(), batch[DESIRED].numpy(), strict=True)
        wanted = [env.unwrapped.compute_reward(achieved, goal, {}) for achieved, goal in pairs]
    assert batch[REWARD][:, 0].tolist() == wanted
    assert batch[REWARD].mean() > rb[:][REWARD].mean()


# Both, with the rest of the buffer.


@pytest.mark.parametrize("draws", ["random", "passes", "prioritized", "slices", "episodes"])
def test_on_shards(sharded, draws):  # noqa: F811
    rb = sharded((10, 10, 10), draws, **BOTH)
    rb.extend(goal_steps())
    for each in (rb, copy.deepcopy(rb)):
        assert_both(each.sample(12))
    assert set(rb.sample(4, keys=["action"]).keys()) >= {"action", "is_pad"}
    assert rb.get(["action"])["action"].shape == (20,)


@pytest.mark.parametrize("on_shards", [False, True])
def test_goals_and_offsets_of_compressed_frames(on_shards, request):
    pytest.importorskip("lz4")
    steps = goal_steps()
    for side in (side for one in steps for side in (one, one["next"])):
        for name in ("achieved_goal", "desired_goal"):
            side["observation"][name] = side["observation"][name].repeat(100, 1)
    options = {
        **BOTH,
        "time_offsets": {"observation": [-1, 0]},
        "hindsight": Hindsight(lambda a, g: distance(a[:, 0], g[:, 0]), "final", 1),
        "compress": ["observation"],
        "dedupe": [ACHIEVED],
    }
    make = request.getfixturevalue("sharded") if on_shards else partial(buffer, size=20)
    (rb := make(**options)).extend(steps)
    batch = rb.sample(12)
    t, stream = batch["action"][:, None, None], batch["stream"][:, None, None]
    assert (batch[ACHIEVED][..., 1] == (t + torch.tensor([[-1], [0]])).clamp(min=0)).all()
    assert (batch[DESIRED][..., 0] == stream).all() and (batch[DESIRED][..., 1] == LENGTH).all()
    assert torch.equal(batch[REWARD][:, 0], LENGTH - 1.0 - batch["action"])


def test_terminated_fn_is_refused_where_done_marks_the_joins():
    slices = rlstore.SliceSampler(slice_len=3, cross_episodes=True)
    with pytest.raises(errors.ArgumentError, match="cross_episodes"):
        buffer(draws=slices, hindsight=Hindsight(distance, terminated_fn=reached))


def test_prefetch_gives_the_same_batches():
    seeded = (torch.Generator().manual_seed(0) for _ in range(2))
    ahead, plain = (
        filled(**BOTH, generator=g, prefetch=n) for g, n in zip(seeded, (2, None), strict=True)
    )
    with ahead:
        for size in (8, 8, 5, 8):
            assert_both(batch := ahead.sample(size))
            assert torch.equal(batch[DESIRED], plain.sample(size)[DESIRED])


def test_checkpoints_keep_the_offsets_and_ask_for_the_hindsight(tmp_path):
    rb = filled(draws="prioritized", **BOTH)
    rb.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    with pytest.raises(
        errors.ArgumentError, match=r"Hindsight\(reward_fn, strategy='future', share=1.0"
    ):
        rlstore.load(tmp_path)
    copies = [rlstore.load(tmp_path, hindsight=BOTH["hindsight"]), pickle.loads(pickle.dumps(rb))]
    assert_both(batch := rb.sample(9))
    for other in copies:
        assert torch.equal(other.sample(9)[DESIRED], batch[DESIRED])
    assert_both(rlstore.load(tmp_path, hindsight=BOTH["hindsight"], max_size=40).sample(9))
    raw = rlstore.load(tmp_path, hindsight=False).sample(9)
    assert raw["action"].shape == (9, 3) and (raw[REWARD] == 9).all()


def test_load_gives_hindsight_to_steps_that_were_saved_without_links(tmp_path):
    filled().save(tmp_path)
    batch = rlstore.load(tmp_path, hindsight=Hindsight(distance, "final", 1)).sample(20)
    assert batch[DESIRED].tolist() == [[stream, LENGTH] for stream in batch["stream"].tolist()]
    with pytest.raises(errors.ArgumentError, match="must be a Hindsight"):
        rlstore.load(tmp_path, hindsight=distance)


def _sample_in_child(rb):
    assert_both(rb.sample(12))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shared", [True, False])
def test_in_another_process(shared, method):
    with filled(**BOTH, shared=shared) as rb:
        child = multiprocessing.get_context(method).Process(target=_sample_in_child, args=(rb,))
        child.start()
        child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("draws", ["random", "slices"])
def test_an_n_step_sample_can_be_assigned_unless_it_has_the_sums(columns, draws):
    sampler = rlstore.SliceSampler(slice_len=2) if draws == "slices" else None
    rb = rlstore.ReplayBuffer(storage=storage(columns, 20), sampler=sampler, n_step=3, gamma=0.5)

    def write(*rewards):
        rb.extend([{"action": 0, "next": {"reward": r, "done": False}} for r in rewards])

    write(1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0)
    batch = rb.sample(100)
    write(9.0)
    with pytest.raises(errors.ArgumentError, match="must not be stored"):
        rb[batch["index"]] = batch
    batch["next"], batch["action"] = rb[batch["index"]]["next"], batch["action"] + 1
    rb[batch["index"]] = batch
    assert rb[:][REWARD].tolist() == list(range(1, 10))
    assert rb[:]["action"].tolist() == [1] * 8 + [0]
    batch[REWARD] = -batch[REWARD]
    rb[batch["index"]] = batch
    assert rb[:][REWARD].tolist() == [*range(-1, -9, -1), 9]
    assert rb.sample(300)["index"].max() == 8
