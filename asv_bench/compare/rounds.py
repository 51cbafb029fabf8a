"""The schedule: a few rounds for every benchmark, and more for those that look changed."""

import contextlib
import itertools
import math
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asv_bench import catalog
from asv_bench.catalog import Case, Entry
from asv_bench.compare.verdict import Estimate, is_steady, log_ratio
from asv_bench.compare.worker import Discovery, Fault, Worker
from asv_bench.trees import SUITE, Tree, UsageError

SIDES = BASE, HEAD = ("base", "head")
# A benchmark is slow if a round's samples or its set-up take longer than this. It then waits for
# the others, and has another round only while it looks changed, up to `SLOW_ROUNDS`.
SLOW_SECONDS, SLOW_SET_UP_SECONDS = 1.0, 5.0
SLOW_ROUNDS = 5
UNSTEADY_SECONDS = 0.4  # a round goes on this long while its turns disagree, as on a busy machine


@dataclass(frozen=True)
class Effort:
    least_rounds: int
    most_rounds: int
    seconds: float  # for the turns of one round
    least_turns: int = 4

    def is_spent(self, turns: int, seconds: float, steady: bool) -> bool:
        """Whether a round may end. Turns come in twos, so that each side goes first as often."""
        if turns == 0 or turns % 2:
            return turns > 0 and seconds >= 2 * SLOW_SECONDS
        if turns < self.least_turns:
            return seconds >= SLOW_SECONDS
        return seconds >= (self.seconds if steady else UNSTEADY_SECONDS)


FULL = Effort(least_rounds=2, most_rounds=16, seconds=0.06)
QUICK = Effort(least_rounds=1, most_rounds=12, seconds=0.03)


@dataclass
class Result:
    case: Case
    samples: dict[str, list[float]] = field(default_factory=lambda: {side: [] for side in SIDES})
    faults: dict[str, Fault] = field(default_factory=dict)
    ratios: list[float] = field(default_factory=list)  # one a round
    rounds: int = 0
    slow: bool = False  # in its last round

    @property
    def estimate(self) -> Estimate | None:
        return Estimate.of(self.ratios) if self.ratios and not self.faults else None

    def median(self, side: str) -> float | None:
        samples = self.samples[side]
        return statistics.median(samples) if samples and side not in self.faults else None

    @property
    def status(self) -> str:
        """Improved, worsened, same, unsure, crashed, new, gone, skipped, unavailable or unrun.

        What only the head can run is new, whatever the base raised: a commit can refuse a later
        feature with any error.
        """
        if not self.rounds and len(self.faults) < 2:
            return "unrun"
        if estimate := self.estimate:
            if estimate.changed:
                return "worsened" if estimate.shift > 0 else "improved"
            return "unsure" if estimate.large else "same"
        if HEAD not in self.faults:
            return "new"
        if self.faults[HEAD].kind == "crashed":
            return "crashed"
        if BASE not in self.faults:
            return "gone"
        return "skipped" if self.faults[HEAD].kind == "skipped" else "unavailable"

    def crashed_on(self, side: str) -> bool:
        return side in self.faults and self.faults[side].kind == "crashed"


