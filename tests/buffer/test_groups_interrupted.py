"""Late keys and groups: wherever a call is interrupted or its process is killed."""

import itertools
import linecache
import os
import sys
from collections import Counter

import numpy as np
import pytest
import torch

import rlstore
from rlstore import kernels
from tests.buffer.support import buffer, items_of
from tests.buffer.test_leaving_interrupted import dies_at
from tests.interrupts import POINTS, sweep

LATE = ["reward", "log_prob"]
SETUPS = {
    "ring": ("tensor", False, {}),
    "list": ("list", True, {"max_uses": 1}),
    "device": ("device", True, {"max_uses": 2}),
    "live": ("live", True, {"max_uses": 1}),
    "shared": ("tensor", True, {"max_uses": 1, "shared": True}),
}


def members(groups, start):
    numbers = enumerate(groups, start)
    return [{"group": g, "id": n, "tokens": torch.full((1 + n % 3,), n)} for n, g in numbers]


def log_probs(count):
    return {"log_prob": [torch.full((9 * n,), -1.0) for n in range(count)]}


class Subject:
    """Its late "reward" has come for some items, and its "log_prob" for none."""

    def __init__(self, setup, folder):
        kind, self.grouped, options = SETUPS[setup]
        self.options = {**options, "ragged": ["tokens", "log_prob"], "late": LATE}
        self.live = kind == "live"
        self.options |= {"scratch_dir": folder, "resume": True} if self.live else {}
        self.kind = "memmap" if self.live else kind
        self.rb = self.new()
        self.rb.extend(members([0, 1, 0, 2, 1, 3, 3], 0))
        self.rb.update([0, 1, 2, 4], {"reward": [1.0, 2.0, 3.0, 4.0]})

    def new(self):
        sampler = rlstore.GroupSampler(size=2) if self.grouped else "random"
        seeded = torch.Generator().manual_seed(3)
        return buffer(self.kind, sampler, 8, generator=seeded, **self.options)

    def close(self):
        self.rb.close()


class Scored(Subject):
    def __init__(self, setup, folder):
        super().__init__(setup, folder)
        self.rb.update(self.rb.slots()[:5], log_probs(5))


def held(rb):
    """For each key, the items that have it."""
    found = {key: rb.slots(has=[key] if key in LATE else []) for key in ["tokens", *LATE]}
    return {key: items_of(rb.get(["id", key], slots)) for key, slots in found.items()}


def use_up(rb):
    """Complete the groups under way, and return all that can then be drawn."""
    rb.extend(members([2, 4], 30))
    rb.update(rb.slots(), {"reward": torch.zeros(len(rb)), **log_probs(len(rb))})
    return [rb.sample(1)["id"].tolist() for _ in range(8) if rb.can_sample()]


def look(subject):
    rb = subject.rb
    saved = subject.new() if not subject.live else buffer(size=8)
    if not subject.live:
        saved.load_state_dict(rb.state_dict())
    found = {"items": held(rb), "saved": subject.live or held(saved)}
    saved.close()
    return found | {"drawn": use_up(rb) if subject.grouped else None}


CALLS = {
    "first value": (Subject, lambda s: s.rb.update([1, 2, 5], log_probs(3))),
    "update": (Scored, lambda s: s.rb.update([3, 5, 6], {"reward": [5, 6, 7], **log_probs(3)})),
    "extend": (Scored, lambda s: s.rb.extend(members([2, 4, 5, 5], 10))),
    "first write": (
        Subject,
        lambda s: s.rb.add(members([2], 10)[0] | {"log_prob": torch.ones(40)}),
    ),
    "remove": (Scored, lambda s: s.rb.remove([2, 3])),
    "sample": (Scored, lambda s: s.rb.sample(2)),
}
PAIRS = [
    pytest.param(setup, call, *points.values, id=f"{setup}-{call}-{points.id}", marks=points.marks)
    for (i, setup), (j, call) in itertools.product(enumerate(SETUPS), enumerate(CALLS))
    for points in POINTS[(i + j) % 5 > 0 :]
]


@pytest.fixture
def folders(tmp_path):
    return (tmp_path / str(number) for number in itertools.count())


@pytest.mark.parametrize(("setup", "call", "points"), PAIRS)
def test_an_interrupted_call(setup, call, points, folders):
    make, change = CALLS[call]
    sweep(lambda: make(setup, next(folders)), change, look, points)


@pytest.mark.parametrize("stride", [211, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", ["live", "shared"])
@pytest.mark.parametrize("call", ["first value", "update", "extend", "sample"])
def test_a_killed_call(setup, call, stride, folders):
    (make, change), outcomes = CALLS[call], []
    # A write that is killed may have dropped the groups that made way for it.
    for step in (lambda s: None, change, lambda s: s.rb.remove([0, 1] * (call == "extend"))):
        model = make(setup, next(folders))
        step(model)
        outcomes.append((held(model.rb), use_up(model.rb)))
        model.close()
    for line in itertools.count(0, stride):
        subject = make(setup, next(folders))

        def run(start, subject=subject):
            subject.rb = subject.new() if subject.live else subject.rb
            start()
            change(subject)

        if subject.live:
            subject.close()
        died = dies_at(line, run)
        with subject.new() if subject.live else subject.rb as rb:
            found = held(rb), use_up(rb)
        assert found in outcomes, line
        if not died:
            assert found == outcomes[1] and line
            return


@pytest.mark.parametrize("setup", ["live", "shared"])
@pytest.mark.parametrize("call", ["sample", "extend"])
def test_a_kill_inside_the_loop_that_frees_groups_leaves_none_in_part(
    setup, call, folders, monkeypatch
):
    make, change = CALLS[call]
    model = make(setup, next(folders))
    whole = Counter(model.rb.get(["group"])["group"].tolist())
    change(model)  # so that the children needn't compile
    model.close()
    leave, sizes = kernels.roster.leave.py_func, set()

    def dying(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            if event == "line" and "numbers[slot]" in source(frame) and next(lines) == line:
                os._exit(9)
            return trace if frame.f_code is leave.__code__ else None

        def interpreted(*arguments):
            sys.settrace(trace)
            leave(*arguments)
            os._exit(0)

        return interpreted

    def source(frame):
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    kernels.roster._flip(np.zeros(2, np.int64), 0, 1)
    for line in itertools.count():
        subject = make(setup, next(folders))

        def run(start, subject=subject, line=line):
            subject.rb = subject.new() if subject.live else subject.rb
            monkeypatch.setattr(kernels.roster, "prefetch", lambda array, index: None)
            monkeypatch.setattr(kernels.roster, "leave", dying(line))
            change(subject)

        if subject.live:
            subject.close()
        died = dies_at(-1, run)
        with subject.new() if subject.live else subject.rb as rb:
            found = Counter(rb.get(["group"])["group"].tolist())
        assert found.items() <= whole.items(), line
        sizes.add(found.total())
        if not died:
            break
    assert len(sizes) == 2  # all of them stayed, or all left
