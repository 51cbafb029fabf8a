"""The slice samplers of `rlstore.torchrl`, held against TorchRL's and against a plain list."""

import copy
import multiprocessing
import random
from collections import Counter

import pytest
import torch
from tensordict import TensorDict

import rlstore
import rlstore.torchrl as ours
from rlstore.errors import ArgumentError, EmptyError, EntryError, ShapeError, StateError
from tests.compat.support import assert_same, on_both, theirs
from tests.interrupts import POINTS, sweep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchrl", "ignore::DeprecationWarning")


def episodes(*lengths, start=0):
    """Steps whose "n" counts from `start`, as does the id of their episodes."""
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) + start
    done = (ids != torch.cat([ids[1:], ids[-1:] + 1]))[:, None]
    following = {"done": done, "terminated": done.clone(), "truncated": torch.zeros_like(done)}
    entries = {"n": start + torch.arange(len(ids)), "episode": ids, "is_init": done.roll(1)}
    return TensorDict({**entries, "next": following}, [len(ids)])


def buffer(lib=ours, size=20, ndim=1, kind="SliceSampler", **arguments):
    if kind == "PrioritizedSliceSampler":
        arguments = {"max_capacity": size, "alpha": 1.0, "beta": 1.0, **arguments}
    storage, sampler = lib.LazyTensorStorage(size, ndim=ndim), getattr(lib, kind)(**arguments)
    return lib.TensorDictReplayBuffer(storage=storage, sampler=sampler)


def slices(batch):
    """The numbers in each slice of a flat batch."""
    ends = batch["next", "truncated"].flatten().nonzero().flatten() + 1
    return [tuple(part.tolist()) for part in batch["n"].tensor_split(ends[:-1])]


def shares(rb, steps=6000):
    found = Counter(slices(rb.sample(steps)))
    return {each: count / found.total() for each, count in found.items()}


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"traj_key": "episode", "cache_values": True},
        {"traj_key": "absent"},
        {"end_key": ("next", "terminated")},
        {"end_keys": [("next", "absent"), ("next", "done")]},
        {"strict_length": False},
        {"span": True},
        {"span": (1, False)},
        {"kind": "PrioritizedSliceSampler"},
        {"kind": "PrioritizedSliceSampler", "strict_length": False},
    ],
    ids=str,
)
def test_slices_are_drawn_as_often_as_by_torchrl(arguments):
    def found(lib):
        torch.manual_seed(0)
        rb = buffer(lib, slice_len=3, **arguments)
        rb.extend(episodes(6, 4))
        rb.extend(episodes(2, 3, 8, start=10))  # which laps the ring
        rb.update_priority(torch.arange(20), 1.0 + torch.arange(20) % 3)
        return shares(rb)

    assert found(ours) == pytest.approx(found(theirs), abs=0.04)


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize(
    "arguments",
    [
        {"slice_len": 4},
        {"num_slices": 2},
        {"slice_len": 4, "truncated_key": None},
        {"slice_len": 4, "truncated_key": ("cut", "here"), "init_key": None},
        {"slice_len": 4, "output_layout": "batch_time"},
        {"slice_len": 8, "strict_length": False},
        {"num_slices": 1, "strict_length": False, "pad_output": True},
        {"slice_len": 8, "strict_length": False, "output_layout": "batch_time"},
        {"slice_len": 4, "kind": "PrioritizedSliceSampler"},
    ],
    ids=str,
)
def test_a_batch_has_the_entries_that_torchrl_gives(arguments):
    steps = episodes(4)
    steps["is_init"][:], steps["next", "done"][:], steps["next", "terminated"][:] = [False] * 3

    @on_both
    def script(lib):
        rb = buffer(lib, **arguments)
        rb.extend(steps.clone())
        batch = rb.sample(8).exclude("index_generation")
        yield batch, batch.names


def test_td_mpc2():
    @on_both
    def script(lib):
        sampler = lib.SliceSampler(
            num_slices=5, end_key=None, traj_key="episode", truncated_key=None, strict_length=True
        )
        storage = lib.LazyTensorStorage(9, device=torch.device("cpu"))
        rb = lib.ReplayBuffer(storage=storage, sampler=sampler, prefetch=0, batch_size=20)
        for number, length in enumerate([3, 4]):
            rb.extend(episodes(length, start=number).select("n", "episode"))
        yield rb.sample().view(-1, 4).permute(1, 0)


