"""The exceptions. Each is an `Error` and also the built-in that a caller would catch."""

__all__ = [
    "ArgumentError",
    "CapacityError",
    "DiskError",
    "DtypeError",
    "EmptyError",
    "EntryError",
    "Error",
    "ExtraError",
    "RangeError",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "WaitError",
]


class Error(Exception):
    """The base of everything that rlstore raises on purpose."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument has a value or a type that makes no sense."""


class ShapeError(Error, ValueError):
    """A value has the wrong shape, rank or batch size."""


class DtypeError(Error, TypeError, ValueError):
    """A value has the wrong type, layout or device, or a cast would change it."""


class EntryError(Error, KeyError):
    """A key is missing, new, reserved or malformed."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes, with its line breaks escaped.
        return Exception.__str__(self)


class RangeError(Error, IndexError):
    """A slot or a time step is out of range."""


class EmptyError(Error, RuntimeError, ValueError):
    """There is nothing to sample or read."""


class WaitError(Error, TimeoutError):
    """A timeout passed while waiting for a batch, for room, for the lock or for a shard."""


class StateError(Error, RuntimeError):
    """The object can't do this now: it is closed, say, or belongs to another process."""


class CapacityError(Error, MemoryError):
    """The memory that was asked for can't be allocated."""


class DiskError(Error, OSError):
    """A folder or a file can't be used, or the disk is too small."""


class ExtraError(Error, ImportError):
    """An optional dependency isn't installed."""


class UnsupportedError(Error, TypeError, NotImplementedError):
    """The operation has no meaning for this object."""
