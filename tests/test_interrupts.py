"""The interrupt sweep finds each kind of harm that it is there for."""

import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests import interrupts


def swept(call):
    def look(pair):
        with pair.lock:
            return pair.values

    def make():
        return SimpleNamespace(values=[0, 0], lock=threading.Lock())

    interrupts.sweep(make, call, look, within=__file__)


def test_a_change_in_one_step_passes():
    def change(pair):
        values = [1]
        values.append(1)
        pair.values = values

    swept(change)


def test_a_change_in_two_steps_is_found():
    def change(pair):
        pair.values[0] = 1
        pair.values[1] = 1

    with pytest.raises(AssertionError, match=r"1 interrupts did harm:\n.*found \[1, 0\]"):
        swept(change)


def test_a_lock_that_stays_held_is_found(monkeypatch):
    def change(pair):
        pair.lock.acquire()
        pair.lock.release()

    monkeypatch.setattr(interrupts, "PATIENCE", 0.5)
    with pytest.raises(AssertionError, match="hangs"):
        swept(change)


def test_a_swallowed_interrupt_is_found():
    def change(pair):
        with suppress(KeyboardInterrupt):
            pair.lock.locked()
        pair.values = [1, 1]

    with pytest.raises(AssertionError, match="swallowed"):
        swept(change)
