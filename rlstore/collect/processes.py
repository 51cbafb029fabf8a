"""The parent's side of worker processes.

A worker is a new interpreter, so it inherits no threads, locks or CUDA state, and never runs the
caller's script again. It leads a process group, so that whatever it starts ends with it.
"""

import inspect
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

import cloudpickle
import torch

from rlstore import errors
from rlstore.collect import launch
from rlstore.collect.environments import too_few
from rlstore.collect.handover import SharedFile, read
from rlstore.collect.settings import Policies, Settings, each_of
from rlstore.errors import ArgumentError, Error, StateError
from rlstore.schema.recycling import Recycler
from rlstore.system import require_posix
from rlstore.system.files import nameless_file
from rlstore.workspace.core import Workspace

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self, number: int, cleanup: ExitStack) -> None:
        self.number, self.count = number, 0
        self.policy: bytes | None = None  # one that it hasn't been sent yet
        self.file = SharedFile(nameless_file(on_disk=False))
        cleanup.callback(self.file.close)
        self.connection, theirs = Pipe()
        cleanup.callback(self.connection.close)
        with theirs:
            files = theirs.fileno(), self.file.descriptor
            arguments = json.dumps([os.getpid(), *files, list(map(str, sys.path))])
            self.process = subprocess.Popen(
                [sys.executable, "-P", launch.__file__, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                start_new_session=True,
                env={**os.environ, **_ONE_THREAD},
            )

    def send(self, *message: object) -> None:
        try:
            self.connection.send(message)
        except OSError:
            raise self.failure() from None

    def receive(self) -> Any:
        try:
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            raise self.failure() from None
        if kind == "failed":
            raise self._raised(*content)
        return content

    def failure(self) -> Error:
        """Why it has ended: what it last said, or else its exit status."""
        with suppress(EOFError, OSError):
            while self.connection.poll():
                kind, content = self.connection.recv()
                if kind == "failed":
                    return self._raised(*content)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(launch.GRACE)
        status = self.process.returncode
        how = "closed its connection" if status is None else f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return StateError(f"{self} {how}. The collector is closed.")

    def _raised(self, ours: str | None, summary: str, trace: str) -> Error:
        kind = getattr(errors, ours) if ours else StateError
        return kind(f"{self} raised {summary}\n\nIn the worker:\n{trace}".rstrip())

    def __str__(self) -> str:
        return f"Worker {self.number} (pid {self.process.pid})"


class Workers:
    """A collector's worker processes.

    Worker i has `shares[i]` environments, or for None as many as the factory makes.
    """

    def __init__(
        self,
        factory: Callable[[], object] | None,
        policy: Policies | None,
        shares: list[int | None],
        first_stream: int,
        settings: Settings,
        cleanup: ExitStack,
    ) -> None:
        require_posix(
            "A Collector with workers",
            "Leave workers= out. For processes, pass a Gymnasium AsyncVectorEnv as the env.",
        )
        job, sent = _pickled("env", (factory, settings)), _pickled_policy(policy)
        self.all: list[Worker] = []
        self.busy: list[Worker] = []  # in the order in which they were asked
        self._memory = Recycler()
        cleanup.callback(self._memory.close)
        files = cleanup.enter_context(ExitStack())
        cleanup.callback(_stop, self.all)
        for number in range(len(shares)):
            self.all.append(Worker(number, files))
        for worker, share in zip(self.all, shares, strict=True):
            worker.send(job, share, (first_stream, worker.number), torch.get_default_dtype())
        for worker, (count, vectorised) in zip(self.all, self._answers(), strict=True):
            if len(shares) > 1 and shares[0] is None and not vectorised:
                raise too_few(1, len(shares))
            worker.count = count
            worker.send(first_stream, sent)
            first_stream += count
        self._answers()

    def update(self, policy: Policies | None) -> None:
        """Send the policy, as it is now, with each worker's next request."""
        sent = _pickled_policy(policy)
        for worker in self.all:
            worker.policy = sent

    def ask(self, worker: Worker, *request: object) -> None:
        policy, worker.policy = worker.policy, None  # another thread may set one during the send
        worker.send(policy, *request)
        self.busy.append(worker)

    def take_all(self) -> Workspace:
        """The batches of all workers, side by side."""
        notes = zip(self.all, self._answers(), strict=True)
        self.busy.clear()
        return read([(worker.file, note) for worker, note in notes], self._memory)

    def take_first(self) -> tuple[Worker, Workspace]:
        """The batch that was asked for earliest, of those that are finished."""
        worker = self._ready(self.busy)
        self.busy.remove(worker)
        return worker, read([(worker.file, worker.receive())], self._memory)

    def _answers(self) -> list[Any]:
        answers: dict[Worker, Any] = {}
        while waiting := [worker for worker in self.all if worker not in answers]:
            worker = self._ready(waiting)
            answers[worker] = worker.receive()
        return [answers[worker] for worker in self.all]

    def _ready(self, workers: list[Worker]) -> Worker:
        while True:
            # A dead worker's connection stays open if a process that it forked still has it.
            ready = wait([worker.connection for worker in workers], timeout=0.2)
            for worker in self.all:
                if worker.process.poll() is not None:
                    raise worker.failure()
            for worker in workers:
                if worker.connection in ready:
                    return worker


def _stop(workers: list[Worker]) -> None:
    try:
        for worker in workers:
            worker.process.terminate()
        deadline = time.monotonic() + launch.GRACE
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.wait()


def _pickled(name: str, value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ArgumentError(
            f"{name} can't be sent to a worker: {type(error).__name__}: {error}\n"
            "Keep open files, locks and the like out of it, or pass workers=0."
        ) from error


def _pickled_policy(policy: Policies | None) -> bytes:
    for each in each_of(policy):
        _check_travels(each)
    return _pickled("policy", policy)


def _check_travels(policy: object) -> None:
    """Refuse a function that travels by name: it would find the worker's own, stale, network."""
    if inspect.isfunction(policy) and policy.__module__ != "__main__":
        by_name = getattr(sys.modules.get(policy.__module__), policy.__qualname__, None) is policy
        for name in policy.__code__.co_names if by_name else ():
            if isinstance(policy.__globals__.get(name), torch.nn.Module):
                raise ArgumentError(
                    f"The policy {policy.__qualname__} uses the global {name!r} of the module "
                    f"{policy.__module__}, which a worker would build anew, with other weights.\n"
                    "Pass a module, a closure or a functools.partial that holds the network."
                )
