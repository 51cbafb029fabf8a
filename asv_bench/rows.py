"""The kinds of row in the table of peers, and how each is measured."""

import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from asv_bench.timed import clock
from asv_bench.units import duration, figure
from asv_bench.workloads import Operation

Builder = Callable[[], Operation]
OURS = "rlstore"
TURN_SECONDS = 0.008


@dataclass(frozen=True)
class Faster:
    """rlstore is at least `times` as fast as `peer`."""

    times: float
    peer: str

    def judge(self, seconds: Mapping[str, float]) -> tuple[str, str, bool | None]:
        peer = self.peer
        target = f"≥ {self.times:g}× {peer}'s speed"
        if peer not in seconds:
            return "", target, None
        ratio = seconds[peer] / seconds[OURS]
        return f"{ratio:.2f}×", target, ratio >= self.times


@dataclass(frozen=True)
class Within:
    """rlstore takes at most `times` the time of `peer`."""

    times: float
    peer: str

    def judge(self, seconds: Mapping[str, float]) -> tuple[str, str, bool | None]:
        target = f"≤ {self.times:g}× the time of {self.peer}"
        if self.peer not in seconds:
            return "", target, None
        ratio = seconds[OURS] / seconds[self.peer]
        return f"{ratio:.2f}×", target, ratio <= self.times


@dataclass
class Outcome:
    """A row's cells by column, its (ratio, target, met) triples, and why any peer couldn't run."""

    cells: dict[str, str]
    verdicts: list[tuple[str, str, bool | None]]
    notes: list[str] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)  # each peer's time over rlstore's


@dataclass(frozen=True)
class Race:
    """Contenders that take turns at the same job; one must be named "rlstore".

    Each is a function that does the set-up and returns the call to time. A list of them is one
    contender's settings, of which the fastest counts. `per` is the number of operations in a call,
    for all contenders or by name.
    """

    name: str
    contenders: Mapping[str, Builder | Sequence[Builder]]
    targets: Sequence[Faster | Within] = ()
    per: int | Mapping[str, int] = 1

    def run(self, device: str, quick: bool) -> Outcome:
        entrants, notes = self._build()
        medians = race([operation for _, operation in entrants], device, 5 if quick else 21)
        seconds: dict[str, float] = {}
        for (name, _), median in zip(entrants, medians, strict=True):
            each = median / (self.per if isinstance(self.per, int) else self.per.get(name, 1))
            seconds[name] = min(each, seconds.get(name, each))
        cells = {n: duration(seconds[n]) if n in seconds else "can't run" for n in self.contenders}
        ratios = {name: each / seconds[OURS] for name, each in seconds.items() if name != OURS}
        return Outcome(cells, [target.judge(seconds) for target in self.targets], notes, ratios)

    def _build(self) -> tuple[list[tuple[str, Operation]], list[str]]:
        entrants, faults = [], {}
        for name, builders in self.contenders.items():
            for build in [builders] if callable(builders) else builders:
                try:
                    operation = build()
                    operation()
                except Exception as error:
                    if name == OURS:
                        raise
                    faults[name] = f"{type(error).__name__}: {error}".splitlines()[0]
                else:
                    entrants.append((name, operation))
        running = {name for name, _ in entrants}
        return entrants, [f"{n} can't run: {why}" for n, why in faults.items() if n not in running]


@dataclass(frozen=True)
class Limit:
    """A figure of rlstore's alone, such as bytes an item, that must not exceed `at_most`."""

    name: str
    measure: Callable[[], float]
    at_most: float
    unit: str

    def run(self, device: str, quick: bool) -> Outcome:
        value = self.measure()
        target = f"≤ {self.at_most:,g} {self.unit}"
        return Outcome(
            {OURS: f"{figure(value)} {self.unit}"}, [("", target, value <= self.at_most)]
        )


Row = Race | Limit


def race(operations: Sequence[Operation], device: str, turns: int) -> list[float]:
    """The median seconds a call of each operation, over turns taken in a rotating order."""
    now = clock(device)
    calls = [1] * len(operations)

    def turn(i: int) -> float:
        """Each turn sets the length of the next, since any call may be one that compiles."""
        operation = operations[i]
        while True:
            start = now()
            for _ in range(calls[i]):
                operation()
            seconds = (now() - start) / calls[i]
            if seconds * calls[i] >= TURN_SECONDS / 4:
                calls[i] = max(1, round(TURN_SECONDS / seconds))
                return seconds
            calls[i] *= 4

    gc.collect()
    gc.freeze()  # or one contender's garbage makes the collector walk the objects of all
    try:
        for i in range(len(operations)):
            turn(i)
        samples: list[list[float]] = [[] for _ in operations]
        for first in range(turns):
            for offset in range(len(operations)):
                i = (first + offset) % len(operations)
                samples[i].append(turn(i))
    finally:
        gc.unfreeze()
    return [statistics.median(times) for times in samples]
