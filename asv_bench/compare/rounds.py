"""The schedule: a few rounds for every benchmark, and more for those that look changed."""

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asv_bench.compare.verdict import Estimate, log_ratio
from asv_bench.compare.worker import Case, Discovery, Fault, Worker
from asv_bench.trees import SUITE, Tree, UsageError

SIDES = BASE, HEAD = ("base", "head")


@dataclass(frozen=True)
class Effort:
    least_rounds: int
    most_rounds: int
    seconds: float  # for the turns of one round
    least_turns: int = 4


FULL = Effort(least_rounds=2, most_rounds=16, seconds=0.06)
QUICK = Effort(least_rounds=1, most_rounds=7, seconds=0.03)


@dataclass
class Result:
    case: Case
    samples: dict[str, list[float]] = field(default_factory=lambda: {side: [] for side in SIDES})
    faults: dict[str, Fault] = field(default_factory=dict)
    ratios: list[float] = field(default_factory=list)  # one a round

    @property
    def estimate(self) -> Estimate | None:
        return Estimate.of(self.ratios) if self.ratios and not self.faults else None

    @property
    def status(self) -> str:
        """One of: improved, worsened, same, unsure, crashed, one-sided, skipped, unavailable."""
        if estimate := self.estimate:
            if estimate.changed:
                return "worsened" if estimate.shift > 0 else "improved"
            return "unsure" if estimate.large else "same"
        kinds = [fault.kind for fault in self.faults.values()]
        if "crashed" in kinds:
            return "crashed"
        if len(kinds) == 1:
            return "one-sided"
        return "skipped" if kinds == ["skipped"] * 2 else "unavailable"


@dataclass
class Comparison:
    base: Tree
    head: Tree
    suite: Path = SUITE
    effort: Effort = FULL
    timeout: float = 120
    results: list[Result] = field(default_factory=list)
    gpu: str | None = None

    def run(self, pattern: str = "", devices: Sequence[str] = ("cpu", "cuda")) -> "Comparison":
        self._discover(pattern, devices)
        for number in range(self.effort.most_rounds):
            pending = [result for result in self.results if self._needs(result, number)]
            done = itertools.count(1)
            for group in groups(pending):
                todo = iter(group)
                for first in todo:  # again after a crash, with new processes
                    with self._workers(number, fork=first.case.device == "cpu") as workers:
                        for result in itertools.chain([first], todo):
                            progress(number, next(done), len(pending), result.case.name)
                            self._round(result, workers, number)
                            if result.status == "crashed":
                                break
        return self

    def _needs(self, result: Result, rounds_done: int) -> bool:
        if result.faults:  # the side that is left runs once, for its figure
            return rounds_done == 0 and len(result.faults) == 1
        return rounds_done < self.effort.least_rounds or not Estimate.of(result.ratios).settled

    @contextlib.contextmanager
    def _workers(self, number: int = 0, fork: bool = True) -> Iterator[dict[str, Worker]]:
        """A process a side. Which of them starts, sets up and runs first changes by the round."""
        sides = [(BASE, self.base), (HEAD, self.head)][:: -1 if number % 2 else 1]
        with contextlib.ExitStack() as stack:
            workers = {}
            for side, tree in sides:
                workers[side] = Worker(tree.path, self.suite, self.timeout, fork)
                stack.callback(workers[side].close)
            yield workers

    def _discover(self, pattern: str, devices: Sequence[str]) -> None:
        with self._workers() as workers:
            answers = together(workers, "discover")
        for side, answer in answers.items():
            if isinstance(answer, Fault):
                raise UsageError(f"The suite can't be loaded on {side}: {answer.detail}")
        found: dict[str, Discovery] = answers
        cases = list(dict.fromkeys(case for side in found.values() for case in side.cases))
        for family in sorted(found[BASE].faults.keys() & found[HEAD].faults.keys()):
            cases.append(Case(family, family, True, "seconds", devices[0]))
        for case in cases:
            if case.device in devices and re.search(pattern, case.name):
                faults = {s: found[s].faults.get(case.family) for s in SIDES}
                if case.device == "cuda" and not found[HEAD].has_cuda:
                    faults = dict.fromkeys(SIDES, Fault("skipped", "no CUDA device"))
                self.results.append(Result(case, faults={s: f for s, f in faults.items() if f}))
        if not self.results:
            raise UsageError(f"No benchmark on {' or '.join(devices)} matches {pattern!r}.")
        if "cuda" in devices and found[HEAD].has_cuda:
            with self._workers(fork=False) as workers:
                name = together(workers, "name_gpu")[HEAD]
            self.gpu = name if isinstance(name, str) else "an unknown GPU"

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

        take(together(running, "prepare", result.case, number))
        if result.case.timed:
            turn(1)  # to warm up
            samples = {side: [] for side in SIDES}
            turns, end = 0, time.monotonic() + self.effort.seconds
            while running and (turns < self.effort.least_turns or time.monotonic() < end):
                turn(1)
                turn(-1)
                turns += 2
        else:
            take(together(running, "sample"))
        for side in running:
            result.samples[side] += samples[side]
        if not result.faults:
            result.ratios.append(log_ratio(samples[BASE], samples[HEAD]))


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
