import importlib
import itertools
import pkgutil
import subprocess
import sys

import pytest
import torch

from asv_bench import benchmarks, catalog, timed, trees
from asv_bench.timed import Timed
from asv_bench.workloads import device as on_device

for _, _family, _ in pkgutil.iter_modules(benchmarks.__path__):
    importlib.import_module(f"{benchmarks.__name__}.{_family}")
SUITE = [cls for cls in Timed.__subclasses__() if cls.__module__.startswith(benchmarks.__name__)]
# The families that set up in a moment. Any other runs with the slow tests.
QUICK = {"control", "device", "disk", "episodes", "frames", "graphs", "losses", "pixels"}
QUICK |= {"cold", "ray_shards", "returns", "segments", "shared", "step_mdp", "workspace"}
QUICK |= {"values", "simulators"}


def case(cls):
    family = cls.__module__.rpartition(".")[2]
    marks = [] if family in QUICK else [pytest.mark.slow]
    return pytest.param(cls, id=f"{family}.{cls.__name__}", marks=marks)


def run_first_case(cls, device):
    for params in itertools.product(*cls.params):
        if dict(zip(cls.param_names, params, strict=True)).get("device", "cpu") == device:
            benchmark = cls()
            try:
                benchmark.setup(*params)
            except NotImplementedError:
                continue
            start = benchmark.timer()
            benchmark.time_per_op(*params)
            return benchmark.timer() - start
    pytest.skip(f"no case runs on {device}")


@pytest.mark.parametrize("cls", [case(cls) for cls in SUITE])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_suite_runs(cls, device):
    assert run_first_case(cls, device) > 0


def test_each_timing_tells_the_dashboard_its_operation_and_its_data():
    said = {cls: catalog.describe(cls().time_per_op) for cls in SUITE}
    assert [cls for cls, its in said.items() if not (its["operation"] and its["data"])] == []


@pytest.mark.slow
def test_every_case_of_the_suite_runs_in_a_comparison():
    pytest.importorskip("asv_runner")
    script = """
from asv_bench import trees
from asv_bench.compare.rounds import Comparison, Effort
tree = trees.resolve(".")
results = Comparison(tree, tree, effort=Effort(1, 1, 0, 2)).run().results
broken = {r.case.name: r.faults for r in results if r.faults and r.status != "skipped"}
assert not broken, broken
"""
    subprocess.run([sys.executable, "-c", script], cwd=trees.ROOT, check=True)


@pytest.mark.cuda
def test_the_peak_on_a_card_covers_the_payload():
    torch.cuda.reset_peak_memory_stats()
    assert on_device.peak_growth("control", "cuda") > 160 * 1_000_000


@pytest.mark.slow
def test_the_peak_in_host_memory_covers_the_payload():
    """In a new process, whose peak no earlier test has raised."""
    pytest.importorskip("asv_runner")
    from asv_bench.compare.rounds import Comparison, Effort

    tree = trees.resolve(str(trees.ROOT))
    comparison = Comparison(tree, tree, effort=Effort(1, 1, 0))
    (result,) = comparison.run(r"^device\.Memory.*control", ["cpu"]).results
    assert 160 * 1_000_000 < result.samples["head"][0] < 400 * 1_000_000


class Counting(Timed):
    params, param_names = (timed.DEVICES,), ("device",)
    calls, per = 5, 2
    built = now = 0

    def operation(self, device):
        self.built += 1
        return self.tick

    def tick(self):
        self.now += 6


def test_results_are_seconds_an_operation_and_set_up_runs_once(monkeypatch):
    benchmark = Counting()
    monkeypatch.setattr(timed, "clock", lambda device: lambda: benchmark.now)
    for _ in range(2):
        benchmark.setup("cpu")
        start = benchmark.timer()
        benchmark.time_per_op("cpu")
        assert benchmark.timer() - start == pytest.approx(3)
    assert benchmark.built == 1


def test_cuda_cases_skip_without_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(NotImplementedError, match="no CUDA device"):
        Counting().setup("cuda")


def test_cuda_cases_synchronise_at_each_reading_of_the_clock(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: waits.append(1))
    benchmark = Counting()
    benchmark.setup("cuda")
    benchmark.timer()
    benchmark.timer()
    assert len(waits) == 2
