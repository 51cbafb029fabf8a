"""How much memory this process may use before the system kills it.

Containers and job schedulers set a limit through Linux's control groups. It isn't felt when memory
is allocated, only when the pages are first written. Groups nest, and the limit of each one holds
for all the processes below it together.
"""

import math
import os
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")
_NO_LIMIT = 2**62  # version 1 has no word for it, and gives a number above this


class _Names(NamedTuple):
    """What one version of control groups calls its files, and the lines of `memory.stat`."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # parts of the usage that the system drops before it kills


_V1 = _Names(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


class _Cgroup(NamedTuple):
    """A control group that this process is in."""

    folder: Path
    names: _Names
    limit: float

    def free(self, held: int, swap: float) -> float:
        """The bytes left, given the `swap` that is free and `held` bytes known to be in use."""
        stat = _table(self.folder / "memory.stat")
        reclaimable = sum(stat.get(name, 0) for name in self.names.reclaimable)
        usage = self.number(self.names.usage, 0) - reclaimable if stat else 0
        # Version 1 may limit memory and swap together.
        together = self.left("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        return min(self.limit - max(usage, 0 if swap else held) + swap, together + reclaimable)

    def left(self, limit: str, usage: str) -> float:
        return self.number(limit, math.inf) - self.number(usage, 0)

    def number(self, name: str, default: float) -> float:
        text = _text(self.folder / name).strip()
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else default


@cache
def machine_bytes() -> float:
    """The machine's memory. Windows doesn't say, but refuses an allocation that it can't keep."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        return math.inf


def memory_limit() -> float:
    """The lowest limit of this process's control groups, or infinity. This is quick."""
    return min([group.limit for group in _groups()], default=math.inf)


def memory_left(held: int = 0) -> float:
    """The bytes that can still be written without passing a limit, swap included.

    `held` bytes are known to be in use, which matters where a sandbox doesn't report the usage.
    """
    groups = _groups()
    swaps = (group.left("memory.swap.max", "memory.swap.current") for group in groups)
    swap = max(min([1024 * _table(PROC / "meminfo").get("SwapFree:", 0), *swaps]), 0)
    return min([math.inf, *(group.free(held, swap) for group in groups if group.limit < math.inf)])


def is_in_ram(descriptor: int) -> bool:
    """Whether the file is on a tmpfs, such as /dev/shm, and so counts as memory."""
    device = os.fstat(descriptor).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(mount.device == number for mount in _mounts("tmpfs"))


def _groups() -> tuple[_Cgroup, ...]:
    # Finding them takes longer than making a small buffer, but they may change.
    return _groups_at(PROC, int(time.monotonic()))


@lru_cache(maxsize=1)
def _groups_at(proc: Path, second: int) -> tuple[_Cgroup, ...]:
    """This process's own group, and those above it that can be seen from here."""
    lines = (line.split(":", 2) for line in _text(proc / "self/cgroup").splitlines())
    paths = {name: line[-1] for line in lines for name in line[1].split(",")}
    # Where both versions are mounted, only one has the memory controller. Version 2 names none.
    names, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get(""))
    for mount in _mounts("cgroup2" if names is _V2 else "cgroup"):
        wanted = names is _V2 or "memory" in mount.options
        if wanted and path is not None and PurePosixPath(path).is_relative_to(mount.root):
            inside = PurePosixPath(path).relative_to(mount.root)
            return tuple(
                _group(Path(mount.point, each), names) for each in (inside, *inside.parents)
            )
    return ()


def _group(folder: Path, names: _Names) -> _Cgroup:
    group = _Cgroup(folder, names, math.inf)
    limit = group.number(names.limit, math.inf)
    if names is _V1:  # it also tells of the groups above, which a container can't see
        limit = min(limit, _table(folder / "memory.stat").get("hierarchical_memory_limit", limit))
    return group._replace(limit=limit) if limit < _NO_LIMIT else group


class _Mount(NamedTuple):
    """A line of /proc/self/mountinfo: the folder `root` of a file system appears at `point`."""

    device: str
    root: str
    point: str
    options: list[str]


def _mounts(kind: str) -> Iterator[_Mount]:
    """Those of the file systems of one kind."""
    for line in _text(PROC / "self/mountinfo").splitlines():
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] == kind:
            root, point = map(_unescaped, place[3:5])
            yield _Mount(place[2], root, point, system[-1].split(","))


def _unescaped(path: str) -> str:
    first, *rest = path.split("\\")  # a backslash comes before three octal digits
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)


def _table(path: Path) -> dict[str, int]:
    """A file in which each line starts with a name and a number."""
    lines = map(str.split, _text(path).splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) > 1 and line[1].isdigit()}


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:  # this isn't Linux, or the group has no such setting
        return ""
