"""The folder of results, in asv's own format.

Each run is one result file, which is never written again. So two folders are merged by copying,
and nothing that was measured is lost. What asv has no column for, such as the verdicts, is under
the file's key "run". A file without that key is from plain `asv run`, and has only figures.
"""

import bisect
import itertools
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from asv import util
from asv.benchmarks import Benchmarks
from asv.machine import Machine as AsvMachine
from asv.results import Results, iter_results_paths
from asv.runner import BenchmarkResult

from asv_bench import catalog
from asv_bench.catalog import Entry
from asv_bench.machine import Machine
from asv_bench.runs import Reading, Run


class Store:
    """The runs in `folder`, oldest first, and the newest description of each benchmark."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.runs: list[Run] = []
        self.suite: list[Entry] = []  # today's benchmarks, once a build has loaded them
        try:
            listed = util.load_json(folder / "benchmarks.json", Benchmarks.api_version)
        except (FileNotFoundError, util.UserError):
            listed = {}
        for root, name, _ in iter_results_paths(str(folder)):
            try:
                self.runs.append(_read(Path(root, name), listed))
            except util.UserError as error:
                print(f"Passed over a damaged result: {error}", file=sys.stderr)
        self.runs.sort(key=lambda run: run.time)
        for run in self.runs:
            self.describe(run.entries)

    def describe(self, entries: list[Entry]) -> None:
        """Take the newest word on these benchmarks, but keep the cases that they once had.

        Cases that had other parameters can't share a graph with these, and stay under an alias.
        """
        for entry in entries:
            old, params = self.entries.get(entry["name"]), entry["params"]
            if old and old["param_names"] == entry["param_names"]:
                pairs = zip(params, old["params"], strict=True)
                params = [list(dict.fromkeys(new + earlier)) for new, earlier in pairs]
            elif old:
                self.describe([old | {"name": alias(old)}])
            words = {key: old[key] for key in ("operation", "data") if old and not entry[key]}
            self.entries[entry["name"]] = entry | words | {"params": params}

    def add(self, run: Run, commit_time: int) -> None:
        """Keep `run`, unless it is here already."""
        machine = run.machine
        if any((run.time, machine) == (kept.time, kept.machine) for kept in self.runs):
            return
        params = {
            "machine": util.sanitize_filename(machine.name),
            "cpu": machine.cpu,
            "num_cpu": machine.cores,
        }
        versions = {"python": machine.python, "torch": machine.torch, "gpu": machine.gpu}
        name = f"run-{run.time:.6f}"
        results = Results(
            params | versions, {}, run.commit, 1000 * commit_time, machine.python, name, {}
        )
        self.describe(run.entries)
        for entry in run.entries:
            if readings := {r.values: r for r in run.readings if r.benchmark == entry["name"]}:
                cases = [readings.get(values) for values in itertools.product(*entry["params"])]
                started = datetime.fromtimestamp(run.time, UTC)
                results.add_result(entry, _as_result(cases), started, record_samples=True)
        ours = asdict(run)
        for reading in ours["readings"]:
            del reading["samples"]

        home = self.folder / params["machine"]
        util.write_json(home / "machine.json", params, AsvMachine.api_version)
        util.write_json(self.folder / "benchmarks.json", self.entries, Benchmarks.api_version)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            results.save(scratch)
            (file,) = Path(scratch).glob("*/*.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"run": ours}))
            file.replace(home / file.name)
        bisect.insort(self.runs, run, key=lambda run: run.time)


def alias(entry: Entry) -> str:
    """The name of a benchmark's results once it has other parameters than those of `entry`."""
    names = "_".join(entry["param_names"])
    return f"{catalog.title(entry['name'])}_{f'by_{names}' if names else 'without_parameters'}"


def _as_result(readings: list[Reading | None]) -> BenchmarkResult:
    """To asv, None is a failure and NaN a case that was skipped."""
    values = [r.value if r and r.status != "absent" else math.nan for r in readings]
    samples = [r.samples if r else None for r in readings]
    numbers = [1 if each else None for each in samples]
    return BenchmarkResult(values, samples, numbers, errcode=0, stderr="", profile=None)


def _read(path: Path, listed: dict[str, Entry]) -> Run:
    """`listed` is asv's benchmarks.json, which is all that describes a result of plain asv."""
    if ours := util.load_json(path).get("run"):
        return Run.from_json(ours)
    results = Results.load(str(path))
    said = {key: results.params.get(key, "") for key in ("machine", "cpu", "num_cpu")}
    started = max(filter(None, results.started_at.values()), default=0) / 1000
    machine = Machine(*said.values(), python="")  # asv notes the interpreter's path
    readings = list(_plain_readings(results))
    entries = [
        {"operation": "", "data": ""} | listed[name] | {"params": results.get_result_params(name)}
        for name in results.get_all_result_keys()
        if name in listed
        if len(listed[name]["params"]) == len(results.get_result_params(name))
    ]
    return Run(results.commit_hash, machine, entries, readings, [], "plain asv", started)


def _plain_readings(results: Results) -> Iterator[Reading]:
    for name in results.get_all_result_keys():
        params, version = results.get_result_params(name), results.benchmark_version[name] or ""
        figures = results.get_result_value(name, params)
        for values, figure in zip(itertools.product(*params), figures, strict=True):
            if figure is None:
                yield Reading(name, values, version, "crashed", detail="It failed under plain asv.")
            elif not math.isnan(figure):
                yield Reading(name, values, version, "unpaired", figure)
