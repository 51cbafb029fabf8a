"""The caller's half of a buffer: it checks what comes in, and deals it to the shards.

Everything that a value can be refused for is found here, by the local buffer's own code, before
any shard is called. So a refusal is the same error as locally, and leaves every shard unchanged.
"""

import math
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstore.buffer import saving
from rlstore.buffer.core import Core
from rlstore.buffer.inputs import Items
from rlstore.buffer.options import Options
from rlstore.buffer.updates import read_update, written_priorities
from rlstore.columns.memory import Memory
from rlstore.distributed.chunks import chunks_for, cut
from rlstore.distributed.fleet import Fleet
from rlstore.distributed.ledger import new_id
from rlstore.distributed.messages import entries_of, nbytes_of, schema_of
from rlstore.errors import ArgumentError, Error, RangeError
from rlstore.schema.gate import Schema
from rlstore.schema.parts import Payload, select
from rlstore.storage.presets import ListStorage


class _Outvoted(Exception):
    """Another writer's first write came first."""


class Front(Core):
    """A `Core` like the shards', over a storage that holds nothing.

    Slot s of shard i has the index `offsets[i] + s`.
    """

    def __init__(
        self, fleet: Fleet, described: dict[str, Any], sizes: list[int], options: Options, seed: int
    ) -> None:
        storage = ListStorage(1)
        storage.adopt(described["storage"])
        super().__init__(storage, saving._sampler(described), options, seed, Memory())
        self.memory.change(self.bind)
        self.fleet, self.described, self.sizes = fleet, described, np.array(sizes)
        self.offsets = np.concatenate([[0], self.sizes.cumsum()])
        self.turn = 0  # the shard that gets the next item without a stream
        self.entries: str | None = None
        self._writer, self._serial = new_id(), 0
        self._writing = threading.Lock()

    # The schema is the same on every shard, and never changes once it is fixed.

    def schema(self) -> Schema | None:
        if self.entries is None:
            found = [entries for entries in self.fleet.ask_all("entries") if entries]
            if found:
                self._adopt(found[0])
        return self.storage.contents.schema if self.storage.contents else None

    def _adopt(self, entries: str) -> None:
        held: Any = SimpleNamespace(schema=schema_of(entries), board=None)
        self.storage.contents = held
        self.entries = entries

    def _fix(self, schema: Schema) -> None:
        """Have every shard allocate its columns. The first decides between writers that race."""
        proposed = entries_of(schema)
        entries = self.fleet.ask("entries", {0: (proposed,)})[0]
        self.fleet.ask_all("entries", entries)
        self._adopt(entries)
        if entries != proposed:
            raise _Outvoted

    # Writing.

    def write(self, items: Items) -> np.ndarray:
        with self._writing:
            self.fleet.settle()  # new items take the largest priority so far
            self.schema()
            try:
                return self.extend(items)
            except _Outvoted:
                return self.extend(items)

    def _write(
        self, schema: Schema, payload: Payload, streams: np.ndarray, order: np.ndarray | None = None
    ) -> np.ndarray:
        if order is not None:
            index = np.empty_like(order)
            index[order] = self._write(schema, [select(part, order) for part in payload], streams)
            return index
        if self.prioritized:
            written_priorities(self.prioritized, self.options.priority_key, schema, payload)
        if self.storage.contents is None or schema is not self.storage.contents.schema:
            self._fix(schema)
        groups = self.grouped(self._owners(schema, payload, streams))
        self._serial += 1
        head = (self._writer, self._serial, self.entries)
        calls: dict[int, tuple[Any, ...]] = {}
        for shard, rows in groups.items():
            part = payload if len(groups) == 1 else [select(part, rows) for part in payload]
            calls[shard] = (*head, part, streams[rows])
        most = max(nbytes_of([*part, numbers]) for *_, part, numbers in calls.values())
        method = "write"
        if (chunks := chunks_for(most)) > 1:
            method, calls = "write_chunks", {i: tuple(cut(c, chunks)) for i, c in calls.items()}
        # A loss that this reveals is raised by the next call: this one has been carried out.
        outcomes = self.fleet.outcomes(self.fleet.send(method, calls))
        ends = {shard: end for shard, (_, end) in outcomes.items()}
        _raise_refusal(ends)
        index = np.empty(len(streams), np.int64)
        for shard, rows in groups.items():
            size = self.sizes[shard]
            index[rows] = (
                np.arange(ends[shard] - len(rows), ends[shard]) % size + self.offsets[shard]
            )
            index[rows[:-size]] = -1
        return index

    def _owners(self, schema: Schema, payload: Payload, streams: np.ndarray) -> np.ndarray:
        """The shard of each item: that of its stream, or else each shard in turn."""
        shards = len(self.fleet)
        if ("stream",) in schema.fields:
            spec = schema.fields["stream",].spec
            whole = not (spec.dtype.is_floating_point or spec.dtype.is_complex)
            if spec.kind == "dense" and whole and math.prod(n or 0 for n in spec.shape) == 1:
                return payload[schema.positions["stream",][0]].ravel().astype(np.int64) % shards
        if self.storage.linked:
            return streams % shards
        turn, self.turn = self.turn, (self.turn + len(streams)) % shards
        return np.arange(turn, turn + len(streams)) % shards

    def grouped(self, owners: np.ndarray) -> dict[int, np.ndarray]:
        """The positions at which each shard's number stands, for those that occur."""
        groups = ((shard, (owners == shard).nonzero()[0]) for shard in range(len(self.fleet)))
        return {shard: rows for shard, rows in groups if len(rows)}

    def update(self, index: Any, priority: Any, generation: Any) -> None:
        sampler: Any = self.prioritized
        index, priorities, generations = read_update(sampler, index, priority, generation)
        sampler.check_priorities(priorities)
        skipped = index == -1
        owners, slots = self.located(index[~skipped], stored=generations is None)
        priorities, calls = priorities[~skipped], {}
        for shard, rows in self.grouped(owners).items():
            known = None if generations is None else generations[~skipped][rows]
            calls[shard] = (slots[rows], priorities[rows], known)
        self.fleet.tell("update", calls)

    # Indices.

    def located(self, index: np.ndarray, stored: bool) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the slot of each index. With `stored`, each must hold an item."""
        owners = self.offsets[1:-1].searchsorted(index, "right")
        slots = index - self.offsets[owners]
        inside = (index >= 0) & (index < self.offsets[-1])
        if not (inside & self._held(owners, slots) if stored else inside).all():
            self.fleet.ask_all("status")  # others may have written since the last word
            absent = index[~(inside & self._held(owners, slots) if stored else inside)]
            if len(absent):
                raise RangeError(
                    f"Slot {absent[0]} holds no item: the buffer has {self.count()}. Nothing was "
                    'changed.\nPass a sample\'s "index", or what a write returned.'
                )
        return owners, slots

    def _held(self, owners: np.ndarray, slots: np.ndarray) -> np.ndarray:
        firsts, counts = np.array([(s.first, s.size) for s in self.fleet.statuses]).T
        return (slots - firsts[owners]) % self.sizes[owners] < counts[owners]

    def sliced(self, span: slice) -> np.ndarray:
        """The indices in `span` that hold an item."""
        try:
            index = np.arange(*span.indices(int(self.offsets[-1])))
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"A buffer can't be indexed by {span!r}: {error}.") from None
        if min(span.start or 0, span.stop or 0) < 0:
            raise RangeError(f"{span!r} has a negative end, but an index is a slot, not an age.")
        self.fleet.ask_all("status")
        return index[self._held(*self.located(index, stored=False))]

    def count(self) -> int:
        """The number of items, as last heard."""
        return sum(status.size for status in self.fleet.statuses)


def _raise_refusal(ends: dict[int, Any]) -> None:
    """Only a shard that is out of memory or disk refuses a write, and the others may not be."""
    refused = [shard for shard, end in ends.items() if isinstance(end, Error)]
    if refused:
        error, stored = ends[refused[0]], sorted(ends.keys() - refused)
        if not stored:
            raise error
        text = str(error).replace(" Nothing was written.", "")
        raise type(error)(
            f"The shards {refused} refused their parts of the write, but {stored} stored theirs. "
            + text
        )
