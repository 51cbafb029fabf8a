"""Interrupts a call before each of its lines in turn, as Ctrl-C or a failed allocation could.

To cover a call, give `sweep` three functions:

    @pytest.mark.parametrize("points", POINTS)
    def test_an_interrupted_add(points):
        sweep(make=full_buffer, call=lambda rb: rb.add(item(7)), look=behaviour, points=points)

The model is two objects that nothing interrupted: one that never got the call, and one that
finished it. The interrupted object must behave as one of them does.
"""

import random
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import rlstore

PACKAGE = str(Path(rlstore.__file__).parent)
POINTS = [pytest.param(5, id="seeded"), pytest.param(None, id="all", marks=pytest.mark.slow)]
PATIENCE = 60  # seconds after which a look is taken to hang

# These only read a call's arguments, so a few points are better spent on the other lines.
_READERS = tuple(str(Path(PACKAGE, name)) for name in ("schema", "ragged", "arguments.py"))


class Interrupt(KeyboardInterrupt):
    """What the sweep raises."""


class Point(NamedTuple):
    """The moment before a line runs for the `visit`-th time, counting from 0."""

    file: str
    line: int
    visit: int

    def __str__(self):
        return f"{self.file}:{self.line} (visit {self.visit})"


def sweep(make, call, look, points=None, *, error=Interrupt, within=PACKAGE):
    """Assert that `call` leaves the old state or the new one, wherever it is interrupted.

    Args:
        make: returns a new object, the same each time. It is closed afterwards, if it can be.
        call: changes the object that it is given.
        look: returns, as values that `==` compares, all that a user could learn of an object: what
            it holds, what a saved copy holds, and what further calls give. It may use the object
            up. It runs on another thread, so it hangs on a lock that the call has left held.
        points: how many moments to try, which are the same ones in each run. None tries each line
            at its first, second and last visit.
        error: the class of the exception to raise.
        within: the path that the files to interrupt begin with, or a tuple of them.
    """
    new, _ = _outcome(make, call, look)  # also imports and compiles what the call needs
    old, _ = _outcome(make, lambda subject: None, look)
    tracer = _Tracer(within)
    again, _ = _outcome(make, tracer.traced(call), look)
    assert again == new, "make, call or look doesn't give the same result each time"
    faults = []
    for point in _chosen(tracer.visits, points):
        tracer = _Tracer(within, point, error)
        try:
            found, raised = _outcome(make, tracer.traced(call), look, error)
        except Exception as failure:
            faults.append(f"{point}: {failure!r}")
            if isinstance(failure, _Hang):
                break
            continue
        if found != new and (found != old or not raised):
            faults.append(f"{point}: {_difference(found, old, new)}")
        elif tracer.fired and not raised and not tracer.in_finalizer:
            faults.append(f"{point}: the exception was swallowed")
    assert not faults, f"{len(faults)} interrupts did harm:\n" + "\n".join(faults)


class _Tracer:
    """Counts the visits to each line on this thread, and raises `error` at `point`."""

    def __init__(self, within, point=None, error=None):
        self.within, self.point, self.error = within, point, error
        self.visits = defaultdict(int)
        self.fired = self.in_finalizer = False

    def traced(self, call):
        def run(subject):
            before = sys.gettrace(), sys.unraisablehook
            sys.unraisablehook = self._ignored
            sys.settrace(self._on_call)
            try:
                call(subject)
            finally:
                sys.settrace(before[0])
                sys.unraisablehook = before[1]

        return run

    def _ignored(self, unraisable):
        self.in_finalizer = True

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename.startswith(self.within) else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            place = frame.f_code.co_filename, frame.f_lineno
            if (*place, self.visits[place]) == self.point:
                self.fired = True
                raise self.error  # which also ends the tracing
            self.visits[place] += 1
        return self._on_line


def _chosen(visits, count):
    found = [
        Point(*place, visit)
        for place, total in sorted(visits.items())
        for visit in sorted({0, min(1, total - 1), total - 1})
    ]
    assert found, "the call ran no line that could be interrupted"
    if count is None:
        return found
    found = [point for point in found if not point.file.startswith(_READERS)] or found
    return random.Random(len(found)).sample(found, min(count, len(found)))


def _outcome(make, call, look, expected=()):
    """How a new object looks after `call`, and whether that raised."""
    subject, raised = make(), None
    try:
        with torch.enable_grad():  # an interrupt can skip the end of a `no_grad` block
            call(subject)
    except expected as error:
        # A notebook keeps the last traceback, so nothing may count on its frames being freed.
        raised = error
    found = _on_another_thread(look, subject)
    if hasattr(subject, "close"):
        subject.close()
    return found, raised is not None


class _Hang(Exception):
    pass


def _on_another_thread(function, argument):
    future = Future()

    def run():
        try:
            future.set_result(function(argument))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    if not future.done():
        raise _Hang("the next call hangs")
    return future.result()


def _difference(found, old, new):
    if not isinstance(found, dict):
        return f"found {found!r:.200}, but the old state is {old!r:.200} and the new {new!r:.200}"
    names = [[name for name in found if found[name] != each.get(name)] for each in (old, new)]
    return f"it differs from the old state in {names[0]}, and from the new in {names[1]}"
