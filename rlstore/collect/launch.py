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
        _wait_for_end(parent, worker)
        # If the worker has died, what it forked ends at once: that may have its connection, and
        # the parent would wait forever to send on it.
        if os.getppid() == worker:
            os.kill(worker, signal.SIGTERM)
            time.sleep(GRACE)
    finally:
        _end_group()


def _wait_for_end(parent: int, worker: int) -> None:
    try:
        select.select([os.pidfd_open(parent), os.pidfd_open(worker)], [], [])
    except (AttributeError, OSError):  # one has ended already, or this isn't a recent Linux
        with suppress(OSError):
            while os.getppid() == worker:
                os.kill(parent, 0)
                time.sleep(0.2)


def _end_group() -> NoReturn:
    """Kill the worker, with whatever its environments started."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        sys.exit("Only a Collector runs this.")
    launch(*json.loads(sys.argv.pop()))
