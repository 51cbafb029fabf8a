"""The plain arguments of a buffer, checked."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch

from rlstore.arguments import flag, real, warn, whole
from rlstore.devices import as_device
from rlstore.disk.streams import Json
from rlstore.errors import ArgumentError
from rlstore.schema.keys import Key, as_key
from rlstore.storage.eviction import RULES

if TYPE_CHECKING:
    from rlstore.buffer.hindsight import Hindsight

Transform = Callable[[Any], Any]
Offsets = tuple[int, ...]

MAX_BATCH = 2**31
MAX_PREFETCH = 1024
MAX_N_STEP = 10_000
MAX_USES = 2**62


@dataclass(eq=False, repr=False)
class Options:
    """The arguments of `ReplayBuffer` beside its parts, checked. A checkpoint holds the values."""

    batch_size: int | None
    device: Any
    pin_memory: bool
    prefetch: int | None
    priority_key: Any
    n_step: int
    gamma: float | None
    shared: bool
    samples_per_insert: float | None
    eviction: str = "oldest"
    max_uses: int | None = None
    time_offsets: Any = None  # None, or once it is checked a `dict[Key, Offsets]`
    hindsight: "Hindsight | None" = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole("batch_size", self.batch_size, 1, MAX_BATCH)
        if self.device is not None:
            self.device = as_device(self.device)
        if flag("pin_memory", self.pin_memory) and not torch.cuda.is_available():
            warn("pin_memory=True does nothing without a CUDA device.")
        if self.prefetch is not None:
            self.prefetch = whole("prefetch", self.prefetch, 0, MAX_PREFETCH)
        self.priority_key = _key(self.priority_key)
        self.n_step = whole("n_step", self.n_step, 1, MAX_N_STEP)
        if self.gamma is not None:
            self.gamma = real("gamma", self.gamma, 0, 1)
        elif self.n_step > 1:
            raise ArgumentError(
                f"n_step={self.n_step} needs the discount of its sum. Pass gamma too, such as 0.99."
            )
        flag("shared", self.shared)
        if not (isinstance(self.eviction, str) and self.eviction in RULES):
            names = ", ".join(f'"{name}"' for name in RULES)
            raise ArgumentError(f"eviction must be one of {names}, but is {self.eviction!r}.")
        if self.max_uses is not None:
            self.max_uses = whole("max_uses", self.max_uses, 1, MAX_USES)
        if self.samples_per_insert is not None:
            self._check_ratio()
        if self.time_offsets is not None:
            from rlstore.buffer.offsets import checked_offsets

            self.time_offsets = checked_offsets(self.time_offsets, self.n_step) or None
        if self.hindsight is not None:
            from rlstore.buffer.hindsight import check_hindsight

            check_hindsight(self.hindsight, self.n_step)

    def _check_ratio(self) -> None:
        self.samples_per_insert = real("samples_per_insert", self.samples_per_insert, 0, 1e12)
        if not self.samples_per_insert:
            raise ArgumentError(
                "With samples_per_insert=0, sample() would wait forever. Make it positive, or None."
            )
        if RULES[self.eviction].waits:
            raise ArgumentError(
                'With both samples_per_insert and eviction="wait", the reader could wait for a '
                "write that waits for room. Leave one out: max_uses sets how often an item is read."
            )
        if self.batch_size is None:
            raise ArgumentError(
                "samples_per_insert lets writers run a few batches ahead, so it needs batch_size."
            )

    def count(self, batch_size: object) -> int:
        """The size of one batch, given the argument of `sample`."""
        if batch_size is not None:
            return whole("batch_size", batch_size, 1, MAX_BATCH)
        if self.batch_size is None:
            raise ArgumentError(
                "The batch size is missing. Pass ReplayBuffer(batch_size=...), or sample(n)."
            )
        return self.batch_size

    def describe(self) -> Json:
        """The options as JSON values. Those that format 1 lacks are left out at their defaults."""
        device = None if self.device is None else str(self.device)
        described = {**vars(self), "device": device, "priority_key": list(self.priority_key)}
        if offsets := self.time_offsets:
            described["time_offsets"] = [[list(key), list(own)] for key, own in offsets.items()]
        if self.hindsight:
            described["hindsight"] = self.hindsight._describe()
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in described.items() if value != defaults[name]}


def saved_offsets(described: Json) -> dict[Key, list[int]] | None:
    """The argument `time_offsets` of the options that `Options.describe` has `described`."""
    return {tuple(key): offsets for key, offsets in described.get("time_offsets", ())} or None


def _key(key: object) -> Key:
    try:
        return as_key(key)
    except KeyError:
        raise ArgumentError(
            f"priority_key must be a string or a tuple of strings, but is {key!r}."
        ) from None


def seed_from(generator: object) -> int:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ArgumentError(f"generator must be a torch.Generator, but is {generator!r}.")
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
