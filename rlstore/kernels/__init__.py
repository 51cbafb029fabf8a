"""Compiled loops and their twins in torch operations.

A module that imports Numba is itself imported only when one of its loops is about to run: write
`kernels.sumtree.assign(...)`, and not `from rlstore.kernels import sumtree`.
"""

import sys
from importlib import import_module
from types import ModuleType

from rlstore.lazy import without_collections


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
    return without_collections(_load, name)


def _load(name: str) -> ModuleType:
    import_module(f"{__name__}.jit").start()
    return import_module(f"{__name__}.{name}")
