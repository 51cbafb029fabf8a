"""The `dedupe=` and `frame_stack=` arguments, and the entries that they join."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlstore.arguments import whole
from rlstore.disk.manifest import Json
from rlstore.errors import ArgumentError, EntryError, ShapeError
from rlstore.schema.field import Spec
from rlstore.schema.keys import Declared, Key, as_key, key_list, show, twin_of


class Group(NamedTuple):
    """An entry whose frames are stored once, with its twin under "next" if `twin`."""

    key: Key
    twin: bool
    depth: int | None  # of its stack


class Repeats:
    """A storage's checked `dedupe=` and `frame_stack=` arguments."""

    def __init__(self, dedupe: object, frame_stack: object) -> None:
        if frame_stack is not None and not isinstance(frame_stack, Mapping):
            raise ArgumentError(
                'frame_stack must be a dict, as in frame_stack={"observation": 4}, but is '
                f"{frame_stack!r}."
            )
        depths = {
            k: whole(f"frame_stack[{k!r}]", v, 1, 256) for k, v in (frame_stack or {}).items()
        }
        self.dedupe = Declared("dedupe", {as_key(k): True for k in key_list("dedupe", dedupe)})
        self.frame_stack = Declared("frame_stack", depths)

    def __bool__(self) -> bool:
        return bool(self.dedupe.values or self.frame_stack.values)

    def groups(self, specs: Sequence[Spec]) -> list[Group]:
        keys = {spec.key for spec in specs}
        self.dedupe.check_used(keys)
        self.frame_stack.check_used(keys)
        groups = []
        for spec in specs:
            key, twin = spec.key, ("next", *spec.key)
            if key[:1] == ("next",) and key[1:] in keys:
                continue
            covered = (key, twin) if twin in keys else (key,)
            depth = next(filter(None, map(self.frame_stack.get, covered)), None)
            if depth and (spec.kind != "dense" or spec.shape[:1] != (depth,)):
                raise ShapeError(
                    f"frame_stack says that {show(key)} is a stack of {depth} frames, but it is "
                    f"{spec.kind} {spec.shape_text}. Nothing was written.\n"
                    "Stack frames of one shape along dimension 0."
                )
            deduped = any(map(self.dedupe.get, covered))
            if deduped and twin not in keys:
                raise EntryError(
                    f"dedupe= covers {show(key)}, but the item has no {show(twin_of(key))} for it "
                    "to repeat. Nothing was written.\nAdd that entry, or take the key out of "
                    "dedupe=."
                )
            if deduped or depth:
                groups.append(Group(key, twin in keys, depth))
        return groups

    def describe(self) -> Json:
        return {
            "dedupe": sorted(list(key) for key in self.dedupe.values),
            "frame_stack": sorted([list(key), n] for key, n in self.frame_stack.values.items()),
        }

    @classmethod
    def restore(cls, described: Json) -> "Repeats":
        depths = {tuple(key): depth for key, depth in described["frame_stack"]}
        return cls([tuple(key) for key in described["dedupe"]], depths)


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
