"""The columns that a storage has once its first write has fixed the schema."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from rlstore.atomic import publish
from rlstore.columns.column import Column, Readable
from rlstore.columns.filling import Filling
from rlstore.columns.table import Table
from rlstore.errors import UnsupportedError
from rlstore.kernels import fused
from rlstore.lazy import Deferred
from rlstore.memory.base import Memory
from rlstore.schema.arrays import Array, to_tensor
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, show
from rlstore.schema.parts import (
    Part,
    PartData,
    Payload,
    blank_rows,
    last_rows,
    on_host,
    same_rows,
    uploaded,
)
from rlstore.slots.base import NEXT, NO_SLOTS, Placement, Slots, Stored
from rlstore.slots.ring import Ring
from rlstore.storage.repeats import Deduped
from rlstore.transfer import has_kernels, transfer_for
from rlstore.transfer.base import NO_NOTE, Index, StagedRows, Transfer

if TYPE_CHECKING:
    from rlstore.columns import board, frames
    from rlstore.storage import host_linker, journal, links
else:
    board = Deferred("rlstore.columns.board")
    frames = Deferred("rlstore.columns.frames")
    host_linker = Deferred("rlstore.storage.host_linker")
    journal = Deferred("rlstore.storage.journal")
    links = Deferred("rlstore.storage.links")

MakeColumn = Callable[[Memory, str, int, Part], Column]
_MOST_TRANSFERS = 256

Write = tuple[StagedRows, Placement, "links.Linked | None"]
"""A write that can no longer be refused."""


class Contents:
    """The columns of a storage, and the writes and reads of their rows.

    Every write first makes sure that it can finish, so a refusal changes nothing.
    """

    def __init__(
        self,
        memory: Memory,
        slots: Slots,
        schema: Schema,
        make_column: MakeColumn,
        deduped: Sequence[Deduped],
        linked: bool,
    ) -> None:
        self.memory, self.slots, self.schema = memory, slots, schema
        basis = links.Basis(schema) if linked else None
        parts, names, capacity = schema.parts, schema.names, slots.capacity
        sides: dict[int, Readable] = {}
        self.owners: dict[int, Column] = {}  # the column of each part

        self._frames: list[tuple[tuple[int, ...], frames.FramePool]] = []
        for key, twin, depth in deduped:
            alone = [(position,) for position in schema.positions[key]]
            for shared in links.twins(schema, [key]) if twin else alone:
                layout = parts[shared[0]], len(shared), depth, schema.fields[key].frames
                pool = frames.FramePool(memory, names[shared[0]], capacity, *layout)
                self._frames.append((shared, pool))
                for side, position in enumerate(shared):
                    sides[position], self.owners[position] = frames.Side(pool, side), pool
        self._plain = [position for position in range(len(parts)) if position not in sides]
        for position in self._plain:
            self.owners[position] = make_column(memory, names[position], capacity, parts[position])
        self.parts = [sides.get(p, self.owners[p]) for p in range(len(parts))]  # what reads each
        self.columns = [self.owners[p] for p in self._plain] + [pool for _, pool in self._frames]

        # For each slot, the bits of the late keys that its item has.
        self.arrived = on_host(cast("Table", self.parts[-1]).array) if schema.late else NO_SLOTS

        self.board = board.Board(memory, slots) if self._fits_a_board(basis) else None
        self.links: Table | None = None
        self.linker = self._linker(basis) if basis else None
        self._pools = [(i, column) for i, column in enumerate(self.columns) if column.grows]
        self._staging = [(i, column) for i, column in enumerate(self.columns) if column.stages]
        self._filling = Filling(memory, capacity, bytes_needed(schema, deduped, 1))
        # What links were made from, or what other steps share, can't be assigned.
        self._assignable = [p for p in self._plain if not (basis and p in basis.frozen)]
        self._under_next = [k[:1] == ("next",) for k, ps in schema.positions.items() for _ in ps]

        self._reader = transfer_for(memory, self.parts)
        self._writer = cast("Transfer[Column]", self._reader)
        if self.columns != self.parts:
            self._writer = transfer_for(memory, self.columns)
        self._transfers: dict[tuple[int, ...], Transfer[Readable]] = {}
        self.use(slots)

    def _fits_a_board(self, basis: "links.Basis | None") -> bool:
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

    def _linker(self, basis: "links.Basis") -> "links.Linker":
        memory, ring, parts = self.memory, self.slots, cast("list[Table]", self.parts)
        if not isinstance(ring, Ring):
            raise ValueError("its steps are linked, but have left out of turn")
        table = Table(memory, "links", ring.capacity, Part((3,), torch.int64, 0, not self.board))
        self.columns.append(table)
        self.links = table
        if not self.board:
            return host_linker.HostLinker(basis, ring, on_host(table.array), memory, parts)
        from rlstore.storage.card_linker import CardLinker

        return CardLinker(
            basis, ring, to_tensor(table.array, torch.int64), memory, parts, self.board
        )

    def _transfer(self, positions: tuple[int, ...]) -> Transfer[Readable]:
        if positions not in self._transfers:
            if len(self._transfers) >= _MOST_TRANSFERS:
                self._transfers.clear()
            self._transfers[positions] = transfer_for(
                self.memory, [self.parts[p] for p in positions]
            )
        return self._transfers[positions]

    def read(
        self,
        slots: Index,
        next_slots: Index | None = None,
        padding: np.ndarray | None = None,
        positions: tuple[int, ...] | None = None,
    ) -> Payload:
        """Fresh copies of the parts at `slots`; those under "next" from `next_slots` if given.

        Where the mask `padding` is set, the rows are zeros or empty. `positions` chooses parts.
        """
        reader = self._reader if positions is None else self._transfer(positions)
        if next_slots is None:
            return reader.gather(slots, padding)
        under = self._under_next if positions is None else [self._under_next[p] for p in positions]
        return reader.gather([next_slots if each else slots for each in under], padding)

    def expect_runs(self, positions: tuple[int, ...]) -> None:
        """Take note that the parts at these positions are often read at consecutive slots."""
        self._transfer(positions).expect_runs()

    def read_parts(self, positions: Iterable[int], slots: Index) -> Payload:
        """`read`, for only the parts at these positions of a payload."""
        return self._transfer(tuple(positions)).gather(slots)

    def read_fixed(self, position: int, slots: Index) -> Array:
        """`read`, for only the part at `position`, whose rows have one shape."""
        return self._transfer((position,)).gather(slots)[0]  # type: ignore[return-value]

    def read_plain(self, key: Key, slots: Index, padding: np.ndarray | None = None) -> PartData:
        """`read`, for one dense or ragged entry. Its frames are unpacked and put together."""
        parts = self._transfer(tuple(self.schema.positions[key])).gather(slots, padding)
        return self.schema.fields[key].plain_part(iter(parts))

    def read_dense(self, key: Key, slots: Index) -> Array:
        """`read_plain`, for an entry whose rows have one shape."""
        return cast("Array", self.read_plain(key, slots))

    def use(self, slots: Slots) -> None:
        """Take other slots that hold the same items, as when a ring becomes a roster."""
        self.slots = slots
        self.takes_one = slots.in_turn and self.linker is None and self.memory.device is None

    def put(self, payload: Payload) -> int:
        """Write one item to a ring on the host, and return its slot. It is `write`, made fast."""
        ring: Ring = self.slots  # type: ignore[assignment]  # see `use`
        number = ring.state[NEXT]
        slot = number % ring.capacity
        if slot >= self._filling.claimed:
            self._filling.admit(payload, 1, ring.filled, slot + 1)
        for position, pool in self._pools:
            if not pool.fits(payload[position]):
                pool.make_room(payload[position], *ring.displaced(ring.place(1)))
        for position, column in self._staging:
            payload[position] = column.stage_one(payload[position])
        try:  # `publish`, without the cost of its calls
            self._writer.put(ring.evict(1), payload)
            ring.state[NEXT] = number + 1
        except BaseException:
            publish(self._put, ring, number, payload)
            raise
        return slot

    def _put(self, ring: Ring, number: int, item: StagedRows) -> None:
        if ring.state[NEXT] == number:
            self._writer.put(ring.evict(1), item)
            ring.state[NEXT] = number + 1

    def prepare(
        self, payload: Payload, streams: np.ndarray, order: np.ndarray | None, placement: Placement
    ) -> Write:
        """Link a batch and make room for those of its items that `placement` keeps.

        With `order`, the items are written in that order, and `streams` is in it already.
        """
        if device := self.memory.device:
            payload = uploaded(payload, self.schema.parts, device)
        count = len(placement.slots)
        dropped = len(streams) - count
        if dropped and not placement.in_a_row:
            order = (np.arange(len(streams)) if order is None else order)[placement.offered >= 0]
        if order is not None:
            payload = self._reader.pick(payload, order)
        kept = [last_rows(part, count) for part in payload] if dropped else payload
        rows: StagedRows = kept
        linked = None
        if self.linker:
            repeats = partial(self._repeats, kept, dropped)
            linked = self.linker.link(payload, placement.number, streams, repeats)
            if self._frames:
                rows = [kept[position] for position in self._plain]
                rows += [pool.plan(*found) for pool, found in repeats(linked)]
            rows = [*rows, linked.rows[dropped:] if dropped else linked.rows]
        if count and self._filling.claimed < self.slots.capacity:
            highest = placement.slots.item(placement.slots.argmax())  # `max` is far slower
            self._filling.admit(rows, count, self.slots.filled, highest + 1)
        for position, pool in self._pools:
            if not pool.fits(rows[position]):
                pool.make_room(rows[position], *self.slots.displaced(placement))
        if self._staging:
            rows = [column.stage(part) for column, part in zip(self.columns, rows, strict=True)]
        return rows, placement, linked

    def _repeats(
        self, kept: Payload, dropped: int, linked: "links.Linked"
    ) -> "list[tuple[frames.FramePool, tuple[Payload, np.ndarray, np.ndarray]]]":
        """Each pool of frames, and what it finds among the steps that follow the `dropped`."""
        if not self._frames:
            return []
        earlier, stored = links.predecessors(linked.rows, linked.number, self.slots.capacity)  # type: ignore[arg-type]
        before = earlier[dropped:] - dropped, stored[dropped:]
        return [
            (pool, pool.repeats([kept[side] for side in sides], *before, linked.judge))
            for sides, pool in self._frames
        ]

    def write(self, write: Write) -> None:
        """Carry out a prepared write. This is a step for `publish`."""
        slots, (rows, placement, linked) = self.slots, write
        if slots.state[NEXT] != (stop := placement.stop):
            slots.vacate(placement)
            if placement.in_a_row:
                note = (self.board.address, slots.first, stop) if self.board else NO_NOTE
                self._writer.write(placement.slots.item(0), rows, len(placement.slots), note)
            elif len(placement.slots):
                self._writer.scatter(placement.slots, rows)
            slots.fill(placement)
        if placement.freed is not NO_SLOTS:
            self.release(placement.freed)
        if self.linker and linked:
            self.linker.commit(linked)

    def release(self, slots: np.ndarray) -> None:
        """The items in these slots have left."""
        for _, column in self._staging:
            column.release(slots)

    def assign(
        self,
        slots: np.ndarray,
        payload: Payload,
        positions: tuple[int, ...] | None = None,
        unread: bool = False,
    ) -> None:
        """Replace stored items, or their parts at `positions`. Among duplicates the last wins.

        `unread` says that nothing reads those parts yet, so a kill may leave them half written.
        """
        positions = tuple(range(len(self.parts))) if positions is None else positions
        if device := self.memory.device:
            payload = uploaded(payload, [self.schema.parts[p] for p in positions], device)
        _, last = np.unique(slots[::-1], return_index=True)
        if len(last) < len(slots):
            kept = len(slots) - 1 - last
            slots, payload = slots[kept], self._reader.pick(payload, kept)
        rows = dict(zip(positions, payload, strict=True))
        for position in rows.keys() - self._assignable:
            if not same_rows(rows.pop(position), *self.read_parts([position], slots)).all():
                key = next(key for key, own in self.schema.positions.items() if position in own)
                raise UnsupportedError(
                    f"{show(key)} can't be changed: this buffer's steps are linked or "
                    "deduplicated by it. Nothing was written.\n"
                    "Keep its stored value, or write the changed episode anew."
                )
        record = None
        if unread:  # so that no span is left pointing at space that the new rows reuse
            self._empty_rows(slots, rows)
        elif self.memory.durable:
            record = np.array([p in rows for p in self._assignable], bool), slots, [*rows.values()]
            journal.reserve(self.memory, *record)
        publish(self._replace, record, tuple(rows), slots, self._staged_at(slots, rows))

    def _replace(
        self,
        record: tuple[np.ndarray, np.ndarray, Payload] | None,
        positions: tuple[int, ...],
        slots: np.ndarray,
        staged: StagedRows,
    ) -> None:
        if record:
            journal.record(self.memory, *record)
        self._transfer(positions).scatter(slots, staged)  # type: ignore[misc]
        journal.clear(self.memory)

    def recover(self, record: np.ndarray | None) -> None:
        """Check arrays that another process left, and finish the assignment in its journal."""
        pending = journal.pending(record, [self.schema.parts[p] for p in self._assignable])
        if pending is None:
            return self._check()
        given, slots, payload = pending
        rows = dict(zip(compress(self._assignable, given), payload, strict=True))
        self._empty_rows(slots, rows)  # their spans may be half written
        self._check()
        self._replace(None, tuple(rows), slots, self._staged_at(slots, rows))

    def _empty_rows(self, slots: np.ndarray, positions: Iterable[int]) -> None:
        """Make the rows at `slots` empty, in those of these parts that are in pools."""
        for position in positions:
            if (column := self.owners[position]).grows:
                rows = blank_rows(self.schema.parts[position], len(slots))
                column.scatter(slots, column.stage(rows))

    def _check(self) -> None:
        for column in self.columns:
            column.check(self.slots)

    def _staged_at(self, slots: np.ndarray, rows: dict[int, PartData]) -> StagedRows:
        """Make room at `slots` for new rows of the parts at some positions, and stage them."""
        staged = []
        for position, part in rows.items():
            column = self.owners[position]
            if not column.fits(part):
                column.make_room(part, Stored(self.slots, but=slots), [slots])
            staged.append(column.stage(part))
        return staged


def bytes_needed(schema: Schema, deduped: Sequence[Deduped], capacity: int) -> int:
    """About what the columns will allocate at once."""
    shares = dict.fromkeys(schema.fields, 1.0)
    for key, twin, depth in deduped:
        shares |= {key: 1 / (depth or 1), **({("next", *key): 0.0} if twin else {})}
    total = 0.0
    for key, field in schema.fields.items():
        for part in field.parts:
            fixed = math.prod(part.shape) * part.dtype.itemsize * shares[key]
            total += 8 * (1 + part.rank) if part.rank else fixed
    return int(total * capacity)
