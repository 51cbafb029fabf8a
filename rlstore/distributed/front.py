"""The caller's half of a buffer: it checks what comes in, and deals it to the shards.

Everything that a value can be refused for is found here, by the local buffer's own code, before
any shard is called. So a refusal is the same error as locally, and leaves every shard unchanged.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from rlstore.buffer.addressed import NEVER_WRITTEN, encoded
from rlstore.buffer.inputs import Incoming, addresses
from rlstore.buffer.intake import Checked, Intake
from rlstore.buffer.options import Options
from rlstore.buffer.updates import read_update
from rlstore.disk.manifest import Json
from rlstore.distributed.chunks import chunks_for, cut
from rlstore.distributed.fleet import Fleet
from rlstore.distributed.ledger import new_id
from rlstore.distributed.messages import nbytes_of, schema_of, text_of
from rlstore.distributed.recipes import needs_one_shard
from rlstore.errors import (
    ArgumentError,
    EmptyError,
    Error,
    RangeError,
    StateError,
    UnsupportedError,
    WaitError,
)
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.groups import too_few_groups
from rlstore.samplers.random import Random
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key
from rlstore.schema.parts import Payload, select
from rlstore.schema.rules import Rules
from rlstore.schema.tree import Known
from rlstore.storage.base import infer_schema
from rlstore.storage.repeats import Repeats

_NAP = 0.005


class _Outvoted(Exception):
    """Another writer's first write, or its first value of a late key, came first."""


