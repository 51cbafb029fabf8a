"""The columns that a storage has once its first write has fixed the schema."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from rlstore.atomic import publish
from rlstore.columns.board import Board
from rlstore.columns.column import Column, Readable
from rlstore.columns.filling import Filling
from rlstore.columns.frames import FramePool, Side
from rlstore.columns.memory import Memory
from rlstore.columns.ring import NEXT, Ring, Stored
from rlstore.columns.table import Table
from rlstore.disk.streams import Source
from rlstore.errors import UnsupportedError
from rlstore.kernels import fused
from rlstore.schema.gate import Schema
from rlstore.schema.keys import show
from rlstore.schema.parts import Part, Payload, as_batch, blank, last_rows, same_rows, uploaded
from rlstore.storage import journal, links
from rlstore.storage.host_linker import HostLinker
from rlstore.storage.repeats import Group
from rlstore.transfer import has_kernels, transfer_for
from rlstore.transfer.base import NO_NOTE, Slots, Transfer

MakeColumn = Callable[[Memory, str, int, Part], Column]
_ONE_STREAM = np.zeros(1, np.int64)


class Write(NamedTuple):
    """A write that can no longer be refused."""

    rows: list[Any]  # for each column, staged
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
        basis = links.Basis(schema) if linked else None
        parts, capacity = schema.parts, ring.capacity
        sides: dict[int, Readable] = {}
        self.owners: dict[int, Column] = {}  # the column of each part

        self._frames: list[tuple[tuple[int, ...], FramePool]] = []
        for key, twin, depth in groups:
            alone = [(position,) for position in schema.positions[key]]
            for shared in links.twins(schema, [key]) if twin else alone:
                pool = FramePool(
                    memory, str(shared[0]), capacity, parts[shared[0]], len(shared), depth
                )
                self._frames.append((shared, pool))
                for side, position in enumerate(shared):
                    sides[position], self.owners[position] = Side(pool, side), pool
        self._plain = [position for position in range(len(parts)) if position not in sides]
        for position in self._plain:
            self.owners[position] = make_column(memory, str(position), capacity, parts[position])
        self.parts = [sides.get(p, self.owners[p]) for p in range(len(parts))]  # what reads each
        self.columns = [self.owners[p] for p in self._plain] + [pool for _, pool in self._frames]

        self.board = Board(memory, ring) if self._fits_a_board(basis) else None
        self.linker = self._linker(basis) if basis else None
        self._pools = [(i, column) for i, column in enumerate(self.columns) if column.grows]
        self._staging = [(i, column) for i, column in enumerate(self.columns) if column.stages]
        self._filling = Filling(memory, ring, bytes_needed(schema, groups, 1))
        # What links were made from, or what other steps share, can't be assigned.
        self._assignable = [p for p in self._plain if not (basis and p in basis.frozen)]
        self._under_next = [k[:1] == ("next",) for k, ps in schema.positions.items() for _ in ps]

        self._reader = transfer_for(memory, self.parts)
        self._writer = transfer_for(memory, self.columns)
        self._assigner = transfer_for(memory, [self.owners[p] for p in self._assignable])
        self._readers: dict[tuple[int, ...], Transfer[Readable]] = {}

    def _fits_a_board(self, basis: links.Basis | None) -> bool:
        """Whether kernels can find and link every row with no help from the host."""
        device = self.memory.device
        if any(type(column) is not Table or column.found_on_host for column in self.columns):
            return False
        if device is None or not has_kernels(device):
            return False
        if basis is None:
            return True
        from rlstore.storage.twins import links_agree

        real = not any(self.schema.parts[mark].dtype.is_complex for mark in basis.marks)
        return real and fused.usable(links_agree, device)

    def _linker(self, basis: links.Basis) -> links.Linker:
        memory, ring, parts = self.memory, self.ring, cast("list[Table]", self.parts)
        table = Table(memory, "links", ring.capacity, Part((3,), torch.int64, 0, not self.board))
        self.columns.append(table)
        if not self.board:
            return HostLinker(basis, ring, table.array, memory, parts)
        from rlstore.storage.card_linker import CardLinker

        return CardLinker(basis, ring, table.array, memory, parts, self.board)

    def read(
        self, slots: Slots, next_slots: Slots | None = None, padding: np.ndarray | None = None
    ) -> Payload:
        """Fresh copies of the parts at `slots`; those under "next" from `next_slots` if given.

        Where the mask `padding` is set, the rows are zeros or empty.
        """
        if next_slots is None:
            return self._reader.gather(slots, padding)
        return self._reader.gather([next_slots if n else slots for n in self._under_next], padding)

    def read_parts(self, positions: Iterable[int], slots: Slots) -> Payload:
        """`read`, for only the parts at these positions of a payload."""
        chosen = tuple(positions)
        if chosen not in self._readers:
            self._readers[chosen] = transfer_for(self.memory, [self.parts[p] for p in chosen])
        return self._readers[chosen].gather(slots)

    def put(self, payload: Payload) -> int:
        """Write one item, and return its slot."""
        ring = self.ring
        if self.linker or self.memory.device is not None:
            batch = list(map(as_batch, payload, self.schema.parts))
            return publish(self.write, self.prepare(batch, _ONE_STREAM))
        number = ring.state[NEXT]
        if self._pools or number >= self._filling.due:
            self._make_room(payload, 1)
        for position, column in self._staging:
            payload[position] = column.stage_one(payload[position])
        try:  # `publish`, without the cost of its call
            return self._put(number, payload)
        except BaseException:
            publish(self._put, number, payload)
            raise

    def _put(self, number: int, item: Payload) -> int:
        ring = self.ring
        if ring.state[NEXT] == number:
            self._writer.put(ring.evict(1), item)
            ring.state[NEXT] = number + 1
        return number % ring.capacity

    def prepare(
        self, payload: Payload, streams: np.ndarray, order: np.ndarray | None = None
    ) -> Write:
        """Link a batch and make room for it. Of too many items, only the last are kept.

        With `order`, the items are written in that order, and `streams` is in it already.
        """
        ring, payload = self.ring, self._placed(payload)
        if order is not None:
            payload = self._reader.pick(payload, order)
        dropped = max(len(streams) - ring.capacity, 0)
        count = len(streams) - dropped
        # Dropped items get numbers too, on laps of their own, so that links to them are dead.
        number = ring.next + -dropped % ring.capacity
        rows = kept = [last_rows(part, count) for part in payload] if dropped else payload
        linked = None
        if self.linker:
            repeats = partial(self._repeats, kept, dropped)
            linked = self.linker.link(payload, number, streams, repeats)
            rows = [kept[position] for position in self._plain]
            rows += [pool.plan(*found) for pool, found in repeats(linked)]
            rows.append(linked.rows[dropped:] if dropped else linked.rows)
        self._make_room(rows, count)
        if self._staging:
            rows = [column.stage(part) for column, part in zip(self.columns, rows, strict=True)]
        return Write(rows, count, number + dropped, linked)

    def _repeats(
        self, kept: Payload, dropped: int, linked: links.Linked
    ) -> list[tuple[FramePool, Any]]:
        """Each pool of frames, and what it finds among the steps that follow the `dropped`."""
        if not self._frames:
            return []
        earlier, stored = links.predecessors(linked.rows, linked.number, self.ring.capacity)
        before = earlier[dropped:] - dropped, stored[dropped:]
        return [
            (pool, pool.repeats([kept[side] for side in sides], *before, linked.judge))
            for sides, pool in self._frames
        ]

    def _placed(self, payload: Payload) -> Payload:
        device = self.memory.device
        return payload if device is None else uploaded(payload, self.schema.parts, device)

    def write(self, write: Write) -> int:
        """Carry out a prepared write, and return its first slot. This is a step for `publish`."""
        ring, stop = self.ring, write.number + write.count
        if ring.next != stop:
            if write.number != ring.next:
                ring.skip_to(write.number)
            start = ring.evict(write.count)
            note = (self.board.address, ring.first, stop) if self.board else NO_NOTE
            self._writer.write(start, write.rows, write.count, note)
            ring.commit(write.count)
        if self.linker and write.linked:
            self.linker.commit(write.linked)
        return write.number % ring.capacity

    def _make_room(self, rows: list[Any], count: int) -> None:
        if self.ring.state[NEXT] + count > self._filling.due:
            self._filling.admit(rows, count)
        for position, pool in self._pools:
            if not pool.fits(rows[position]):
                oldest = self.ring.next + count - self.ring.capacity
                kept, leaving = Stored(self.ring, oldest), Stored(self.ring, stop=oldest)
                pool.make_room(rows[position], kept, leaving)

    def assign(self, slots: np.ndarray, payload: Payload) -> None:
        """Replace the stored items at `slots`. Among duplicates the last wins."""
        payload = self._placed(payload)
        _, last = np.unique(slots[::-1], return_index=True)
        if len(last) < len(slots):
            kept = len(slots) - 1 - last
            slots, payload = slots[kept], self._reader.pick(payload, kept)
        for key, positions in self.schema.positions.items():
            for position in set(positions).difference(self._assignable):
                if not same_rows(payload[position], *self.read_parts([position], slots)).all():
                    raise UnsupportedError(
                        f"{show(key)} can't be changed by assignment: this buffer's steps are "
                        "linked or deduplicated by it. Nothing was written.\n"
                        "Keep its stored value, or write the changed episode anew."
                    )
        payload = [payload[position] for position in self._assignable]
        if self.memory.durable:
            journal.reserve(self.memory, slots, payload)
        publish(self._replace, slots, payload, self._staged_at(slots, payload))

    def _replace(self, slots: np.ndarray, payload: Payload, staged: Payload) -> None:
        if self.memory.durable:
            journal.record(self.memory, slots, payload)
        self._assigner.scatter(slots, staged)
        journal.clear(self.memory)

    def recover(self, record: np.ndarray | None) -> None:
        """Check arrays that another process left, and finish the assignment in its journal."""
        pending = journal.pending(record, [self.schema.parts[p] for p in self._assignable])
        if pending is None:
            return self._check()
        slots, payload = pending
        for position, rows in zip(self._assignable, payload, strict=True):
            if (column := self.owners[position]).grows:  # its spans may be half written
                column.scatter(slots, column.stage(blank(rows, np.ones(len(slots), bool))))
        self._check()
        self._assigner.scatter(slots, self._staged_at(slots, payload))
        journal.clear(self.memory)

    def _check(self) -> None:
        for column in self.columns:
            column.check(self.ring)

    def _staged_at(self, slots: np.ndarray, payload: Payload) -> Payload:
        """Make room for new rows in the assignable columns at `slots`, and stage them."""
        staged = []
        for position, rows in zip(self._assignable, payload, strict=True):
            column = self.owners[position]
            if not column.fits(rows):
                column.make_room(rows, Stored(self.ring, but=slots), [slots])
            staged.append(column.stage(rows))
        return staged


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
