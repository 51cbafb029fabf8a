"""Updates, and items that leave: wherever a call is interrupted or its process is killed."""

import itertools
import os
import sys

import pytest
import torch

import rlstore
from tests.buffer.support import buffer
from tests.buffer.test_interrupts import drawn, plain, undraw
from tests.interrupts import PACKAGE, POINTS, sweep

SIZE = 8
SETUPS = {
    "ring": ("tensor", "prioritized", {}),
    "list": ("list", "passes", {"max_uses": 2}),
    "lowest": ("memmap", "prioritized", {"eviction": "lowest", "max_uses": 1}),
    "reservoir": ("device", "random", {"eviction": "reservoir"}),
    "live": ("live", "passes", {}),
    "live-lowest": ("live", "random", {"eviction": "lowest"}),
    "shared": ("tensor", "prioritized", {"shared": True, "max_uses": 2}),
    "prefetch": ("tensor", "fifo", {"max_uses": 1, "prefetch": 2}),
}


def items(start, stop, scale=1):
    numbers = range(start, stop)
    return [
        {"id": n, "td_error": n * 7 % 5 + 0.5, "rows": torch.full((scale * (1 + n % 3), 2), n)}
        for n in numbers
    ]


class Subject:
    def __init__(self, setup, folder, written=True):
        kind, draws, options = SETUPS[setup]
        self.options = {**options, "ragged": ["rows"], "batch_size": 2}
        self.live = folder if kind == "live" else None
        self.options |= {"scratch_dir": folder, "resume": True} if self.live else {}
        self.kind, self.draws = "memmap" if self.live else kind, draws
        self.rb = self.new()
        if written:
            self.rb.extend(items(0, 6))
            self.rb.extend(items(6, 11))
            self.rb.sample()
            for job in self.rb._prefetcher._jobs:  # so that they don't race with the call
                job.task.wait()

    def new(self):
        draws = rlstore.FifoSampler() if self.draws == "fifo" else self.draws
        seeded = torch.Generator().manual_seed(3)
        return buffer(self.kind, draws, SIZE, generator=seeded, **self.options)

    def close(self):
        self.rb.close()


def held(rb):
    return len(rb) and plain(rb.get(["id", "td_error", "rows"]))


def look(subject):
    rb = subject.rb
    undraw(rb)
    found = {
        "items": held(rb),
        "uses": rb.state_dict()["arrays"].get("uses", torch.zeros(0)).sum().item(),
    }
    found["slots"] = rb.extend(items(30, 35)).tolist()
    found["later"] = held(rb), len(drawn(rb, 1))
    return found


def update(subject):
    rb = subject.rb
    rb.update(
        rb.slots()[:2], [{"td_error": 0.25, "rows": torch.ones(n, 2, dtype=int)} for n in (0, 90)]
    )


CALLS = {
    "add": lambda s: s.rb.add(items(12, 13)[0]),
    "extend": lambda s: s.rb.extend(items(12, 22, 9)),
    "update": update,
    "remove": lambda s: s.rb.remove(s.rb.slots()[1:4]),
    "sample": lambda s: s.rb.sample(),
    "empty": lambda s: s.rb.empty(),
}
PAIRS = [
    pytest.param(setup, call, *points.values, id=f"{setup}-{call}-{points.id}", marks=points.marks)
    for (i, setup), (j, call) in itertools.product(enumerate(SETUPS), enumerate(CALLS))
    for points in POINTS[(i + j) % 3 > 0 :]
]


@pytest.fixture
def folders(tmp_path):
    return (tmp_path / str(number) for number in itertools.count())


@pytest.mark.parametrize(("setup", "call", "points"), PAIRS)
def test_an_interrupted_call(setup, call, points, folders):
    sweep(lambda: Subject(setup, next(folders)), CALLS[call], look, points)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("setup", ["lowest", "live-lowest"])
def test_an_interrupted_first_write(setup, points, folders):
    sweep(lambda: Subject(setup, next(folders), False), CALLS["extend"], look, points)


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("setup", ["ring", "live"])
def test_an_interrupted_load_of_a_roster(setup, points, folders):
    other = Subject(setup, next(folders))
    CALLS["remove"](other)
    state = other.rb.state_dict()
    sweep(
        lambda: Subject(setup, next(folders)), lambda s: s.rb.load_state_dict(state), look, points
    )


def dies_at(line, call):
    """Run `call` in a child that ends before that many lines that store. Return whether it did."""
    storing = tuple(
        os.path.join(PACKAGE, name) for name in ("slots", "storage", "columns", "transfer")
    )
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            os._exit(9)
        return trace if frame.f_code.co_filename.startswith(storing) else None

    if not (child := os.fork()):
        try:
            call(lambda: sys.settrace(trace))
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def by_id(rb):
    batch = rb[:]
    return {
        n: (e, r.tolist())
        for n, e, r in zip(
            batch["id"].tolist(), batch["td_error"].tolist(), batch["rows"].unbind(), strict=True
        )
    }


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", ["live", "live-lowest", "shared"])
@pytest.mark.parametrize("call", ["update", "remove", "extend"])
def test_a_killed_call(setup, call, stride, folders):
    model = Subject(setup, next(folders))
    old = by_id(model.rb)
    CALLS[call](model)
    new = by_id(model.rb)
    for line in itertools.count(0, stride):
        subject = Subject(setup, next(folders))

        def run(start, subject=subject):
            subject.rb = subject.new() if subject.live else subject.rb
            start()
            CALLS[call](subject)

        if subject.live:
            subject.close()
        died = dies_at(line, run)
        with subject.new() if subject.live else subject.rb as rb:
            found = by_id(rb) if len(rb) else {}
            survivors = {n: old[n] for n in old.keys() & new.keys()}
            assert found in (old, new) or (call == "extend" and found == survivors), line
            rb.extend(items(30, 35))
            assert set(rb.sample()["id"].tolist()) <= {*found, *range(30, 35)}
        if not died:
            assert found == new and line
            return
