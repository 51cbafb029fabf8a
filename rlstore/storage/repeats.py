"""The `dedupe=`, `frame_stack=` and `compress=` arguments, and the entries that they apply to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rlstore.arguments import whole
from rlstore.disk.streams import Json
from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError
from rlstore.schema.field import Spec
from rlstore.schema.keys import Declared, Key, as_key, key_list, key_or_root, show, twin_of
from rlstore.schema.late import Late

SAVED_LINKS = "the links that these steps were saved with"
_LEAST_FRAME = 64  # bytes below which a block's header and span cost more than LZ4 can save


class Deduped(NamedTuple):
    """An entry whose frames are stored once, with its twin under "next" if `twin`."""

    key: Key
    twin: bool
    depth: int | None  # of its stack


class Stack(NamedTuple):
    """What `frame_stack=` says of an entry."""

    frames: int
    dim: int | None  # None for a bare count, which must be the size of dimension 0

    @classmethod
    def of(cls, key: object, given: object) -> "Stack":
        name = f"frame_stack[{key!r}]"
        if not isinstance(given, (tuple, list)):
            return cls(whole(name, given, 1, 256), None)
        if len(given) != 2:
            raise ArgumentError(
                f"{name} must be a number of frames, or a pair of that and their dimension, such "
                f"as (4, -1), but is {given!r}."
            )
        return cls(whole(f"{name}[0]", given[0], 1, 256), whole(f"{name}[1]", given[1], -64, 63))

    def dim_in(self, spec: Spec) -> int:
        """The dimension of `spec` that has the frames, counted from 0. A misfit is refused."""
        frames, dim = self
        shape = spec.unit if spec.plain.kind == "dense" else ()
        if dim is None:
            if shape[:1] == (frames,):
                return 0
        elif -len(shape) <= dim < len(shape) and shape[dim] % frames == 0:
            return dim % len(shape)
        # Of the sizes that could be so many frames, the channels are the smallest.
        fits = [(size, at) for at, size in enumerate(shape) if size and size % frames == 0]
        fix = "Stack frames of one shape, or join them along a dimension such as the channels."
        if fits:
            pair = frames, min(fits)[1]
            fix = f"Name the dimension that has them: frame_stack={{{show(spec.key)}: {pair}}}."
        raise ShapeError(
            f"frame_stack says that {show(spec.key)} is a stack of {frames} frames along dimension "
            f"{dim or 0}, but it is {spec.plain.kind} {spec.shape_text}. Nothing was written.\n"
            + fix
        )


class Repeats:
    """A storage's checked arguments for bytes that repeat: between steps, or within a frame."""

    def __init__(self, dedupe: object, frame_stack: object, compress: object = None) -> None:
        if frame_stack is not None and not isinstance(frame_stack, Mapping):
            raise ArgumentError(
                'frame_stack must be a dict, as in frame_stack={"observation": 4}, but is '
                f"{frame_stack!r}."
            )
        stacks = {key: Stack.of(key, given) for key, given in (frame_stack or {}).items()}
        self.dedupe = Declared("dedupe", {as_key(k): True for k in key_list("dedupe", dedupe)})
        self.frame_stack = Declared("frame_stack", stacks)
        compressed = map(key_or_root, key_list("compress", compress))
        self.compress = Declared("compress", dict.fromkeys(compressed, True))
        if self.compress.values:
            from rlstore.schema.blocks import library

            library("block")

    @property
    def linked(self) -> bool:
        """Whether these arguments need the links between steps."""
        return bool(self.dedupe.values or self.frame_stack.values)

    def linking(self, linked: bool) -> list[str]:
        """What an error names as the reason why a storage's steps are `linked`, if they are."""
        names = ["dedupe"] * bool(self.dedupe.values)
        return names + ["frame_stack"] * bool(self.frame_stack.values) or [SAVED_LINKS] * linked

    def _stack(self, pair: Sequence[Spec]) -> Stack | None:
        return next(filter(None, (self.frame_stack.get(spec.key) for spec in pair)), None)

    def stored(self, specs: Sequence[Spec]) -> list[Spec]:
        """The specs of a first write, with the kinds that keep frames apart or compress them."""
        if not (self.frame_stack.values or self.compress.values):
            return list(specs)
        by_key = {spec.key: spec for spec in specs}
        for pair in pairs(specs):
            stack, compresses = self._stack(pair), any(self.compress.get(s.key) for s in pair)
            for spec in pair:
                frames, dim = (stack.frames, stack.dim_in(spec)) if stack else spec.stack
                if compresses and _is_worth_compressing(spec, frames):
                    by_key[spec.key] = spec._replace(kind="lz4", stack=(frames, dim))
                elif stack and (dim or spec.shape[0] != frames):
                    by_key[spec.key] = spec._replace(kind="stacked", stack=(frames, dim))
        return list(by_key.values())

    def check_late(self, late: Late) -> None:
        """Refuse to compress a late key, whose entries come after `stored` has chosen kinds."""
        for key in self.compress.values:
            if bits := late.needed([key, twin_of(key)]):
                raise ArgumentError(
                    f"The late key {late.listed(bits)} can't be compressed. In compress=, name "
                    "only keys that every write has."
                )

    def check_first(self, specs: Sequence[Spec]) -> None:
        """Refuse a key of `compress=` that covers nothing that can be compressed."""
        self.compress.check_used(spec.key for spec in specs)
        for key in self.compress.values:
            covers = Declared("compress", {key: True}).get
            kinds = {spec.kind for spec in specs if covers(spec.key)}
            if not kinds & {"dense", "ragged"}:
                raise DtypeError(
                    f"compress= names {show(key)}, which is {min(kinds)}, and only dense and "
                    "ragged entries can be compressed. Nothing was written.\n"
                    "Take it out of compress=."
                )

    def check_saved(self, saved: "Repeats") -> None:
        """Refuse the arguments of saved items, if they contradict these."""
        ours, theirs = self.describe(), saved.describe()
        names = ["dedupe", "frame_stack"] * self.linked + ["compress"] * bool(self.compress.values)
        if any(ours[name] != theirs.get(name) for name in names):
            raise ArgumentError(
                f"The saved storage has {theirs}. Leave dedupe=, frame_stack= and compress= out, "
                "or give the ones that it was written with."
            )

    def deduped(self, specs: Sequence[Spec]) -> list[Deduped]:
        """The entries whose frames are stored once. A misfit with `specs` is refused."""
        keys = {spec.key for spec in specs}
        self.dedupe.check_used(keys)
        self.frame_stack.check_used(keys)
        if self.stored([spec.plain for spec in specs]) != list(specs):
            raise ValueError("its entries aren't stored as frame_stack and compress say")
        deduped = []
        for pair in pairs(specs) if self.linked else ():
            key, stack = pair[0].key, self._stack(pair)
            declared = any(self.dedupe.get(spec.key) for spec in pair)
            if declared and len(pair) == 1:
                raise EntryError(
                    f"dedupe= covers {show(key)}, but the item has no {show(twin_of(key))} for it "
                    "to repeat. Nothing was written.\nAdd that entry, or take the key out of "
                    "dedupe=."
                )
            if declared or stack:
                deduped.append(Deduped(key, len(pair) == 2, stack.frames if stack else None))
        return deduped

    def describe(self) -> Json:
        compress = sorted(list(key) for key in self.compress.values)
        return {
            "dedupe": sorted(list(key) for key in self.dedupe.values),
            "frame_stack": sorted(
                [list(key), frames if dim is None else [frames, dim]]
                for key, (frames, dim) in self.frame_stack.values.items()
            ),
            **({"compress": compress} if compress else {}),
        }

    @classmethod
    def restore(cls, described: Json) -> "Repeats":
        stacks = {tuple(key): stack for key, stack in described["frame_stack"]}
        compress = [tuple(key) for key in described.get("compress", ())]
        return cls([tuple(key) for key in described["dedupe"]], stacks, compress)


