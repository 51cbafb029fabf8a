"""What runs in the actor of a shard: an ordinary buffer, driven below its public methods."""

import json
import os
import secrets

import numpy as np

from rlstore.buffer import addressed, inputs, saving
from rlstore.buffer.core import Core, Drawn, Keys, Want
from rlstore.buffer.guard import CLOSED
from rlstore.buffer.pacing import lack_of_room
from rlstore.buffer.replay import ReplayBuffer
from rlstore.disk import checkpoint
from rlstore.disk.manifest import Json
from rlstore.distributed import actors, recipes
from rlstore.distributed.chunks import CHUNK_BYTES, MAX_CHUNKS, cut, joined
from rlstore.distributed.ledger import Ledger
from rlstore.distributed.messages import Piece, Status, agree, schema_of, text_of
from rlstore.distributed.offers import Offers, Stock
from rlstore.errors import DiskError, Error, StateError
from rlstore.samplers.base import Draw, NoBatch
from rlstore.samplers.groups import GroupSampler
from rlstore.schema.gate import Schema
from rlstore.schema.growing import GrowingSchema
from rlstore.schema.keys import Key
from rlstore.schema.parts import Payload, blank_rows, select
from rlstore.schema.rules import Rules
from rlstore.slots.base import NEXT, NO_SLOTS
from rlstore.storage.among import Among, require

_STATE = np.random.PCG64(0).state  # setting a state costs a tenth of seeding


