"""Importing this takes away what Windows lacks. As a plugin: `pytest -p tests.system.windows`."""

import mmap
import multiprocessing
import os
import signal
import sys
from multiprocessing import reduction

import filelock  # noqa: F401  # it has locks of its own for Windows, for which these stand in
import tensordict  # noqa: F401  # it and torch would look for the calls that they are built with

assert "rlstore.system" not in sys.modules
multiprocessing.set_start_method("spawn", force=True)
sys.modules.update(fcntl=None, resource=None)
LACKING = {
    os: "fork register_at_fork killpg getpgrp pread pwrite preadv posix_fallocate posix_fadvise "
    "fstatvfs sysconf memfd_create major minor O_DIRECTORY",
    mmap: "MADV_NORMAL MADV_RANDOM MADV_REMOVE MADV_WILLNEED",
    signal: "SIGKILL",
    reduction: "DupFd",
}
for module, names in LACKING.items():
    for name in names.split():
        vars(module).pop(name, None)
