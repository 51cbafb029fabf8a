"""The slice samplers of `rlstore.torchrl`, which have TorchRL's arguments and meanings.

Unlike `rlstore.SliceSampler`, they count a batch in steps, choose a trajectory before a place in
it, and need no links. A draw says where each slice starts and ends, and the buffer turns that into
flags.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from rlstore.arguments import flag, whole
from rlstore.atomic import publish
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError
from rlstore.samplers.base import BaseSampler, Binding, Draw, NoBatch
from rlstore.samplers.priorities import VANISHED
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.random import Random
from rlstore.samplers.trajectories import Trajectories, saved_stride
from rlstore.schema.keys import Key, as_key
from rlstore.slots.base import NO_SLOTS, Slots

GivenKey = str | Sequence[str] | None
Span = bool | int

START, END, MASK = "slice start", "slice end", "step mask"  # in the info of a draw
_TRIES = 4  # rounds of drawing by priority, before the steps that may start a slice are listed


class SliceSampler(BaseSampler):
    """A sampler of slices, end to end. It draws a trajectory uniformly, and then a place in it.

    Args:
        num_slices, slice_len: one of the two. The batch size is their product.
        traj_key: the entry with each step's trajectory. By default it is
            `("collector", "traj_ids")` or else `"episode"`, if the steps have either.
        end_key, end_keys: the flags that end a trajectory, for steps without ids. By default,
            `("next", "done")`.
        truncated_key, init_key: the flags that are set at each slice's last and first step. With
            None, the stored ones are left as they are.
        strict_length: if False, a trajectory that is too short is drawn whole.
        pad_output: repeat such a one's last step, and add `("collector", "mask")`.
        output_layout: with `"batch_time"`, the batch is `[slices, time]`, padded, and its slices'
            ends are marked under `slice_end_key`. `time_dim_name` names the second dimension.
        span: by how many steps a slice may reach past a trajectory's start and its end, where it
            is cut. True allows all but one.
        replacement: if False, this makes a `SliceSamplerWithoutReplacement`.
        cache_values, compile, use_gpu: make TorchRL faster, and change nothing here.
        fragmented, step_key, ends, trajectories: TorchRL's other ways to find trajectories, which
            are refused.
    """

    takes_late = False  # also for a subclass that has priorities
    name, version, flat_slices = "torchrl.SliceSampler", 2, True
    adds: tuple[str, ...] = ("index", START, END, MASK)

    def __new__(cls, *arguments: object, replacement: bool = True, **others: object) -> Self:
        made = SliceSamplerWithoutReplacement if cls is SliceSampler and not replacement else cls
        return super().__new__(made)  # type: ignore[arg-type,return-value]

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: GivenKey = None,
        end_keys: Sequence[GivenKey] | None = None,
        traj_key: GivenKey = None,
        truncated_key: GivenKey = ("next", "truncated"),
        init_key: GivenKey = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: str = "flat",
        slice_end_key: GivenKey = ("collector", "slice_end"),
        time_dim_name: str | None = "time",
        span: Span | Sequence[Span] = False,
        cache_values: bool = False,
        compile: bool | Mapping[str, object] = False,
        use_gpu: bool | torch.device = False,
        replacement: bool = True,
        fragmented: bool = False,
        step_key: GivenKey = "step_count",
        ends: None = None,
        trajectories: None = None,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise ArgumentError(
                "Pass either num_slices or slice_len: the batch size gives the other."
            )
        if end_key is not None and end_keys is not None:
            raise ArgumentError("Pass either end_key or end_keys.")
        if ends is not None or trajectories is not None:
            raise ArgumentError(
                "ends= and trajectories= aren't taken. Store that tensor as an entry of the steps, "
                "and name it in end_key= or traj_key=. It is read only once."
            )
        if fragmented:  # `step_key` means nothing without it
            raise ArgumentError(
                "fragmented=True isn't taken. For interleaved steps, copy each one's trajectory "
                'to the key "stream", and use rlstore.SliceSampler(slice_len=...).'
            )
        if not replacement and not self.in_passes:
            raise ArgumentError("replacement=False isn't taken here. Leave it out.")
        if output_layout not in ("flat", "batch_time"):
            raise ArgumentError(f'output_layout must be "flat" or "batch_time": {output_layout!r}.')
        if flag("pad_output", pad_output) and strict_length:
            raise ArgumentError("pad_output=True pads short slices, so pass strict_length=False.")
        self.num_slices = None if num_slices is None else whole("num_slices", num_slices)
        self.slice_len = None if slice_len is None else whole("slice_len", slice_len)
        given = [end_key] if end_keys is None else end_keys
        self._ends = [key for key in map(_key, given) if key]
        self._id, self._strict = _key(traj_key), flag("strict_length", strict_length)
        self.truncated_key, self.init_key = _key(truncated_key), _key(init_key)
        self.slice_end_key, self._time = _key(slice_end_key), time_dim_name
        self._padded, self.in_rows = pad_output, output_layout == "batch_time"
        marks = [self.init_key, self.slice_end_key if self.in_rows else None]
        if (key := self.truncated_key) and not self.in_rows:
            marks += [key, (*key[:-1], "done"), (*key[:-1], "terminated")]
        self.marks = tuple(filter(None, marks))
        left, right = span if isinstance(span, Sequence) else (span, span)
        self._span = [s if isinstance(s, bool) else whole("span", s, 0) for s in (left, right)]

    def bind(self, binding: Binding) -> None:
        usual = [] if self._ends else [("collector", "traj_ids"), ("episode",)]
        ids, ends = [self._id] if self._id else usual, self._ends or [("next", "done")]
        self.trajectories = Trajectories(binding, ids, ends)
        super().bind(binding)

    def rewritten(self) -> None:
        self.trajectories.forget()

    def reset(self) -> None:
        self.trajectories.forget()
        super().reset()

    def _shape(self, count: int) -> tuple[int, int]:
        """The number and the length of the slices in a batch of `count` steps."""
        name, given = (
            ("slice_len", self.slice_len) if self.slice_len else ("num_slices", self.num_slices)
        )
        assert given is not None
        if count % given:
            raise ArgumentError(
                f"The batch size counts steps, so it must be a multiple of {name}={given}, but is "
                f"{count}."
            )
        return (count // given, given) if self.slice_len else (given, count // given)

    def _reach(self, length: int) -> list[int]:
        """How far a slice may reach past the start and past the end of its trajectory."""
        reach = [length - 1 if side is True else int(side) for side in self._span]
        if max(reach) >= length:
            raise ArgumentError(f"span must be less than the slices' length, which is {length}.")
        return reach

    def _eligible(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and lengths of the trajectories that may be drawn."""
        starts, lengths, _ = self.trajectories.runs()
        if not self._strict:
            return starts, lengths
        enough = lengths >= length
        return starts[enough], lengths[enough]

    def shortage(self, count: int) -> Callable[[], str] | None:
        length, longest = self._shape(count)[1], self.trajectories.runs().lengths.max()
        if longest >= length or not self._strict:
            return None
        return lambda: (
            f"No trajectory has {length} consecutive steps stored: the longest has {longest}.\n"
            "Add more, ask for shorter slices, or pass strict_length=False. The steps of several "
            "environments must be written as [environments, time], to a storage with ndim=2."
        )

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        slices, length = self._shape(count)
        starts, lengths = self._eligible(length)
        chosen = random.host.integers(len(starts), size=slices)
        return self._placed(starts[chosen], lengths[chosen], length, random)

    def _placed(self, starts: np.ndarray, lengths: np.ndarray, length: int, random: Random) -> Draw:
        """A slice from a uniformly drawn place in each of these trajectories."""
        sizes = np.minimum(lengths, length)
        left, right = (np.minimum(reach, sizes - 1) for reach in self._reach(length))
        places = random.host.integers(-left, lengths - sizes + right + 1)
        low, high = np.maximum(places, 0), np.minimum(places + sizes, lengths)
        return self._slices(starts + low * self.trajectories.stride, high - low, length)

    def _slices(
        self, starts: np.ndarray, sizes: np.ndarray, length: int, **each: np.ndarray
    ) -> Draw:
        """The draw of `sizes` steps from each of the numbers `starts`. `each` is more info."""
        time, last = np.arange(length), sizes[:, None] - 1
        numbers = starts[:, None] + np.minimum(time, last) * self.trajectories.stride
        info = {name: values[:, None].repeat(length, 1) for name, values in each.items()}
        info |= {"index": numbers % self.slots.capacity, END: time == last}
        info[START], real = np.tile(time == 0, (len(starts), 1)), time <= last
        if self._padded or (self.in_rows and (any(self._span) or not self._strict)):
            info[MASK] = real
        if self.in_rows:
            return Draw(info["index"].ravel(), real.shape, info, None, [None, self._time])
        info = {name: each.ravel() if self._padded else each[real] for name, each in info.items()}
        return Draw(info["index"], info["index"].shape, info)

    def arguments(self) -> Json:
        keys = {
            "traj_key": self._id,
            "truncated_key": self.truncated_key,
            "init_key": self.init_key,
            "slice_end_key": self.slice_end_key,
        }
        return {
            "num_slices": self.num_slices,
            "slice_len": self.slice_len,
            "end_keys": [list(key) for key in self._ends],
            **{name: key and list(key) for name, key in keys.items()},
            "strict_length": self._strict,
            "pad_output": self._padded,
            "output_layout": "batch_time" if self.in_rows else "flat",
            "time_dim_name": self._time,
            "span": self._span,
            **super().arguments(),
        }

    def export(self) -> dict[str, Chunked]:
        return {"stride": Chunked.of(np.array([self.trajectories.stride])), **super().export()}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        stride, adopt = saved_stride(source), super().read(source, slots)

        def take_over() -> None:
            self.trajectories.stride = stride
            self.trajectories.forget()
            adopt()

        return take_over


