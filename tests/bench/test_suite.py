import importlib
import itertools
import pkgutil

import pytest
import torch

from asv_bench import benchmarks, timed
from asv_bench.timed import Timed

for _, _family, _ in pkgutil.iter_modules(benchmarks.__path__):
    importlib.import_module(f"{benchmarks.__name__}.{_family}")
SUITE = [cls for cls in Timed.__subclasses__() if cls.__module__.startswith(benchmarks.__name__)]


def label(cls):
    return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"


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


@pytest.mark.parametrize("cls", SUITE, ids=label)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_suite_runs(cls, device):
    assert run_first_case(cls, device) > 0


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
