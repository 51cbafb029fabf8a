"""A storage joined to a sampler. Nothing here locks: the buffer calls it through its guard."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np
import torch

from rlstore.atomic import always, publish
from rlstore.buffer import inputs
from rlstore.buffer.intake import Checked, Intake
from rlstore.disk.streams import Arrays
from rlstore.errors import CapacityError, StateError
from rlstore.kernels.fused import capturing
from rlstore.lazy import Deferred
from rlstore.memory.base import Memory
from rlstore.samplers.base import Binding, Draw, Drawer, NoBatch
from rlstore.samplers.generations import Generations
from rlstore.samplers.random import Random
from rlstore.schema.arrays import Array
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key
from rlstore.schema.parts import Payload, as_batch
from rlstore.slots.base import LOADS, NEXT, NO_SLOTS, Placement, Slots
from rlstore.slots.ring import Ring
from rlstore.storage.base import Storage
from rlstore.storage.contents import Contents
from rlstore.transfer import has_kernels

if TYPE_CHECKING:
    from rlstore.buffer import stages
    from rlstore.samplers import chains
    from rlstore.slots.roster import Roster
    from rlstore.storage import among
else:
    among = Deferred("rlstore.storage.among")
    chains = Deferred("rlstore.samplers.chains")
    stages = Deferred("rlstore.buffer.stages")

T = TypeVar("T")
Keys = tuple[Key, ...] | None
"""The keys that a sample reads. None is all."""

_EMPTY = "The buffer is empty. Write to it first; can_sample() says when a batch can be drawn."
_ONE_STREAM = np.zeros(1, np.int64)


def uncapturable(what: str) -> StateError:
    """The error for a call that is made while a CUDA graph is being captured."""
    return StateError(
        f"{what} can't be captured in a CUDA graph: a replay wouldn't do it anew.\nOnly uniform "
        "samples of dense items can be: from a storage on that card which has been written to, "
        "with Triton, and with no prefetch, samples_per_insert, return_info or items that leave "
        "out of turn. Make this call outside the graph."
    )


class Want(NamedTuple):
    """What a caller asks of one sample."""

    size: int
    keys: Keys = None
    generations: bool = False


class Bill(NamedTuple):
    """The items of a drawn batch, whose uses are counted toward `max_uses` once it is received."""

    slots: np.ndarray
    numbers: np.ndarray
    epoch: int


class Drawn(NamedTuple):
    """A copy of some items, which is turned into tensors once the lock is released."""

    schema: Schema
    payload: Payload
    draw: Draw
    extras: "stages.Extras | None" = None  # what the read stages found; None for items as stored
    generations: Array | None = None
    bill: Bill | None = None
    stored: Schema | None = None  # that of all keys, which the read stages need


class Core:
    """The state of one buffer, and the writes and draws that change it.

    `memory` has what the sampler and the eviction rule know. It is apart from the items, so that a
    live folder doesn't keep it.
    """

    def __init__(self, storage: Storage, intake: Intake, seed: int, memory: Memory) -> None:
        sampler, options = intake.sampler, intake.options
        self.storage, self.sampler, self.options, self.memory = storage, sampler, options, memory
        self.intake, self.rule, self.prioritized = intake, intake.rule, sampler.priorities
        device = storage.memory.device  # kernels draw from the host's numbers, torch from its own
        self.random = Random(seed, None if options.shared or has_kernels(device) else device)
        self._on_card = device is not None
        self.drawer: Drawer = sampler
        self._stages, self._placed = self.intake.stages, False
        self.chains: chains.Chains | None = None

    # The parts.

    def bind(self, slots: Slots | None = None) -> None:
        """Find the arrays of the parts in `memory`, or make them if that is being changed."""
        storage, memory = self.storage, self.memory
        slots = storage.slots if slots is None else slots
        if self.intake.linked and isinstance(slots, Ring):
            self.chains = chains.Chains(slots, memory, lambda: storage.links)
        # How often the items were all replaced, and the limiter's samples owed.
        self.epoch = memory.block("epoch", (1,), torch.int64).data
        self.balance = cast("memoryview[float]", memory.block("balance", (1,), torch.float64).data)
        # The `LOADS` that the sampler's arrays belong to, and the largest batch waited for.
        self.settled = memory.block("settled", (1,), torch.int64).data
        self.wanted = memory.block("wanted", (1,), torch.int64).data
        self.generations = Generations(slots, memory, self.random.seed, storage.bytes_at)
        self.rule.bind(memory, slots.capacity)
        self.sampler.bind(Binding(storage, slots, memory, self.chains, bool(self.options.max_uses)))
        if self.prioritized:
            self.prioritized.generations = self.generations
        self._place()
        self.slots = slots

    def follow(self) -> None:
        """Take up the storage's slots, if a load or another process has replaced them."""
        if self.slots is not self.storage.slots:
            self.bind()

    def _place(self) -> None:
        """Draw and read on the card if that can be done, starting from what the sampler knows."""
        contents, twins = self.storage.contents, None
        if contents and contents.board and contents.slots.in_turn:
            from rlstore.buffer.card import placed

            twins = placed(self.sampler, self.intake.stages, contents)
        drawer, reading = twins or (self.sampler, self.intake.stages)
        self.drawer, self._stages, self._placed = drawer, reading, contents is not None

    def roster(self) -> "Roster":
        """The slots, which become a roster first if they are a ring."""
        storage = self.storage
        if storage.slots.in_turn:
            self.refuse_if_captured("this would change which slots hold items")
            self.drawer.catch_up()
            if self.prioritized and self.drawer is not self.sampler:  # back to the host
                arrays = {name: array.collect() for name, array in self.drawer.export().items()}
                publish(self.sampler.read(Arrays("", {}, arrays), self.slots))
            always(storage.make_roster, self.follow)
        return cast("Roster", storage.slots)

    def reseeding(self, seed: int) -> Callable[[], None]:
        """A step that gives this process draws of its own, from `seed`, and ends the pass."""
        random = Random(seed, self.random.device)
        branch = None if self.options.shared else self.generations.branching(seed)

        def step() -> None:
            self.random = random
            self.sampler.end_pass()
            if branch:
                branch()

        return step

    def size(self) -> int:
        return len(self.slots)

    def nbytes(self) -> int:
        own = sum(block.nbytes for block in self.memory.blocks.values())
        return self.storage.nbytes + self.drawer.nbytes + own

    # CUDA graphs.

    def check_capture(self, generations: bool) -> None:
        """Refuse a sample inside a CUDA graph's capture, unless each replay would draw anew."""
        options, home = self.options, self.storage.device
        away = options.device not in (None, home)
        away |= home.type == "cuda" and home.index != torch.cuda.current_device()
        paced = options.prefetch or options.samples_per_insert
        if not self.drawer.capturable or away or paced or generations:
            raise uncapturable("This sample")

    def refuse_capture(self) -> None:
        """Refuse to change the buffer while a CUDA graph is being captured."""
        if self._on_card and capturing():
            raise uncapturable("A change to a buffer")

    def refuse_if_captured(self, reason: str) -> None:
        """Refuse a change that would break a CUDA graph which has captured a sample."""
        contents = self.storage.contents
        if contents and contents.board and contents.board.captured:
            raise StateError(
                "A CUDA graph has captured a sample of this buffer and would go on reading it, "
                f"but {reason}. Nothing was changed.\nDo this before the capture."
            )

    # Writing.

    def add(self, item: object) -> int:
        """`extend` for one item, whose values often need no conversion."""
        contents = self.storage.contents
        if contents is not None and not (self._on_card and capturing()):
            schema = contents.schema
            if payload := schema.encode_quickly(item, ()):
                plain = self.prioritized is None or self.options.priority_key not in schema.fields
                if plain and contents.takes_one and self.intake.in_turn:
                    return contents.put(payload)
                batch = list(map(as_batch, payload, schema.parts))
                return self.write(self.intake.checked(schema, batch, _ONE_STREAM)).item()
        return self.extend(inputs.one_item(item, self.storage.known())).item()

    def extend(self, items: inputs.Incoming) -> np.ndarray:
        """Write a batch, and return the slot of each item, or -1."""
        if self._on_card:
            self.refuse_capture()
        if not len(items.streams):
            return items.streams
        return self.write(self.take(items))

    def take(self, items: inputs.Incoming) -> Checked:
        """Check and encode a batch for `write`. What is stored doesn't change."""
        storage = self.storage
        schema = contents.schema if (contents := storage.contents) else None
        checked = self.intake.take(items, schema, storage.infer, storage.known)
        if items.rollout:
            self.intake.check_rollout(*items.rollout, storage.max_size)
        return checked

    def write(self, items: Checked) -> np.ndarray:
        """`extend`, for checked items."""
        storage, (schema, payload, streams, order, priorities, scores) = self.storage, items
        if storage.contents is None:
            always(storage.before_change, self.follow)
        if self.intake.in_turn:
            placement = self.slots.place(len(streams))
        else:
            scores = scores if scores is None or order is None else scores[order]
            arguments = storage.contents, len(streams), scores, self.random.name
            placement = self.rule.place(self.roster(), *arguments)
        slots = placement.offered
        if order is not None:
            slots = np.empty_like(order)
            slots[order] = placement.offered
        try:  # `always`, without the cost of its calls
            storage.write(schema, payload, streams, order, placement)
            if self.prioritized or not self._placed:
                self._after_write(placement, slots, priorities)
        except BaseException:
            publish(self._after_write, placement, slots, priorities)
            raise
        self.rule.commit()
        return slots

    def _after_write(
        self, placement: Placement, slots: np.ndarray, priorities: np.ndarray | None
    ) -> None:
        """If a write has been made, set its priorities and choose where batches are drawn."""
        if self.slots.state[NEXT] != placement.stop:
            return
        if sampler := self.prioritized:
            if priorities is not None:
                sampler.assign(self.drawer, slots, priorities)
            self.generations.settle()  # now rather than in a sample, which mustn't wait
        if not self._placed:
            self._place()

    def changing(self, slots: np.ndarray, change: Callable[[], T]) -> T:
        """Call `change`, which alters or frees `slots`, and let the eviction rule follow it."""
        known = self.rule.forget()
        self.sampler.rewritten()
        result = change()
        if known and self.storage.contents:
            self.rule.follow(self.storage.contents, slots)
        return result

    def update_priority(
        self, slots: np.ndarray, priorities: np.ndarray, generations: np.ndarray | None
    ) -> None:
        """Set the priorities of `slots`, all or none. The arguments are flat."""
        self.refuse_capture()
        if sampler := self.prioritized:
            sampler.assign(
                self.drawer, sampler.screened(slots, priorities, generations), priorities
            )

    # Items that leave.

    def remove(self, slots: np.ndarray, used: Callable[[], None] = lambda: None) -> None:
        """Free these distinct slots and their groups', and in the same step call `used`."""
        roster, contents = self.roster(), self.storage.contents
        self.drawer.catch_up()
        slots = self.rule.leaving_with(slots)

        def step() -> None:
            used()
            roster.remove(slots)
            self.sampler.release(slots)
            if contents:
                contents.release(slots)

        self.changing(slots, partial(publish, step))

    def charge(self, bill: Bill) -> bool:
        """Count a use of each item. If one has left since the draw, return False instead."""
        slots, numbers, epoch = bill
        if epoch != self.epoch[0] or not self.slots.has(slots, numbers).all():
            return False
        uses = self.roster().uses
        counts = uses[slots] + 1
        self.remove(slots[counts >= self.options.max_uses], partial(uses.put, slots, counts))
        return True

    def empty(self) -> None:
        self.refuse_capture()
        publish(self._empty)

    def _empty(self) -> None:
        self.epoch[0] += 1
        self.balance[0], self.settled[0] = 0.0, -1
        self.slots.clear()
        self.forget()

    def forget(self, adopt: Callable[[], None] | None = None) -> None:
        """Drop what is known of the items, which have all been replaced.

        `adopt` gives the sampler its saved state for the new ones.
        """
        self.epoch[0] += 1
        self.follow()
        self.rule.forget()
        if self.chains:
            self.chains.forget()
        (adopt or self.sampler.reset)()
        if self.storage.contents and self.storage.contents.board:
            self.storage.contents.board.reset()
        self._place()
        self.settled[0] = self.slots.state[LOADS]

    # Drawing.

    def _shortage(self, count: int, keys: Keys) -> Callable[[], str] | None:
        """Prepare the sampler for a draw that reads `keys`, and return what it lacks for one."""
        if not (len(self.slots) and (contents := self.storage.contents)):
            return lambda: _EMPTY
        self.drawer.catch_up()
        bits = contents.schema.late.all and contents.schema.late.needed(keys)
        self.sampler.among = among.Among(contents, bits) if bits else None
        if self.chains and contents.linker:
            contents.linker.check()
        return self.drawer.shortage(count)

    def shortage(self, count: int, keys: Keys = None) -> str | None:
        """Why no batch of `count` can be drawn, if none can. Failed links are an error."""
        if explain := self._shortage(count, keys):
            return explain()
        if self.sampler.would_draw(count, self.random):
            return None
        return f"The draw of {self.sampler!r} returned None, with {len(self.slots)} items stored."

    def ready(self, count: int, keys: Keys = None) -> bool:
        """Whether a batch of `count` that reads `keys` can be drawn now."""
        return not self._shortage(count, keys) and self.sampler.would_draw(count, self.random)

    def awaits_keys(self, count: int) -> bool:
        """Whether a batch of `count` may become possible by late keys alone, with no new item."""
        contents = self.storage.contents
        if not (contents and (late := contents.schema.late)) or self._shortage(count, ()):
            return False
        return len(among.Among(contents, late.all).by_slot()) < len(self.slots)

    def begin_pass(self, count: int) -> int | NoBatch:
        """Start a pass, and return its number, which is 0 if the sampler makes none."""
        if not self.ready(count):
            return NoBatch.NOT_YET
        self.sampler.begin_pass(self.random)
        return self.sampler.passes

    def draw(self, want: Want, within: int | None, ahead: Sequence[Bill] = ()) -> Drawn | NoBatch:
        """A batch from the pass numbered `within`, or with None from this pass or the next.

        `ahead` are the bills of batches that were drawn before it and haven't been received.
        """
        sampler, contents = self.sampler, self.storage.contents
        chosen = contents.schema.only(want.keys) if contents and want.keys is not None else None
        if self._shortage(want.size, want.keys):
            return NoBatch.END if within else NoBatch.NOT_YET
        if within is not None and within != sampler.passes:
            return NoBatch.END
        draw = self._slots(want.size, ahead)
        if draw is NoBatch.END and within is None:
            sampler.begin_pass(self.random)
            draw = self._slots(want.size, ahead)
        if isinstance(draw, NoBatch):
            return draw
        assert contents is not None
        try:
            return self.fetch(contents, draw, want, chosen)
        except MemoryError as error:
            raise CapacityError(f"A batch of {want.size:,} is too large: {error}.") from None

    def _slots(self, count: int, ahead: Sequence[Bill]) -> Draw | NoBatch:
        if not (limit := self.options.max_uses):
            return self.drawer.draw(count, self.random)
        roster = self.roster()
        held = [bill.slots[roster.has(bill.slots, bill.numbers)] for bill in ahead]
        slots, counts = (
            np.unique(np.concatenate(held), return_counts=True) if held else (NO_SLOTS, 0)
        )
        return self.sampler.draw_distinct(
            count, self.random, slots[roster.uses[slots] + counts >= limit]
        )

    def fetch(
        self,
        contents: Contents,
        draw: Draw,
        want: Want,
        chosen: tuple[Schema, tuple[int, ...]] | None,
    ) -> Drawn:
        """Read the items of `draw` through the read stages: all their parts, or those `chosen`."""
        schema, parts = chosen or (contents.schema, None)
        extras: stages.Extras = {}
        if self._stages:
            request = stages.Request(schema, draw, self.random, draw.slots)
            for stage in self._stages:
                extras |= stage.read(contents, self.chains, request)
            if taken := self.intake.taken:
                parts = contents.schema.only(stages.keys_left(schema, taken))[1]
            payload = contents.read(request.slots, request.next_slots, draw.padding, parts)
        else:
            payload = contents.read(draw.slots, None, draw.padding, parts)
        generations = bill = None
        if want.generations and "index_generation" not in draw.info:
            generations = self.generations.of(draw.info["index"])
        if self.options.max_uses and chosen is None:
            bill = Bill(draw.slots.copy(), self.slots.numbers(draw.slots), self.epoch[0])  # type: ignore[arg-type,union-attr]
        return Drawn(schema, payload, draw, extras, generations, bill, contents.schema)

    # The end.

    def close(self) -> None:
        self.storage.release()
        self.memory.close()
        self.sampler.among = None
        self.memory = Memory()  # the parts let go of their arrays for those of a single slot
        self.memory.change(partial(self.bind, Ring(1)))

    def recover(self) -> None:
        """Repair what a process left when it died in the middle of a call."""
        self.storage.recover()
        self.follow()
        if self.settled[0] != self.slots.state[LOADS]:
            self.forget()
        self.rule.forget()
        self.sampler.recover()