class Shard:
    """The actor that holds one part of a `RayReplayBuffer`. Ray runs one call at a time in it."""

    def __init__(self, make_buffer: bytes, number: int, owner: int) -> None:
        self._recipe = make_buffer, number, owner
        self._buffer: ReplayBuffer | None = None
        self._entries: tuple[Schema, str] | None = None
        self._mass: float | None = None  # for this call's status, if not that of all the items
        # Writes are put together here. New memory for each would cost more in page faults.
        self._room = np.empty((MAX_CHUNKS + 1) * CHUNK_BYTES, np.uint8).data
        self._era = -1  # counts `empty` and `load`. The first caller tells a shard where it stands

    def call(
        self, peak: tuple[int, float], method: str, *arguments: object
    ) -> tuple[tuple[object, ...], object]:
        """The status after `method`, and its result or the error that refused it.

        `peak` is the largest mass that the caller has heard of from any shard, after its era.
        """
        core = self._open() if self._buffer is None else self._buffer._core
        if self._buffer is not None and self._buffer._guard.closed:
            raise StateError(CLOSED)
        if self._era < 0:
            self._era = peak[0]
        if (sampler := core.prioritized) and peak[0] == self._era:
            sampler.peak = peak[1]
        self._mass = None
        try:
            result = getattr(self, method)(core, *arguments)
        except Error as error:
            result = error
        return tuple(self._status(core)), result

    def call_in_chunks(
        self, chunks: int, peak: tuple[int, float], method: str, *arguments: object
    ) -> list[bytes]:
        """The answer of `call`, pickled and cut up. See `Fleet.send`."""
        return cut(self.call(peak, method, *arguments), chunks)

    def _open(self) -> Core:
        """Make the buffer. In `__init__`, an error would come back as the death of the actor."""
        recipe, number, owner = self._recipe
        restarted = actors.was_restarted()
        buffer = recipes.made(recipe, number, restarted)
        core = buffer._core
        self._ledger = Ledger(core.storage, owner)
        if restarted and not self._ledger.resumed and not len(core.slots):
            # On a far lap, no generation from before the loss matches a new item.
            core.slots.state[NEXT] = secrets.randbelow(2**61)
            core.empty()
        self._rules = Rules.restore(core.storage.describe())
        self._offers = self._new_offers(core)
        self._buffer = buffer
        return core

    def _new_offers(self, core: Core) -> Offers | None:
        return Offers(core, core.sampler) if isinstance(core.sampler, GroupSampler) else None

    def _status(self, core: Core) -> Status:
        slots, sampler = core.slots, core.sampler
        sampler.catch_up()
        size = len(slots)
        dense = size if slots.filled == size else 0
        peak = core.prioritized.peak if core.prioritized else 0.0
        (mass, least), contents = sampler.masses(), core.storage.contents
        mass, seen = mass if self._mass is None else self._mass, contents and contents.schema.seen
        history = self._ledger.history
        return Status(history, size, dense, mass, least, (self._era, peak), seen or 0)

    def status(self, core: Core) -> None:
        """Do nothing: the shard's status comes with every answer."""

    def describe(self, core: Core) -> Json:
        return {
            "storage": core.storage.describe(),
            "sampler": {"type": core.sampler.name, "arguments": core.sampler.arguments()},
            "options": core.options.describe(),
        }

    def sampler(self, core: Core) -> bytes:
        return actors.pickled(core.sampler.recipe(), "The sampler")

    def hindsight(self, core: Core) -> bytes:
        return actors.pickled(core.options.hindsight, "The Hindsight")

    def nbytes(self, core: Core) -> int:
        return core.nbytes()

    # Writing.

    def entries(self, core: Core, proposed: str | None = None) -> str | None:
        """The shard's keys, shapes and dtypes as JSON, or None before its first write.

        Entries of `proposed` that the shard hasn't fixed yet are fixed first.
        """
        if (contents := core.storage.contents) is None:
            if proposed is None:
                return None
            schema = schema_of(proposed, self._rules)
            nothing = [blank_rows(part, 0) for part in schema.parts]
            core.write(core.intake.checked(schema, nothing, NO_SLOTS))
            return self.entries(core)
        if self._entries is None or self._entries[0] is not contents.schema:
            self._entries = contents.schema, text_of(contents.schema)
        schema, own = self._entries
        if proposed in (None, own) or not agree(json.loads(own), json.loads(proposed), schema.late):
            return own
        core.storage.grow(schema.joined(schema_of(proposed, self._rules).specs))
        return self.entries(core)

    def _fitting(self, core: Core, entries: str) -> tuple[Schema, Schema]:
        """This shard's schema and the caller's, which may only lack some of its late keys."""
        own = self.entries(core, entries)
        assert own and self._entries
        if own == entries:
            return self._entries[0], self._entries[0]
        if not agree(json.loads(own), json.loads(entries), self._rules.late):
            raise StateError(
                "This shard's keys, shapes and dtypes aren't those of the others. Nothing was "
                "written.\nMake a new buffer, and load a checkpoint into it."
            )
        return self._entries[0], schema_of(entries, self._rules)

    def room(self, core: Core, count: int) -> str | None:
        """Why this shard's part of a write of groups must wait, if it must."""
        return lack_of_room(core, count, batch=1)

    def write(
        self,
        core: Core,
        writer: int,
        serial: int,
        entries: str,
        generations: bool,
        stamps: np.ndarray | None,
        payload: Payload,
        packed_streams: bytes,
    ) -> list[bytes] | str:
        """Write items that the caller has checked. Return their slots, and if asked `generations`.

        If they must wait for room, return why. Groups in several shards come with `stamps`.
        Integers travel as the bytes of their int64, which pickle far faster than an array.
        """
        streams = np.frombuffer(packed_streams, np.int64)
        if (end := self._ledger.end_of(writer, serial)) is not None:
            return _receipt(core, core.slots.find(np.arange(end - len(streams), end)), generations)
        schema, theirs = self._fitting(core, entries)
        if reason := lack_of_room(core, len(streams), None if stamps is None else 1):
            return reason
        if theirs is not schema and isinstance(schema, GrowingSchema):
            payload = schema.widened(theirs, payload)
        self._ledger.enter(writer, serial, len(streams))
        try:
            slots = core.write(core.intake.checked(schema, payload, streams))
        except BaseException:
            self._ledger.drop_unfinished()
            raise
        if self._offers and stamps is not None:
            self._offers.stamps[slots[slots >= 0]] = stamps[slots >= 0]
        return _receipt(core, slots, generations)

    def write_chunks(self, core: Core, *chunks: bytes) -> list[bytes] | str:
        return self.write(core, *joined(chunks, self._room))

    def update_priority(
        self, core: Core, slots: np.ndarray, priorities: np.ndarray, generations: np.ndarray | None
    ) -> None:
        """Set checked priorities. An item that has gone since the check is skipped."""
        if generations is None and len(core.slots) < core.slots.capacity:
            slots = np.where(core.slots.holds(slots), slots, -1)
        core.update_priority(slots, priorities, generations)

    def update(
        self,
        core: Core,
        slots: np.ndarray,
        generations: np.ndarray | None,
        entries: str | None,
        keys: tuple[Key, ...],
        payload: Payload,
    ) -> np.ndarray:
        """Change the items that are still there. `entries` are given if some keys are late."""
        present = core.generations.present(slots, _or_current(core, slots, generations))
        if len(kept := present.nonzero()[0]) < len(slots):
            payload = [select(part, kept) for part in payload]
        if contents := core.storage.contents:
            schema = self._fitting(core, entries)[0] if entries else contents.schema
            addressed.store(core, slots[kept], schema, keys, payload)
        return present

    def remove(self, core: Core, slots: np.ndarray, generations: np.ndarray | None) -> np.ndarray:
        return addressed.remove(core, slots, _or_current(core, slots, generations))

    def empty(self, core: Core) -> None:
        core.empty()
        self._era += 1

    # Reading.

    def draw(
        self, core: Core, count: int, keys: Keys, generations: bool, seed: int
    ) -> Piece | None:
        """Independent draws. With the same seed, a larger count only adds to them."""
        ready = core.ready(count, keys)
        if (among := core.sampler.among) and len(core.slots):
            slots, sampler = among.by_slot(), core.prioritized
            self._mass = float(sampler.tree.leaves[slots].sum() if sampler else len(slots))
        if not (ready and count):
            return None
        _seed(core, seed)
        return self.take(core, Want(count, keys, generations))

    def take(self, core: Core, want: Want) -> Piece | None:
        """A batch that the caller gets whole, so its uses are counted."""
        if core.options.max_uses:
            core.sampler.check(core.slots.capacity, want.size, True)
        drawn = core.draw(want, None)
        core.wanted[0] = want.size * isinstance(drawn, NoBatch)
        return None if isinstance(drawn, NoBatch) else _piece(core, drawn)

    def shortage(self, core: Core, count: int, keys: Keys) -> str | None:
        return core.shortage(count, keys)

    def stock(self, core: Core, reader: int, keys: Keys) -> Stock:
        assert self._offers
        return self._offers.stock(reader, keys)

    def offer(self, core: Core, reader: int, want: Want, seed: int) -> tuple[int, np.ndarray]:
        assert self._offers
        _seed(core, seed)
        return self._offers.make(reader, want)

    def hand_over(self, core: Core, reader: int, count: int, served: bool) -> Piece | None:
        assert self._offers
        drawn = self._offers.take(reader, count, served)
        return drawn and _piece(core, drawn)

    def by_age(self, core: Core, has: int, lacks: int) -> np.ndarray:
        """The slots and the numbers of the items with and without some late keys, oldest first."""
        return np.stack([slots := addressed.by_keys(core, has, lacks), core.slots.numbers(slots)])

    def holds(self, core: Core, slots: np.ndarray) -> np.ndarray:
        return core.slots.holds(slots)

    def has(self, core: Core, slots: np.ndarray, numbers: np.ndarray, keys: Keys) -> np.ndarray:
        """Whether each of these items is still stored, and has `keys`."""
        stored = core.slots.has(slots, numbers) & (core.slots.numbers(slots) == numbers)
        contents, bits = core.storage.contents, core.storage.late.needed(keys)
        return stored & Among(contents, bits).has(slots) if contents and bits else stored

    def fetch(
        self, core: Core, want: Want, slots: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, Piece | None]:
        """Which of these items are still stored, and if all are, a sample of them."""
        stored, contents = self.has(core, slots, numbers, want.keys), core.storage.contents
        if not (stored.all() and contents):
            return stored, None
        core.ready(1)  # links that have failed are an error
        chosen = None if want.keys is None else contents.schema.only(want.keys)
        draw = Draw(slots := slots.copy(), slots.shape, {"index": slots})
        return stored, _piece(core, core.fetch(contents, draw, want, chosen))

    def read(self, core: Core, slots: np.ndarray, keys: Keys, offset: int) -> Piece:
        """The items in `slots`, which the caller knows as `offset` more."""
        if contents := core.storage.contents:
            require(contents, inputs.slots_at(slots, core.slots), keys, offset)
        if keys is None:
            return Piece(addressed.read(core, slots).payload, {"index": slots})
        drawn = addressed.get(core, keys, slots)
        return Piece(drawn.payload, drawn.draw.info)

    # Saving.

    def save(self, core: Core, path: str, beta: float | None) -> None:
        if not os.path.isdir(os.path.dirname(path)):
            raise _unseen(os.path.dirname(path))
        if core.prioritized and beta is not None:
            core.prioritized.beta = beta
        ReplayBuffer.save(self._buffer, path)  # type: ignore[arg-type]

    def verify(self, core: Core, path: str) -> Json:
        """Refuse a checkpoint that is damaged or doesn't fit. Otherwise return its content."""
        if not os.path.isdir(path):
            raise _unseen(path)

        def check(source: checkpoint.Checkpoint) -> Json:
            content = saving.content_of(source)
            core.storage.check_saved(content["storage"])
            saving.check_sampler(content, core.sampler)
            for name in source.names():
                source.verify(name)
            return content

        return checkpoint.read(path, check)

    def load(self, core: Core, path: str) -> None:
        ReplayBuffer.loads(self._buffer, path)  # type: ignore[arg-type]
        self._offers, self._era = self._new_offers(core), self._era + 1
        self._ledger.follow_restore()

    def close(self) -> None:
        """Unlock the folder, so that it can be resumed as soon as the caller goes on."""
        if self._buffer is not None:
            self._buffer.close()