class Front:
    """One process's side of a `RayReplayBuffer`: it checks items, and deals them to the shards.

    Slot s of shard i has the index `offsets[i] + s`. `described` is what a shard says of itself.
    """

    def __init__(
        self,
        fleet: Fleet,
        described: Json,
        sizes: list[int],
        options: Options,
        sampler: BaseSampler,
        seed: int,
    ) -> None:
        self.fleet, self.described, self.sizes = fleet, described, np.array(sizes)
        self.options, self.sampler, self.prioritized = options, sampler, sampler.priorities
        if self.prioritized:
            self.prioritized.on_alpha = _refuse_alpha
        self.intake, self.random = Intake(options, sampler), Random(seed, None)
        self.single = needs_one_shard(described, len(fleet))
        self.linked = bool(described["storage"]["linked"])
        self.rules = Rules.restore(described["storage"])
        repeats = Repeats.restore(described["storage"])
        self._linking = repeats.linking(self.linked)
        self._infer = partial(infer_schema, self.rules, repeats, self.linked, None)
        self.offsets = np.concatenate([[0], self.sizes.cumsum()])
        self.turn = 0  # the shard that gets the next item without a stream
        self.entries: str | None = None
        self._schema: Schema | None = None
        self._writer, self._serial = new_id(), 0
        self._writing = threading.Lock()

    # The schema is the same on every shard. Once it is fixed, it only gains late keys.

    def schema(self) -> Schema | None:
        schema, statuses = self._schema, self.fleet.statuses
        if schema is None or (schema.late and any(s.seen & ~schema.seen for s in statuses)):
            for entries in filter(None, self.fleet.ask_all("entries")):
                self._adopt(entries)
        return self._schema

    def schema_of(self, keys: tuple[Key, ...] | None) -> Schema:
        """The schema of these keys, or of all."""
        if (schema := self.schema()) is None:
            raise EmptyError(NEVER_WRITTEN)
        return schema if keys is None else schema.only(keys)[0]

    def known(self) -> Known:
        """The keys that are stored or declared, by which the values of a write are read."""
        return schema.known if (schema := self.schema()) else self.rules.known

    def _adopt(self, entries: str, schema: Schema | None = None) -> None:
        if schema is None:
            schema = schema_of(entries, self.rules)
            schema = self._schema.joined(schema.specs) if self._schema else schema
        self._schema, self.entries = schema, text_of(schema)

    def _fix(self, schema: Schema) -> None:
        """Have every shard allocate its columns. The first decides between writers that race."""
        proposed = text_of(schema)
        entries = self.fleet.ask("entries", {0: (proposed,)})[0]
        self.fleet.ask_all("entries", entries)
        self._adopt(entries, schema if entries == proposed else None)
        if self.entries != proposed:
            raise _Outvoted

    # Writing.

    def write(self, items: Incoming, generations: bool, timeout: float | None) -> np.ndarray:
        """Write items. Return a row with the index of each, and with `generations` one of those."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not len(items.streams):
            return np.zeros((1 + generations, 0), np.int64)
        while True:
            with self._writing, suppress(_Outvoted):
                self.fleet.settle()  # new items take the largest priority so far
                checked = self.intake.take(items, self.schema(), self._infer, self.known)
                if items.rollout:
                    self.intake.check_rollout(*items.rollout, int(self.offsets[-1]))
                outcome = self._write(checked, generations, deadline)
                if not isinstance(outcome, str):
                    return outcome
                if time.monotonic() >= deadline:
                    raise WaitError(f"Nothing could be written in {timeout:g} s. {outcome}")
            time.sleep(_NAP)

    def _write(self, items: Checked, generations: bool, deadline: float) -> np.ndarray | str:
        """`write`, or else why the items must wait."""
        schema, payload, streams, order, _, scores = items
        if schema is not self._schema:
            self._fix(schema)
        if order is not None:
            payload = [select(part, order) for part in payload]
        stamps = None
        if self.sampler.group_size and not self.single:
            assert scores is not None
            owners = _shards_of(scores if order is None else scores[order], len(self.fleet))
            stamps = time.time_ns() + np.arange(len(streams))
        else:
            owners = self._owners(schema, payload, streams)
        groups = self.grouped(owners)
        counts = {shard: len(rows) for shard, rows in groups.items()}
        if len(groups) > 1 and self.intake.rule.waits:  # so that all the shards write, or none
            lacks = self.fleet.ask("room", {shard: (n,) for shard, n in counts.items()})
            if reason := next(filter(None, lacks.values()), None):
                return self._unless_stuck(counts, reason)
        self._serial += 1
        head = (self._writer, self._serial, self.entries, generations)
        calls: dict[int, tuple[Any, ...]] = {}
        for shard, rows in groups.items():
            part = payload if len(groups) == 1 else [select(part, rows) for part in payload]
            own = stamps if stamps is None else stamps[rows]
            calls[shard] = (*head, own, part, streams[rows].astype(np.int64, copy=False).tobytes())
        most = max(nbytes_of(part) + len(numbers) for *_, part, numbers in calls.values())
        method = "write"
        if (chunks := chunks_for(most)) > 1:
            method, calls = "write_chunks", {i: tuple(cut(c, chunks)) for i, c in calls.items()}
        answers: dict[int, Any] = {}
        while True:
            # A loss that this reveals is raised by the next call: this one has been carried out.
            outcomes = self.fleet.outcomes(self.fleet.send(method, calls))
            answers |= {shard: answer for shard, (_, answer) in outcomes.items()}
            calls = {i: call for i, call in calls.items() if isinstance(answers[i], str)}
            if len(calls) == len(groups):
                return self._unless_stuck(counts, answers[next(iter(calls))])
            if not calls or time.monotonic() >= deadline:
                break
            time.sleep(_NAP)  # another writer has taken the room that these shards had
        _raise_refusal(answers | {shard: WaitError(answers[shard]) for shard in calls})
        rows = np.concatenate([*groups.values()])
        written = np.empty((1 + generations, len(streams)), np.int64)
        for row, parts in zip(written, zip(*map(answers.get, groups), strict=True), strict=True):
            row[rows] = np.frombuffer(b"".join(parts), np.int64)
        written[0] += self.offsets[owners] * (written[0] >= 0)
        return written if order is None else written.take(order.argsort(), 1)

    def _unless_stuck(self, counts: dict[int, int], reason: str) -> str:
        """Return `reason`, why a write must wait, or raise if the wait could never end.

        That is so if the reader waits for groups while shards lack room for their `counts` of
        items.
        """
        if not (size := self.sampler.group_size) or self.single or not self.options.max_uses:
            return reason
        stocks = self.fleet.ask_all("stock", 0, ())
        batch = max(stock.wanted for stock in stocks) or self.options.batch_size or 1
        ready = sum(stock.ready for stock in stocks)
        full = [shard for shard, count in counts.items() if stocks[shard].room < count]
        if not full or ready >= batch or any(stock.busy for stock in stocks):
            return reason
        faults = [fault for stock in stocks for fault in stock.faults]
        raise StateError(
            f"A write would wait for room in shard {full[0]}, while the reader waits for groups. "
            "Nothing was written.\nGive each shard room for a batch and for the groups under way. "
            f"The reader's reason is: {too_few_groups(batch, size, ready, faults)}"
        )

    def _owners(self, schema: Schema, payload: Payload, streams: np.ndarray) -> np.ndarray:
        """The shard of each item: that of its stream, or else each shard in turn."""
        shards = len(self.fleet)
        if (field := schema.fields.get(("stream",))) and field.spec.is_one_integer:
            named = np.asarray(payload[schema.positions["stream",][0]])
            return named.ravel().astype(np.int64) % shards
        if self.linked:
            return streams % shards
        turn, self.turn = self.turn, (self.turn + len(streams)) % shards
        return np.arange(turn, turn + len(streams)) % shards

    def grouped(self, owners: np.ndarray) -> dict[int, np.ndarray]:
        """The positions at which each shard's number stands, for those that occur."""
        rows = owners.astype(np.uint16).argsort(kind="stable")  # a radix sort, at this width
        spans = pairwise([0, *np.bincount(owners).cumsum().tolist()])
        return {
            shard: rows[start:stop] for shard, (start, stop) in enumerate(spans) if stop > start
        }

    def update_priority(self, index: object, priority: object, generation: object) -> None:
        if (sampler := self.prioritized) is None:
            return
        index, priorities, generations = read_update(sampler, index, priority, generation)
        sampler.check_priorities(priorities)
        named = index != -1
        owners, slots = self.located(index[named], stored=generations is None)
        priorities, calls = priorities[named], {}
        for shard, rows in self.grouped(owners).items():
            known = None if generations is None else generations[named][rows]
            calls[shard] = (slots[rows], priorities[rows], known)
        self.fleet.tell("update_priority", calls)

    def update(self, index: object, entries: object, generation: object) -> np.ndarray:
        """`ReplayBuffer.update`. Each shard does its part whole or not at all."""
        index, generations = addresses(index, generation)
        if not index.size or (schema := self.schema()) is None:
            return self._each("remove", index, generations, lambda _: ())  # it finds no item
        schema, keys, payload = encoded(self.intake, schema, entries, index.shape)
        if schema is not self._schema:
            self.located(index[index != -1], stored=generations is None)  # a refusal fixes nothing
            try:
                with self._writing:
                    self._fix(schema)
            except _Outvoted:
                return self.update(index, entries, generations)

        def share(rows: np.ndarray) -> tuple[object, ...]:
            parts = payload if len(rows) == index.size else [select(p, rows) for p in payload]
            return text_of(schema) if schema.late else None, keys, parts

        return self._each("update", index, generations, share)

    def remove(self, index: object, generation: object) -> np.ndarray:
        self.intake.check_leaving(self._linking, "remove()")
        return self._each("remove", *addresses(index, generation), lambda _: ())

    def _each(
        self,
        method: str,
        index: np.ndarray,
        generations: np.ndarray | None,
        more: Callable[[np.ndarray], tuple[object, ...]],
    ) -> np.ndarray:
        """Have the shards act on their items of `index`, and return the mask of those found."""
        named, mask = (index.ravel() != -1).nonzero()[0], np.zeros(index.size, bool)
        if generations is None:
            self.fleet.ask_all("status")  # others may have removed items since the last word
        owners, slots = self.located(index.ravel()[named], stored=generations is None)
        groups, calls = self.grouped(owners), {}
        for shard, rows in groups.items():
            known = None if generations is None else generations.ravel()[named[rows]]
            calls[shard] = (slots[rows], known, *more(named[rows]))
        answers = {
            i: each for i, (_, each) in self.fleet.outcomes(self.fleet.send(method, calls)).items()
        }
        _raise_refusal(answers)
        for shard, rows in groups.items():
            mask[named[rows]] = answers[shard]
        return mask.reshape(index.shape)

    # Indices.

    def located(self, index: np.ndarray, stored: bool) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the slot of each index. With `stored`, each must hold an item."""
        owners = self.offsets[1:-1].searchsorted(index, "right")
        slots = index - self.offsets[owners]
        absent = (index < 0) | (index >= self.offsets[-1])
        if absent.any() or (stored and (absent := ~self._held(owners, slots)).any()):
            raise RangeError(
                f"Slot {index[absent][0]} holds no item: the buffer has {self.count()}. Nothing "
                'was changed.\nPass a sample\'s "index", or what a write returned.'
            )
        return owners, slots

    def _held(self, owners: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Whether each slot holds an item. Shards are asked if their last word doesn't say."""
        held = slots < np.array([status.dense for status in self.fleet.statuses])[owners]
        if not held.all():
            held[~held] = self.asked("holds", owners[~held], slots[~held])
        return held

    def asked(
        self, method: str, owners: np.ndarray, *arrays: np.ndarray, more: tuple[object, ...] = ()
    ) -> np.ndarray:
        """Ask each item's shard a yes-or-no question about it, and return the answers.

        `method` of the shard gets its items' values in each of `arrays`, and then `more`.
        """
        groups, truths = self.grouped(owners), np.zeros(len(owners), bool)
        calls = {shard: (*(each[rows] for each in arrays), *more) for shard, rows in groups.items()}
        for shard, answer in self.fleet.ask(method, calls).items():
            truths[groups[shard]] = answer
        return truths

    def by_age(self, any_order: bool = False, has: int = 0, lacks: int = 0) -> np.ndarray:
        """`[3, n]`: each item's shard, slot and number. The shards take turns, as in a write.

        `has` and `lacks` are the bits of late keys, as in `slots`.
        """
        found = self.fleet.ask_all("by_age", has, lacks)
        sizes = [each.shape[1] for each in found]
        items = np.vstack([np.arange(len(found)).repeat(sizes), np.hstack(found)])
        if any_order:
            return items
        return items[:, np.concatenate(list(map(np.arange, sizes))).argsort(kind="stable")]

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


def _shards_of(values: np.ndarray, shards: int) -> np.ndarray:
    """The shard of each value of a group key. Numbers at any even spacing spread evenly."""
    golden = values[:, 0].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (golden >> np.uint64(32)).astype(np.int64) * shards >> 32


def _refuse_alpha(alpha: float) -> None:
    raise UnsupportedError(
        "The alpha of a RayReplayBuffer can't change: a shard that restarts would go back to the "
        "first one. Nothing was changed.\nChoose it in make_buffer. To anneal it, use a "
        "ReplayBuffer, with shared=True for several processes."
    )


def _raise_refusal(ends: Mapping[int, object]) -> None:
    """Raise the first error among the shards' answers, and say which shards stored their parts."""
    errors = {shard: end for shard, end in ends.items() if isinstance(end, Error)}
    if refused := list(errors):
        error, stored = errors[refused[0]], sorted(ends.keys() - refused)
        if not stored:
            raise error
        text = str(error).replace(" Nothing was written.", "")
        raise type(error)(
            f"The shards {refused} refused their parts of the write, but {stored} stored theirs. "
            + text
        )
