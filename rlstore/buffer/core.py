"""A storage joined to a sampler. Nothing here locks: the buffer calls it through its guard."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from rlstore.atomic import publish
from rlstore.buffer import inputs
from rlstore.buffer.nstep import STEPS, NStep, Sums
from rlstore.buffer.options import Options
from rlstore.buffer.updates import written_priorities
from rlstore.columns.memory import Memory
from rlstore.columns.ring import LOADS, Ring
from rlstore.errors import ArgumentError, CapacityError, EmptyError, EntryError, StateError
from rlstore.kernels.fused import capturing
from rlstore.samplers.base import Draw, Drawer, Sampler
from rlstore.samplers.chains import Chains
from rlstore.samplers.generations import Generations
from rlstore.samplers.priorities import Prioritized
from rlstore.samplers.random import Random
from rlstore.schema.gate import Leaves, Schema
from rlstore.schema.parts import Payload, as_batch
from rlstore.storage.base import Storage
from rlstore.storage.contents import Contents
from rlstore.transfer import has_kernels

_EMPTY = "The buffer is empty. Write to it first; can_sample() says when a batch can be drawn."


def uncapturable(what: str) -> StateError:
    return StateError(
        f"{what} can't be captured in a CUDA graph: a replay wouldn't do it anew.\nOnly uniform "
        "samples of dense items can be: from a storage on that card which has been written to, "
        "with Triton, and with no prefetch or samples_per_insert. Make this call outside the graph."
    )


class Drawn(NamedTuple):
    """A copy of some items, which is turned into tensors once the lock is released."""

    schema: Schema
    payload: Payload
    draw: Draw
    sums: Sums | None = None


class NoBatch(Enum):
    NOT_YET = "too little is stored"
    END = "the pass is over"


class Core:
    """`memory` has what the sampler knows, apart from the items so that it isn't resumed."""

    def __init__(
        self, storage: Storage, sampler: Sampler, options: Options, seed: int, memory: Memory
    ) -> None:
        self.storage, self.sampler, self.options, self.memory = storage, sampler, options, memory
        self.ring = storage.ring
        device = storage.memory.device  # kernels draw from the host's numbers, torch from its own
        self.random = Random(seed, None if options.shared or has_kernels(device) else device)
        self.linked = sampler.linked or options.n_step > 1
        self.prioritized = sampler if isinstance(sampler, Prioritized) else None
        self.nstep = None if options.gamma is None else NStep(options.n_step, options.gamma)
        self.reserved = (*sampler.adds, STEPS) if self.nstep else sampler.adds
        self._on_card = device is not None
        self.drawer: Drawer = sampler
        self._summer, self._placed = self.nstep, False
        self.chains: Chains | None = None
        self.generations: Generations | None = None

    def bind(self) -> None:
        """Find the sampler's arrays in `memory`, or make them if that is being changed."""
        storage = self.storage
        if self.linked:
            self.chains = Chains(self.ring, self.memory, lambda: storage.links)
        # How often the items were all replaced, and the limiter's samples owed.
        self.epoch = memoryview(self.memory.block("epoch", (1,), torch.int64))
        self.balance: Any = memoryview(self.memory.block("balance", (1,), torch.float64))
        # The `LOADS` that the sampler's arrays belong to, and the largest batch ever waited for.
        self.settled = memoryview(self.memory.block("settled", (1,), torch.int64))
        self.wanted = memoryview(self.memory.block("wanted", (1,), torch.int64))
        self.sampler.bind(self.ring, self.memory, self.chains)
        if self.prioritized:
            read = storage.bytes_at
            generations = Generations(self.ring, self.memory, self.random.seed, read)
            self.generations = self.prioritized.generations = generations
        self._place()

    def _place(self) -> None:
        """Draw and sum on the card if that can be done, starting from what the sampler knows."""
        contents, twins = self.storage.contents, None
        if contents and contents.board:
            from rlstore.buffer.card import placed

            twins = placed(self.sampler, self.nstep, contents)
        drawer, summer = twins or (self.sampler, self.nstep)
        self.drawer, self._summer, self._placed = drawer, summer, contents is not None

    def check_capture(self) -> None:
        """Refuse a sample inside a CUDA graph's capture, unless each replay would draw anew."""
        options, away = self.options, self.options.device not in (None, self.storage.device)
        if not self.drawer.capturable or away or options.prefetch or options.samples_per_insert:
            raise uncapturable("This sample")

    def reseeding(self, seed: int) -> Callable[[], None]:
        """A step that gives this process draws of its own, from `seed`, and ends the pass."""
        random, own = Random(seed, self.random.device), not self.options.shared
        branch = self.generations.branching(seed) if self.generations and own else None

        def step() -> None:
            self.random = random
            self.sampler.end_pass()
            if branch:
                branch()

        return step

    def check_stored(self, contents: Contents) -> None:
        """Refuse items that were written for a buffer with other needs."""
        if self.linked and contents.linker is None:
            raise ArgumentError(
                "These items were written without links, which slices, episodes and n_step need. "
                "To link them, pass what rlstore.load(path) returns to this buffer's extend()."
            )
        for key in contents.schema.fields:
            if key and key[0] in self.reserved:
                raise ArgumentError(
                    f'The stored items have the key "{key[0]}", which this buffer adds to its '
                    "samples. Open them with the sampler that they were written with."
                )
        if self.nstep:
            self.nstep.check(contents.schema)

    # Writing.

    def _refuse_capture(self) -> None:
        if self._on_card and capturing():
            raise uncapturable("A change to a buffer")

    def add(self, item: Any) -> int:
        contents = self.storage.contents
        if contents is not None and not (self._on_card and capturing()):
            schema = contents.schema
            try:
                payload = schema.encode_one(item)
            except EntryError:
                pass  # the long way explains a reserved key, and takes a Workspace
            else:
                if self.prioritized is None or self.options.priority_key not in schema.fields:
                    return contents.put(payload)
                batch = list(map(as_batch, payload, schema.parts))
                return int(self._write(schema, batch, np.zeros(1, np.int64))[0])
        return int(self.extend(inputs.one_item(item))[0])

    def extend(self, items: inputs.Items) -> np.ndarray:
        self._refuse_capture()
        source, streams, order = items
        if not len(streams):
            return streams
        contents = self.storage.contents
        plain = contents and type(source) is inputs.Plain and contents.schema.encode_plain(*source)
        if contents and plain:
            return self._write(contents.schema, plain, streams, order)
        return self._write(*self._encode(items.leaves), streams, order)

    def _encode(self, leaves: Leaves) -> tuple[Schema, Payload]:
        for key in leaves:
            if key and key[0] in self.reserved:
                raise EntryError(
                    f'"{key[0]}" is reserved: this buffer adds it to its samples. Nothing was '
                    f'written.\nRename it, or leave it out with .exclude("{key[0]}").'
                )
        schema = self.storage.schema_for(leaves)
        if self.nstep and self.storage.contents is None:
            self.nstep.check(schema)
        return schema, schema.encode(leaves)

    def _write(
        self, schema: Schema, payload: Payload, streams: np.ndarray, order: np.ndarray | None = None
    ) -> np.ndarray:
        """Write the items of `payload`, in `order` if given, and return the slot of each."""
        sampler, capacity, count = self.prioritized, self.ring.capacity, len(streams)
        key = self.options.priority_key
        priorities = written_priorities(sampler, key, schema, payload) if sampler else None
        number, dropped = self.ring.next, max(count - capacity, 0)
        start = number % capacity - dropped
        slots = np.arange(start, start + count)
        if start + count > capacity:
            slots %= capacity
        if dropped:
            slots[:dropped] = -1
        if order is not None:
            slots[order] = slots.copy()
        try:  # `always`, without the cost of its calls
            self.storage.write(schema, payload, streams, order)
            if sampler or not self._placed:
                self._after_write(number, slots, priorities)
        except BaseException:
            publish(self._after_write, number, slots, priorities)
            raise
        return slots

    def _after_write(self, number: int, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        """Do the rest of a write, if the ring has taken the item `number`."""
        if self.ring.next == number:
            return
        if sampler := self.prioritized:
            if priorities is not None:
                sampler.assign(self.drawer, slots, priorities)
            sampler.generations.settle()  # now rather than in a sample, which mustn't wait
        if not self._placed:
            self._place()

    def assign(self, index: Any, data: Any) -> None:
        self._refuse_capture()
        slots = inputs.slots_at(index, self.ring)
        contents = self.storage.contents
        leaves = inputs.replacements(data, slots.shape, self.reserved)
        if contents is not None and slots.size:
            contents.assign(slots.ravel(), contents.schema.encode(leaves))

    def update(
        self, slots: np.ndarray, priorities: np.ndarray, generations: np.ndarray | None
    ) -> None:
        """Set the priorities of `slots`, all or none. The arguments are flat."""
        self._refuse_capture()
        sampler: Any = self.prioritized
        sampler.assign(self.drawer, sampler.screened(slots, priorities, generations), priorities)

    def empty(self) -> None:
        self._refuse_capture()
        publish(self._empty)

    def _empty(self) -> None:
        self.epoch[0] += 1
        self.balance[0], self.settled[0] = 0.0, -1
        self.ring.clear()
        self.forget()

    def forget(self, adopt: Callable[[], None] | None = None) -> None:
        """The items were all replaced. `adopt` gives the sampler what it knew of the new ones."""
        self.epoch[0] += 1
        if self.chains:
            self.chains.forget()
        (adopt or self.sampler.reset)()
        if self.storage.contents and self.storage.contents.board:
            self.storage.contents.board.reset()
        self._place()
        self.settled[0] = self.ring.state[LOADS]

    # Reading.

    def read(self, index: Any) -> Drawn:
        if capturing():
            raise uncapturable("Indexing a buffer")
        slots = inputs.slots_at(index, self.ring)
        contents = self.storage.contents
        if contents is None:
            raise EmptyError("Nothing was ever written to the buffer, so it has no keys to show.")
        return Drawn(contents.schema, contents.read(slots.ravel()), Draw(slots, slots.shape, {}))

    def by_age(self) -> tuple[Drawn, np.ndarray] | None:
        """Every item, oldest first, and its stream."""
        slots = self.ring.slots()
        return (self.read(slots), self.storage.streams(slots)) if len(slots) else None

    def ready(self, count: int) -> bool:
        """Whether a batch of `count` can be drawn. Links that can't be trusted are an error."""
        if not len(self.ring):
            return False
        self.drawer.catch_up()
        if self.linked:
            contents: Any = self.storage.contents
            if fault := contents.linker.fault():
                raise StateError(fault)
        return self.drawer.ready(count)

    def shortage(self, count: int) -> str:
        """Why the buffer isn't `ready`."""
        self.drawer.catch_up()
        return self.drawer.shortage(count) if len(self.ring) else _EMPTY

    def begin_pass(self, count: int) -> int | NoBatch:
        """Start a pass, and return its number, which is 0 if the sampler makes none."""
        if not self.ready(count):
            return NoBatch.NOT_YET
        self.sampler.begin_pass(self.random)
        return self.sampler.passes

    def draw(self, count: int, within: int | None) -> Drawn | NoBatch:
        """A batch from the pass numbered `within`, or with None from this pass or the next."""
        sampler = self.sampler
        if not self.ready(count):
            return NoBatch.END if within else NoBatch.NOT_YET
        if within is not None and within != sampler.passes:
            return NoBatch.END
        draw = self.drawer.draw(count, self.random)
        if draw is None and within is None:
            sampler.begin_pass(self.random)
            draw = self.drawer.draw(count, self.random)
        if draw is None:
            return NoBatch.END
        contents: Any = self.storage.contents
        try:
            if self._summer:
                payload, sums = self._summer.read(contents, self.chains, draw.slots, draw.padding)
            else:
                payload, sums = contents.read(draw.slots, None, draw.padding), None
        except MemoryError as error:
            raise CapacityError(f"A batch of {count:,} is too large: {error}.") from None
        return Drawn(contents.schema, payload, draw, sums)

    def nbytes(self) -> int:
        own = sum(block.nbytes for block in self.memory.blocks.values())
        return self.storage.nbytes + self.drawer.nbytes + own

    def close(self) -> None:
        self.storage.release()
        self.memory.close()
        # The sampler lets go of its arrays for those of a single slot.
        self.memory, self.ring = Memory(), Ring(1)
        self.memory.change(self.bind)

    def recover(self) -> None:
        """Repair what a process left when it died in the middle of a call."""
        self.storage.recover()
        if self.settled[0] != self.ring.state[LOADS]:
            self.forget()
        self.sampler.recover()
