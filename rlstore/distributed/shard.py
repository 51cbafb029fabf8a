"""What runs in the actor of a shard: an ordinary buffer, driven below its public methods."""

import inspect
import os
import secrets
import time
from typing import Any

import numpy as np
import torch

from rlstore.buffer import saving
from rlstore.buffer.core import Core, Drawn
from rlstore.buffer.nstep import Sums
from rlstore.buffer.replay import ReplayBuffer
from rlstore.columns.memory import Memory
from rlstore.columns.ring import NEXT
from rlstore.disk import checkpoint
from rlstore.distributed import actors
from rlstore.distributed.chunks import CHUNK_BYTES, MAX_CHUNKS, cut, joined
from rlstore.distributed.ledger import Ledger
from rlstore.distributed.messages import Piece, Status, entries_of, schema_of
from rlstore.errors import ArgumentError, DiskError, Error, StateError
from rlstore.kernels import fused
from rlstore.schema.arrays import numpy_dtype, to_numpy
from rlstore.schema.parts import Part, Payload, Rows

_CALLERS = ("device", "pin_memory", "prefetch")
_LOCAL = ("shared", "samples_per_insert")
_STATE = np.random.PCG64(0).state  # setting a state costs a tenth of seeding
_PATIENCE = 10.0  # seconds for which a killed process may still hold the lock of its folder


