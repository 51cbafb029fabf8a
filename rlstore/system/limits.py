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
from pathlib import Path

PROC = Path("/proc")
_NO_LIMIT = 2**62  # version 1 has no word for it, and gives a number above this


class _Cgroup:
    """A control group that this process is in, as version 2 shows it in `folder`."""

    LIMIT, USAGE = "memory.max", "memory.current"
    # The lines of `memory.stat` that the system drops before it kills.
    RECLAIMABLE: tuple[str, ...] = ("active_file", "inactive_file", "slab_reclaimable")

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.limit = self.number(self.LIMIT, math.inf)

    def free(self, held: int, swap: float) -> float:
        """The bytes left, given the `swap` that is free and `held` bytes known to be in use."""
        stat = _table(f"{self.folder}/memory.stat")
        reclaimable = sum(stat.get(name, 0) for name in self.RECLAIMABLE)
        usage = self.number(self.USAGE, 0) - reclaimable if stat else 0
        # Version 1 may limit memory and swap together.
        together = self.left("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        return min(self.limit - max(usage, 0 if swap else held) + swap, together + reclaimable)

    def left(self, limit: str, usage: str) -> float:
        return self.number(limit, math.inf) - self.number(usage, 0)

    def number(self, name: str, default: float) -> float:
        text = _text(f"{self.folder}/{name}").strip()
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else default


class _CgroupV1(_Cgroup):
    """One of version 1. It also tells of the groups above, which a container can't see."""

    LIMIT, USAGE = "memory.limit_in_bytes", "memory.usage_in_bytes"
    RECLAIMABLE = ("total_active_file", "total_inactive_file")

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        above = _table(f"{folder}/memory.stat").get("hierarchical_memory_limit", _NO_LIMIT)
        if above < min(self.limit, _NO_LIMIT):
            self.limit = above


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
    return any(mounted == number for mounted, *_ in _mounts("tmpfs"))


def _groups() -> tuple[_Cgroup, ...]:
    # Finding them takes longer than making a small buffer, but they may change.
    return _groups_at(PROC, int(time.monotonic()))


@lru_cache(maxsize=1)
def _groups_at(proc: Path, second: int) -> tuple[_Cgroup, ...]:
    """This process's own group, and those above it that can be seen from here."""
    lines = (line.split(":", 2) for line in _text(proc / "self/cgroup").splitlines())
    paths = {name: line[-1] for line in lines for name in line[1].split(",")}
    # Where both versions are mounted, only one has the memory controller. Version 2 names none.
    old = "memory" in paths
    if (path := paths.get("memory" if old else "")) is None:
        return ()
    own = path.rstrip("/").split("/")
    for _, root, point, options in _mounts("cgroup" if old else "cgroup2"):
        top = root.rstrip("/").split("/")
        if own[: len(top)] == top and (not old or "memory" in options):
            ends = range(len(own), len(top) - 1, -1)
            folders = ("/".join([point, *own[len(top) : end]]) for end in ends)
            return tuple(map(_CgroupV1 if old else _Cgroup, folders))
    return ()


def _mounts(kind: str) -> Iterator[tuple[str, str, str, list[str]]]:
    """The mounts of one kind: each one's device, the folder that it shows, where, and options."""
    for line in _text(PROC / "self/mountinfo").splitlines():
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] == kind:
            yield place[2], _unescaped(place[3]), _unescaped(place[4]), system[-1].split(",")


def _unescaped(path: str) -> str:
    first, *rest = path.split("\\")  # a backslash comes before three octal digits
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)


def _table(path: str | Path) -> dict[str, int]:
    """A file in which each line starts with a name and a number."""
    lines = map(str.split, _text(path).splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) > 1 and line[1].isdigit()}


def _text(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:  # this isn't Linux, or the group has no such setting
        return ""
