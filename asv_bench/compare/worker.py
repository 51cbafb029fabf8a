"""A process that runs the suite's benchmarks on one tree, a sample at a time, when told to."""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import pkgutil
import random
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from asv_runner import discovery
from asv_runner.benchmarks.mark import SkipNotImplemented

from asv_bench import catalog, trees
from asv_bench.catalog import Case

_ARGUMENTS = re.compile(r"unexpected keyword argument|positional argument|takes no arguments")
_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")
ONE_SAMPLE = {"repeat": 1, "number": 1, "warmup_time": 0, "min_run_count": 1}


@dataclass(frozen=True)
class Fault:
    """Why a tree gave no figure. "missing": the suite asked for something that the tree lacks."""

    kind: Literal["skipped", "missing", "crashed"]
    detail: str


@dataclass(frozen=True)
class Discovery:
    entries: list[catalog.Entry]
    faults: dict[str, Fault]  # by family, where its file can't be imported
    has_cuda: bool


class Worker:
    """The parent's handle. `ask` starts a method of `Session`; `answer` waits for its result."""

    def __init__(self, tree: Path, suite: Path, timeout: float, fork: bool = True) -> None:
        context = multiprocessing.get_context("forkserver" if fork else "spawn")
        context.set_forkserver_preload(["asv_bench.compare.preload"])
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory(prefix="rlstore-bench-")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, tree, suite, self._folder.name))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, as `answer` will say
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
            return Fault("crashed", f"no answer in {self._timeout:g} s")
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            log = Path(self._folder.name, "log")
            output = log.read_text(errors="replace")[-1000:] if log.exists() else ""
            return Fault("crashed", f"{output}\nthe process died: {how}".strip())

    def close(self) -> None:
        self._pipe.close()
        self._process.join(1)
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def serve(pipe: Connection, tree: Path, suite: Path, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    multiprocessing.set_start_method(None, force=True)  # a benchmark's own, as under plain asv
    os.chdir(folder)  # `python -c` in the checkout would import the checkout's rlstore
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.dont_write_bytecode = False  # or each of the many workers would compile the tree anew
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.path[:0] = [str(tree)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.getenv("PYTHONPATH")]))
    trees.require_imported_from(tree)
    session = Session(tree, suite)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return session.finish()
        try:
            result = getattr(session, method)(*arguments)
        except Exception as error:
            result = classify(error, tree)
        pipe.send(result)


def classify(error: Exception, tree: Path) -> Fault:
    """A name or an argument that the tree lacks fails in the suite's own frames, not in its."""
    outside = _functions_in(tree, error) in ([], ["__getattr__"])
    if _is_lack(error) if outside else _is_foreign_keyword(error, tree):
        return Fault("missing", f"{type(error).__name__}: {error}")
    return Fault("crashed", "".join(traceback.format_exception(error, limit=-3)).strip())


def _functions_in(tree: Path, error: Exception) -> list[str]:
    """The names of the tree's functions that `error` passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    return [f.name for f in frames if Path(f.filename).is_relative_to(tree / "rlstore")]


def _is_lack(error: Exception) -> bool:
    """Whether `error` says that rlstore has no such module, name or argument."""
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] == "rlstore"
    if isinstance(error, AttributeError):
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        home = error.obj.__name__ if isinstance(error.obj, ModuleType) else owner.__module__
        return home.partition(".")[0] == "rlstore"
    return isinstance(error, TypeError) and bool(_ARGUMENTS.search(str(error)))


def _is_foreign_keyword(error: Exception, tree: Path) -> bool:
    """Whether the tree handed on, as in `**options`, a keyword that its source has nowhere."""
    keyword = isinstance(error, TypeError) and _KEYWORD.search(str(error))
    if not keyword:
        return False
    used = re.compile(rf"\b{keyword[1]}=|[\"']{keyword[1]}[\"']")
    return not any(used.search(f.read_text("utf-8")) for f in (tree / "rlstore").rglob("*.py"))


class Session:
    """The child's side: asv's own runner, driven one step at a time."""

    def __init__(self, tree: Path, suite: Path) -> None:
        self._tree, self._suite = tree, suite
        self._benchmark: Any = None
        self._cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # Forks of one server would otherwise repeat one heap layout, and its bias, in every round.
        sizes = random.SystemRandom()
        self._padding = [bytes(sizes.randrange(limit)) for limit in [500] * 200 + [5000] * 20]
        discovery.update_sys_path(str(suite))

    def discover(self) -> Discovery:
        import torch

        faults = {}
        for _, family, _ in pkgutil.iter_modules([str(self._suite)]):
            try:
                importlib.import_module(f"{self._suite.name}.{family}")
            except Exception as error:
                faults[family] = classify(error, self._tree)
        entries = [
            {key: getattr(found, key) for key in ("name", "params", "param_names", "type", "unit")}
            | catalog.describe(found.func)
            for found in discovery.disc_benchmarks(str(self._suite), ignore_import_errors=True)
        ]
        return Discovery(entries, faults, torch.cuda.is_available())

    def name_gpu(self) -> str:
        import torch

        return torch.cuda.get_device_name()

    def prepare(self, case: Case, core: int) -> Fault | None:
        """Set `case` up on any core, then move to the core on which both trees take their turns."""
        self.finish()
        self._pin(self._cores)
        benchmark = discovery.get_benchmark_from_name(str(self._suite), case.asv_id, ONE_SAMPLE)
        benchmark.set_cache(benchmark.do_setup_cache())
        if fault := self._set_up(benchmark):
            return fault
        self._benchmark = benchmark
        if case.timed and self._cores:
            self._pin([self._cores[core % len(self._cores)]])
        return None

    def _set_up(self, benchmark: Any) -> Fault | None:
        """asv takes any NotImplementedError for a skip. One that the tree raises is a crash."""
        refusals: list[NotImplementedError] = []

        def watch(setup: Callable[..., object], *params: object) -> None:
            try:
                setup(*params)
            except NotImplementedError as error:
                refusals.append(error)
                raise

        benchmark._setups = [partial(watch, setup) for setup in benchmark._setups]
        if not benchmark.do_setup():
            return None
        if refusals and _functions_in(self._tree, refusals[0]):
            return classify(refusals[0], self._tree)
        return Fault("skipped", "".join(map(str, refusals)) or "its set-up skipped it")

    def sample(self) -> float | Fault:
        try:
            result = self._benchmark.do_run()
        except SkipNotImplemented as error:
            return Fault("skipped", str(error))
        value = float(result["samples"][0] if isinstance(result, dict) else result)
        return Fault("skipped", "it returned NaN") if math.isnan(value) else value

    def finish(self) -> None:
        benchmark, self._benchmark = self._benchmark, None
        if benchmark is not None:
            benchmark.do_teardown()
        del benchmark
        gc.collect()

    def _pin(self, cores: list[int]) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
