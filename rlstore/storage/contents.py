"""The columns that a storage has once its first write has fixed the schema."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlstore.columns.column import Column
from rlstore.columns.filling import Filling
from rlstore.columns.frames import FramePool
from rlstore.columns.memory import Memory
from rlstore.columns.ring import NEXT, Ring
from rlstore.columns.table import Table
from rlstore.disk.streams import Source
from rlstore.errors import UnsupportedError
from rlstore.kernels.rows import run_taker, upload
from rlstore.schema.arrays import Array
from rlstore.schema.gate import Schema
from rlstore.schema.keys import show
from rlstore.schema.parts import Part, Payload, as_batch, blank, on_host, same_rows, select
from rlstore.storage import journal, links
from rlstore.storage.repeats import Group

MakeColumn = Callable[[Memory, str, int, Part], Column]


class Write(NamedTuple):
    """A write that can no longer be refused."""

    rows: list[Any]  # for each column
    count: int  # type: ignore[assignment]
    number: int  # of the first item
    linked: links.Linked | None


class Contents:
    """Every write first makes sure that it can finish, so a refusal changes nothing."""

    def __init__(
        self,
        memory: Memory,
        ring: Ring,
        schema: Schema,
        make_column: MakeColumn,
        groups: Sequence[Group],
        linked: bool,
    ) -> None:
        self.memory, self.ring, self.schema = memory, ring, schema
        self.linker = links.Linker(schema, ring) if linked else None
        parts, capacity = schema.parts, ring.capacity
        readers: dict[int, Callable[[Array], Any]] = {}
        self.owners: dict[int, Column] = {}  # the column of each part

        self._frames: list[tuple[tuple[int, ...], FramePool]] = []
        for key, twin, depth in groups:
            alone = [(position,) for position in schema.positions[key]]
            for sides in links.twins(schema, [key]) if twin else alone:
                pool = FramePool(
                    memory, str(sides[0]), capacity, parts[sides[0]], len(sides), depth
                )
                self._frames.append((sides, pool))
                for side, position in enumerate(sides):
                    readers[position], self.owners[position] = partial(pool.read_side, side), pool
        self._plain = [position for position in range(len(parts)) if position not in readers]
        for position in self._plain:
            self.owners[position] = make_column(memory, str(position), capacity, parts[position])
            readers[position] = self.owners[position].take

        self.readers = [readers[position] for position in range(len(parts))]
        self.columns = [self.owners[p] for p in self._plain] + [pool for _, pool in self._frames]
        self._run_readers = [_run_reader(self.owners[p], readers[p]) for p in range(len(parts))]
        self._puts = [column.put for column in self.columns]
        if linked:
            self.links = Table(memory, "links", capacity, links.PART)
            self.columns.append(self.links)
        self._pools = [(i, column) for i, column in enumerate(self.columns) if column.grows]
        self._filling = Filling(memory, ring, bytes_needed(schema, groups, 1))
        self._on_host = [self.owners[p].grows or part.on_host for p, part in enumerate(parts)]
        # What links were made from, or what other steps share, can't be assigned.
        frozen = self.linker.positions if self.linker else set()
        self._assignable = [position for position in self._plain if position not in frozen]

    def read(self, slots: Array, next_slots: Array | None = None) -> Payload:
        """Fresh copies of the parts at `slots`; those under "next" from `next_slots` if given."""
        if next_slots is not None:
            sides = self._places(slots), self._places(next_slots)
            return [
                self.readers[position](sides[key[0] == "next"][self._on_host[position]])
                for key, positions in self.schema.positions.items()
                for position in positions
            ]
        if self.memory.device is None:
            return [read(slots) for read in self.readers]
        places = self._places(slots)
        return [read(places[host]) for read, host in zip(self.readers, self._on_host, strict=True)]

    def _places(self, slots: Array) -> tuple[Array, Array]:
        """The slots for columns on the device, and for those that look rows up on the host."""
        if type(slots) is not np.ndarray:  # this is the one wait that pooled rows cost
            return slots, on_host(slots) if any(self._on_host) else None
        device = self.memory.device
        return slots if device is None else upload(slots, device), slots

    def read_runs(self, slots: np.ndarray) -> Payload:
        """`read`, for the slots of consecutive steps."""
        if self.memory.device is not None:
            return self.read(slots)
        return [read(slots) for read in self._run_readers]

    def put(self, payload: Payload) -> int:
        """Write one item, and return its slot."""
        ring = self.ring
        if self.linker:
            batch = list(map(as_batch, payload, self.schema.parts))
            return self.write(self.prepare(batch, np.zeros(1, np.int64)))
        if self._pools or ring.state[NEXT] >= self._filling.due:
            self._make_room(payload, 1)
        slot = ring.evict(1)
        for put, row in zip(self._puts, payload):  # noqa: B905
            put(slot, row)
        ring.commit(1)
        return slot

    def prepare(self, payload: Payload, streams: np.ndarray) -> Write:
        """Link a batch and make room for it. Of too many items, only the last are kept."""
        ring = self.ring
        dropped = max(len(streams) - ring.capacity, 0)
        count = len(streams) - dropped
        # Dropped items get numbers too, on laps of their own, so that links to them are dead.
        number = ring.next + -dropped % ring.capacity
        linked = None
        if self.linker:
            self.linker.catch_up(self.links.array)
            linked = self.linker.link(payload, number, streams, self.readers)
        if dropped:
            payload = [select(part, np.arange(dropped, dropped + count)) for part in payload]
        rows = payload
        if linked:
            rows = [payload[position] for position in self._plain]
            if self._frames:
                earlier, stored = links.predecessors(linked.rows, number, ring.capacity)
                earlier, stored = earlier[dropped:] - dropped, stored[dropped:]
                for sides, pool in self._frames:
                    rows.append(pool.plan([payload[side] for side in sides], earlier, stored))
            rows.append(linked.rows[dropped:])
        self._make_room(rows, count)
        return Write(rows, count, number + dropped, linked)

    def write(self, write: Write) -> int:
        """Carry out a prepared write, and return its first slot."""
        ring = self.ring
        if write.number != ring.next:
            ring.skip_to(write.number)
        start = ring.evict(write.count)
        for column, rows in zip(self.columns, write.rows, strict=True):
            column.write(start, rows)
        ring.commit(write.count)
        if self.linker and write.linked:
            self.linker.commit(write.linked)
        return start

    def _make_room(self, rows: list[Any], count: int) -> None:
        if self.ring.state[NEXT] + count > self._filling.due:
            self._filling.admit(rows, count)
        for position, pool in self._pools:
            if not pool.fits(rows[position]):
                oldest = self.ring.next + count - self.ring.capacity
                pool.make_room(
                    rows[position], self.ring.slots(oldest), self.ring.slots(stop=oldest)
                )

    def assign(self, slots: np.ndarray, payload: Payload) -> None:
        """Replace the stored items at `slots`. Among duplicates the last wins."""
        _, last = np.unique(slots[::-1], return_index=True)
        if len(last) < len(slots):
            kept = len(slots) - 1 - last
            slots, payload = slots[kept], [select(part, kept) for part in payload]
        for key, positions in self.schema.positions.items():
            for position in set(positions).difference(self._assignable):
                if not same_rows(payload[position], self.readers[position](slots)).all():
                    raise UnsupportedError(
                        f"{show(key)} can't be changed by assignment: this buffer's steps are "
                        "linked or deduplicated by it. Nothing was written.\n"
                        "Keep its stored value, or write the changed episode anew."
                    )
        payload = [payload[position] for position in self._assignable]
        self._make_room_at(slots, payload)
        if self.memory.durable:
            journal.record(self.memory, slots, payload)
        try:
            self._scatter(slots, payload)
        except BaseException:  # such as Ctrl-C, which must not leave half an item
            self._redo(slots, payload)
            raise
        finally:
            journal.clear(self.memory)

    def recover(self, record: np.ndarray | None) -> None:
        """Check arrays that another process left, and finish the assignment in its journal."""
        pending = journal.pending(record, [self.schema.parts[p] for p in self._assignable])
        if pending is None:
            self._check()
        else:
            self._redo(*pending)
            journal.clear(self.memory)

    def _redo(self, slots: np.ndarray, payload: Payload) -> None:
        for position, rows in zip(self._assignable, payload, strict=True):
            if self.owners[position].grows:  # their spans may be half written
                self.owners[position].scatter(slots, blank(rows, np.ones(len(slots), bool)))
        self._check()
        self._make_room_at(slots, payload)
        self._scatter(slots, payload)

    def _check(self) -> None:
        for column in self.columns:
            column.check(self.ring)

    def _make_room_at(self, slots: np.ndarray, payload: Payload) -> None:
        for position, rows in zip(self._assignable, payload, strict=True):
            column = self.owners[position]
            if not column.fits(rows):
                stored = self.ring.slots()
                column.make_room(rows, stored[~np.isin(stored, slots)], slots)

    def _scatter(self, slots: np.ndarray, payload: Payload) -> None:
        for position, rows in zip(self._assignable, payload, strict=True):
            self.owners[position].scatter(slots, rows)


def _run_reader(column: Column, read: Callable[[Array], Any]) -> Callable[[Array], Any]:
    plain = type(column) is Table and type(column.array) is np.ndarray
    return run_taker(column.array) if plain else read  # type: ignore[attr-defined]


def bytes_needed(schema: Schema, groups: Sequence[Group], capacity: int) -> int:
    """About what the columns will allocate at once."""
    shares = dict.fromkeys(schema.fields, 1.0)
    for key, twin, depth in groups:
        shares |= {key: 1 / (depth or 1), **({("next", *key): 0.0} if twin else {})}
    total = 0.0
    for key, field in schema.fields.items():
        for part in field.parts:
            fixed = math.prod(part.shape) * part.dtype.itemsize * shares[key]
            total += 8 * (1 + part.rank) if part.rank else fixed
    return int(total * capacity)


def check_sizes(schema: Schema, groups: Sequence[Group], source: Source) -> None:
    """Refuse entries that claim other sizes than their arrays have, before any is allocated."""
    depths = {key: depth for key, _, depth in groups}
    twins = {("next", *key) for key, twin, _ in groups if twin}
    for key in schema.positions.keys() - twins:
        for position in schema.positions[key]:
            part = schema.parts[position]
            name = f"{position}.values" if part.rank or key in depths else str(position)
            if source.shape(name)[1:] != part.shape[1 if depths.get(key) else 0 :]:
                raise ValueError(f"the array {name!r} doesn't have the shape of {show(key)}")
