"""asv's graphs: its pages, and the files that they read.

`asv publish` isn't used. It drops the results of earlier workloads and of other branches, and its
list and its regressions come from a step detector that takes one run after another at face value.
`static/graphs.js` adapts the pages to what `index.json` says of each benchmark here.
"""

import html
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, urlencode

import asv
from asv import util
from asv.graph import Graph, make_summary_graph

from asv_bench import catalog, offline
from asv_bench.catalog import Case, Entry
from asv_bench.dashboard.board import Board, Point, best
from asv_bench.dashboard.history import Commit

MOST_LINES = 8  # in a graph, until the reader chooses
REPLACED = ("index.html", "regressions.*", "summarylist.*")
PATCHES = [  # of asv's scripts, where they have no hook
    ("graphdisplay.js", '" @ " + commit_hash', '" @ " + describeCommit(commit_hash)'),
    # A point opens its commit at every click, and a bar, which has none, never.
    ("graphdisplay.js", "if (previous_hash !== commit_hash)", "if (x_coordinate_axis == 0)"),
    ("summarygrid.js", "if (visible)", "if (true)"),  # draw every tile, not only those in view
]


class Benchmark:
    """What the graphs show of one benchmark."""

    def __init__(self, board: Board, entry: Entry, points: list[Point]) -> None:
        self.board, self.entry = board, entry
        self.title = catalog.title(entry["name"])
        self.cases = list(catalog.cases(entry))
        self.points = points  # those with a figure or a crash, in the order of their runs
        self.measured = {point.case for point in points}

    @cached_property
    def lines(self) -> dict[tuple[str, str], list[Point]]:
        """The points by machine and workload. A line never joins the figures of two workloads."""
        lines = defaultdict(list)
        for point in self.points:
            lines[point.machine, self.workload(point)].append(point)
        return {key: best(points) for key, points in lines.items()}

    def workload(self, point: Point) -> str:
        return self._workloads[_method(point)]

    @cached_property
    def _workloads(self) -> dict[tuple[bool, str], str]:
        kinds = defaultdict(list)
        for plain, version in dict.fromkeys(map(_method, self.points)):
            current = version == self.entry["version"]
            kinds["plain asv" if plain else "current" if current else "earlier"].append(
                (plain, version)
            )
        return {
            method: f"{kind} {number}" if len(methods) > 1 else kind
            for kind, methods in kinds.items()
            for number, method in enumerate(methods, 1)
        }

    def breaks(self) -> dict[Commit, str]:
        """The commits from which the figures can't be compared with the earlier ones, and why."""
        found = {}
        for (machine, workload), points in self.lines.items():
            points = sorted(points, key=lambda point: self.board.place(point.commit))
            oldest = next(point for point in self.points if point.machine == machine)
            if workload != self.workload(oldest):
                same_method = _method(oldest)[0] == _method(points[0])[0]
                found[points[0].commit] = "new workload" if same_method else "new method"
            for before, after in pairwise(points):
                if _setting(before) != _setting(after):
                    found.setdefault(after.commit, "new CPU or torch")
        return found

    def first_choice(self) -> dict[str, list[str]]:
        """The values of each parameter that the graph opens with: measured ones, on one device."""
        cases = [case for case in self.cases if case in self.measured]
        cases = [case for case in cases if case.device == cases[0].device]
        choice, room = {}, MOST_LINES
        for place, name in enumerate(self.entry["param_names"]):
            choice[name] = list(dict.fromkeys(case.values[place] for case in cases))[:room]
            cases = [case for case in cases if case.values[place] in choice[name]]
            room //= len(choice[name])
        return choice

    def absences(self) -> dict[str, list[Case]]:
        """The cases that have no figure at any commit, by the reason."""
        found = defaultdict(list)
        for case in self.cases:
            if case not in self.measured:
                found[self.board.why_absent(case)].append(case)
        return found

    def standing(self) -> str | None:
        """The worst finding that stands: "crashed", "worsened" or None."""
        found = (f.first for f in self.board.findings if f.stands)
        return min((point.status for point in found if point.case in self.measured), default=None)


def benchmarks(board: Board) -> list[Benchmark]:
    """Those that have something to show."""
    points, line = defaultdict(list), set(board.line)
    for point in board.all_points:
        if point.status != "absent" and point.commit in line:
            points[point.case.benchmark].append(point)
    return [Benchmark(board, board.entries[name], points[name]) for name in sorted(points)]


def link(case: Case, entry: Entry) -> str:
    names = (f"p-{name}" for name in entry["param_names"])
    choice = urlencode(list(zip(names, case.values, strict=True)))
    return f"graphs.html#{quote(catalog.title(case.benchmark))}?{choice}".removesuffix("?")