class Shard:
    """Ray runs one call at a time, so nothing here locks."""

    def __init__(self, make_buffer: bytes, number: int, owner: int) -> None:
        self._recipe = make_buffer, number, owner
        self._buffer: ReplayBuffer | None = None
        self._entries: str | None = None
        # Writes are put together here. New memory for each would cost more in page faults.
        self._room = np.empty((MAX_CHUNKS + 1) * CHUNK_BYTES, np.uint8).data
        self._era: Any = None  # counts `empty` and `load`; a restarted shard is told by its caller

    def call(
        self, peak: tuple[int, float], method: str, *arguments: Any
    ) -> tuple[tuple[Any, ...], Any]:
        """The status after `method`, and its result or the error that refused it.

        `peak` is the largest mass that the caller has heard of from any shard, after its era.
        """
        core = self._open() if self._buffer is None else self._buffer._core
        if self._era is None:
            self._era = peak[0]
        if (sampler := core.prioritized) and peak[0] == self._era:
            sampler._peak[0] = max(sampler._peak[0], peak[1])
        try:
            result = getattr(self, method)(core, *arguments)
        except Error as error:
            result = error
        return tuple(self._status(core)), result

    def call_in_chunks(self, chunks: int, *arguments: Any) -> list[bytes]:
        """The answer of `call`, pickled and cut up. See `Fleet.send`."""
        return cut(self.call(*arguments), chunks)

    def _open(self) -> Core:
        """This isn't in `__init__`, from which an error would come back as the actor's death."""
        recipe, number, owner = self._recipe
        make, restarted = actors.unpickled(recipe), actors.was_restarted()
        deadline = time.monotonic() + _PATIENCE * restarted
        while True:
            try:
                buffer = make(number) if _takes_number(make) else make()
                break
            except DiskError as error:
                if time.monotonic() >= deadline:
                    error.add_note(
                        f"This is shard {number}. Each needs a scratch_dir of its own: have "
                        "make_buffer take the shard's number."
                    )
                    raise
                time.sleep(0.2)
        _check(buffer)
        core = buffer._core
        self._ledger = Ledger(core.storage.memory, core.ring, owner)
        if restarted and not self._ledger.resumed and not len(core.ring):
            # On a far lap, no generation from before the loss matches a new item.
            core.ring.state[NEXT] = secrets.randbelow(2**61)
            core.empty()
        self._buffer = buffer
        return core

    def _status(self, core: Core) -> Status:
        ring, sampler = core.ring, core.sampler
        sampler.catch_up()
        mass, least, peak = float(len(ring)), 1.0, 0.0
        if tree := getattr(sampler, "tree", None):
            mass, least = tree.total, tree.least
        if core.prioritized:
            peak = float(core.prioritized._peak[0])
        return Status(self._ledger.history, ring.first, ring.next, mass, least, (self._era, peak))

    def status(self, core: Core) -> None:
        """Every answer has it."""

    def describe(self, core: Core) -> dict[str, Any]:
        return {
            "storage": core.storage.describe(),
            "sampler": {"type": core.sampler.name, "arguments": core.sampler.arguments()},
            "options": core.options.describe(),
        }

    def nbytes(self, core: Core) -> int:
        return core.nbytes()

    # Writing.

    def entries(self, core: Core, proposed: str | None = None) -> str | None:
        """The keys, shapes and dtypes. If none are fixed yet, `proposed` are, by an empty write."""
        if core.storage.contents is None and proposed is not None:
            schema = schema_of(proposed)
            core.storage.write(schema, list(map(no_rows, schema.parts)), np.zeros(0, np.int64))
        if self._entries is None and core.storage.contents is not None:
            self._entries = entries_of(core.storage.contents.schema)
        return self._entries

    def write(
        self,
        core: Core,
        writer: int,
        serial: int,
        entries: str,
        payload: Payload,
        streams: np.ndarray,
    ) -> int:
        """Write items that the caller has checked, and return one more than the last's number."""
        if (end := self._ledger.end_of(writer, serial)) is not None:
            return end
        if self.entries(core, entries) != entries:
            raise StateError(
                "This shard's keys, shapes and dtypes aren't those of the others. Nothing was "
                "written.\nMake a new buffer, and load a checkpoint into it."
            )
        contents: Any = core.storage.contents
        end = self._ledger.enter(writer, serial, len(streams))
        try:
            core._write(contents.schema, payload, streams)
        except BaseException:
            self._ledger.drop_unfinished()
            raise
        return end

    def write_chunks(self, core: Core, *chunks: bytes) -> int:
        return self.write(core, *joined(chunks, self._room))

    def update(
        self, core: Core, slots: np.ndarray, priorities: np.ndarray, generations: np.ndarray | None
    ) -> None:
        """Set checked priorities. An item that has gone since the check is skipped."""
        sampler: Any = core.prioritized
        generations = sampler.generations.of(slots) if generations is None else generations
        core.update(slots, priorities, generations)

    def empty(self, core: Core) -> None:
        core.empty()
        self._era += 1

    # Reading.

    def draw(self, core: Core, count: int, seed: int) -> Piece | None:
        """Independent draws. With the same seed, a larger count only adds to them."""
        if not core.ready(count) or not count:
            return None
        core.random.host.bit_generator.state = {**_STATE, "state": {"state": seed, "inc": 1}}
        drawn: Any = core.draw(count, None)
        return _piece(core, drawn)

    def shortage(self, core: Core, count: int) -> str | None:
        return None if core.ready(count) else core.shortage(count)

    def fetch(self, core: Core, numbers: np.ndarray) -> tuple[np.ndarray, Piece | None]:
        """Which of the items with these numbers are still stored, and a sample of those."""
        ring, contents = core.ring, core.storage.contents
        stored = (numbers >= ring.first) & (numbers < ring.next)
        if not (stored.any() and contents and core.ready(0)):
            return np.zeros(len(numbers), bool), None
        slots = numbers[stored] % ring.capacity
        if not core.nstep:
            return stored, Piece(contents.read(slots), {"index": slots})
        payload, sums = core.nstep.read(contents, core.chains, slots, None)
        return stored, Piece(payload, {"index": slots}, None, *_sums(sums))

    def read(self, core: Core, slots: np.ndarray) -> Piece:
        return Piece(core.read(slots).payload, {"index": slots})

    # Saving.

    def save(self, core: Core, path: str, beta: float | None) -> None:
        if not os.path.isdir(os.path.dirname(path)):
            raise _unseen(os.path.dirname(path))
        if core.prioritized and beta is not None:
            core.prioritized.beta = beta
        ReplayBuffer.save(self._buffer, path)  # type: ignore[arg-type]

    def verify(self, core: Core, path: str) -> dict[str, Any]:
        """Refuse a checkpoint that is damaged or doesn't fit. Otherwise return its content."""
        if not os.path.isdir(path):
            raise _unseen(path)

        def check(source: checkpoint.Checkpoint) -> dict[str, Any]:
            content = saving._content(source)
            core.storage.check_saved(content["storage"])
            saving._check_sampler(saving._sampler(content), core.sampler)
            for name in source.names():
                source.verify(name)
            return content

        return checkpoint.read(path, check)

    def load(self, core: Core, path: str) -> None:
        ReplayBuffer.loads(self._buffer, path)  # type: ignore[arg-type]
        self._entries, self._era = None, self._era + 1
        self._ledger.follow_restore()

    def close(self) -> None:
        """Unlock the folder, so that it can be resumed as soon as the caller goes on."""
        if self._buffer is not None:
            self._buffer.close()


