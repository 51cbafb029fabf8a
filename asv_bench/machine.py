"""Where figures were measured."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    name: str  # results are kept under it
    cpu: str
    cores: str
    python: str
    torch: str | None = None  # None: not recorded
    gpu: str | None = None  # "": it has no CUDA card. None: not recorded

    def __str__(self) -> str:
        parts = [
            f"{self.cpu}, {self.cores} cores" if self.cpu else "CPU not recorded",
            "no CUDA card" if self.gpu == "" else self.gpu,
            f"torch {self.torch or 'not recorded'}",
            self.python and f"Python {self.python}",
        ]
        return "; ".join(filter(None, parts))


def current(gpu: str | None, name: str | None = None) -> Machine:
    """This machine. Unless it is given a name, its hardware is its name."""
    name = name or hardware(gpu)
    python, torch = platform.python_version(), metadata.version("torch")
    return Machine(name, processor(), str(os.cpu_count()), python, torch, gpu)


def hardware(gpu: str | None = None) -> str:
    return re.sub(r"\W+", "-", f"{gpu or ''} {processor()} {os.cpu_count()} cores".strip())


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def describe(*extra_packages: str) -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "tensordict", "numpy", "numba", *extra_packages):
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    return f"{processor()}, {os.cpu_count()} cores, {platform.system()}; {', '.join(versions)}"
