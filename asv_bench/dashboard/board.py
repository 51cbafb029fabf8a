"""All results in the order of their commits, and the slowdowns and crashes among them."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from asv_bench import catalog
from asv_bench.catalog import Case, Entry
from asv_bench.compare.verdict import THRESHOLD
from asv_bench.dashboard import history
from asv_bench.dashboard.history import Commit
from asv_bench.dashboard.store import Store, alias
from asv_bench.runs import PeerRow, Reading, Run

DEVICES = {"cpu": "CPU", "cuda": "GPU"}
LEAST_SHIFT = math.log1p(THRESHOLD)
SUSPECT = 3 * THRESHOLD  # a slowdown this large is worth naming, even if noise may explain it


@dataclass(frozen=True, eq=False)
class Point:
    """A reading, with its case, its commit and the run that it is from."""

    case: Case
    commit: Commit
    run: Run
    reading: Reading

    @property
    def status(self) -> str:
        return self.reading.status

    @property
    def machine(self) -> str:
        return self.run.machine.name


@dataclass(frozen=True)
class Finding:
    """A slowdown or a crash of one case on one machine."""

    first: Point
    last_seen: Commit  # the newest commit at which the case was measured there
    mended: Commit | None
    retired: bool  # the case is no longer in the suite, so nothing could mend it

    @property
    def stands(self) -> bool:
        return not (self.mended or self.retired)


@dataclass(frozen=True)
class Verdict:
    """What one commit did on one device. Each count is of cases."""

    points: list[Point]

    @property
    def counts(self) -> Counter[str]:
        return Counter(status for _, status in {(p.case, p.status) for p in self.points})

    @property
    def suspects(self) -> list[Point]:
        return [p for p in self.points if p.status == "unsure" and p.reading.change > SUSPECT]

    @property
    def level(self) -> str:
        """The worst of "crashed", "worsened", "unsure", "fine" and "unknown" that holds."""
        if bad := [status for status in ("crashed", "worsened") if self.counts[status]]:
            return bad[0]
        if self.suspects:
            return "unsure"
        return "fine" if any(p.reading.change is not None for p in self.points) else "unknown"

    def __str__(self) -> str:
        counts = self.counts
        total = len({point.case for point in self.points if point.status != "absent"})
        if not total:
            return "not measured"
        if self.level == "unknown":
            return f"no verdict: {total} measured, but not beside an earlier commit"
        timed = all(p.case.unit == "seconds" for p in self.points if p.status == "worsened")
        words = {"crashed": "crashed", "worsened": "slower" if timed else "worse"}
        parts = [f"{counts[status]} {word}" for status, word in words.items() if counts[status]]
        parts = parts or ["nothing confirmed" if self.suspects else "nothing slower or broken"]
        words = {"improved": "improved", "unsure": "too noisy to tell", "unpaired": "not compared"}
        parts += [f"{counts[status]} {word}" for status, word in words.items() if counts[status]]
        return f"{', '.join(parts)}, of {total} measured"


class Board:
    """The results of `store`, along the history that ends at the revision `tip`."""

    def __init__(self, store: Store, repo: Path, tip: str) -> None:
        self.repo, self.entries, self.runs = repo, store.entries, store.runs
        measured = {run.commit for run in self.runs}
        bases = {reading.base for run in self.runs for reading in run.readings if reading.base}
        changes = history.changes(repo, tip)
        ancestry = history.ancestry(repo, tip)
        since_first = itertools.dropwhile(lambda commit: commit not in measured, ancestry)
        wanted = measured | set(changes)
        shown = [commit for commit in since_first if commit in wanted]
        self.commits = history.describe(repo, measured | bases | set(shown))
        # From the first measured commit to the tip, also those that were passed over.
        self.line = [self.commits[commit] for commit in shown]
        self.elsewhere = [self.commits[commit] for commit in sorted(measured - set(shown))]
        self.previous = dict(itertools.pairwise(changes))
        for commit in self.elsewhere:
            if commit.time and commit.hash not in self.previous:  # with no time, git lacks it
                self.previous.update(itertools.pairwise(history.changes(repo, commit.hash)))

        self.cases = {
            (case.benchmark, case.values): case
            for entry in self.entries.values()
            for case in catalog.cases(entry)
        }
        points = [point for run in self.runs for point in self._points(run)]
        self._places = {commit: number for number, commit in enumerate(self.line)}
        self.retired = self._retired(store.suite)
        self.all_points = list(self._excuse_unborn(points))
        self._reasons = {p.case: p.reading.detail for p in self.all_points if p.status == "absent"}
        self._at: dict[Commit, list[Point]] = defaultdict(list)
        for point in best(self.all_points):
            self._at[point.commit].append(point)
        # Each case's points on each machine, oldest first.
        self.tracks: dict[tuple[str, Case], list[Point]] = defaultdict(list)
        for point in (point for commit in self.line for point in self._at[commit]):
            self.tracks[point.machine, point.case].append(point)
        found = [each for track in self.tracks.values() for each in self._findings(track)]
        self.findings = list(self._share_mends(found))

    def place(self, commit: Commit) -> int:
        """Its position in `line`, or -1 if it is elsewhere."""
        return self._places.get(commit, -1)

    def verdict(self, commit: Commit, device: str) -> Verdict:
        """That of the newest commit is also the state today, so it leaves out retired cases."""
        ignored = self.retired if commit == self.newest() else ()
        points = (point for point in self._at[commit] if point.case not in ignored)
        return Verdict([point for point in points if point.case.device == device])

    def newest(self, device: str | None = None) -> Commit | None:
        """The newest commit that was measured, on `device` or on any."""
        for commit in reversed(self.line):
            points = (point for point in self._at[commit] if point.status != "absent")
            if any(device in (None, point.case.device) for point in points):
                return commit
        return None

    def machines(self, device: str) -> set[str]:
        return {machine for machine, case in self.tracks if case.device == device}

    def why_absent(self, case: Case) -> str:
        """Why no commit has a figure for `case`."""
        return self._reasons.get(case) or self.why_unused(case.device) or "no build has selected it"

    def why_unused(self, device: str) -> str | None:
        """Why nothing at all was measured on `device`, if that is so."""
        if self.newest(device):
            return None
        if device == "cuda" and not any(run.machine.gpu for run in self.runs):
            return "none of these results is from a machine with a CUDA card"
        return "no build has selected a benchmark that runs there"

    def peers(self, device: str) -> list[tuple[Run, PeerRow]]:
        """Each row of the table of peers, from the newest commit at which it was measured."""
        runs = sorted(self.runs, key=lambda run: self.place(self.commits[run.commit]))
        rows = [(run, row) for run in runs for row in run.peers if row.device == device]
        newest = {(row.family, row.name): (run, row) for run, row in rows}
        return sorted(newest.values(), key=lambda pair: pair[1].family)

    def _points(self, run: Run) -> Iterator[Point]:
        aliases = {
            entry["name"]: alias(entry)
            for entry in run.entries
            if entry["param_names"] != self.entries[entry["name"]]["param_names"]
        }
        for reading in run.readings:
            name = aliases.get(reading.benchmark, reading.benchmark)
            if case := self.cases.get((name, reading.values)):
                yield Point(case, self.commits[run.commit], run, reading)

    def _retired(self, suite: list[Entry]) -> set[Case]:
        """The cases that `suite` lacks, or else the suite as the newest commit's run found it."""
        runs = [run for run in self.runs if run.entries and run.origin != "plain asv"]
        runs.sort(key=lambda run: self.place(self.commits[run.commit]))
        suite = suite or (runs[-1].entries if runs else list(self.entries.values()))
        kept = {case.name for entry in suite for case in catalog.cases(entry)}
        return {case for case in self.cases.values() if case.name not in kept}

    def _excuse_unborn(self, points: list[Point]) -> Iterator[Point]:
        """What fails until the first commit that can run it is a feature to come, not a crash."""
        born: dict[Case, int] = {}
        for point in points:
            place, reading = self.place(point.commit), point.reading
            if place >= 0 and (reading.value is not None or reading.before is not None):
                born[point.case] = min(place, born.get(point.case, place))
        for point in points:
            if point.status == "crashed" and 0 <= self.place(point.commit) < born.get(
                point.case, 0
            ):
                yield replace(point, reading=replace(point.reading, status="absent"))
            else:
                yield point

    def _findings(self, track: list[Point]) -> Iterator[Finding]:
        points = [point for point in track if point.status != "absent"]
        recoveries, retired = _recoveries(self._shifts(points)), track[0].case in self.retired
        for index, point in enumerate(points):
            if point.status == "worsened" and point in recoveries:
                yield Finding(point, points[-1].commit, recoveries[point], retired)
            elif point.status == "crashed" and (not index or points[index - 1].status != "crashed"):
                later = (each.commit for each in points[index:] if each.status != "crashed")
                yield Finding(point, points[-1].commit, next(later, None), retired)

    def _share_mends(self, findings: list[Finding]) -> Iterator[Finding]:
        """A machine that stopped measuring takes the word of one that had the same finding."""
        mended = [(each.first, each.mended) for each in findings if each.mended]
        mends = {(first.case, first.commit, first.status): mend for first, mend in mended}
        for finding in findings:
            first = finding.first
            mend = mends.get((first.case, first.commit, first.status))
            is_news = mend and self.place(mend) > self.place(finding.last_seen)
            yield replace(finding, mended=finding.mended or mend) if is_news else finding

    def _shifts(self, points: list[Point]) -> dict[Point, float]:
        """The changes along a track that can be trusted, as logarithms, each counted once.

        A comparison across several commits repeats the changes that were found among them. Only
        what those don't explain is its own.
        """
        shifts: dict[Point, float] = {}
        for point in (point for point in points if point.reading.change is not None):
            shift = math.log1p(max(point.reading.change, -1 + 1e-9))
            base = self.place(self.commits[point.reading.base])
            if among := [each for each in shifts if self.place(each.commit) > base]:
                shift -= sum(shifts[each] for each in among)
                noise = math.hypot(*(each.reading.noise or 0 for each in [point, *among]))
                counts = point.status != "unsure" and abs(shift) > max(LEAST_SHIFT, noise)
            else:
                counts = point.status in ("improved", "worsened")
            if counts or (point.commit.reverts and shift < 0):
                shifts[point] = shift
        return shifts


def best(points: Iterable[Point]) -> list[Point]:
    """One point for each machine, commit and case: a paired one if there is any, and the latest."""
    ranked = sorted(points, key=lambda point: (point.reading.base is not None, point.run.time))
    return list({(point.machine, point.commit, point.case): point for point in ranked}.values())


def _recoveries(shifts: dict[Point, float]) -> dict[Point, Commit | None]:
    """For each slowdown, the commit by which gains undo it, or nine tenths of a large one.

    A gain goes first to the commit that it reverts, and then to the newest slowdown that stands.
    """
    recoveries: dict[Point, Commit | None] = {}
    left: dict[Point, float] = {}
    for point, shift in shifts.items():
        if shift > 0:
            recoveries[point], left[point] = None, shift
            continue
        reverted = [slow for slow in left if slow.commit.hash in point.commit.reverts]
        gain = -shift
        for slow in dict.fromkeys([*reverted, *reversed(left)]):
            gain, left[slow] = max(gain - left[slow], 0), max(left[slow] - gain, 0)
            if left[slow] <= max(LEAST_SHIFT, shifts[slow] / 10):
                recoveries[slow] = point.commit
                del left[slow]
            if not gain:
                break
    return recoveries
