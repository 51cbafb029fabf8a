"""Compiled loops and their twins in torch operations.

A module that imports Numba is itself imported only when one of its loops is about to run: write
`kernels.sumtree.assign(...)`, and not `from rlstore.kernels import sumtree`.
"""

import gc
import sys
from importlib import import_module
from types import ModuleType


def started() -> bool:
    """Whether Numba has been loaded, after which another loop costs little to load."""
    return f"{__name__}.jit" in sys.modules


def __getattr__(name: str) -> ModuleType:
    if name not in (
        "bins",
        "blocks",
        "chains",
        "gather",
        "groups",
        "heap",
        "links",
        "planes",
        "roster",
        "scan",
        "stacks",
        "sumtree",
        "walks",
    ):
        raise AttributeError(name)
    # Numba makes so many objects as it starts that the garbage collector would walk all of
    # torch's too, find nothing, and take a third of the time.
    if collecting := gc.isenabled():
        gc.disable()
    try:
        import_module(f"{__name__}.jit").start()
        return import_module(f"{__name__}.{name}")
    finally:
        if collecting:
            gc.enable()
