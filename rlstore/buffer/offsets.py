"""`time_offsets`: entries that are read at several steps around the drawn one."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from rlstore.arguments import whole
from rlstore.buffer.options import Offsets, Options
from rlstore.buffer.stages import Extras, Found, Info, Request, Stage, read_entries
from rlstore.errors import ArgumentError, EntryError
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.chains import Chains
from rlstore.schema.gate import Schema
from rlstore.schema.keys import Key, as_key, is_under, listed, show
from rlstore.schema.parts import on_host
from rlstore.schema.tensordicts import put_at
from rlstore.storage.contents import Contents

IS_PAD = "is_pad"
MOST_OFFSETS = 100_000
FARTHEST = 2**40
_EXAMPLE = 'time_offsets={"observation": [-1, 0], "action": range(50)}'


def checked_offsets(given: object, n_step: int) -> dict[Key, Offsets]:
    """The argument `time_offsets`, with paths for keys and tuples of integers for values."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"time_offsets must be a dict, as in {_EXAMPLE}, but is {given!r}.")
    found = [(as_key(key), _offsets(key, offsets)) for key, offsets in given.items()]
    for (key, _), (other, _) in permutations(found, 2):
        if is_under(key, other):
            raise ArgumentError(
                f"time_offsets names {show(other)}, which has {show(key)} in it, and names that "
                "too. Name either the whole group, or each of its entries."
            )
    for key, _ in found:
        if key[0] == "next" and n_step > 1:
            raise ArgumentError(
                f'With n_step, "next" is that of a later step, so {show(key)} can\'t have '
                "time_offsets from the drawn one. Leave n_step out, and sum the rewards that "
                f'time_offsets={{("next", "reward"): range({n_step})}} gives.'
            )
    return dict(found)


def _offsets(key: object, given: object) -> Offsets:
    name = f"time_offsets[{key!r}]"
    values = given.tolist() if isinstance(given, (np.ndarray, torch.Tensor)) else given
    ordered = isinstance(values, Iterable) and not isinstance(values, (str, set, Mapping))
    offsets = list(islice(values, MOST_OFFSETS + 1)) if ordered else []  # type: ignore[arg-type]
    if not 0 < len(offsets) <= MOST_OFFSETS:
        raise ArgumentError(
            f"{name} must be a list of 1 to {MOST_OFFSETS:,} offsets in steps, as in {_EXAMPLE}, "
            f"but is {given!r:.80}."
        )
    return tuple(whole(f"Each of {name}", each, -FARTHEST, FARTHEST) for each in offsets)


class _Alike(NamedTuple):
    """The entries of a schema that have the same offsets, and so are read in one call."""

    name: str  # among the extras
    offsets: Offsets
    named: tuple[Key, ...]  # as `time_offsets` has them
    leaves: tuple[Key, ...]


@lru_cache(maxsize=256)
def _by_offsets(stage: "TimeOffsets", schema: Schema) -> list[_Alike]:
    sets = []
    for number, offsets in enumerate(dict.fromkeys(stage.offsets.values())):
        keys = [key for key, own in stage.offsets.items() if own == offsets]
        pairs = [(key, leaf) for key in keys for leaf in schema.fields if is_under(leaf, key)]
        if pairs:
            named, leaves = (tuple(dict.fromkeys(side)) for side in zip(*pairs, strict=True))
            sets.append(_Alike(f"offsets {number}", offsets, named, leaves))
    return sets


class TimeOffsets(Stage):
    """The read stage that gives entries a dimension of steps around the drawn one.

    Beyond what is stored of the episode, the step at its edge repeats, and "is_pad" says so.
    """

    adds = (IS_PAD,)
    name, linked = "time_offsets", True

    def __init__(self, options: Options) -> None:
        self.offsets: dict[Key, Offsets] = options.time_offsets or {}
        self.takes = tuple(self.offsets)

    def check_sampler(self, sampler: BaseSampler) -> None:
        for flag, key in product(sampler.marks, self.offsets):
            if is_under(flag, key):
                raise ArgumentError(
                    f"{sampler.name} marks its slices in {show(flag)}, which time_offsets would "
                    f"take from other steps.\nIn place of {show(key)}, name only other entries. Or "
                    "have the sampler set no flags, with truncated_key=None and init_key=None."
                )

    def check(self, schema: Schema) -> None:
        for key in self.offsets:
            if not any(is_under(leaf, key) for leaf in schema.fields):
                raise EntryError(
                    f"time_offsets names {show(key)}, but the items have only "
                    f"{listed(schema.fields)}. Nothing was written.\nCorrect or remove that name."
                )

    def check_update(self, given: object, schema: Schema) -> None:
        sampled = isinstance(given, Mapping) and IS_PAD in given.keys()  # noqa: SIM118
        if sampled and (sets := _by_offsets(self, schema)):
            names = ", ".join(show(key) for alike in sets for key in alike.named)
            raise ArgumentError(
                f"In a sample with time_offsets, {names} has the values of several steps, so it "
                "must not be stored. Nothing was written.\nPass only the keys that you changed, or "
                f"batch.exclude({names})."
            )

    def read(self, contents: Contents, chains: Chains | None, request: Request) -> Extras:
        assert chains is not None
        extras: Extras = {}
        for name, offsets, _, leaves in _by_offsets(self, request.schema):
            request.slots = drawn = on_host(request.slots)  # type: ignore[arg-type]
            slots, beyond = chains.around(drawn, offsets)
            if (padding := request.draw.padding) is not None:
                beyond[padding], padding = True, padding.repeat(len(offsets))
            extras |= read_entries(contents, name, leaves, slots.ravel(), padding, runs=True)
            extras[name] = beyond
        return extras

    def finish(self, batch: TensorDict, found: Found) -> Info:
        for name, offsets, named, _ in _by_offsets(self, found.schema):
            beyond = found.array(name).reshape(*found.draw.shape, len(offsets))
            for number, key in enumerate(named):
                put_at(batch, key, found.entry(name, key, (len(offsets),)))
                own = beyond.copy() if number else beyond  # type: ignore[union-attr]
                put_at(batch, (IS_PAD, *key), found.output.later(own))
        return {}
