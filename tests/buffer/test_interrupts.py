"""Wherever a call to a buffer is interrupted, it leaves the old state or the new one."""

import errno
import itertools
import os
import random
import signal
import threading
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.utils import is_non_tensor

import rlstore
from rlstore import errors, threads
from rlstore import jobs as copies
from rlstore.disk import checksums
from tests.buffer.support import buffer, item
from tests.fused.support import card
from tests.interrupts import PACKAGE, POINTS, Interrupt, sweep
from tests.support import in_fork

SIZE, WRITTEN = 12, 15
RAGGED = ["nodes", "trail"]
FRAMES = {"dedupe": ["observation", "trail"], "frame_stack": {"observation": 2}}
N_STEP = {"n_step": 2, "gamma": 0.5}
PACED = {"samples_per_insert": 1.2}


def within():
    return rlstore.PrioritizedSampler(max_priority_within_buffer=True)


def across():
    pytest.importorskip("lz4")
    return rlstore.PrioritizedSliceSampler(slice_len=4, burn_in=1, cross_episodes=True)


# Each storage has plain items and linked ones, and each sampler and option comes at least once.
# With "errors", items bring their priorities.
SETUPS = {
    "list": ("list", "passes", {}),
    "list-linked": ("list", "episodes", {}),
    "tensor": ("tensor", "random", {}),
    "tensor-linked": ("tensor", "prioritized slices", {**FRAMES, **N_STEP, "errors": True}),
    "memmap": ("memmap", within, {}),
    "memmap-linked": ("memmap", "padded", FRAMES),
    "device": ("device", "random", PACED),
    "device-linked": ("device", "slices", FRAMES),
    "live": ("live", "prioritized", {"errors": True}),
    "live-linked": ("live", "random", {**FRAMES, **N_STEP}),
    "shared": ("tensor", "passes", {"shared": True, **PACED}),
    "shared-linked": ("live", "prioritized slices", {"shared": True, **FRAMES}),
    "prefetch": ("tensor", "passes", {"prefetch": 2}),
    "prefetch-paced": ("tensor", "random", {"prefetch": 2, **PACED}),
    "compressed": ("live", across, {**FRAMES, "compress": ["trail", "nodes"]}),
}


