"""One line that says where figures were measured."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path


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
