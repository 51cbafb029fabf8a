"""Changes the `alpha` of a prioritized buffer, and with it the mass of every stored item."""

import weakref

import numpy as np

from rlstore.atomic import publish
from rlstore.buffer.core import Core
from rlstore.buffer.guard import Guard
from rlstore.errors import ArgumentError, StateError
from rlstore.samplers.priorities import MAX_MASS


def set_alpha(reference: "weakref.ref[Guard]", alpha: float) -> None:
    """What `sampler.alpha = alpha` does to the sampler's buffer, if that still exists."""
    if (guard := reference()) is not None:
        guard.run(_set_alpha, guard.core, alpha)


def _set_alpha(core: Core, alpha: float) -> None:
    sampler, drawer = core.prioritized, core.drawer
    assert sampler is not None
    core.refuse_capture()
    if alpha == (old := sampler.alpha):
        return
    if not old and len(core.slots):
        raise StateError(
            "With alpha=0 the sampler keeps no priorities, so they can't take another power. "
            "Nothing was changed.\nIn place of 0, use a small alpha, such as 1e-6."
        )
    drawer.catch_up()
    masses = drawer.export()["masses"].collect()
    slots = np.flatnonzero((masses >= 0) & core.slots.holds(np.arange(len(masses))))
    ratio = alpha / old if old else 0.0
    with np.errstate(over="ignore"):
        masses, peak = masses[slots] ** ratio, sampler.peak and np.float64(sampler.peak) ** ratio
    if masses.max(initial=peak) > MAX_MASS:
        raise ArgumentError(
            f"With alpha={alpha:g}, the largest priority so far would have a mass above "
            f"{MAX_MASS:g}. Nothing was changed.\nUse a smaller alpha."
        )

    def step() -> None:
        if len(slots):
            drawer.set_masses(slots, masses)
        sampler.take_alpha(alpha, float(peak))

    publish(step)
