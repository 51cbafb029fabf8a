"""All that depends on the operating system: locks, files, mapped pages and memory limits.

Each module imports on any system. What a system can't do is refused when it is asked for.
"""

from rlstore.errors import UnsupportedError

try:
    import fcntl  # noqa: F401

    POSIX = True
except ImportError:  # Windows
    POSIX = False


def require_posix(feature: str, advice: str) -> None:
    """Refuse `feature` on Windows."""
    if not POSIX:
        raise UnsupportedError(
            f"{feature} needs a POSIX system, such as Linux, macOS or WSL, to lock open files and "
            f"hand them to other processes. This system can't.\n{advice}"
        )
