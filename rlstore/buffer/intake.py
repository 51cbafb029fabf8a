"""What a buffer's options and sampler ask of new items, wherever those will be stored."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlstore.arguments import warn
from rlstore.buffer import inputs
from rlstore.buffer.options import Options
from rlstore.errors import ArgumentError, EntryError
from rlstore.lazy import Deferred
from rlstore.samplers.base import BaseSampler
from rlstore.schema.gate import Leaves, Schema
from rlstore.schema.keys import show
from rlstore.schema.late import Late
from rlstore.schema.parts import Payload
from rlstore.schema.tree import Known
from rlstore.storage.eviction import RULES
from rlstore.storage.repeats import SAVED_LINKS

if TYPE_CHECKING:
    from rlstore.buffer import updates
    from rlstore.buffer.stages import Stage
else:
    updates = Deferred("rlstore.buffer.updates")


def _n_step(options: Options) -> "Stage | None":
    if options.gamma is None:
        return None
    from rlstore.buffer.nstep import NStep

    return NStep(options.n_step, options.gamma)


def _time_offsets(options: Options) -> "Stage | None":
    if not options.time_offsets:
        return None
    from rlstore.buffer.offsets import TimeOffsets

    return TimeOffsets(options)


def _hindsight(options: Options) -> "Stage | None":
    if options.hindsight is None:
        return None
    from rlstore.buffer.hindsight import Relabelling

    return Relabelling(options)


# In the order in which they run: hindsight changes the entries that time offsets have read.
STAGES: "list[Callable[[Options], Stage | None]]" = [_n_step, _time_offsets, _hindsight]


def stages_for(options: Options) -> "list[Stage]":
    return [stage for make in STAGES if (stage := make(options))]


class Checked(NamedTuple):
    """Items that have passed every check, so a storage can only refuse them for want of room."""

    schema: Schema
    payload: Payload
    streams: np.ndarray  # as in `inputs.Incoming`
    order: np.ndarray | None
    priorities: np.ndarray | None  # that they bring for the sampler
    scores: np.ndarray | None  # for the eviction rule


class Intake:
    """Checks a buffer's writes, for the read stages, eviction rule and sampler that it has."""

    def __init__(self, options: Options, sampler: BaseSampler) -> None:
        self.stages = stages_for(options)
        for stage in self.stages:
            stage.check_sampler(sampler)
        self.taken = sum((stage.takes for stage in self.stages), ())
        self.rule = sampler.eviction(RULES[options.eviction](options.priority_key))
        self.reserved = sum((stage.adds for stage in self.stages), sampler.adds)
        self.linked = sampler.linked or any(stage.linked for stage in self.stages)
        self.in_turn = self.rule.in_turn and not (self.rule.waits or options.max_uses)
        self.options, self.sampler, self._priorities = options, sampler, sampler.priorities
        self._key, self._warned = options.priority_key, False

    def added(self, stored: Schema, *more: str) -> set[str]:
        """The names that this buffer adds to samples, and `more`, less those that are `stored`."""
        names = {*self.reserved, *self.sampler.adds, *more}
        return names.difference(key[0] for key in stored.fields if key)

    def _in_steps(self, storage: Sequence[str]) -> list[str]:
        """The features that need whole episodes. `storage` names those of the storage."""
        sampler = self.sampler
        own = [sampler.name] * (sampler.linked or sampler.flat_slices)
        return own + [stage.name for stage in self.stages if stage.linked] or list(storage)

    def check_leaving(self, storage: Sequence[str], call: str | None = None) -> None:
        """Refuse features that need whole episodes, if items leave out of turn or by `call`."""
        if (self.in_turn and not call) or not (needs := self._in_steps(storage)):
            return
        leaving = call or (self.sampler.group_size and self.sampler.name)
        leaving = leaving or (self.options.max_uses and "max_uses")
        leaving = leaving or f'eviction="{self.rule.name}"'
        raise ArgumentError(
            f"{leaving} would take steps out of the middle of their episodes, and with "
            f"{' and '.join(needs)} they must leave oldest first.\n"
            "Leave one of the two out, or store each whole episode as one item, with add()."
        )

    def check_late(self, late: Late, storage: Sequence[str]) -> None:
        """Refuse late keys that this buffer would have to read before they have come."""
        if not late:
            return
        needs = self._in_steps(storage) or [stage.name for stage in self.stages]
        if needs or not self.sampler.takes_late:
            raise ArgumentError(
                "late= lets single items wait for a key, but with "
                f"{' and '.join(needs) or self.sampler.name} this buffer reads whole steps.\nLeave "
                "one of the two out, or store each whole episode as one item, with add()."
            )
        rule = self.sampler.name if self.sampler.group_size else f'eviction="{self.rule.name}"'
        readers = [(self.rule.key, rule)] * self.rule.reads_key
        for key, reader in readers + [(self._key, self.sampler.name)] * bool(self._priorities):
            if late.needed([key]):
                raise ArgumentError(
                    f"{show(key)} can't be late: {reader} ranks or groups an item by it as the "
                    "item is written.\nTake it out of late=. A priority can come afterwards by "
                    "update_priority(), with no entry."
                )
        for key in late.keys:
            if key[0] in (*self.reserved, "index_generation"):
                raise ArgumentError(
                    f'"{key[0]}" can\'t be late: this buffer adds it to what it reads. Rename it.'
                )

    def check_stored(self, schema: Schema, linked: bool) -> None:
        """Refuse items that were written for a buffer with other needs."""
        if self.linked and not linked:
            raise ArgumentError(
                "These items were written without links, which slices, episodes, n_step, "
                "time_offsets and hindsight need. To link them, pass what rlstore.load(path) "
                "returns to this buffer's extend()."
            )
        self.check_leaving([SAVED_LINKS] * linked)
        self.check_late(schema.late, [SAVED_LINKS] * linked)
        for key in schema.fields:
            if key and key[0] in self.reserved:
                raise ArgumentError(
                    f'The stored items have the key "{key[0]}", which this buffer adds to its '
                    "samples. Open them with the sampler that they were written with."
                )
        self._check_schema(schema)

    def _check_schema(self, schema: Schema) -> None:
        self.rule.check(schema)
        for stage in self.stages:
            stage.check(schema)

    def check_rollout(self, shape: tuple[int, ...], time: int, capacity: int) -> None:
        """Warn, once, of a rollout with more steps than fit: its rows may be meant as items."""
        count = math.prod(shape)
        if count <= capacity or len(shape) < 2 or not self.in_turn or self._warned:
            return
        rows = "rollout" if len(shape) == 2 else "rollout.flatten(0, -2)"
        if time != len(shape) - 1:
            order = ", ".join(str(dim) for dim in range(len(shape)) if dim != time)
            rows = rows.replace("rollout", f"rollout.permute({order}, {time})")
        warn(
            f'This rollout has batch size {list(shape)} and a "time" dimension, so it is {count:,} '
            f"steps, of which a buffer of {capacity:,} items drops {count - capacity:,}.\nTo store "
            f"each of its rows as one item, call extend({rows}.unbind(0)), where the rollout is a "
            "TensorDict. To keep all its steps as items, raise max_size."
        )
        self._warned = True

    def take(
        self,
        items: inputs.Incoming,
        schema: Schema | None,
        infer: Callable[[Leaves], Schema],
        known: Callable[[], Known],
    ) -> Checked:
        """Check a batch against `schema`, or before the first write the one that `infer` gives."""
        source, streams, order, _, arrived = items
        if schema and type(source) is inputs.Plain and (payload := schema.encode_quickly(*source)):
            return self.checked(schema, payload, streams, order)
        leaves = items.leaves(known)
        for key in leaves:
            if key and key[0] in self.reserved:
                raise EntryError(
                    f'"{key[0]}" is reserved: this buffer adds it to its samples. Nothing was '
                    f'written.\nRename it, or leave it out with .exclude("{key[0]}").'
                )
        if schema is None:
            self._check_schema(schema := infer(leaves))
        schema = schema.including(leaves)
        payload = schema.encode(leaves)
        if arrived is not None:
            payload[-1] = arrived & np.asarray(payload[-1])
        return self.checked(schema, payload, streams, order)

    def checked(
        self, schema: Schema, payload: Payload, streams: np.ndarray, order: np.ndarray | None = None
    ) -> Checked:
        """Check the values of items that are encoded already."""
        priorities, scores = None, self.rule.scores(schema, payload)
        if sampler := self._priorities:
            priorities = updates.written_priorities(sampler, self._key, schema, payload)
        return Checked(schema, payload, streams, order, priorities, scores)
