"""What the prioritized samplers have in common: priorities in, masses and weights out."""

from abc import abstractmethod
from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from rlstore import kernels
from rlstore.arguments import real
from rlstore.atomic import publish
from rlstore.disk.streams import Chunked, Json, Source
from rlstore.errors import ArgumentError
from rlstore.memory.base import Memory
from rlstore.samplers.base import BaseSampler, Drawer
from rlstore.samplers.generations import Generations
from rlstore.samplers.tree import MassTree
from rlstore.slots.base import Slots

MAX_MASS = 1e290  # so that the sum over any storage stays finite
VANISHED = "Every stored priority is 0. Set a positive one, or make eps positive."


class Prioritized(BaseSampler):
    """A sampler that draws slots in proportion to their masses.

    A slot's mass is `q = (priority + eps) ** alpha`.
    """

    adds: tuple[str, ...] = ("index", "priority_weight", "index_generation")
    tree: MassTree
    generations: Generations  # given by the buffer
    on_alpha: Callable[[float], None] | None = None  # likewise: it gives the masses a new alpha
    # Whether alpha was reassigned, and to what. A buffer keeps these where its processes see them.
    _power: "memoryview[float] | tuple[float, float]" = (0.0, 0.0)

    def __init__(self, alpha: float, beta: float, eps: float, reduction: str | float) -> None:
        self._alpha, self._eps = real("alpha", alpha, 0, 100), real("eps", eps, 0, 100)
        self.beta = beta
        if isinstance(reduction, str) and reduction not in ("max", "mean"):
            raise ArgumentError(
                f'reduction must be "max", "mean" or a number from 0 to 1, but is {reduction!r}.'
            )
        self._reduction = (
            reduction if isinstance(reduction, str) else real("reduction", reduction, 0, 1)
        )

    @property
    def priorities(self) -> "Prioritized":
        return self

    def masses(self) -> tuple[float, float]:
        return self.tree.total, self.tree.least

    @property
    def peak(self) -> float:
        """The largest mass so far, or 0. It can be raised."""
        return self._peak.item()

    @peak.setter
    def peak(self, mass: float) -> None:
        if mass > self._peak.item():
            self._peak[0] = mass

    @property
    def alpha(self) -> float:
        """The power of the priorities. If it is reassigned, those that are stored take it too."""
        return self._power[1] if self._power[0] else self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        alpha = real("alpha", value, 0, 100)
        if self.on_alpha:
            self.on_alpha(alpha)
        self._alpha = alpha

    @property
    def annealed(self) -> bool:
        """Whether alpha has changed since the buffer was made."""
        return bool(self._power[0])

    def take_alpha(self, alpha: float, peak: float) -> None:
        """Note that the masses, and the largest so far, are now those under `alpha`."""
        assert isinstance(self._power, memoryview)
        self._peak[0], self._power[1], self._power[0], self._alpha = peak, alpha, 1.0, alpha

    @property
    def _limit(self) -> float:
        """The largest priority that is taken."""
        return (MAX_MASS if (alpha := self.alpha) <= 1 else MAX_MASS ** (1 / alpha)) - self._eps

    @property
    def _first_mass(self) -> float:
        return (1 + self._eps) ** self.alpha

    @property
    def eps(self) -> float:
        """What is added to each priority, so that every item can be drawn."""
        return self._eps

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be reassigned, to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = real("beta", value)

    @property
    def max_share(self) -> float:
        """The weight of the maximum, against the mean, when several errors make one priority."""
        return {"max": 1.0, "mean": 0.0}.get(self._reduction, self._reduction)  # type: ignore[arg-type,return-value]

    def _bind_peak(self, memory: Memory) -> None:
        # The largest mass so far; 0 stands for that of a priority of 1.
        self._peak = memory.block("peak", (1,), torch.float64)
        self._power = cast("memoryview[float]", memory.block("power", (2,), torch.float64).data)

    def new_mass_rule(self) -> tuple[float, bool]:
        """How an item that comes without a priority gets its mass.

        Return that mass, and whether the largest stored mass takes its place if there is one.
        """
        return max(self._peak.item(), self._first_mass), False

    def _new_mass(self) -> float:
        mass, largest = self.new_mass_rule()
        return (largest and self.tree.most) or mass

    @abstractmethod
    def known(self) -> tuple[range, np.ndarray]:
        """The numbers of the items that this has seen, and an array with their masses by slot."""

    def check_priorities(self, priorities: np.ndarray) -> None:
        """Refuse flat float64 `priorities` unless they are all valid."""
        valid = (priorities >= 0) & (priorities <= self._limit)
        if not valid.all():
            position = valid.argmin()
            raise ArgumentError(
                f"A priority must be a number from 0 to {self._limit:.3g}, but the one at position "
                f"{position} is {priorities[position]}. Nothing was changed.\n"
                "Pass the absolute error, and look for what made it NaN or infinite."
            )

    def screened(
        self, slots: np.ndarray, priorities: np.ndarray, generations: np.ndarray | None
    ) -> np.ndarray:
        """Check a flat update, and return its slots, with -1 for those whose item is gone."""
        stored = self.slots
        if not kernels.sumtree.in_range(slots, priorities, self._limit, stored.capacity):
            self.check_priorities(priorities)
        elif generations is None and len(stored) == stored.capacity:
            return slots
        return np.where(self.generations.present(slots, generations), slots, -1)

    def assign(self, drawer: Drawer, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Give checked priorities to `drawer`, which is this or its twin. Slot -1 is skipped."""
        if len(slots):
            masses = (priorities + self._eps) ** self.alpha
            drawer.catch_up()
            publish(self._store, drawer, slots, masses)

    def inherit(
        self, drawer: Drawer, masses: np.ndarray, peak: float, alpha: float, eps: float
    ) -> None:
        """Give the first slots the priorities that had these `masses` under `alpha` and `eps`.

        A negative mass stands for none. With an alpha of 0, the masses tell nothing.
        """
        slots = (masses >= 0).nonzero()[0]
        masses = np.append(masses[slots], peak)
        if (alpha, eps) != (self.alpha, self._eps):
            if not alpha:
                return
            priorities = (masses ** (1 / alpha) - eps).clip(0, self._limit)
            masses = (priorities + self._eps) ** self.alpha
        drawer.catch_up()
        self._store(drawer, slots, masses[:-1])
        self.peak = masses[-1]

    def _store(self, drawer: Drawer, slots: np.ndarray, masses: np.ndarray) -> None:
        drawer.set_masses(slots, masses)
        kernels.sumtree.raise_peak(self._peak, slots, masses)

    def _weights(self, slots: np.ndarray) -> np.ndarray:
        # As a power of a ratio that is at most 1, this can't overflow.
        return ((self.tree.least / self.tree.leaves.take(slots)) ** self._beta).astype(np.float32)

    def arguments(self) -> Json:
        return {
            "alpha": self.alpha,
            "beta": self._beta,
            "eps": self._eps,
            "reduction": self._reduction,
        }

    def export(self) -> dict[str, Chunked]:
        return self.exported(self.known()[1])

    def exported(self, masses: np.ndarray) -> dict[str, Chunked]:
        """The arrays that a checkpoint holds, if the slots have these masses."""
        arrays = {"masses": masses[: self.slots.filled], "peak": self._peak}
        return {name: Chunked.of(array) for name, array in arrays.items()}

    def _read(
        self, source: Source, slots: Slots, least: float, adopt: Callable[[np.ndarray], None]
    ) -> Callable[[], None]:
        masses = source.read("masses", (slots.filled,), np.float64)
        peak = source.read("peak", (1,), np.float64)
        if not all(((a >= least) & (a <= 2 * MAX_MASS)).all() for a in (masses, peak)):
            raise ValueError("its priorities are impossible")

        def take_over() -> None:
            self._peak[:] = peak
            adopt(masses)

        return take_over