class SliceSamplerWithoutReplacement(SliceSampler):
    """A sampler that goes through the trajectories in passes, and draws one slice of each.

    Args:
        drop_last, shuffle: as for `SamplerWithoutReplacement`.
        others: the arguments of `SliceSampler`.
    """

    name, in_passes = "torchrl.SliceSamplerWithoutReplacement", True

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **others: Any) -> None:
        super().__init__(**others)
        self._drop_last, self._shuffle = flag("drop_last", drop_last), flag("shuffle", shuffle)
        self.end_pass()

    def shortage(self, count: int) -> Callable[[], str] | None:
        slices, length = self._shape(count)
        if (reason := super().shortage(count)) or not self._drop_last:
            return reason
        if (found := len(self._eligible(length)[0])) >= slices:
            return None
        return lambda: (
            f"The buffer has {found} trajectories to draw from, and drop_last=True drops any batch "
            f"of fewer than {slices}. Add more, or ask for fewer slices."
        )

    def begin_pass(self, random: Random) -> None:
        if self.position < len(self._lasts) and self._written == self.slots.next:
            self.passes += 1  # a pass that was left goes on, unless there was a write since
            return
        starts, lengths, _ = self.trajectories.runs()
        order = random.host.permutation(len(starts)) if self._shuffle else slice(None)
        lasts = starts + (lengths - 1) * self.trajectories.stride
        publish(self._follow, lasts[order], self.passes + 1, self.slots.next)

    def _follow(self, lasts: np.ndarray, passes: int, written: int = -1) -> None:
        """Go through the trajectories that have the steps with the numbers `lasts`."""
        self._lasts, self.position, self.passes, self._written = lasts, 0, passes, written

    def end_pass(self) -> None:
        self._follow(NO_SLOTS, self.passes)

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        (slices, length), runs = self._shape(count), self.trajectories.runs()
        ahead = self._lasts[self.position :]
        which = runs.ranks.searchsorted(self.trajectories.rank(ahead), "right") - 1
        fit = (ahead >= self.slots.first) & (runs.lengths[which] >= (length if self._strict else 1))
        found, least = fit.nonzero()[0][:slices], slices if self._drop_last else 1
        if len(found) < least:
            self.position = len(self._lasts)
            return NoBatch.END
        draw = self._placed(runs.starts[which[found]], runs.lengths[which[found]], length, random)
        is_last = np.count_nonzero(fit) - len(found) < least
        self.position += len(ahead) if is_last else int(found[-1]) + 1
        return draw

    def arguments(self) -> Json:
        return {**super().arguments(), "drop_last": self._drop_last, "shuffle": self._shuffle}

    def export(self) -> dict[str, Chunked]:
        return {**super().export(), "pass": Chunked.of(self._lasts[self.position :])}

    def read(self, source: Source, slots: Slots) -> Callable[[], None]:
        lasts, adopt = source.read("pass", (None,), np.int64), super().read(source, slots)
        follow = partial(self._follow, lasts[lasts < slots.next], self.passes)

        def take_over() -> None:
            adopt()
            follow()

        return take_over


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """A `SliceSampler` that draws by the priority of a slice's first step. Every step has one.

    Args:
        max_capacity, alpha, beta, eps, reduction, max_priority_within_buffer: as for
            `rlstore.PrioritizedSampler`.
        dtype: changes nothing, since priorities are float64.
        others: the arguments of `SliceSampler`.
    """

    name = "torchrl.PrioritizedSliceSampler"
    adds = (*SliceSampler.adds, "priority_weight", "index_generation")

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str | float = "max",
        *,
        max_priority_within_buffer: bool = False,
        **others: Any,
    ) -> None:
        SliceSampler.__init__(self, **others)
        arguments = max_capacity, alpha, beta, eps, reduction, max_priority_within_buffer
        PrioritizedSampler.__init__(self, *arguments)

    def shortage(self, count: int) -> Callable[[], str] | None:
        if (reason := super().shortage(count)) or self.eps**self.alpha:
            return reason
        return None if self._all_masses(self._shape(count)[1]).any() else lambda: VANISHED

    def _sizes(self, slots: np.ndarray, length: int) -> np.ndarray:
        """How many steps a slice from each of `slots` has, or 0 if none may start there."""
        runs, ranks = self.trajectories.runs(), self.trajectories.rank(self.slots.numbers(slots))
        which = runs.ranks.searchsorted(ranks, "right") - 1
        places = ranks - runs.ranks[which]
        left = runs.lengths[which] - places
        allowed = left >= length - self._reach(length)[1]
        return np.minimum(left, length) * (allowed if self._strict else allowed | (places == 0))

    def _all_masses(self, length: int) -> np.ndarray:
        """The mass of each stored step, oldest first, or 0 if no slice may start there."""
        slots = self.slots.by_age()
        return self.tree.leaves[slots] * (self._sizes(slots, length) > 0)

    def draw(self, count: int, random: Random) -> Draw:
        (slices, length), slots = self._shape(count), NO_SLOTS
        for attempt in range(_TRIES):
            tried = self.tree.draw(random.host.random(2 * slices << 2 * attempt))
            slots = np.concatenate([slots, tried[self._sizes(tried, length) > 0]])[:slices]
            if len(slots) == slices:
                break
        else:
            masses = self._all_masses(length)
            slots = self.slots.at(random.host.choice(len(masses), slices, p=masses / masses.sum()))
        starts, weights = self.slots.numbers(slots), self._weights(slots)
        draw = self._slices(starts, self._sizes(slots, length), length, priority_weight=weights)
        generations = self.generations.of(draw.info["index"])
        return draw._replace(info={**draw.info, "index_generation": generations})


def _key(key: GivenKey) -> Key | None:
    """A key as a user or a checkpoint gives it."""
    return None if key is None else as_key(key if isinstance(key, str) else tuple(key))
