"""The storage behind the three presets."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from rlstore.arguments import whole
from rlstore.atomic import publish
from rlstore.columns.column import Column
from rlstore.columns.table import Table
from rlstore.devices import CPU
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError, StateError
from rlstore.kernels import fused
from rlstore.lazy import Deferred
from rlstore.memory.base import Memory
from rlstore.schema.gate import Leaves, Schema, restore_specs
from rlstore.schema.late import ARRIVED, Late
from rlstore.schema.parts import Part, Payload, Rows, all_on_host, blank_rows, runs_of
from rlstore.schema.rules import Rules, schema_for
from rlstore.schema.tree import Known
from rlstore.slots.base import LOADS, STATE_SIZE, Placement, Slots
from rlstore.slots.ring import STREAM, Ring
from rlstore.storage.contents import Contents, Write, bytes_needed
from rlstore.storage.repeats import Repeats, matched

if TYPE_CHECKING:
    from rlstore.columns import pool
    from rlstore.disk import manifest
    from rlstore.slots import roster
    from rlstore.storage import journal, saving
else:
    journal = Deferred("rlstore.storage.journal")
    manifest = Deferred("rlstore.disk.manifest")
    pool = Deferred("rlstore.columns.pool")
    roster = Deferred("rlstore.slots.roster")
    saving = Deferred("rlstore.storage.saving")

MAX_SIZE = 2**40
_HASHED_VALUES = 1 << 16


class Storage:
    """Holds a buffer's items: `max_size` slots, and a column for each part of each entry.

    A storage takes no lock of its own, since its buffer's lock covers it.
    """

    name: str  # of the preset, as checkpoints record it

    def __init__(self, max_size: int, rules: Rules, repeats: Repeats) -> None:
        self._max_size = whole("max_size", max_size, 1, MAX_SIZE)
        repeats.check_late(rules.late)
        self.slots: Slots = Ring(self._max_size)
        self.memory = Memory()
        self.contents: Contents | None = None
        self.linked = repeats.linked
        # Loading replaces the rules in force with the saved ones. `_declared` keeps what the user
        # asked for, to check later loads against.
        self._rules, self._repeats = self._declared = rules, repeats
        self._loads = 0  # `LOADS`, when `contents` was made
        self._owner: weakref.ref[object] | None = None

    @property
    def max_size(self) -> int:
        """The number of items that fit."""
        return self._max_size

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self.memory.device or CPU

    @property
    def late(self) -> Late:
        """The keys that an item may lack."""
        return self._rules.late

    @property
    def links(self) -> np.ndarray:
        """The column of links, of a linked storage that has been written to."""
        assert self.contents and self.contents.linker
        return self.contents.linker.table()

    @property
    def linking(self) -> list[str]:
        """The reasons why its steps are linked, as an error names them."""
        return self._repeats.linking(self.linked)

    @property
    def compresses(self) -> bool:
        """Whether `compress=` is in force."""
        return bool(self._repeats.compress.values)

    def __len__(self) -> int:
        return len(self.slots)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_size})"

    def check_free(self, shared: bool) -> None:
        """Refuse to serve a new buffer, if this can't."""
        if self.memory.closed:
            raise StateError(
                "This storage was closed, or belongs to the parent of this process. Make a new one."
            )
        if self._owner is not None and self._owner() is not None:
            raise ArgumentError(
                "This storage belongs to another buffer. Give each buffer a storage of its own."
            )
        if shared and self.memory.device is not None and not fused.interpreted():
            raise ArgumentError(
                f"A storage on {self.device} can't be shared between processes. Keep the storage "
                f'on the CPU, and pass ReplayBuffer(device="{self.device}").'
            )
        if shared and self.contents is not None and not self.memory.is_mapped:
            raise ArgumentError("Only a new storage can be shared. This one was written to.")

    def attach(self, owner: object, linked: bool, shared: bool) -> None:
        """Serve the buffer `owner`, which may need its steps `linked` or its memory `shared`."""
        if shared:
            from rlstore.memory.sharing import shared_memory

            self.memory = shared_memory(self.memory)
            self._find_slots()
        self.linked |= linked
        self._owner = weakref.ref(owner)

    def known(self) -> Known:
        """The keys that are stored or declared, by which the values of a write are read."""
        contents = self.contents
        return contents.schema.known if contents else self._rules.known

    def infer(self, leaves: Leaves) -> Schema:
        """The schema that a first write of `leaves` would fix."""
        return infer_schema(self._rules, self._repeats, self.linked, self.memory.device, leaves)

    def write(
        self,
        schema: Schema,
        payload: Payload,
        streams: np.ndarray,
        order: np.ndarray | None,
        placement: Placement,
    ) -> None:
        """Write items where `placement` says. `Contents.prepare` has the other arguments."""
        if contents := self.contents:
            if schema is not contents.schema:
                contents = self.grow(schema)
            return publish(contents.write, contents.prepare(payload, streams, order, placement))

        def prepare() -> tuple[Contents, Write]:
            contents = self._contents(schema, self.slots, self._repeats, self.linked, new=True)
            self._document(schema)
            return contents, contents.prepare(payload, streams, order, placement)

        def adopt(prepared: tuple[Contents, Write]) -> None:
            self.contents = prepared[0]
            self.contents.write(prepared[1])

        self.memory.change(prepare, adopt)

    def grow(self, schema: Schema) -> Contents:
        """Add a column for each part of `schema` that has none yet, and return the contents."""
        old = self.contents
        assert old is not None
        if len(schema.parts) <= len(old.schema.parts):
            return old
        known = {name: old.owners[position] for position, name in enumerate(old.schema.names)}
        sizes = [bytes_needed(each, (), self.max_size) for each in (old.schema, schema)]
        self._check_room(sizes[1] - sizes[0])

        def prepare() -> Contents:
            contents = self._contents(schema, self.slots, self._repeats, False, False, known)
            for position, name in enumerate(schema.names):
                if name not in known and self.memory.device is None:  # a device gives zeros
                    _blank(contents.owners[position], schema.parts[position], self.slots.filled)
            self._document(schema)
            return contents

        return self.memory.change(prepare, partial(setattr, self, "contents"))

    def _document(self, schema: Schema) -> None:
        """Describe the entries in `memory`, if another process could ever open that."""
        if self.memory.is_mapped:
            self.memory.document = {"storage": self._describe(schema)}

    def make_roster(self) -> None:
        """Replace the ring with a roster of the same items, so that any of them can leave."""

        def adopt(slots: Slots) -> None:
            self.slots = slots
            if self.contents:
                self.contents.use(slots)

        self.memory.change(lambda: roster.Roster.of(self.slots, self.memory), adopt)

    def before_change(self) -> None:
        """Call this before the first write, or a load. It may replace `slots`."""
        self.memory.renew()
        if self.contents is None:
            self.refresh()

    def _make_column(self, memory: Memory, name: str, capacity: int, part: Part) -> Column:
        return (pool.Pool if part.rank else Table)(memory, name, capacity, part)

    def _check_room(self, nbytes: int) -> None:
        self.memory.check_room(nbytes)

    def _contents(
        self,
        schema: Schema,
        slots: Slots,
        repeats: Repeats,
        linked: bool,
        new: bool,
        known: Mapping[str, Column] | None = None,
    ) -> Contents:
        """Contents for `schema`. They reuse the `known` columns, and find or make the others.

        `new` says that the others are about to be allocated, so there must be room for them.
        """

        def column(memory: Memory, name: str, capacity: int, part: Part) -> Column:
            make = Table if name == ARRIVED else self._make_column
            return known[name] if known and name in known else make(memory, name, capacity, part)

        deduped = repeats.deduped(schema.specs)
        if new:
            self._check_room(bytes_needed(schema, deduped, self.max_size))
        return Contents(self.memory, slots, schema, column, deduped, linked)

    def _find_slots(self) -> None:
        """Use the slots in the memory that other processes see, or move these slots there."""
        memory = self.memory
        if "ring" not in memory.blocks and (self.contents or memory.document is None):
            memory.create_copy("ring", np.array(self.slots.state))
        state = memory.block("ring", (STATE_SIZE,), torch.int64)
        if not self._has_slots_of_memory():
            if roster.NAME in memory.blocks:
                self.slots = roster.Roster(self.max_size, state, memory)
            elif self.slots.in_turn:
                self.slots.bind(state)
            else:
                self.slots = Ring(self.max_size, state)

    def _has_slots_of_memory(self) -> bool:
        """Whether `slots` are still those in `memory`, which another process may have replaced."""
        blocks, slots = self.memory.blocks, self.slots
        return slots.state.obj is blocks.get("ring") and slots.in_turn != (roster.NAME in blocks)

    def refresh(self) -> None:
        """Take over what another process has left in durable memory."""
        if not self.memory.durable:
            return
        self.memory.refresh()
        same = self._has_slots_of_memory() and self.slots.state[LOADS] == self._loads
        if self.contents and same and not self._grew():
            for column in self.contents.columns:
                column.rebind()
            return
        self._loads = -1  # if what follows is cut short, the next call starts it again
        self._find_slots()
        self.contents = None
        if self.memory.document is not None:
            self.contents = self._opened(self.memory.document["storage"], self.slots, None)
            self.adopt(self.memory.document["storage"])
        self._loads = self.slots.state[LOADS]

    def _grew(self) -> bool:
        """Whether another process has brought the first value of a late key."""
        document, contents = self.memory.document, self.contents
        if not (self.late and document and contents):
            return False
        return len(document["storage"]["entries"]) != len(contents.schema.specs)

    def recover(self) -> None:
        """`refresh`, after a writer may have died at any point."""
        self.refresh()
        self.slots.recover()
        if self.contents is not None:
            self.contents.recover(self.memory.blocks.get(journal.NAME))
        elif len(self.slots):
            raise ValueError("it has items but no entries")

    def describe(self) -> Json:
        return self._describe(self.contents.schema if self.contents else None)

    def _describe(self, schema: Schema | None) -> Json:
        return {
            "type": self.name,
            "max_size": self.max_size,
            "device": str(self.device),
            **self._rules.describe(),
            **self._repeats.describe(),
            "linked": self.linked,
            "entries": schema and schema.describe(),
        }

    def _opened(self, described: Json, slots: Slots, source: Source | None) -> Contents | None:
        """The columns that `memory` has, or new ones that `source` can be read into."""
        if described["entries"] is None:
            return None
        with manifest.distrusted():
            specs = restore_specs(described["entries"])
            schema = schema_for(Rules.restore(described), specs, self.memory.device)
            repeats = Repeats.restore(described)
            if source is not None:
                saving.check_sizes(schema, repeats.deduped(schema.specs), source)
        return self._contents(schema, slots, repeats, described["linked"], source is not None)

    def adopt(self, described: Json) -> None:
        """Take over the arguments of a saved storage."""
        self._rules, self._repeats = Rules.restore(described), Repeats.restore(described)
        self.linked = bool(described["linked"])

    def check_saved(self, described: Json) -> None:
        """Refuse saved items that contradict this storage's arguments."""
        if described["max_size"] != self.max_size:
            raise ArgumentError(
                f"The saved storage has max_size={described['max_size']!r}, but this one has "
                f"{self.max_size}. Give it the same max_size, or use "
                "rlstore.load(path, max_size=...)."
            )
        saved, (rules, repeats) = Repeats.restore(described), self._declared
        repeats.check_saved(saved)
        if saved.compress.values and self.memory.device is not None:
            raise not_on_a_device(self.device)
        if rules.late and rules.late.keys != (late := Rules.restore(described).late).keys:
            raise ArgumentError(
                f"The saved storage has late=[{late.listed(late.all)}]. Leave late= out, or give "
                "the keys that it was written with."
            )
        if described["entries"] is not None:
            rules.check(restore_specs(described["entries"]))

    def export(self) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds."""
        return saving.arrays_of(self.slots, self.contents)

    def restore(self, source: Source, saved: Slots, check: Callable[[Contents], None]) -> None:
        """Replace everything with a copy of `source`, whose slots are `saved`, or else nothing."""
        described, memory = source.content["storage"], self.memory
        self.before_change()
        memory.claim(source.nbytes)
        loads = self.slots.state[LOADS] + 1

        def prepare() -> tuple[Slots, Contents | None]:
            memory.blocks, saved.state[LOADS] = {}, loads
            slots = saved.copy_to(memory)
            contents = self._opened(described, slots, source)
            if contents is not None:
                check(contents)
                saving.fill(contents, source)
                Rules.restore(described)  # `adopt` mustn't be the first to refuse them
            elif len(slots):
                raise ValueError("it has items but no entries")
            here = {"type": self.name, "device": str(self.device)}
            memory.document = {"storage": {**described, **here}} if contents else None
            return slots, contents

        def adopt(prepared: tuple[Slots, Contents | None]) -> None:
            (self.slots, self.contents), self._loads = prepared, loads
            if self.contents is not None:
                self.adopt(described)

        memory.change(prepare, adopt)

    def streams(self, slots: np.ndarray) -> np.ndarray:
        """The stream that each of these stored items was written to, as far as that is kept."""
        return self.links[slots, STREAM] if self.linked else np.zeros(len(slots), np.int64)

    def bytes_at(self, slots: np.ndarray) -> Iterator[bytes]:
        """Some bytes of each part of these stored items, which are the same in any storage."""
        assert self.contents is not None
        arrays = [a for p in self.contents.read(slots) for a in (p if type(p) is Rows else [p])]
        flat = [array.reshape(-1) for array in arrays]
        some = all_on_host(*[values[:: len(values) // _HASHED_VALUES + 1] for values in flat])
        return (values.tobytes() for values in some)

    @property
    def nbytes(self) -> int:
        """The bytes held, slack included."""
        if self.contents is None:
            return 0
        linker = self.contents.linker
        return sum(
            part.nbytes for part in (*self.contents.columns, self.slots, linker) if part is not None
        )

    def release(self) -> None:
        """Give up the memory. A `scratch_dir` keeps its items, and can be resumed."""
        self.contents = None
        self.slots = Ring(self.max_size)
        self.memory.close()

    def __getstate__(self) -> dict[str, object]:
        if not self.memory.is_shared:
            raise StateError("A storage can't be copied alone. Pickle or save its buffer.")
        return {**vars(self), "slots": None, "contents": None, "_owner": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.slots = Ring(self.max_size)


def infer_schema(
    rules: Rules, repeats: Repeats, linked: bool, device: torch.device | None, leaves: Leaves
) -> Schema:
    """The schema that a first write of `leaves` fixes."""
    specs = rules.infer(leaves)
    repeats.check_first(specs)
    return schema_for(rules, repeats.stored(matched(specs) if linked else specs), device)


def not_on_a_device(device: torch.device) -> ArgumentError:
    return ArgumentError(
        f"LZ4 runs on the CPU, so a storage on {device} can't hold compressed entries.\nKeep the "
        f'storage on the CPU and pass ReplayBuffer(device="{device}"), or leave compress= out.'
    )


def _blank(column: Column, part: Part, count: int) -> None:
    """Write blank rows to the first `count` slots of a new column."""
    for run in runs_of(count, blank_rows(part, 1)):
        column.write(run.start or 0, column.stage(blank_rows(part, len(range(count)[run]))))
