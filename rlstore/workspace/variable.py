"""What every kind of variable does: hold steps, and remember how each was written."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlstore.schema.leaves import Leaf, TextEntry
from rlstore.workspace.snapshot import UNWRITTEN, Snapshot
from rlstore.workspace.specs import device_of, spec_of
from rlstore.workspace.tape import Tape


class Variable(ABC):
    """One leaf of a workspace, built from a Snapshot without copying it.

    A write has two phases, so that a write to several variables is all or nothing: `reserve`
    may raise but changes nothing that can be seen, and `put` is a step for `atomic.publish`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.spec, self.device = spec_of(snapshot.leaf), device_of(snapshot.leaf)
        self.batch = snapshot.leaf.batch[1]
        self.marks = bytearray(snapshot.marks.tobytes())  # one for each step

    @abstractmethod
    def get(self, t: int) -> Tensor | list[object]:
        """Step t, as the user receives it."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor | list[object]:
        """These steps, as the user receives them."""

    @abstractmethod
    def step(self, t: int) -> Leaf:
        """Step t, with batch `(B,)`."""

    @abstractmethod
    def steps(self, start: int, stop: int) -> Leaf:
        """These steps, with batch `(stop - start, B)`."""

    @abstractmethod
    def reserve(self, t: int, leaf: Leaf, earlier: Any = None) -> object:
        """Make room at t for a leaf that conforms to the spec, and return what `put` takes.

        `earlier` is what the last call returned, if that is yet to be put.
        """

    @abstractmethod
    def put(self, t: int, data: Any, mark: int) -> None:
        """Write step t."""

    @abstractmethod
    def describe(self) -> tuple[str, str, int]:
        """The dtype, the shape of an element and the bytes of payload, for the table."""

    def step_entry(self, t: int) -> object:
        """Step t, as an entry of a TensorDict."""
        return self.get(t)

    @abstractmethod
    def entry(self) -> Tensor | TextEntry:
        """Every step, as an entry of a TensorDict."""

    def snapshot(self, start: int = 0, stop: int | None = None) -> Snapshot:
        stop = len(self.marks) if stop is None else stop
        return Snapshot(self.steps(start, stop), np.frombuffer(self.marks[start:stop], np.uint8))

    def _mark(self, t: int, mark: int) -> None:
        self.marks.extend([UNWRITTEN] * (t + 1 - len(self.marks)))
        self.marks[t] = mark


class Numeric(Variable):
    """A variable of numbers, which lie on the tape `values`.

    A step that requires grad is also in `live`, with a graph of its own, and is read from there.
    """

    values: Tape

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self.live: dict[int, Tensor] = {}

    @abstractmethod
    def _span(self, t: int) -> tuple[int, int]:
        """Where step t lies on the tape."""

    def reserve_live(self) -> None:
        """Make the steps in `live` writable on the tape, so that `drop_graphs` can't fail."""
        for t in self.live:
            self.values.reserve(*self._span(t))

    def drop_graphs(self) -> None:
        """Detach every step from autograd."""
        self.values.data = self.values.data.detach()
        for t, values in self.live.items():  # they may have been edited in place
            self.values.write(self._span(t)[0], values.detach())
        self.live.clear()

    def split_graph(self) -> None:
        """If the whole tape has one graph, give each step its share, before the tape changes."""
        tape = self.values
        if not tape.data.requires_grad:
            return
        spans = {t: self._span(t) for t in range(len(self.marks))}
        cuts = sorted({0, *(end for span in spans.values() for end in span), tape.capacity})
        with torch.inference_mode(False), torch.enable_grad():
            pieces = dict(zip(cuts, tape.data.split(np.diff(cuts).tolist()), strict=False))
        shares = {t: pieces[start] for t, (start, stop) in spans.items() if stop > start}
        self.live, tape.data = shares | self.live, tape.data.detach()

    def _tracked(self, start: int, stop: int) -> Tensor | None:
        """The values of these steps end to end, if any of them has a graph."""
        live = self.live
        if not any(t in live for t in range(start, stop)):
            return None
        data = self.values.data
        steps = [live[t] if t in live else data[slice(*self._span(t))] for t in range(start, stop)]
        return torch.cat(steps)

    def _write(self, t: int, start: int, values: Tensor) -> None:
        """Put what `own` returned on the tape, as step t."""
        self.live.pop(t, None)
        if values.requires_grad:
            self.live[t] = values
        self.values.write(start, values.detach())


def own(values: Tensor) -> Tensor:
    """`values`, or a copy that keeps their graph if autograd is recording it."""
    if not values.requires_grad:
        return values
    return values.clone() if torch.is_grad_enabled() else values.detach()
