"""The import of an optional dependency."""

import importlib
from types import ModuleType

from rlstore.errors import ExtraError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose`, such as "Collecting", needs the extra that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, and lacks something of its own
        raise ExtraError(
            f"{purpose} needs {error.name}, which isn't installed.\n"
            f'In a checkout of rlstore, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
