import contextlib
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("asv_runner")
import rlstore
from asv_bench.compare import rounds
from asv_bench.compare.__main__ import main
from asv_bench.compare.report import exit_status, render
from asv_bench.compare.rounds import Comparison, Result
from asv_bench.compare.worker import Case, Worker, classify
from asv_bench.trees import Tree

FIRST, SECOND = "`toy.Calls.time_first(cpu)`", "`toy.Calls.time_second(cpu)`"


@pytest.fixture
def compare(make_tree, suite, tmp_path):
    def run(base, head, *extra):
        output = tmp_path / "report.md"
        status = main(
            [
                f"--base={make_tree('base', base)}",
                f"--head={make_tree('head', head)}",
                f"--suite={suite}",
                f"--output={output}",
                "--quick",
                "--device=cpu",
                *extra,
            ]
        )
        return status, output.read_text()

    return run


def test_equal_trees_pass(compare, capsys):
    status, text = compare("", "def first(): return 1.04e-3")
    assert status == 0
    assert "**Total: 3. Improved: 0. Worsened: 0.**" in text
    assert f"| {SECOND} | 2,000 µs | 2,000 µs | 500 | 500 | +0.0% |" in text
    assert "| `toy.track_size` | 1 MiB | 1 MiB | +0.0% |" in text
    assert "round 1 [3/3] toy.track_size" in capsys.readouterr().err


def test_a_regression_fails_and_an_improvement_shows(compare):
    status, text = compare("", "def first(): return 1.2e-3\ndef second(): return 1e-3\nSIZE *= 2")
    assert status == 1
    assert "**Total: 3. Improved: 1. Worsened: 2.**" in text
    assert f"| {FIRST} | 1,200 µs | 1,200 µs | 1,000 | 833 | **+20.0% ± 0.0%, worsened** |" in text
    assert f"- {SECOND}: **-50.0% ± 0.0%, improved**" in text


def test_a_filter_leaves_out_the_rest(compare):
    status, text = compare("", "def first(): return 1", "--filter=second")
    assert (status, FIRST in text, SECOND in text) == (0, False, True)


def test_device_cases_are_those_with_the_parameter(compare):
    status, text = compare("", "", "--device-cases")
    assert (status, FIRST in text, "track_size" in text) == (0, True, False)


def schedule(monkeypatch, tmp_path, costs, limit=math.inf, ratios=(0.2,)):
    """Compare benchmarks whose rounds take `costs` seconds, and give `ratios` in turn."""
    now = [0.0]

    def one_round(self, result, workers, number):
        result.slow = costs[result.case.name] > rounds.SLOW_SECONDS
        result.ratios.append(ratios[result.rounds % len(ratios)])
        result.rounds += 1
        result.samples = {"base": [1.0], "head": [1.2]}
        now[0] += costs[result.case.name]

    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Comparison, "_round", one_round)
    monkeypatch.setattr(Comparison, "_discover", lambda *_: None)
    monkeypatch.setattr(Comparison, "_workers", lambda *_, **__: contextlib.nullcontext())
    results = [Result(Case(name, "", True, "seconds", "cpu")) for name in costs]
    return Comparison(Tree("a", tmp_path), Tree("b", tmp_path), limit=limit, results=results).run()


def test_under_a_time_limit_quick_benchmarks_get_their_rounds_first(monkeypatch, tmp_path):
    comparison = schedule(monkeypatch, tmp_path, {"slow": 10, "quick": 0.1}, limit=15)
    assert [(r.rounds, r.status) for r in comparison.results] == [(2, "unsure"), (4, "worsened")]
    assert "15 s left 1 of the benchmarks short of rounds" in render(comparison)
    assert exit_status(comparison.results[:1], comparison.pending()) == 3
    unlimited = schedule(monkeypatch, tmp_path, {"slow": 10, "quick": 0.1})
    assert [result.status for result in unlimited.results] == ["worsened"] * 2
    assert "time limit" not in render(unlimited)


@pytest.mark.parametrize(("ratios", "expected"), [([0.01], [1, 2]), ([0.6, -0.3], [5, 16])])
def test_slow_benchmarks_get_fewer_rounds(monkeypatch, tmp_path, ratios, expected):
    comparison = schedule(monkeypatch, tmp_path, {"slow": 10, "quick": 0.1}, ratios=ratios)
    assert [result.rounds for result in comparison.results] == expected


def test_a_second_long_set_up_makes_a_benchmark_slow(monkeypatch, make_tree, suite):
    monkeypatch.setattr(rounds, "SLOW_SET_UP_SECONDS", 0)
    tree = Tree("tree", make_tree("tree"))
    monkeypatch.setattr(rounds, "SLOW_SECONDS", 1000)
    comparison = Comparison(tree, tree, suite, rounds.Effort(4, 4, 0)).run("first", ["cpu"])
    assert [result.rounds for result in comparison.results] == [2]


