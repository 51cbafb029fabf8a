"""The manifest: what a folder holds, and which file has each array."""

import json
import math
import re
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rlstore.disk.streams import Json
from rlstore.errors import DiskError, Error

NAME = "manifest.json"
VERSION = 2  # the newest that can be read
MAX_BYTES = 16 << 20
FILE_NAME = re.compile(r"[0-9]{6,18}\.npy")
LIVE, UNFINISHED = "live", "unfinished"
KINDS = ("buffer", "workspace", LIVE, UNFINISHED)

_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<c(8|16)")


class Record(NamedTuple):
    """A manifest's description of one array and its file.

    The files of a live folder change all the time, so their records have no checksum.
    """

    file: str
    dtype: np.dtype
    shape: tuple[int, ...]
    crc32: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Manifest(NamedTuple):
    """What a folder holds: its kind, the JSON content that describes it, and its arrays by name."""

    kind: str
    content: Json
    arrays: dict[str, Record]

    def encode(self) -> bytes:
        arrays = {
            name: {"file": file, "dtype": dtype.str, "shape": list(shape), "crc32": crc32}
            for name, (file, dtype, shape, crc32) in self.arrays.items()
        }
        body = {
            "format": "rlstore",
            "version": version_of(self.content, self.arrays),
            "kind": self.kind,
            "content": self.content,
            "arrays": arrays,
        }
        data = json.dumps({**body, "crc32": checksum(body)}, allow_nan=False).encode()
        if len(data) > MAX_BYTES:
            raise DiskError(f"The manifest would pass the limit of {MAX_BYTES:,} bytes.")
        return data


def version_of(content: Json, arrays: Container[str]) -> int:
    """The oldest format version that can hold this."""
    storage = content.get("storage", {})
    newer = any("branches" in e or e["kind"] == "object" for e in storage.get("entries") or ())
    newer |= "late" in storage or "compress" in storage
    newer |= any(type(stack) is list for _, stack in storage.get("frame_stack", ()))
    return 2 if newer or "objects" in storage or "numbers" in arrays else content.get("version", 1)


def checksum(body: Json) -> int:
    """The CRC-32 of the manifest without its own "crc32", in one fixed spelling."""
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def decode(data: bytes, path: str) -> Manifest:
    """Parse a manifest that may be damaged, or not ours. `path` is for messages."""
    try:
        body = json.loads(data) if len(data) <= MAX_BYTES else None
    except (ValueError, RecursionError):
        raise damaged(path, "it isn't valid JSON") from None
    if not isinstance(body, dict) or body.get("format") != "rlstore":
        raise DiskError(f"{path} isn't an rlstore manifest.")
    version = body.get("version")
    if type(version) is int and version > VERSION:
        raise DiskError(
            f"{path} has format version {version}, but this rlstore reads up to {VERSION}. "
            "Upgrade rlstore."
        )
    try:
        if body.pop("crc32") != checksum(body):
            raise ValueError("its checksum doesn't match")
        return _checked(body)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: str, reason: object) -> DiskError:
    reason = f"it lacks {reason}" if type(reason) is KeyError else reason
    return DiskError(f"{path} is damaged: {reason}. Restore it from a copy.")


@contextmanager
def malformed(where: str) -> Iterator[None]:
    """Report the plain errors that nonsense in saved content causes as damage to `where`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        if isinstance(error, Error):
            raise
        raise damaged(where, error) from error


@contextmanager
def distrusted() -> Iterator[None]:
    """Inside `malformed`: the refusal of a saved value is damage, not the caller's fault."""
    try:
        yield
    except Error as error:
        if isinstance(error, (OSError, MemoryError, ImportError)):
            raise
        raise ValueError(str(error).splitlines()[0].rstrip(".")) from error


def _checked(body: Json) -> Manifest:
    kind, content = body["kind"], body["content"]
    if type(body["version"]) is not int or body["version"] < 1:
        raise ValueError("its version isn't a positive integer")
    if kind not in KINDS or not isinstance(content, dict):
        raise ValueError("its kind or content is unknown")
    arrays = {name: _record(name, entry, kind == LIVE) for name, entry in body["arrays"].items()}
    if len({record.file for record in arrays.values()}) < len(arrays):
        raise ValueError("two arrays share a file")
    return Manifest(kind, content, arrays)


def _record(name: str, entry: Json, live: bool) -> Record:
    file, dtype, shape, crc32 = entry["file"], entry["dtype"], entry["shape"], entry["crc32"]
    if not FILE_NAME.fullmatch(file):
        raise ValueError(f"it names the file {file!r}, which isn't one of its folder's own")
    sizes = isinstance(shape, list) and all(type(n) is int and 0 <= n < 2**62 for n in shape)
    if not (sizes and len(shape) <= 64 and _DTYPE.fullmatch(dtype)):
        raise ValueError(f"the array {name!r} has an impossible dtype or shape")
    if not (crc32 is None if live else type(crc32) is int):
        raise ValueError(f"the array {name!r} has an impossible checksum")
    return Record(file, np.dtype(dtype), tuple(shape), crc32)