def test_a_plain_buffer_has_the_flags_in_its_info():
    @on_both
    def script(lib):
        rb = lib.ReplayBuffer(
            storage=lib.LazyTensorStorage(9), sampler=lib.SliceSampler(num_slices=2)
        )
        rb.extend(episodes(3).select("n", "episode"))
        batch, info = rb.sample(6, return_info=True)
        info.pop("index_generation", None)
        yield batch, info


@pytest.mark.parametrize("kind", ["SliceSampler", "PrioritizedSliceSampler"])
def test_several_environments(kind):
    first, second = episodes(5, 7), episodes(2, 10, start=100)

    def found(lib):
        torch.manual_seed(0)
        rb = buffer(lib, ndim=2, kind=kind, slice_len=4)
        for part in torch.stack([first, second]).split(3, 1):
            rb.extend(part.clone())
        return shares(rb)

    assert found(ours) == pytest.approx(found(theirs), abs=0.04)


@pytest.mark.filterwarnings("ignore:This rollout")
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("key", [{"traj_key": "episode"}, {"end_key": ("next", "done")}])
def test_against_a_list(envs, key):
    rng, rb, written = random.Random(0), buffer(size=17, ndim=2, slice_len=2, **key), []
    streams = [episodes(*rng.choices([1, 2, 5], k=150), start=1000 * env) for env in range(envs)]
    steps, time = torch.stack([each[:150] for each in streams]), 0
    while time < 130:
        part = steps[:, time : (time := time + rng.choice([1, 1, 2, 3, 20]))]
        rb.extend(part)
        written += zip(*(part[name].T.flatten().tolist() for name in ("n", "episode")), strict=True)
        if rng.random() < 0.2:
            rb = copy.deepcopy(rb)
        kept = dict(written[-17:])
        expected = {(n, n + 1) for n in kept if kept.get(n + 1) == kept[n]}
        assert (set(shares(rb, 1000)) if rb.can_sample(2) else set()) == expected


@pytest.mark.parametrize("ndim", [1, 2])
def test_the_steps_of_a_workspace_keep_to_their_environments(ndim):
    pytest.importorskip("gymnasium")
    rb = buffer(ndim=ndim, slice_len=3)
    rb.extend(rlstore.rollout("Pendulum-v1", 6, num_envs=2))
    batch = rb.sample(60).view(20, 3)
    assert_same(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])
    assert set(batch["stream"].flatten().tolist()) == {0, 1}
    interleaved = buffer(slice_len=3)
    interleaved.extend(rb.get(["stream", ("next", "done")]))
    with pytest.raises(EmptyError, match="ndim=2"):
        interleaved.sample(3)


def test_flags_that_are_not_read_are_not_made_up():
    rb = buffer(slice_len=2)
    rb.extend(episodes(2))
    assert set(rb.sample(2, keys=["n"]).keys()) == {"n", "index"}


def test_changed_steps_are_read_again():
    rb = buffer(slice_len=2)
    rb.extend(episodes(2, 2))
    assert set(shares(rb, 200)) == {(0, 1), (2, 3)}
    rb.set_at_("episode", torch.tensor([7, 7]), [1, 2])
    assert set(shares(rb, 200)) == {(1, 2)}
    saved = rb.state_dict()
    rb[:] = episodes(3, 1)
    assert set(shares(rb, 200)) == {(0, 1), (1, 2)}
    rb.load_state_dict(saved)
    assert set(shares(rb, 200)) == {(1, 2)}


def test_priorities_belong_to_steps():
    @on_both
    def script(lib):
        rb = buffer(lib, kind="PrioritizedSliceSampler", slice_len=3, eps=1e-9)
        rb.extend(episodes(4))
        batch = rb[:]
        batch["td_error"] = torch.tensor([1e-7, 1.0, 1e6, 1e6])  # the last two start no slice
        rb.update_tensordict_priority(batch)
        batch = rb.sample(6)
        yield batch["n"], batch["priority_weight"].log10().round()
        batch["td_error"] = torch.tensor([1e-16, 1, 1] * 2)
        rb.update_tensordict_priority(batch)
        rb.update_priority(torch.tensor([0]), torch.tensor([1.0]))
        yield rb.sample(3)["n"]


