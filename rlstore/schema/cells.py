"""Strings and other plain Python values, such as chat messages, as bytes and back."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from enum import Enum
from typing import TypeAlias

import numpy as np

from rlstore.errors import DtypeError
from rlstore.schema.arrays import is_plain
from rlstore.schema.foreign import record_of

Cell: TypeAlias = str | bytes
"""One element of a text leaf: a string as it is, or any other value as `cell_of` encodes it."""

# These begin a cell that isn't a string. UTF-8 has neither byte.
_JSON, _BYTES = b"\xff", b"\xfe"
_CODEC = ("utf-8", "surrogatepass")  # any Python string survives, even half a surrogate pair
_CONSTANTS = frozenset({str, int, float, bool, type(None)})
_BASE64 = "\0"  # the only key of a dict that stands for bytes within JSON
_dumps = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode

NONE, EMPTY = _JSON + b"null", _JSON + b"[]"


def cell_of(value: object) -> Cell:
    """The cell of a string, of bytes, or of a value that JSON can hold. Others are refused."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray)):
        return _BYTES + value
    try:
        return _JSON + _dumps(_as_json(value)).encode(*_CODEC)
    except RecursionError:
        raise DtypeError("is nested too deeply, or contains itself.") from None


def value_of(cell: Cell) -> object:
    """Undo `cell_of`. Tuples come back as lists, and records as dicts."""
    if isinstance(cell, str):
        return cell
    if cell[:1] == _BYTES:
        return cell[1:]
    text = cell[1:].decode(*_CODEC)
    return json.loads(text, object_hook=_as_bytes) if "\\u0000" in text else json.loads(text)


def _as_bytes(fields: dict[str, str]) -> object:
    return b64decode(fields[_BASE64]) if _BASE64 in fields else fields


def to_bytes(cell: Cell) -> bytes:
    return cell.encode(*_CODEC) if isinstance(cell, str) else cell


def from_bytes(data: bytes) -> Cell:
    return data if data[:1] in (_JSON, _BYTES) else data.decode(*_CODEC)


def is_document(value: object) -> bool:
    """Whether a list has a string or bytes somewhere, and nothing that JSON can't hold."""
    try:
        return _has_text(_as_json(value))
    except (DtypeError, RecursionError):
        return False


def _has_text(value: object) -> bool:
    if isinstance(value, (dict, list)):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _as_json(value: object) -> object:
    """`value` in JSON's own types. The encoder would turn a key such as 1 into "1" unasked."""
    if type(value) in _CONSTANTS:
        return value
    if isinstance(value, (dict, Mapping)) and not hasattr(value, "batch_size"):
        for name in value:
            if not isinstance(name, str) or name == _BASE64:
                raise DtypeError(f"has a dict with the key {name!r}.\nUse another, and a string.")
        return {name: _as_json(entry) for name, entry in value.items()}
    if isinstance(value, (list, tuple)):
        if hasattr(value, "_asdict"):
            return _as_json(value._asdict())
        return [_as_json(entry) for entry in value]
    if isinstance(value, (bytes, bytearray)):
        return {_BASE64: b64encode(value).decode()}
    if isinstance(value, Enum):
        return _as_json(value.value)
    if (type(value) is np.ndarray or is_plain(value)) and value.shape == (0,):
        return []  # which a TensorDict had turned into a tensor
    if isinstance(value, (np.ndarray, np.generic)):
        kinds = "OSUT" if isinstance(value, np.ndarray) else "biufU"
        if value.dtype.kind in kinds and value.dtype.char != "g":
            return _as_json(value.tolist())
    elif isinstance(value, (str, int, float)):
        return value
    elif not hasattr(value, "batch_size") and (fields := record_of(value, 0)) is not None:
        return _as_json(fields)
    raise DtypeError(
        f"has a {type(value).__name__} among its Python values, which may be strings, numbers, "
        "bytes, None, and lists and dicts of those.\nConvert it, as with .tolist(), or give it "
        "a key of its own."
    )