def write(site: Path, board: Board, shown: list[Benchmark], navigation: str) -> None:
    _copy_pages(site, navigation)
    revisions = {commit: number for number, commit in enumerate(board.line, 1)}
    for benchmark in shown:
        _write_graphs(site, benchmark, revisions)
    machines = {run.machine.name: run.machine for run in board.runs}
    index = {
        "project": "rlstore",
        "project_url": "index.html",
        "show_commit_url": "commits/",
        "hash_length": 8,
        "revision_to_hash": {number: commit.hash for commit, number in revisions.items()},
        "revision_to_date": {number: 1000 * commit.time for commit, number in revisions.items()},
        "subjects": {commit.short: commit.subject for commit in board.line},
        "benchmarks": {each.title: _describe(each, revisions) for each in shown},
        "machines": {name: {"machine": html.escape(str(m))} for name, m in machines.items()},
        "tags": {},
    }
    util.write_json(site / "index.json", index, compact=True)
    util.write_json(site / "info.json", {"timestamp": time.time_ns()})


def _copy_pages(site: Path, navigation: str) -> None:
    source = Path(asv.__file__).with_name("www")
    ignore = shutil.ignore_patterns(*REPLACED)
    shutil.copytree(source, site, ignore=ignore, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for name, old, new in PATCHES:
        (site / name).write_text((site / name).read_text("utf-8").replace(old, new), "utf-8")

    page = offline.localise((source / "index.html").read_text("utf-8"))
    page = re.sub(r'<(script|link)[^>]*"(regressions|summarylist)\.[^>]*>(\s*</script>)?', "", page)
    page = re.sub(r"<nav .*</nav>", lambda _: navigation, page, flags=re.DOTALL)
    # Ours must run after asv.js has started, and before the others register their pages.
    ours = '<script src="charts.js"></script><script src="graphs.js"></script>'
    page = re.sub(r'src="asv.js">\s*</script>', rf"\g<0>{ours}", page)
    page = page.replace("</head>", '<link rel="stylesheet" href="site.css"></head>')
    (site / "graphs.html").write_text(page, "utf-8")


def _write_graphs(site: Path, benchmark: Benchmark, revisions: dict[Commit, int]) -> None:
    graphs = []
    for (machine, workload), points in benchmark.lines.items():
        graph = Graph(benchmark.title, {"machine": machine, "workload": workload})
        figures = {(point.commit, point.case): point.reading.value for point in points}
        rows = [
            (revisions[commit], [figures.get((commit, case)) for case in benchmark.cases])
            for commit in sorted({point.commit for point in points}, key=revisions.get)
        ]
        for revision, row in rows:
            graph.add_data_point(revision, row)
        graphs.append(graph)
        # `Graph.save` would drop a crash at the newest commit, and leave the last good figure.
        data = rows if benchmark.entry["params"] else [(number, row[0]) for number, row in rows]
        util.write_json(site / f"{graph.path}.json", data, compact=True)
    # A tile shows one line: on the machine with the most commits, that of its latest workload.
    longest = max(graphs, key=lambda graph: len(graph.data_points)).params["machine"]
    latest = [graph for graph in graphs if graph.params["machine"] == longest][-1]
    make_summary_graph([latest]).save(str(site))


def _describe(benchmark: Benchmark, revisions: dict[Commit, int]) -> dict[str, object]:
    """The benchmark's part of index.json. asv takes `pretty_name` and `code` as HTML."""
    entry, standing = benchmark.entry, benchmark.standing()
    badge = f' <b class="badge {standing}">{standing}</b>' if standing else ""
    numbers = [revisions[point.commit] for point in benchmark.points]
    return {
        "name": benchmark.title,
        "pretty_name": html.escape(benchmark.title.partition(".")[2]) + badge,
        "code": html.escape(entry["operation"]),
        **{key: entry[key] for key in ("unit", "params", "param_names")},
        "lines": [{"machine": machine, "workload": name} for machine, name in benchmark.lines],
        "first_choice": benchmark.first_choice(),
        "cases": [case.values for case in benchmark.cases],
        "measured": [case in benchmark.measured for case in benchmark.cases],
        "span": [min(numbers), max(numbers)],
        "marks": list(_marks(benchmark, revisions)),
    }


def _marks(benchmark: Benchmark, revisions: dict[Commit, int]) -> Iterator[dict[str, object]]:
    for commit, text in benchmark.breaks().items():
        yield {"revision": revisions[commit], "kind": "break", "text": text}
    for point in best(benchmark.points):
        if point.status in ("crashed", "worsened", "improved"):
            yield {
                "revision": revisions[point.commit],
                "kind": point.status,
                "text": point.status,
                "case": benchmark.cases.index(point.case),
            }


def _method(point: Point) -> tuple[bool, str]:
    return point.run.origin == "plain asv", point.reading.version


def _setting(point: Point) -> tuple[str, str | None]:
    return point.run.machine.cpu, point.run.machine.torch
