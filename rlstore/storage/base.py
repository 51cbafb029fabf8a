"""The storage behind the three presets."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rlstore.arguments import whole
from rlstore.atomic import publish
from rlstore.columns.column import Column
from rlstore.columns.memory import Memory
from rlstore.columns.pool import Pool
from rlstore.columns.ring import BASE, FIRST, LOADS, STATE_SIZE, STREAM, Ring
from rlstore.columns.table import Table
from rlstore.devices import CPU
from rlstore.disk.manifest import distrusted
from rlstore.disk.streams import Source, Stream
from rlstore.errors import ArgumentError, StateError
from rlstore.kernels import fused
from rlstore.schema.gate import Leaves, Rules, Schema, restore_specs
from rlstore.schema.parts import Part, Payload, Rows, all_on_host
from rlstore.storage import journal
from rlstore.storage.contents import Contents, Write, bytes_needed, check_sizes
from rlstore.storage.repeats import Repeats, matched

MAX_SIZE = 2**40
_HASHED_VALUES = 1 << 16


class Storage:
    """A ring of `max_size` slots over some memory. It takes no lock: its buffer does."""

    name: str  # of the preset, as checkpoints record it

    def __init__(self, max_size: int, rules: Rules, repeats: Repeats) -> None:
        self._max_size = whole("max_size", max_size, 1, MAX_SIZE)
        self.ring = Ring(self._max_size)
        self.memory = Memory()
        self.contents: Contents | None = None
        self.linked = bool(repeats)
        # A saved storage's take the place of the first two, once it is loaded.
        self._rules, self._repeats = self._declared = rules, repeats
        self._loads = 0  # `LOADS`, when `contents` was made
        self._owner: weakref.ref[Any] | None = None

    @property
    def max_size(self) -> int:
        """The number of items that fit."""
        return self._max_size

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self.memory.device or CPU

    @property
    def links(self) -> np.ndarray:
        """The column of links, of a linked storage that has been written to."""
        assert self.contents and self.contents.linker
        return self.contents.linker.table()

    def __len__(self) -> int:
        return len(self.ring)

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
        if shared:
            self.memory = self.memory.shared()
            self._keep_ring()
        self.linked |= linked
        self._owner = weakref.ref(owner)

    def schema_for(self, leaves: Leaves) -> Schema:
        """The schema, or before the first write the one that `leaves` would fix."""
        if self.contents is not None:
            return self.contents.schema
        specs = self._rules.infer(leaves)
        return Schema(matched(specs) if self.linked else specs, self.memory.device)

    def write(
        self, schema: Schema, payload: Payload, streams: np.ndarray, order: np.ndarray | None = None
    ) -> int:
        """Write an item for each of `streams`, and return the slot of the first one kept."""
        if self.contents is not None:
            return publish(self.contents.write, self.contents.prepare(payload, streams, order))
        self._before_change()

        def prepare() -> tuple[Contents, Write]:
            contents = self._contents(schema, self.ring, self._repeats, self.linked, new=True)
            self.memory.document = {"storage": self._describe(schema)}
            return contents, contents.prepare(payload, streams, order)

        def adopt(prepared: tuple[Contents, Write]) -> None:
            self.contents = prepared[0]
            self.contents.write(prepared[1])

        return self.memory.change(prepare, adopt)[1].number % self.max_size

    def _before_change(self) -> None:
        """Call this before the first write, or a load."""
        self.memory.renew()
        if self.contents is None:
            self.refresh()

    def _make_column(self, memory: Memory, name: str, capacity: int, part: Part) -> Column:
        return (Pool if part.rank else Table)(memory, name, capacity, part)

    def _check_room(self, nbytes: int) -> None:
        self.memory.check_room(nbytes)

    def _contents(
        self, schema: Schema, ring: Ring, repeats: Repeats, linked: bool, new: bool
    ) -> Contents:
        groups = repeats.groups(schema.specs)
        if new:
            self._check_room(bytes_needed(schema, groups, self.max_size))
        return Contents(self.memory, ring, schema, self._make_column, groups, linked)

    def _keep_ring(self) -> None:
        """Move the ring's counters into memory that others can see."""
        if "ring" not in self.memory.blocks and (self.contents or self.memory.document is None):
            self.memory.create_copy("ring", np.array(self.ring.state))
        self.ring.bind(self.memory.block("ring", (STATE_SIZE,), torch.int64))

    def refresh(self) -> None:
        """Take over what another process has left in durable memory."""
        if not self.memory.durable:
            return
        self.memory.refresh()
        state = self.memory.blocks.get("ring")
        if self.contents and self.ring.state.obj is state and self.ring.state[LOADS] == self._loads:
            for column in self.contents.columns:
                column.rebind()
            return
        self._loads = -1  # if what follows is cut short, the next call starts it again
        self._keep_ring()
        self.contents = None
        if self.memory.document is not None:
            self.contents = self._opened(self.memory.document["storage"], self.ring, None)
            self.adopt(self.memory.document["storage"])
        self._loads = self.ring.state[LOADS]

    def recover(self) -> None:
        """`refresh`, after a writer may have died at any point."""
        self.refresh()
        _check_ring(self.ring, self.contents)
        if self.contents is not None:
            self.contents.recover(self.memory.blocks.get(journal.NAME))

    def describe(self) -> dict[str, Any]:
        return self._describe(self.contents.schema if self.contents else None)

    def _describe(self, schema: Schema | None) -> dict[str, Any]:
        return {
            "type": self.name,
            "max_size": self.max_size,
            "device": str(self.device),
            **self._rules.describe(),
            **self._repeats.describe(),
            "linked": self.linked,
            "entries": schema and schema.describe(),
        }

    def _opened(
        self, described: Mapping[str, Any], ring: Ring, source: Source | None
    ) -> Contents | None:
        """The columns that `memory` has, or new ones that `source` can be read into."""
        if described["entries"] is None:
            return None
        with distrusted():
            schema = Schema(restore_specs(described["entries"]), self.memory.device)
            repeats = Repeats.restore(described)
            if source is not None:
                check_sizes(schema, repeats.groups(schema.specs), source)
        return self._contents(schema, ring, repeats, described["linked"], source is not None)

    def adopt(self, described: Mapping[str, Any]) -> None:
        """Take over the arguments of a saved storage."""
        self._rules, self._repeats = Rules.restore(described), Repeats.restore(described)
        self.linked = bool(described["linked"])

    def check_saved(self, described: Mapping[str, Any]) -> None:
        """Refuse saved items that contradict this storage's arguments."""
        if described["max_size"] != self.max_size:
            raise ArgumentError(
                f"The saved storage has max_size={described['max_size']!r}, but this one has "
                f"{self.max_size}. Give it the same max_size."
            )
        saved, (rules, repeats) = Repeats.restore(described), self._declared
        if repeats and repeats.describe() != saved.describe():
            raise ArgumentError(
                f"The saved storage has {saved.describe()}. Leave dedupe= and frame_stack= out, or "
                "give the ones that it was written with."
            )
        if described["entries"] is not None:
            rules.check(restore_specs(described["entries"]))

    def export(self) -> dict[str, Stream]:
        """The arrays that a checkpoint holds."""
        board = self.contents and self.contents.board
        arrays = board.export() if board else {}  # which brings the ring's counts up to date
        state = np.array(self.ring.state)
        state[LOADS] = 0
        arrays["ring"] = Stream.of(state)
        if self.contents is not None:
            for column in self.contents.columns:
                arrays |= column.export(self.ring)
            if self.contents.linker:
                arrays["tails"] = Stream.of(self.contents.linker.tails())
        return arrays

    def restore(self, source: Source, ring: Ring, check: Callable[[Contents], None]) -> None:
        """Replace everything with a copy of `source`, or else change nothing."""
        described, memory = source.content["storage"], self.memory
        self._before_change()
        memory.claim(source.nbytes)
        loads = self.ring.state[LOADS] + 1

        def prepare() -> Contents | None:
            memory.blocks, ring.state[LOADS] = {}, loads
            ring.bind(memory.create_copy("ring", np.array(ring.state)))
            contents = self._opened(described, ring, source)
            _check_ring(ring, contents)
            if contents is not None:
                check(contents)
                _fill(contents, source)
                Rules.restore(described)
            here = {"type": self.name, "device": str(self.device)}
            memory.document = {"storage": {**described, **here}} if contents else None
            return contents

        def adopt(contents: Contents | None) -> None:
            self.contents, self._loads = contents, loads
            self.ring.bind(memory.blocks["ring"])
            if contents is not None:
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
        return sum(c.nbytes for c in self.contents.columns) + (linker.nbytes if linker else 0)

    def release(self) -> None:
        """Give up the memory. A `scratch_dir` keeps its items, and can be resumed."""
        self.contents = None
        self.ring.bind(np.zeros(STATE_SIZE, np.int64))
        self.memory.close()

    def __getstate__(self) -> dict[str, Any]:
        if not self.memory.is_shared:
            raise StateError("A storage can't be copied alone. Pickle or save its buffer.")
        return {**vars(self), "ring": None, "contents": None, "_owner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.ring = Ring(self.max_size)


def saved_ring(source: Source, capacity: int) -> Ring:
    ring = Ring(capacity)
    ring.bind(source.read("ring", (STATE_SIZE,), np.int64))
    _check_ring(ring, True)
    return ring


def _check_ring(ring: Ring, contents: object) -> None:
    ring.repair()
    most = ring.capacity if contents else 0
    if not (0 <= ring.state[BASE] <= ring.state[FIRST] < 2**62 and len(ring) <= most):
        raise ValueError("the counters in the array 'ring' are impossible")


def _fill(contents: Contents, source: Source) -> None:
    for column in contents.columns:
        column.restore(source, contents.ring)
    names = source.names()
    contents.recover(
        source.read(journal.NAME, (None,), np.uint8) if journal.NAME in names else None
    )
    if contents.board:
        contents.board.restore(source)
    if contents.linker:
        tails = source.read("tails", (None, 2), np.int64) if "tails" in names else None
        if (
            tails is not None
            and not ((tails[:, 1] >= 0) & (tails[:, 1] < contents.ring.next)).all()
        ):
            raise ValueError("the array 'tails' names a step that was never written")
        contents.linker.resume(tails)
