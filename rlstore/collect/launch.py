"""The script that a worker runs. It starts a watchdog, and only then imports anything slow.

The watchdog is a process, because a thread could be locked out by a call that holds the GIL.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

GRACE = 2.0  # seconds in which to close the environments, before being killed


def launch(parent: int, channel: int, memory: int, path: list[str]) -> NoReturn:
    worker = os.getpid()
    if not (watchdog := os.fork()):
        os.close(channel)
        os.close(memory)
        _watch(parent, worker)
    sys.path[:] = path
    from rlstore.collect.worker import main

    try:
        main(channel, memory)
        os.kill(watchdog, signal.SIGKILL)
        os.waitpid(watchdog, 0)  # in a container, there may be no one else to collect it
    finally:
        _end_group()


def _watch(parent: int, worker: int) -> NoReturn:
    try:
        _wait_for_end(parent)
        os.kill(worker, signal.SIGTERM)
        time.sleep(GRACE)
    finally:
        _end_group()


def _wait_for_end(pid: int) -> None:
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):  # it has ended already, or this isn't a recent Linux
        with suppress(OSError):
            while True:
                os.kill(pid, 0)
                time.sleep(0.2)


def _end_group() -> NoReturn:
    """Kill the worker, with whatever its environments started."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        sys.exit("Only a Collector runs this.")
    launch(*json.loads(sys.argv.pop()))
