"""Measures commits, each in a paired comparison with the one before it."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from asv_bench import catalog, machine, trees
from asv_bench.catalog import Case, Entry
from asv_bench.compare import record, rounds
from asv_bench.compare.worker import Discovery, Fault
from asv_bench.dashboard import history
from asv_bench.dashboard.store import Store
from asv_bench.runs import Origin, Reading, Run
from asv_bench.trees import Tree, UsageError

LOOK_BACK = 3  # earlier commits to try, in search of one on which a benchmark doesn't crash


@dataclass(frozen=True)
class Job:
    """A commit to measure."""

    commit: str
    bases: list[str]  # the commits to compare it with, nearest first
    origin: Origin = "dashboard"


@dataclass
class Measurer:
    """Measures commits of `repo` on this machine, and adds the runs to `store`."""

    repo: Path
    suite: Path
    exports: Path
    store: Store
    machine_name: str
    effort: rounds.Effort
    limit: float  # seconds for a commit, after which no benchmark gets another round

    def run(self, commits: list[str], pattern: str, again: bool) -> None:
        """Measure what `commits`, oldest first, lack of the cases that `pattern` finds."""
        entries, has_cuda = self._discover(commits)
        self.store.describe(entries)
        self.store.suite = entries
        cases = [case for case in _select(entries, pattern) if case.device == "cpu" or has_cuda]
        gpu = rounds.name_gpu(self._tree(commits[-1]), self.suite) if has_cuda else ""
        here = machine.current(gpu, self.machine_name)
        for job in self._jobs(commits):
            (commit,) = history.describe(self.repo, {job.commit}).values()
            todo = cases if again else self._lacking(job.commit, cases, job.commit == commits[-1])
            what = f"measuring {len(todo)} of {len(cases)} cases" if todo else "nothing to measure"
            if job.origin == "gap":
                what += f", for all the commits since {job.bases[0][:8]}"
            print(f"{commit.short} {commit.subject}: {what}", flush=True)
            if todo:
                start = time.monotonic()
                run = Run(job.commit, here, entries, self._measure(job, todo), origin=job.origin)
                self.store.add(run, commit.time)
                left = len(todo) - len(run.readings)
                rest = f", and left {left} of them for the next build" if left else ""
                print(f"{commit.short} took {time.monotonic() - start:.0f} s{rest}", flush=True)

    def _discover(self, commits: list[str]) -> tuple[list[Entry], bool]:
        """The suite's benchmarks, and whether there is a card.

        A commit can be so broken that a family doesn't load beside it. An earlier one then tells.
        """
        entries: dict[str, Entry] = {}
        has_cuda, unloaded = False, {}
        for commit in history.changes(self.repo, commits[-1])[: len(commits) + LOOK_BACK]:
            found: Discovery | Fault = rounds.ask_once(self._tree(commit), self.suite, "discover")
            if isinstance(found, Fault):
                faults = [found]
                continue
            entries = {entry["name"]: entry for entry in found.entries} | entries
            has_cuda = found.has_cuda
            loaded = {name.partition(".")[0] for name in entries}
            unloaded = {name: fault for name, fault in found.faults.items() if name not in loaded}
            if not (faults := list(unloaded.values())):
                break
        if crashes := "\n".join(fault.detail for fault in faults if fault.kind == "crashed"):
            raise UsageError(f"The suite can't be loaded beside any of these commits:\n{crashes}")
        known = self.store.entries.items()  # a family that doesn't load is still in the suite
        entries |= {name: entry for name, entry in known if name.partition(".")[0] in unloaded}
        return list(entries.values()), has_cuda

    def _jobs(self, commits: list[str]) -> list[Job]:
        """One for each commit, and one for any gap between them and the last that was measured.

        A slowdown in that gap would otherwise go unseen.
        """
        jobs = [Job(commit, history.changes(self.repo, commit)[1:]) for commit in commits]
        measured = {run.commit for run in self._own_runs() if run.readings}
        earlier = jobs[0].bases
        if gap := next((n for n, commit in enumerate(earlier) if commit in measured), 0):
            jobs.insert(0, Job(earlier[0], earlier[gap:], "gap" if gap > 1 else "dashboard"))
        return jobs

    def _lacking(self, commit: str, cases: list[Case], newest: bool) -> list[Case]:
        """The cases to measure. A changed workload starts at the newest commit, and no earlier."""
        known = self._known(commit)

        def is_done(case: Case) -> bool:
            readings = known[case.benchmark, case.values]
            if not newest and any(reading.value is not None for reading in readings):
                return True
            return any(reading.version == case.version for reading in readings)

        return [case for case in cases if not is_done(case)]

    def _known(self, commit: str) -> dict[tuple[str, tuple[str, ...]], list[Reading]]:
        """What earlier builds on this machine read at `commit`, by case, oldest first."""
        known = defaultdict(list)
        for run in self._own_runs():
            if (run.commit, run.origin) == (commit, "dashboard"):
                for reading in run.readings:
                    known[reading.benchmark, reading.values].append(reading)
        return known

    def _ran_at(self, commits: set[str]) -> set[tuple[str, tuple[str, ...], str]]:
        """The cases, with their versions, that gave this machine a figure at one of `commits`."""
        readings = (r for run in self._own_runs() if run.commit in commits for r in run.readings)
        return {(r.benchmark, r.values, r.version) for r in readings if r.value is not None}

    def _own_runs(self) -> list[Run]:
        return [run for run in self.store.runs if run.machine.name == self.machine_name]

    def _measure(self, job: Job, cases: list[Case]) -> list[Reading]:
        """Compare each case with the nearest base on which it doesn't crash.

        The commit that mends a crash could otherwise bring in any slowdown unseen.
        """
        end = time.monotonic() + self.limit
        readings: dict[Case, Reading] = {}
        ran = self._ran_at(set(job.bases))

        def compare(base: str | None, chosen: list[Case]) -> list[rounds.Result]:
            sides = (self._tree(base) if base else None, self._tree(job.commit))
            left = max(end - time.monotonic(), self.limit / 10)  # for an earlier base, too
            comparison = rounds.Comparison(*sides, self.suite, self.effort, limit=left)
            results = comparison.run_cases(chosen).results
            for result in (result for result in results if result.rounds):
                case = result.case
                once_ran = (case.benchmark, case.values, case.version) in ran
                readings[case] = record.as_reading(result, base, once_ran)
            return results

        todo, tries = cases, 0
        for base in job.bases:
            crashes = {key for key, r in self._known(base).items() if r[-1].status == "crashed"}
            if chosen := [case for case in todo if (case.benchmark, case.values) not in crashes]:
                done = {r.case for r in compare(base, chosen) if not _crashed_on_base_alone(r)}
                todo, tries = [case for case in todo if case not in done], tries + 1
            if not todo or tries == LOOK_BACK:
                break
        if alone := [case for case in todo if case not in readings]:
            compare(None, alone)
        return [readings[case] for case in cases if case in readings]

    def _tree(self, commit: str) -> Tree:
        return Tree(commit[:8], trees.export(commit, self.repo, self.exports))


def _select(entries: list[Entry], pattern: str) -> list[Case]:
    cases = [
        case
        for entry in entries
        for case in catalog.cases(entry)
        if re.search(pattern, case.name) or re.search(pattern, case.asv_name)
    ]
    if not cases:
        raise UsageError(f"No benchmark matches {pattern!r}.")
    return cases


def _crashed_on_base_alone(result: rounds.Result) -> bool:
    return result.status == "new" and result.crashed_on(rounds.BASE)
