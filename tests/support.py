"""Other processes, for tests."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def started(target, *arguments, method="fork"):
    if method != "spawn" and not hasattr(os, "fork"):
        pytest.skip("needs POSIX")
    process = multiprocessing.get_context(method).Process(
        target=target, args=arguments, daemon=True
    )
    process.start()
    return process


def succeed(*processes):
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def in_fork(target):
    succeed(started(target))


def python(*arguments, **options):
    """The output of a fresh interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stderr
    return done.stdout