@dataclass
class Comparison:
    base: Tree | None  # None: the head is only measured
    head: Tree
    suite: Path = SUITE
    effort: Effort = FULL
    timeout: float = 120
    limit: float = math.inf  # seconds after which no benchmark starts another round
    results: list[Result] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # of the suite, once `run` has loaded it
    gpu: str | None = None  # the card's name. "": there is none. None: nobody looked

    def run(
        self, pattern: str = "", devices: Sequence[str] = ("cpu", "cuda"), on_device: bool = False
    ) -> "Comparison":
        """With `on_device`, only the benchmarks that have a "device" parameter."""
        end = time.monotonic() + self.limit
        self._discover(pattern, devices, on_device)
        return self._finish(end)

    def run_cases(self, cases: Sequence[Case]) -> "Comparison":
        """Run cases that are known already. Their first round may take the limit twice over."""
        end = time.monotonic() + self.limit
        absent = {} if self.base else {BASE: Fault("missing", "there is no earlier commit")}
        self.results = [Result(case, faults=dict(absent)) for case in cases]
        self._sweep(self.results, 0, end + self.limit)
        return self._finish(end, number=1)

    def _finish(self, end: float, number: int = 0) -> "Comparison":
        while (pending := self.pending()) and time.monotonic() < end:
            # The slow ones wait, so that a time limit costs the verdicts of few.
            self._sweep([r for r in pending if not r.slow] or pending, number, end)
            number += 1
        return self

    def pending(self) -> list[Result]:
        """The results that need another round."""
        return [result for result in self.results if self._needs(result)]

    def _needs(self, result: Result) -> bool:
        if result.faults:  # the side that is left runs once, for its figure
            return result.rounds == 0 and len(result.faults) == 1
        if result.slow and (result.rounds >= SLOW_ROUNDS or not result.estimate.large):
            return False
        if result.rounds < self.effort.least_rounds:
            return True
        return result.rounds < self.effort.most_rounds and not result.estimate.settled

    def _sweep(self, results: list[Result], number: int, end: float) -> None:
        """A round of each."""
        done = itertools.count(1)
        for group in groups(results):
            todo = iter(group)
            for first in todo:  # again after a crash, with new processes
                if time.monotonic() >= end:
                    return
                with self._workers(number, fork=first.case.device == "cpu") as workers:
                    for result in itertools.chain([first], todo):
                        progress(number, next(done), len(results), result.case.name)
                        self._round(result, workers, number)
                        if any(map(result.crashed_on, SIDES)) or time.monotonic() >= end:
                            break

    @contextlib.contextmanager
    def _workers(self, number: int = 0, fork: bool = True) -> Iterator[dict[str, Worker]]:
        """A process a side. Which of them starts, sets up and runs first changes by the round."""
        sides = [(BASE, self.base), (HEAD, self.head)][:: -1 if number % 2 else 1]
        with contextlib.ExitStack() as stack:
            workers = {}
            for side, tree in sides:
                if tree:
                    workers[side] = Worker(tree.path, self.suite, self.timeout, fork)
                    stack.callback(workers[side].close)
            yield workers

    def _discover(self, pattern: str, devices: Sequence[str], on_device: bool) -> None:
        with self._workers() as workers:
            answers = together(workers, "discover")
        for side, answer in answers.items():
            if isinstance(answer, Fault):
                raise UsageError(f"The suite can't be loaded on {side}: {answer.detail}")
        found: dict[str, Discovery] = answers
        entries = {entry["name"]: entry for side in found.values() for entry in side.entries}
        self.entries = list(entries.values())
        cases = [case for entry in self.entries for case in catalog.cases(entry)]
        for family in sorted(found[BASE].faults.keys() & found[HEAD].faults.keys()):
            cases.append(Case(family, family, True, "seconds", devices[0], has_device=True))
        for case in cases:
            wanted = case.device in devices and (case.has_device or not on_device)
            if wanted and re.search(pattern, case.name):
                faults = {s: found[s].faults.get(case.family) for s in SIDES}
                if case.device == "cuda" and not found[HEAD].has_cuda:
                    faults = dict.fromkeys(SIDES, Fault("skipped", "no CUDA device"))
                self.results.append(Result(case, faults={s: f for s, f in faults.items() if f}))
        if not self.results:
            raise UsageError(f"No benchmark on {' or '.join(devices)} matches {pattern!r}.")
        if "cuda" in devices:
            self.gpu = name_gpu(self.head, self.suite) if found[HEAD].has_cuda else ""

    def _round(self, result: Result, workers: dict[str, Worker], number: int) -> None:
        running = {side: w for side, w in workers.items() if side not in result.faults}
        samples: dict[str, list[float]] = {side: [] for side in SIDES}

        def take(answers: dict[str, Any]) -> None:
            for side, answer in answers.items():
                if isinstance(answer, Fault):
                    result.faults[side] = answer
                    del running[side]
                elif answer is not None:
                    samples[side].append(answer)

        def turn(order: int) -> None:
            for side in list(running)[::order]:
                take(together({side: running[side]}, "sample"))

        asked = time.monotonic()
        take(together(running, "prepare", result.case, number))
        start = time.monotonic()
        if result.case.timed:
            turn(1)
            if time.monotonic() - start < SLOW_SECONDS / 4:  # then that turn was only to warm up
                samples = {side: [] for side in SIDES}
                start = time.monotonic()
            for turns in itertools.count(max(map(len, samples.values()))):
                steady = bool(result.faults) or is_steady(samples[BASE], samples[HEAD])
                if not running or self.effort.is_spent(turns, time.monotonic() - start, steady):
                    break
                turn(-1 if turns % 2 else 1)
        else:
            take(together(running, "sample"))
        result.rounds += 1
        sampling = time.monotonic() - start
        # The first set-up doesn't count, since it may compile the tree's loops.
        long_set_up = result.rounds > 1 and start - asked >= SLOW_SET_UP_SECONDS
        result.slow = sampling >= SLOW_SECONDS or long_set_up
        for side in running:
            result.samples[side] += samples[side]
        if not result.faults:
            result.ratios.append(log_ratio(samples[BASE], samples[HEAD]))


def ask_once(tree: Tree, suite: Path, method: str, fork: bool = True) -> Any:
    with contextlib.closing(Worker(tree.path, suite, Comparison.timeout, fork)) as worker:
        worker.ask(method)
        return worker.answer()


def name_gpu(tree: Tree, suite: Path) -> str:
    name = ask_once(tree, suite, "name_gpu", fork=False)
    return name if isinstance(name, str) else "an unknown GPU"


def together(workers: dict[str, Worker], method: str, *arguments: Any) -> dict[str, Any]:
    for worker in workers.values():
        worker.ask(method, *arguments)
    return {side: worker.answer() for side, worker in workers.items()}


def groups(results: list[Result]) -> list[list[Result]]:
    """The results that share a pair of processes in a round.

    The timings of a family do, and so reuse its data. CUDA doesn't survive a fork, so its timings
    all share one spawned pair. A peak of memory needs a pair to itself, and comes last, when no
    loop is left to compile.
    """
    timed: dict[str, list[Result]] = {}
    for result in results:
        if result.case.timed:
            key = result.case.family if result.case.device == "cpu" else ".cuda"
            timed.setdefault(key, []).append(result)
    return [*timed.values(), *([result] for result in results if not result.case.timed)]


def progress(number: int, done: int, total: int, name: str) -> None:
    line = f"round {number + 1} [{done}/{total}] {name}"
    if sys.stderr.isatty():
        print(f"\x1b[K{line}", end="\r" if done < total else "\n", file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)
