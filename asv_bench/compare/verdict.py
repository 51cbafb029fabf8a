"""From paired samples to a verdict.

Samples of one process share its luck with memory layout, so they aren't independent evidence.
The unit of evidence is a *round*: a fresh process for each tree, the two taking turns. Turns that
are neighbours in time share the machine's mood, which their ratio cancels.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

THRESHOLD = 0.05
CONFIRMING_ROUNDS = 4  # no change is called on fewer
# Student's t for a two-sided 99.8% interval, at 1, 2, ... degrees of freedom. It is consulted
# after every round, which gives noise many tries; at this width, under 1% of them end in an alarm.
STUDENT = (318.3, 22.33, 10.21, 7.173, 5.893, 5.208, 4.785, 4.501, 4.297, 4.144, 4.025, 3.930)
_LIMIT = math.log1p(THRESHOLD)


def log_ratio(base: Sequence[float], head: Sequence[float]) -> float:
    """One round: the median over its turns of log(head / base)."""
    return statistics.median(_turns(base, head))


def is_steady(base: Sequence[float], head: Sequence[float]) -> bool:
    """Whether a round's turns agree so well that their standard error is half the threshold."""
    turns = _turns(base, head)
    return len(turns) > 1 and statistics.stdev(turns) / math.sqrt(len(turns)) < _LIMIT / 2


def _turns(base: Sequence[float], head: Sequence[float]) -> list[float]:
    floor = 1e-30  # a tracked figure may be zero
    return [math.log(max(h, floor) / max(b, floor)) for b, h in zip(base, head, strict=True)]


@dataclass(frozen=True)
class Estimate:
    shift: float  # log(head / base)
    noise: float  # half the width of its interval
    rounds: int
    spread: float  # from the lowest round to the highest

    @classmethod
    def of(cls, rounds: Sequence[float]) -> "Estimate":
        """The trimmed mean with Tukey and McLaughlin's interval: a wild round can't sway it."""
        ordered, count = sorted(rounds), len(rounds)
        cut = count // 6
        kept = ordered[cut : count - cut]
        if count == 1:
            return cls(kept[0], math.inf, 1, 0)
        winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
        variance = statistics.variance(winsorised) * (count - 1) / (len(kept) * (len(kept) - 1))
        t = STUDENT[min(len(kept) - 1, len(STUDENT)) - 1]
        return cls(statistics.fmean(kept), t * math.sqrt(variance), count, ordered[-1] - ordered[0])

    @property
    def large(self) -> bool:
        return abs(self.shift) > _LIMIT

    @property
    def changed(self) -> bool:
        return self.large and abs(self.shift) > self.noise and self.rounds >= CONFIRMING_ROUNDS

    @property
    def settled(self) -> bool:
        """Whether more rounds would be wasted."""
        size = abs(self.shift)
        if self.changed:
            return size - self.noise > _LIMIT / 2
        if self.rounds < CONFIRMING_ROUNDS and self.spread > 2 * _LIMIT:
            return False  # a wild round may be hiding a change
        return size < _LIMIT / 2 or size + self.noise < _LIMIT