def _takes_number(make: Any) -> bool:
    """Only a required argument gets it: one with a default is the caller's own."""
    try:
        inspect.signature(make).bind()
    except TypeError:
        return True
    return False


def _check(buffer: object) -> None:
    if not isinstance(buffer, ReplayBuffer):
        raise ArgumentError(
            f"make_buffer must return a ReplayBuffer, but returned a {type(buffer).__name__}."
        )
    options, storage = buffer._options, buffer.storage
    if fused.interpreted() and storage.memory.device is not None and not storage.contents:
        storage.memory = Memory()  # a shard never takes the device path
    given = [name for name in (*_CALLERS, *_LOCAL) if getattr(options, name)]
    given += ["transform"] if buffer._finisher.transform is not None else []
    if given:
        fix = "Leave it out" if given[0] in _LOCAL else "Pass it to RayReplayBuffer instead"
        fault = f"A shard's buffer can't have {given[0]}=. {fix}."
    elif storage.memory.device is not None:
        fault = (
            f"A shard's items travel through host memory, but its storage is on {storage.device}."
            " Keep it on the CPU, and pass RayReplayBuffer(device=...)."
        )
    elif storage.memory.durable and not getattr(storage, "_resume", True):
        fault = "A restarted shard must reopen its scratch_dir. Give its storage resume=True."
    else:
        return
    buffer.close()
    raise ArgumentError(fault)


def _unseen(path: str) -> DiskError:
    return DiskError(
        f"A shard's machine doesn't have {path}. Each shard reads and writes its own part of a "
        "checkpoint: use a file system that all nodes share, at the same path."
    )


def no_rows(part: Part) -> Any:
    values = np.zeros((0, *part.shape), numpy_dtype(part.dtype))
    return Rows(values, np.zeros((0, part.rank), np.int64)) if part.rank else values


def _piece(core: Core, drawn: Drawn) -> Piece:
    draw, lengths = drawn.draw, None
    info = {name: array.ravel() for name, array in draw.info.items()}
    if len(draw.shape) == 2:
        lengths = np.full(draw.shape[0], draw.shape[1])
    elif "episode" in info:
        lengths = np.bincount(info["episode"])
    if core.prioritized:
        starts = draw.info["index"].reshape(draw.shape[0], -1)
        info["priority_weight"] = core.prioritized.tree.leaves[starts[:, 0]].repeat(starts.shape[1])
    return Piece(drawn.payload, info, lengths, *_sums(drawn.sums))


def _sums(sums: Sums | None) -> tuple[np.ndarray | None, np.ndarray | None]:
    if sums is None:
        return None, None
    reward: torch.Tensor | None = sums.reward
    return sums.steps, None if reward is None else to_numpy(reward)