def test_a_benchmark_that_the_limit_leaves_unrun_fails(monkeypatch, tmp_path):
    comparison = schedule(monkeypatch, tmp_path, {"slow": 10, "late": 0.1}, limit=5)
    assert exit_status(comparison.results) == 3
    assert "| `late` |  |  |  |  | **not reached in time** |" in render(comparison)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("raise KeyError('lost')", "KeyError: 'lost'"),
        ("return None.size", "AttributeError"),  # a bug in the tree, not a name that it lacks
        ("import os; os.kill(os.getpid(), 9)", "the process died: Killed"),
        ("import time; time.sleep(600)", "no answer in 3 s"),
    ],
)
def test_a_crash_is_reported_and_the_rest_still_run(compare, body, why):
    timeout = ["--timeout=3"] if "sleep" in body else []
    status, text = compare("", f"def first(): {body}", *timeout)
    assert status == 3
    assert f"- {FIRST}: **crashed on head** (`{why}" in text
    assert f"| {FIRST} |  |  | 1,000 |  | **crashed on head** |" in text
    assert f"| {SECOND} | 2,000 µs" in text


def test_what_the_base_refuses_is_new(compare):
    status, text = compare("def first(): raise ValueError('no such mode')", "")
    assert status == 0
    assert "**Total: 3. Improved: 0. Worsened: 0. New: 1.**" in text
    assert f"- {FIRST}: new: only head can run it (`ValueError: no such mode`)" in text
    assert "crashed" not in text.lower()


def test_a_benchmark_that_one_tree_lacks_keeps_its_figure(compare, suite):
    (suite / "new.py").write_text("from rlstore import NEW\ndef track_new(): return NEW")
    (suite / "typo.py").write_text("from rlstore import NOBODY_HAS_THIS")
    status, text = compare("del first", "del second; NEW = 7")
    assert status == 0
    assert f"| {FIRST} | 1,000 µs | 1,000 µs |  | 1,000 | new: only head can run it |" in text
    assert f"| {SECOND} |  |  | 500 |  | only base can run it |" in text
    assert "| `new.track_new` |  | 7 unit | new: only head can run it |" in text
    assert "- `typo`: neither can run it (`ImportError" in text


def test_a_head_that_cannot_be_imported_is_a_crash(compare):
    status, text = compare("", "import no_such_dependency")
    assert status == 3
    assert "Crashed: 3" in text


def test_fresh_interpreters_import_the_tree_too(compare, suite):
    (suite / "raw.py").write_text("def timeraw_import(): return 'import rlstore; rlstore.SIZE'")
    _, text = compare("del SIZE", "", "--filter=timeraw")
    assert "new: only head can run it" in text


@pytest.mark.parametrize(
    ("extra", "message"),
    [("--base=no-such-rev", "Unknown revision 'no-such-rev'"), ("--filter=zzz", "No benchmark")],
)
def test_a_bad_request_replaces_the_last_report(compare, tmp_path, extra, message):
    (tmp_path / "report.md").write_text("Worsened: 0")
    status, text = compare("", "", extra)
    assert status == 2
    assert message in text
    assert "Worsened" not in text


def test_a_spawned_worker_runs_as_for_cuda(make_tree, suite):
    worker = Worker(make_tree("tree"), suite, timeout=60, fork=False)
    try:
        worker.ask("prepare", Case("", "toy.Calls.time_second-0", True, "seconds", "cpu"), 0)
        assert worker.answer() is None
        worker.ask("sample")
        assert worker.answer() == pytest.approx(2e-3)
    finally:
        worker.close()


def test_each_device_has_its_section(tmp_path):
    def result(device, ratios):
        case = Case(f"a.B({device})", "", True, "seconds", device)
        return Result(case, {"base": [1e-3], "head": [1e-3, 2e-3, 6e-3]}, ratios=ratios, rounds=4)

    comparison = Comparison(Tree("old", tmp_path), Tree("new", tmp_path), gpu="A card")
    comparison.results = [result("cpu", [0.5, -0.3, 0.4, 0]), result("cuda", [0.2] * 4)]
    cpu, gpu = render(comparison).split("### GPU")
    assert "Total: 1. Improved: 0. Worsened: 0. Too noisy to tell: 1." in cpu
    assert "A card" in gpu
    assert "Total: 1. Improved: 0. Worsened: 1." in gpu
    assert "<details>" in gpu
    assert "| `a.B(cuda)` | 6,000 µs | 3,000 µs | 1,000 | 500 | **+22.1%" in gpu


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("rlstore.no_such_name", "missing"),
        ("rlstore.Workspace().no_such_method", "missing"),
        ("rlstore.Workspace(no_such_argument=1)", "missing"),
        ("import rlstore.no_such_module", "missing"),
        ("from rlstore import no_such_name", "missing"),
        ("print()['x']", "crashed"),
        ("None.shape", "crashed"),
        ("import no_such_dependency", "crashed"),
    ],
)
def test_only_what_rlstore_lacks_excuses_a_benchmark(code, kind):
    with pytest.raises((TypeError, AttributeError, ImportError)) as caught:
        exec(code, {"rlstore": rlstore})
    assert classify(caught.value, Path(rlstore.__file__).parents[1]).kind == kind