@pytest.mark.parametrize("drop_last", [False, True])
def test_passes(drop_last):
    @on_both
    def script(lib):
        sampler = lib.SliceSampler(
            replacement=False, num_slices=2, drop_last=drop_last, shuffle=False
        )
        rb = lib.TensorDictReplayBuffer(
            storage=lib.LazyTensorStorage(20), sampler=sampler, batch_size=4
        )
        rb.extend(episodes(2, 2, 2, 2, 2))
        yield list(rb), list(rb)
        yield [next(iter(rb)) for _ in range(5)], list(rb)


def test_a_pass_is_shuffled_saved_and_skips_what_has_left():
    rb = buffer(kind="SliceSamplerWithoutReplacement", slice_len=2)
    rb.extend(episodes(*[2] * 10))
    seen = slices(rb.sample(4))
    rb = copy.deepcopy(rb)
    rb.extend(episodes(2, 2, start=20))
    rest = {(n, n + 1) for n in range(4, 20, 2)}.difference(seen)
    found = slices(rb.sample(100))
    assert sorted(found) == sorted(rest) != found


def test_a_checkpoint_opens_at_the_root_and_is_format_2(tmp_path):
    rb = buffer(ndim=2, slice_len=3)
    rb.extend(torch.stack([episodes(3), episodes(1, 2, start=10)]))
    rb.save(tmp_path)
    assert rb.state_dict()["version"] == 2
    batch = rlstore.load(tmp_path).sample(3)
    assert batch["n"].tolist() == [0, 1, 2] and slices(batch) == [(0, 1, 2)]


def at_the_root(kind=ours.SliceSampler, **arguments):
    storage = rlstore.LazyTensorStorage(20)
    return rlstore.ReplayBuffer(storage=storage, sampler=kind(slice_len=3), **arguments)


def two_environments():
    """A rollout in which only the done flags tell episodes apart."""
    steps = torch.stack([episodes(4), episodes(3, 1, start=10)]).exclude("episode")
    return steps.refine_names(None, "time")


SLICES = {(0, 1, 2), (1, 2, 3), (10, 11, 12)}  # of that rollout


@pytest.mark.parametrize("kind", [ours.SliceSampler, ours.PrioritizedSliceSampler])
def test_a_buffer_of_the_root_marks_slices_and_keeps_environments_apart(kind):
    rb = at_the_root(kind)
    rb.extend(two_environments())
    batch, info = rb.sample(300, return_info=True)
    assert set(slices(batch)) == SLICES and batch["is_init"][::3].all()
    assert not rb[info["index"]]["next", "truncated"].any()
    rb.update_tensordict_priority(batch.set("td_error", (batch["n"] == 10) * 1e9))
    assert kind is ours.SliceSampler or slices(rb.sample(3)) == [(10, 11, 12)]
    with pytest.raises(ShapeError, match="from 2 environments"):
        rb.add(two_environments()[0, 0])
    assert len(rb) == 8


@pytest.mark.parametrize(
    "sampler", [ours.RandomSampler, lambda: ours.SliceSampler(slice_len=2), rlstore.EpisodeSampler]
)
def test_a_copy_of_another_buffer_keeps_environments_apart(sampler):
    source = ours.TensorDictReplayBuffer(
        storage=ours.LazyTensorStorage(20, ndim=2), sampler=sampler
    )
    source.extend(two_environments())
    for rb in buffer(ndim=2, slice_len=3), at_the_root():
        rb.extend(source)
        assert set(slices(rb.sample(300))) == SLICES


def test_steps_with_a_further_batch_dimension_are_linked_by_environment():
    steps = two_environments().rename(None).unsqueeze(-1)
    storage, sampler = ours.LazyTensorStorage(20, ndim=2), rlstore.SliceSampler(slice_len=3)
    rb = ours.TensorDictReplayBuffer(storage=storage, sampler=sampler)
    rb.extend(steps)
    assert set(map(tuple, rb.sample(99)["n"].view(-1, 3).tolist())) == SLICES


def write_two_environments(rb):
    rb.extend(torch.stack([episodes(3), episodes(1, 2, start=10)]))