def _unseen(path: str) -> DiskError:
    return DiskError(
        f"A shard's machine doesn't have {path}. Each shard reads and writes its own part of a "
        "checkpoint: use a file system that all nodes share, at the same path."
    )


def _seed(core: Core, seed: int) -> None:
    core.random.host.bit_generator.state = {**_STATE, "state": {"state": seed, "inc": 1}}


def _receipt(core: Core, slots: np.ndarray, generations: bool) -> list[bytes]:
    """The answer to a write: the bytes of its slots and, if asked for, of their generations."""
    found = [slots, core.generations.of(slots)] if generations else [slots]
    return [each.astype(np.int64, copy=False).tobytes() for each in found]


def _or_current(core: Core, slots: np.ndarray, generations: np.ndarray | None) -> np.ndarray:
    """`generations`, or else those of the items that are in `slots` now."""
    return core.generations.of(slots) if generations is None else generations


def _piece(core: Core, drawn: Drawn) -> Piece:
    """What travels of a batch. Its uses are counted here."""
    draw, lengths = drawn.draw, None
    info = dict(draw.info)
    if (ndim := len(draw.shape)) > 1:
        info = {name: a.reshape(len(draw.slots), *a.shape[ndim:]) for name, a in info.items()}
    if core.sampler.window or core.sampler.group_size:
        lengths = np.full(draw.shape[0], draw.shape[1])
    elif core.sampler.linked:
        lengths = np.bincount(info["episode"])
    if core.prioritized:
        starts = draw.info["index"].reshape(draw.shape[0], -1)
        masses = core.prioritized.tree.leaves[starts[:, core.sampler.burn_in]]
        info["priority_weight"] = masses.repeat(starts.shape[1])
    if drawn.bill:
        core.charge(drawn.bill)
    generations = None if drawn.generations is None else drawn.generations.ravel()
    return Piece(drawn.payload, info, lengths, drawn.extras, generations)