@cache
def step(n, errors, scale=1, version=0):
    """Step n of two streams. `scale` lengthens its rows, and `version` changes the assignable."""

    def seen(n):
        return {"observation": torch.tensor([[n], [n + 2]]), "trail": torch.full((n % 3, 2), n)}

    done = torch.tensor([(n // 2 + 1) % (3 + n % 2) == 0])
    one = {key: item(n + 100 * version)[key] for key in ("id", "sparse", "text")}
    one |= {**seen(n), "stream": n % 2}
    one["nodes"] = torch.full((scale * (1 + n % 4), 3), n + version / 2)
    one["next"] = {**seen(n + 2), "reward": torch.tensor([n + 0.0]), "done": done}
    if scale > 1:  # a frame that repeats nothing
        one["trail"] = torch.full((scale, 2), -n)
    return {**one, "td_error": n % 5 + 0.5} if errors else one


@cache
def steps(start, stop, errors, scale=1):
    """As a TensorDict, which is quicker to write than a list."""
    rb = buffer(size=stop - start, ragged=RAGGED)
    rb.extend([step(n, errors, scale) for n in range(start, stop)])
    return rb[:].exclude("index")


class Subject:
    """A buffer that has lapped and been sampled, or a new one; and a checkpoint beside it."""

    def __init__(self, setup, folder, written=WRITTEN):
        kind, self.draws, options = SETUPS[setup]
        self.options = {**options, "ragged": RAGGED, "batch_size": 5}
        self.errors, self.written = self.options.pop("errors", False), written
        self.saved, self.live = folder / "saved", folder / "live" if kind == "live" else None
        where = {"scratch_dir": self.live} if self.live else {}
        self.rb = self.new("memmap" if self.live else kind, **self.options, **where)
        if written:
            self.rb.extend(steps(0, 10, self.errors))
            self.batch = self.rb.sample()
            undraw(self.rb)
            self.rb.update_priority(torch.arange(4), torch.tensor([9.0, 2, 3, 4]))
            self.rb.extend(steps(10, written, self.errors))
        if written and "prefetch" in options:
            self.rb.sample()
            for job in self.rb._prefetcher._jobs:  # so that they don't race with the call
                job.task.wait()

    def new(self, kind, **options):
        draws = self.draws if isinstance(self.draws, str) else self.draws()
        return buffer(kind, draws, SIZE, generator=torch.Generator().manual_seed(3), **options)

    def next(self, count, scale=1):
        return steps(self.written, self.written + count, self.errors, scale)

    def close(self):
        self.rb.close()


def undraw(rb):
    rb._prefetcher.paused(bool)


def plain(value):
    """A batch, or one of its entries, as values that `==` compares."""
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, TensorDict):
        return {k: plain(v) for k, v in value.items() if k != "index_generation"}
    if isinstance(value, rlstore.Ragged):
        parts = value._packed()
        return [plain(x) for x in (parts.values, parts.extents, parts.indices) if x is not None]
    if value.is_nested:
        return plain(value.values()), plain(value.offsets())
    if value.is_sparse:
        return plain(value._indices()), plain(value._values())
    return value.tolist()


def held(rb):
    return len(rb) and plain(rb[:])


def drawn(rb, count=2):
    return [plain(rb.sample()) for _ in range(count) if rb.can_sample()]


def look(subject):
    rb, found = subject.rb, {}
    with suppress(errors.StateError):  # it is closed
        found["items"], found["draws"] = held(rb), drawn(rb)
        found["powers"] = [getattr(rb.sampler, name, None) for name in ("alpha", "beta")]
        state = rb.state_dict()
        found["balance"] = state["content"]["balance"]
        with subject.new("tensor", **{**subject.options, "shared": False}) as copy:
            copy.load_state_dict(state)
            found["copy"] = held(copy), drawn(copy, 1)
        while "samples_per_insert" in subject.options and rb.can_sample():
            rb.sample()
        undraw(rb)
        rb.extend(steps(WRITTEN + 1, WRITTEN + 5, subject.errors, 4))
        found["later"] = held(rb), drawn(rb, 1)
    if subject.live:
        rb.close()
        with buffer("memmap", size=SIZE, scratch_dir=subject.live, resume=True) as resumed:
            found["resumed"] = held(resumed)
    return found


def assign(subject):
    numbers = [13, 6, 7]
    changed = [step(n, subject.errors, version=1) for n in numbers]
    changed[1] = {**changed[1], "nodes": torch.ones(200, 3)}
    subject.rb[[n % SIZE for n in numbers]] = changed


def update(subject):
    batch = subject.batch.clone(False)
    batch["td_error"] = 20 + batch["index"].abs().half()
    subject.rb.update_tensordict_priority(batch)


CALLS = {
    "add": lambda s: s.rb.add(step(s.written, s.errors)),
    "add a large item": lambda s: s.rb.add(step(s.written, s.errors, 90)),
    "extend": lambda s: s.rb.extend(s.next(10, 3)),
    "extend by too many": lambda s: s.rb.extend(s.next(SIZE + 3)),
    "assign": assign,
    "empty": lambda s: s.rb.empty(),
    "sample": lambda s: s.rb.sample(),
    "update": update,
    "close": lambda s: s.rb.close(),
    "anneal": lambda s: setattr(s.rb.sampler, "alpha", 0.25),
}


@pytest.fixture
def folders(tmp_path):
    return (tmp_path / str(number) for number in itertools.count())


def has_priorities(setup):
    return not isinstance(draws := SETUPS[setup][1], str) or "prioritized" in draws


def crossed(calls):
    """Each call in each setup. The seeded part has every third pair."""
    cases = []
    for (i, setup), (j, call) in itertools.product(enumerate(SETUPS), enumerate(calls)):
        possible = call not in ("update", "anneal") or has_priorities(setup)
        for points in POINTS[(i + j) % 3 > 0 :] * possible:
            name = f"{setup}-{call}-{points.id}"
            cases.append(pytest.param(setup, call, *points.values, id=name, marks=points.marks))
    return pytest.mark.parametrize(("setup", "call", "points"), cases)


@crossed(CALLS)
def test_a_call(setup, call, points, folders):
    sweep(lambda: Subject(setup, next(folders)), CALLS[call], look, points)


@crossed(["extend"])
def test_the_first_write(setup, call, points, folders):
    sweep(lambda: Subject(setup, next(folders), 0), CALLS[call], look, points)


@crossed(["loads"])
def test_a_load_of_a_half_full_checkpoint(setup, call, points, folders):
    other = Subject(setup, next(folders), 0)
    other.rb.extend(steps(24, 24 + SIZE // 2, other.errors))
    other.rb.sampler.beta = 0.9
    other.rb.save(other.saved)

    def look_and_save(subject):
        other.rb.save(other.saved)  # which would wait for a reader that had kept the folder's lock
        return look(subject)

    make = lambda: Subject(setup, next(folders))  # noqa: E731
    sweep(make, lambda s: getattr(s.rb, call)(other.saved), look_and_save, points)
    other.close()


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize(("setup", "first"), [("tensor-linked", False), ("prefetch", True)])
def test_a_save(setup, first, points, folders):
    def make():
        subject = Subject(setup, next(folders))
        if not first:
            subject.rb.save(subject.saved)
        subject.rb.extend(subject.next(1))
        return subject

    def look_and_load(subject):
        path = subject.saved
        found = {"saved": path.exists() and held(rlstore.load(path))}
        subject.rb.save(path)
        return {**found, "files": len([*path.iterdir(), *path.parent.iterdir()]), **look(subject)}

    sweep(make, lambda s: s.rb.save(s.saved), look_and_load, points)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("setup", ["list", "shared", "prefetch"])
def test_a_new_pass(setup, points, folders):
    def make():
        subject = Subject(setup, next(folders))
        subject.rb.sample()  # the last of this pass
        return subject

    sweep(make, lambda s: iter(s.rb), look, points)
    sweep(make, lambda s: s.rb.sample(), look, points)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("change", ["add a large item", "load"])
def test_the_first_call_after_another_process_has_changed_the_buffer(change, points, folders):
    def make():
        subject = Subject("shared-linked", next(folders))
        rb = subject.rb
        in_fork(lambda: CALLS.get(change, lambda s: rb.load_state_dict(state))(subject))
        return subject

    with Subject("shared-linked", next(folders), 11).rb as other:
        state = other.state_dict()
    sweep(make, lambda s: len(s.rb), look, points and 3)


@pytest.mark.parametrize("error", [MemoryError, SystemExit, RuntimeError])
@pytest.mark.parametrize("points", POINTS)
def test_other_exceptions(error, points, folders):
    make = lambda: Subject("tensor-linked", next(folders))  # noqa: E731
    sweep(make, CALLS["extend"], look, points, error=error)


@pytest.fixture
def two_threads(monkeypatch):
    """Have even small copies and checksums use other threads."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("rlstore.transfer.host.LARGE", 1)
    monkeypatch.setattr("rlstore.transfer.host._SMALL", 1)
    monkeypatch.setattr("rlstore.disk.checksums.CHUNK_BYTES", 1)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("call", ["extend", "sample", "save"])
def test_a_call_that_uses_other_threads(two_threads, call, points, folders):
    make = lambda: Subject("tensor", next(folders))  # noqa: E731
    files = threads.__file__, copies.__file__, checksums.__file__
    sweep(make, CALLS.get(call, lambda s: s.rb.save(s.saved)), look, points, within=files)


def test_the_threads_that_copy_arent_taken_for_a_writer(two_threads):
    def alone():
        rb = buffer(batch_size=2, samples_per_insert=1)
        rb.extend({"x": torch.ones(2), "y": torch.ones(2)})
        rb.sample()
        assert threading.active_count() == 2
        with pytest.raises(errors.StateError, match="no other thread"):
            rb.sample()

    in_fork(alone)


@pytest.mark.parametrize("kind", ["list", "tensor", "memmap"])
def test_a_write_that_runs_out_of_memory_evicts_nothing(kind, monkeypatch):
    def no_memory(*arguments):
        raise MemoryError

    rb = buffer(kind, size=SIZE, ragged=RAGGED)
    rb.extend(steps(0, SIZE, False))
    before, more = held(rb), steps(SIZE, SIZE + 5, False, 90)
    monkeypatch.setattr(type(rb.storage.memory), "_allocate", no_memory)
    monkeypatch.setattr("rlstore.columns.lists.starts_of", no_memory)
    with pytest.raises(MemoryError):
        rb.extend(more)
    assert held(rb) == before


@pytest.mark.parametrize("call", ["add a large item", "assign", "loads"])
def test_a_disk_that_stays_full_changes_nothing(call, folders, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    subject, twin = (Subject("live", next(folders)) for _ in range(2))
    with Subject("live", next(folders), 11).rb as other:
        state = other.state_dict()
    with monkeypatch.context() as patch, pytest.raises(errors.DiskError, match="No space"):
        patch.setattr("rlstore.disk.folder.Folder.write_manifest", full)
        CALLS.get(call, lambda s: s.rb.load_state_dict(state))(subject)
    assert look(subject) == look(twin)


ON_A_CARD = {
    "extend": lambda rb: rb.extend(dense(9, 14)),
    "sample": lambda rb: rb.sample(),
    "update": lambda rb: rb.update_priority([1, 2], [30.0, 0.0]),
    "empty": lambda rb: rb.empty(),
}


def dense(start, stop):
    return steps(start, stop, True).select(
        "observation",
        "stream",
        "td_error",
        *[("next", k) for k in ("observation", "reward", "done")],
    )


@pytest.mark.slow
@pytest.mark.parametrize("call", ON_A_CARD)
@pytest.mark.parametrize("draws", ["random", "prioritized", "prioritized slices"])
def test_a_call_that_launches_kernels(draws, call):
    def make():
        seed = torch.Generator().manual_seed(3)
        rb = buffer("device", draws, SIZE, batch_size=4, generator=seed, **N_STEP)
        rb.extend(dense(0, 9))
        assert rb._core.drawer is not rb.sampler
        return rb

    def look_twice(rb):
        found = held(rb), drawn(rb, 1)
        rb.extend(dense(14, 20))
        return found, drawn(rb, 1)

    # A launch is one step on a card, so the lines of the kernels are left out.
    layers = ("atomic", "buffer", "columns", "samplers", "storage", "transfer")
    with card(watch=False):
        files = tuple(os.path.join(PACKAGE, layer) for layer in layers)
        sweep(make, ON_A_CARD[call], look_twice, within=files)


def under_fire(call, seconds, again=0.0):
    """Whether a real signal, after `seconds` and then every `again`, interrupted `call`."""

    def interrupt(number, frame):
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        if frame:
            raise Interrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, again)
        call()
    except Interrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return False


@pytest.mark.posix
@pytest.mark.parametrize("again", [0.0, 0.03], ids=["pressed", "held"])
@pytest.mark.parametrize("where", ["tensor", "live"])
def test_ctrl_c_while_a_large_row_grows_the_pool(where, again, folders):
    rows, large = np.ones((30, 1024), "f4"), np.full((6000, 1024), 600, "f4")
    hits = []
    for seconds in (0.001, 0.008, 0.02):
        live = {"kind": "memmap", "scratch_dir": next(folders)} if where == "live" else {}
        with buffer(size=400, ragged=["x"], **live) as rb:
            for n in range(600):
                rb.add({"id": n, "x": rows * n})
            hits.append(under_fire(lambda: rb.add({"id": 600, "x": large}), seconds, again))
            batch = rb[:]
            ids, lengths = batch["id"], batch["x"].offsets().diff()
            assert sorted(ids.tolist()) in (list(range(200, 600)), list(range(201, 601)))
            assert (batch["x"].values() == ids.repeat_interleave(lengths)[:, None]).all()
    assert any(hits)


@pytest.mark.posix
def test_ctrl_c_never_leaves_prefetch_stuck():
    rb, rng = buffer(draws="passes", size=50, batch_size=4, prefetch=2), random.Random(0)
    rb.extend({"id": torch.arange(50)})

    def sample_on():
        while True:
            rb.sample()

    for _ in range(300):
        assert under_fire(sample_on, 1e-5 + rng.random() * 1e-3, 0.05)
        batch = rb.sample(timeout=100)
        assert torch.equal(batch["id"], batch["index"])