def _is_worth_compressing(spec: Spec, frames: int) -> bool:
    if spec.kind != "dense":
        return spec.kind == "ragged"
    return math.prod(spec.unit) * spec.dtype.itemsize // frames >= _LEAST_FRAME


def pairs(specs: Sequence[Spec]) -> Iterator[tuple[Spec, ...]]:
    """Each entry with its twin under "next", or alone if it has none."""
    by_key = {spec.key: spec for spec in specs}
    for key, spec in by_key.items():
        if not (key[:1] == ("next",) and key[1:] in by_key):
            yield (spec, by_key["next", *key]) if ("next", *key) in by_key else (spec,)


def matched(specs: Sequence[Spec]) -> list[Spec]:
    """Let an entry vary wherever its twin does: the next value of one step is the next step's."""
    by_key = {spec.key: spec for spec in specs}
    for spec in specs:
        twin = by_key.get(("next", *spec.key))
        if twin is None or len(twin.shape) != len(spec.shape) or not (spec.varying or twin.varying):
            continue
        kinds = {spec.kind, twin.kind}
        if kinds <= {"dense", "ragged"} or kinds == {"sparse"}:
            for one, other in ((spec, twin), (twin, spec)):
                shape = tuple(None if d in other.varying else n for d, n in enumerate(one.shape))
                by_key[one.key] = one._replace(kind=max(kinds), shape=shape)
    return list(by_key.values())
