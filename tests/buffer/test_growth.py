"""Pools that grow: they keep every row, and never hold much more than one copy."""

import os
import sys

import numpy as np
import pytest

from asv_bench.workloads import peaks
from rlstore.columns import pool
from tests.buffer.support import buffer
from tests.interrupts import POINTS, sweep
from tests.support import started

WIDTH = 300  # so that a few units fill a page


@pytest.fixture
def small(monkeypatch):
    """Make small pools do all that large ones do."""
    monkeypatch.setattr("rlstore.system.pages.OWN_PAGES", 1)
    monkeypatch.setattr("rlstore.columns.column.CHUNK_BYTES", 20_000)
    monkeypatch.setattr("rlstore.columns.lists.CHUNK_BYTES", 20_000)
    monkeypatch.setattr("rlstore.slots.base.RUN", 5)
    monkeypatch.setattr("rlstore.slots.roster.RUN", 5)
    monkeypatch.setattr("rlstore.schema.parts._RUN_BYTES", 8000)


def row(mark, length):
    return np.full((length, WIDTH), mark) + np.arange(length)[:, None]


def assert_holds(rb, model):
    """`model` has the entries of each slot."""
    batch = rb[list(model)]
    for key in next(iter(model.values())):
        found = batch[key].values() if batch[key].is_nested else batch[key].flatten(0, 1)
        assert np.array_equal(found, np.concatenate([one[key] for one in model.values()])), key


PLACES = [("tensor", False), ("tensor", True), ("memmap", False), ("device", False)]


@pytest.mark.parametrize(("kind", "shared"), [*PLACES, ("list", False)])
def test_rows_that_grow_and_shrink_against_a_dict(small, kind, shared):
    rb, rng, model = (
        buffer(kind, size=17, ragged=["x"], shared=shared),
        np.random.default_rng(0),
        {},
    )
    for turn in range(150):
        items = [{"x": row(rng.integers(1e9), rng.integers(2 + turn % 60))} for _ in range(20)]
        if turn % 50 > 25:
            slots = rng.choice(list(model), rng.integers(1, 9)).tolist()
            rb[slots] = items[: len(slots)]
        else:
            slots = rb.extend(items[: rng.choice([1, 1, 2, 5, 20])]).tolist()
        model |= {slot: one for slot, one in zip(slots, items, strict=False) if slot >= 0}
        if turn % 40 == 39:
            state = rb.state_dict()
            assert len(state["arrays"]["0.values"]) == sum(len(one["x"]) for one in model.values())
            rb.load_state_dict(state)
        assert_holds(rb, model)


def stream_of_frames(stream, ragged, rng):
    """Steps with stacks of three frames, or with ragged observations, for ever."""
    while True:
        count = rng.integers(2, 30)
        marks = rng.integers(1e9, size=count + 1)
        if ragged:
            seen = [row(mark, mark % 3) for mark in marks]
        else:
            seen = [
                np.concatenate([row(marks[max(t - k, 0)], 1) for k in (2, 1, 0)])
                for t in range(count + 1)
            ]
        for t in range(count):
            after = {"observation": seen[t + 1], "done": t == count - 1}
            yield {"observation": seen[t], "stream": stream, "next": after}


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("kind", "shared"), PLACES)
def test_frames_of_streams_that_pause_against_a_dict(small, kind, shared, ragged):
    options = {"ragged": ["observation"]} if ragged else {"frame_stack": {"observation": 3}}
    rb, model = buffer(kind, size=40, dedupe=["observation"], shared=shared, **options), {}
    rng = np.random.default_rng(1)
    streams = [stream_of_frames(number, ragged, rng) for number in range(3)]
    for turn in range(120):
        chosen = rng.choice(
            3, rng.choice([1, 4, 4, 9, 45], p=[0.3, 0.3, 0.2, 0.15, 0.05]), p=[0.9, 0.06, 0.04]
        )
        steps = [next(streams[number]) for number in chosen]
        for slot, one in zip(rb.extend(steps).tolist(), steps, strict=True):
            seen = {
                "observation": one["observation"],
                ("next", "observation"): one["next"]["observation"],
            }
            model |= {slot: seen} if slot >= 0 else {}
        if turn % 50 == 49:
            rb.load_state_dict(rb.state_dict())
        assert_holds(rb, model)
    assert rb.nbytes < 2.5 * 40 * WIDTH * 8


def test_a_stream_that_pauses_doesnt_keep_the_frames_written_meanwhile():
    rb = buffer(size=1000, dedupe=["observation"])
    for turn in range(12):
        frames = row(turn * 900, 901)
        for stream, seen in enumerate([frames, row(-99 + turn, 2)]):
            count = len(seen) - 1
            after = {"observation": seen[1:], "done": np.zeros(count, bool)}
            for some in np.array_split(np.arange(count), min(count, 30)):
                following = {key: value[some] for key, value in after.items()}
                rb.extend(
                    {"observation": seen[some], "stream": some * 0 + stream, "next": following}
                )
    assert rb.nbytes < 1.2 * 1000 * WIDTH * 8


def about_to_grow(shared):
    """Its pool has wrapped around."""
    rb = buffer(size=6, ragged=["x"], shared=shared)
    for number in range(10):
        rb.add({"x": row(number * 100, 8)})
    return rb


def grow(rb):
    rb.add({"x": row(-1000, 50)})


def stored(rb):
    return [one[:, [0, -1]].tolist() for one in rb[:]["x"].unbind()]


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("shared", [False, True])
def test_an_interrupt_while_the_old_pool_is_given_back(small, shared, points):
    sweep(lambda: about_to_grow(shared), grow, stored, points and 40, within=pool.__file__)


@pytest.mark.parametrize("stop", range(1, 6))
def test_a_kill_while_the_old_pool_is_given_back(small, stop):
    def die_on_the_way():
        calls = []

        def count(frame, event, argument):
            calls.extend([1] * (frame.f_code.co_name in ("release", "write_around")))
            if len(calls) == stop:
                os._exit(9)

        sys.settrace(count)
        grow(rb)

    rb, twin = about_to_grow(True), about_to_grow(False)
    (child := started(die_on_the_way)).join(100)
    assert child.exitcode == 9
    assert stored(rb) == stored(twin)
    for each in (rb, twin):
        grow(each)
    assert stored(rb) == stored(twin)


@pytest.mark.linux
@pytest.mark.parametrize(("streams", "stack", "shared"), [(1, 1, True), (512, 4, False)])
def test_the_peak_while_frames_fill_and_lap(streams, stack, shared):
    assert 0.8 < peaks.frames(streams, stack, 10_000, shared) <= 1.25


@pytest.mark.linux
@pytest.mark.parametrize("shared", [False, True])
def test_the_peak_while_a_pool_grows(shared):
    assert 0.9 < peaks.pool(150_000_000, shared) <= 1.6


def test_the_heap_for_a_memmap_is_less_than_its_spans():
    assert max(peaks.short_rows(1_000_000).values()) < 16
