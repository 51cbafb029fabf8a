"""The one decorator for compiled loops, and their cache on disk.

Numba's own cache numbers a function's machine code in an index, so two processes that compile at
once can leave the index naming the other's code. It also runs whatever bytes it finds, and misses
changes to the files that a loop imports. Here Numba still chooses the folder and makes the bytes,
but each entry is one checked file that needs no index.
"""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_DIGEST_BYTES = hashlib.sha256().digest_size


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` at its first call, release the GIL in it, and cache it on disk."""
    loop = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(
        RuntimeError, OSError
    ):  # no folder for a cache is writable, or no source is found
        loop._cache = _Cache(function)
    return loop


class _Cache(FunctionCache):
    """Numba's cache of one function, kept in `_Entries`. Failing to write it is no error."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _Entries(stem, _origin(Path(function.__code__.co_filename).parent))

    def load_overload(self, signature: object, context: object) -> object:
        # Numba would first import all that its compiler knows, SciPy included, which takes as long
        # as importing Numba. Machine code that is compiled already needs only the runtime.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: object, result: object) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


class _Entries:
    """A file for each key, which is Numba's description of the argument types and the processor.

    A file starts with a digest of `origin` and of its other bytes. So one that is stale, cut short
    or damaged counts as missing, and is replaced once the function has been compiled again.
    """

    def __init__(self, stem: Path, origin: bytes) -> None:
        self._stem, self._origin = stem, origin

    def load(self, key: Hashable) -> object:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != _digest(self._origin, body):
            return None
        saved_key, code = pickle.loads(body)
        return code if saved_key == key else None

    def save(self, key: Hashable, code: object) -> None:
        body = dumps((key, code))
        unfinished = self._stem.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            unfinished.write_bytes(_digest(self._origin, body) + body)
            unfinished.replace(self._path(key))
        finally:
            unfinished.unlink(missing_ok=True)

    def _path(self, key: Hashable) -> Path:
        return Path(f"{self._stem}.{_digest(repr(key).encode()).hex()[:16]}.nbc")


@cache
def _origin(package: Path) -> bytes:
    """A digest of what the code of a package's loops depends on: its files and the compiler."""
    if not package.is_dir():
        raise NotADirectoryError(package)  # it is in an archive, so changes can't be seen
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    sources = (path.read_bytes() for path in sorted(package.glob("[!.]*.py")))
    return _digest(repr(versions).encode(), *sources)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


@compiled
def start() -> None:
    """Have Numba load what it leaves until the first call of any loop."""
