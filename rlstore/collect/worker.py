"""What runs in a worker process. It answers each of its parent's messages with one of its own."""

import pickle
import random
import signal
import sys
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np
import torch

from rlstore import errors
from rlstore.collect import handover
from rlstore.collect.runner import Runner


def main(channel: int, memory: int) -> None:
    signal.signal(signal.SIGTERM, _stop)
    torch.set_num_threads(1)
    connection = Connection(channel)
    try:
        with ExitStack() as cleanup:
            try:
                _serve(connection, memory, cleanup)
            except BaseException as error:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # let the environments close
                kind = type(error)
                ours = kind.__name__ if kind.__module__ == errors.__name__ else None
                summary = f"{kind.__name__}: {error}"
                with suppress(OSError):
                    connection.send(("failed", (ours, summary, traceback.format_exc())))
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()


def _serve(connection: Connection, memory: int, cleanup: ExitStack) -> NoReturn:
    job, count, number, default_dtype = connection.recv()
    torch.set_default_dtype(default_dtype)
    env, settings = pickle.loads(job)
    if settings.seed is not None:  # for environments and policies that use the global generators
        seed = int(np.random.SeedSequence(settings.seed, spawn_key=number).generate_state(1)[0])
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)
    else:
        torch.seed()
    runner = Runner(env, count, settings, cleanup)
    connection.send(("opened", (runner.count, runner.vectorised)))
    first_stream, policy = connection.recv()
    runner.start(first_stream, pickle.loads(policy))
    connection.send(("started", None))
    while True:
        policy, *request = connection.recv()
        if policy is not None:
            runner.policy = pickle.loads(policy)
        connection.send(("collected", handover.write(memory, runner.collect(*request))))


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit("it received SIGTERM")