def test_another_process_writes():
    storage, sampler = ours.LazyTensorStorage(20, ndim=2), ours.SliceSampler(slice_len=3)
    with ours.TensorDictReplayBuffer(storage=storage, sampler=sampler, shared=True) as rb:
        writer = multiprocessing.get_context("fork").Process(
            target=write_two_environments, args=[rb]
        )
        writer.start()
        writer.join()
        assert slices(rb.sample(3)) == [(0, 1, 2)] and rb.write_count == 6


@pytest.mark.parametrize("kind", [name for name in ours.__all__ if name.endswith("SliceSampler")])
def test_a_sampler_is_told_from_its_namesake_at_the_root(kind, tmp_path):
    assert getattr(ours, kind).__name__ == kind
    rb = buffer(kind=kind, slice_len=2)
    rb.extend(episodes(3, 4))
    rb.save(tmp_path / "saved")
    other = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(20), sampler=getattr(rlstore, kind)(slice_len=2)
    )
    with pytest.raises(ArgumentError, match=rf"has torchrl\.{kind}\(.*this one has {kind}\("):
        other.loads(tmp_path / "saved")
    assert type(rlstore.load(tmp_path / "saved").sampler) is getattr(ours, kind)


def test_refusals(tmp_path):
    rb = buffer(slice_len=3)
    rb.extend(episodes(2, 1))
    with pytest.raises(EmptyError, match="the longest has 2"):
        rb.sample(3)
    with pytest.raises(ArgumentError, match="multiple of slice_len=3"):
        rb.sample(4)
    with pytest.raises(rlstore.Error, match="oldest first"):
        rb.remove([0])
    with pytest.raises(ArgumentError, match="oldest first"):
        at_the_root(eviction="reservoir")
    rb = buffer(slice_len=2)
    rb.extend(episodes(3).select("n"))
    with pytest.raises(EntryError, match="traj_key="):
        rb.sample(2)
    rb = buffer(slice_len=2)
    rb.extend(episodes(3).expand(2, 3))
    with pytest.raises(ShapeError, match="ndim=2"):
        rb.sample(2)

    def live(**arguments):
        storage = ours.LazyMemmapStorage(20, ndim=2, scratch_dir=tmp_path, **arguments)
        return ours.TensorDictReplayBuffer(storage=storage, sampler=ours.SliceSampler(slice_len=3))

    with live() as rb:
        write_two_environments(rb)
        with pytest.raises(ShapeError, match="from 2 environments"):
            rb.extend(episodes(3).expand(3, 3))
    with live(resume=True) as rb:
        with pytest.raises(StateError, match="Write a batch first"):
            rb.sample(3)
        rb.add(episodes(1, 1, start=50))
        assert slices(rb.sample(3)) == [(0, 1, 2)]
    for arguments in {"fragmented": True}, {"ends": torch.ones(3)}, {"num_slices": 2}:
        with pytest.raises(ArgumentError, match=next(iter(arguments))):
            ours.SliceSampler(slice_len=2, **arguments)


def test_the_root_slices_and_n_step_see_each_environment():
    steps = torch.stack([episodes(4), episodes(4, start=10)])
    steps["next", "reward"] = steps["n"].float()
    storage, sampler = ours.LazyTensorStorage(20, ndim=2), rlstore.SliceSampler(slice_len=4)
    rb = ours.TensorDictReplayBuffer(storage=storage, sampler=sampler, n_step=2, gamma=1)
    rb.extend(steps)
    assert_same(rb.sample(50)["next", "reward"][:, 0].unique(), torch.tensor([1.0, 21.0]))


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("call", ["extend", "set_", "load_state_dict"])
def test_interrupts(points, call):
    def make():
        torch.manual_seed(0)
        rb = buffer(size=8, slice_len=2)
        rb.extend(episodes(3, 4))
        rb.can_sample(2)
        return rb

    other = buffer(size=8, slice_len=2)
    other.extend(episodes(5, 2, start=20))
    arguments = {
        "extend": [episodes(2, 1, start=7)],
        "set_": ["episode", torch.arange(7) // 2],
        "load_state_dict": [other.state_dict()],
    }[call]
    sweep(make, lambda rb: getattr(rb, call)(*arguments), lambda rb: slices(rb.sample(60)), points)
