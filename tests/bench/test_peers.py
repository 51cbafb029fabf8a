import itertools
import subprocess
import sys

import pytest

from asv_bench import peers, rows, trees
from asv_bench.rows import Faster, Limit, Race, Within


@pytest.fixture
def costing(monkeypatch):
    """`costing(ms)` is a contender that moves a make-believe clock by that much."""
    now = [0.0]
    monkeypatch.setattr(rows, "clock", lambda device: lambda: now[0])

    def contender(milliseconds):
        def operation():
            now[0] += milliseconds / 1e3

        return lambda: operation

    return contender


def broken():
    raise ImportError("no extension")


def table(*given):
    return peers.report([("family", row) for row in given], "cpu", quick=True)


def test_a_peer_counts_at_its_best_setting(costing):
    contenders = {"rlstore": costing(1), "peer": [costing(9), costing(4), broken]}
    text, all_ran = table(Race("job", contenders, [Faster(5, "peer")]))
    assert all_ran
    assert "| job | 1,000 µs | 4,000 µs | 4.00× | ≥ 5× peer's speed | **missed** |" in text
    assert "can't run" not in text


def test_times_are_an_operation_and_limits_are_upper_bounds(costing):
    contenders = {"rlstore": costing(30), "clone": costing(1)}
    race = Race("job", contenders, [Within(4, "clone"), Within(2, "clone")], per={"rlstore": 10})
    text, _ = table(race, Limit("size", lambda: 1.6, 1.5, "×"), Limit("wait", lambda: 1, 2, "s"))
    assert "| job | 3,000 µs | 1,000 µs | 3.00×; 3.00× |" in text
    assert "| size | 1.6 × |  |  | ≤ 1.5 × | **missed** |" in text
    assert "Targets: 2 met, 2 missed, 0 not measured." in text


def test_a_peer_that_cannot_run_is_named_and_not_beaten(costing):
    contenders = {"rlstore": costing(1), "peer": broken, "plain": costing(4)}
    text, _ = table(
        Race("alone", contenders, [Faster(3, "peer")]),
        Race("beside another", contenders, [Faster(3, "peer"), Faster(3, "plain")]),
    )
    assert "| can't run | 4,000 µs |  | ≥ 3× peer's speed | not measured |" in text
    assert "| 4.00× | ≥ 3× peer's speed; ≥ 3× plain's speed | not measured; met |" in text
    assert "peer can't run: ImportError: no extension" in text


def test_a_crash_of_ours_fails_the_table(costing):
    text, all_ran = table(Race("job", {"rlstore": broken}), Race("next", {"rlstore": costing(1)}))
    assert not all_ran
    assert "| job | **crashed** |" in text
    assert "| next | 1,000 µs |" in text


def test_contenders_alternate(costing):
    order, tick = [], costing(10)()
    rows.race([lambda name=name: (order.append(name), tick()) for name in "abc"], "cpu", turns=3)
    assert "".join(order[3:]) == "abc" + "bca" + "cab"


def test_listing_the_rows_imports_no_peer():
    script = """
import sys
from asv_bench import peers
names = [(family, row.name) for on in (False, True) for family, row in peers.select("", "cpu", on)]
assert len(set(names)) == len(names) > 30
assert not {"torchrl", "cpprb", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=trees.ROOT, check=True)


def test_the_filter_sees_family_and_name():
    found = [row.name for _, row in peers.select("^pixels: populate", "cpu", on_device=False)]
    assert found == ["populate list", "populate tensor", "populate memmap"]


def test_every_row_on_a_gpu_has_the_target():
    targets = itertools.chain(*(row.targets for _, row in peers.select("", "cuda", True)))
    assert set(targets) == {Faster(3, "TorchRL"), Faster(1.5, "plain torch")}


def test_a_slow_start_does_not_leave_a_contender_with_single_cold_calls(costing):
    """The first call after another contender's turn finds the caches cold."""
    compiling, cold, warm, long = (costing(ms)() for ms in (500, 0.3, 0.1, 10))
    calls = []

    def ours():
        calls.append("ours")
        (compiling if len(calls) == 3 else warm if calls[-2:] == ["ours"] * 2 else cold)()

    seconds, _ = rows.race([ours, lambda: (calls.append("peer"), long())], "cpu", turns=5)
    assert seconds == pytest.approx(0.1e-3, rel=0.05)
