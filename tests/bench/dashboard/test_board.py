"""Which commit gets the blame, given the verdicts. Nothing is measured here."""

import pytest

from asv_bench import catalog, machine
from asv_bench.dashboard import history
from asv_bench.dashboard.board import Board
from asv_bench.dashboard.store import Store
from asv_bench.runs import Reading, Run

ENTRY = catalog.Entry(
    name="toy.Sample.time_per_op",
    params=[],
    param_names=[],
    type="time",
    unit="seconds",
    version="1",
    operation="",
    data="",
)


@pytest.fixture
def store(project):
    return Store(project.results)


@pytest.fixture
def note(project, store):
    """Keeps a verdict on a commit: its change against `base`, or a crash if that is None."""

    def add(commit, change, base=None, on="here"):
        commit, base = project.git("rev-parse", commit, base or f"{commit}^").split()
        key = ENTRY["name"], (), "1"
        if change is None:
            reading = Reading(*key, "crashed", None, base, 1.0)
        else:
            status = "worsened" if change > 0.05 else "improved" if change < -0.05 else "same"
            reading = Reading(*key, status, 1 + change, base, 1.0, change, noise=0.02)
        store.runs.append(Run(commit, machine.current("", on), [ENTRY], [reading]))
        store.describe([ENTRY])

    return add


@pytest.fixture
def findings(project, store):
    """Gives the commits at fault, each with the one that mended it."""

    def find(newest="HEAD"):
        tip = history.tip(project.repo, project.git("rev-parse", newest))
        found = Board(store, project.repo, tip).findings
        return {each.first.commit.short: each.mended and each.mended.short for each in found}

    return find


def revert(project, commit):
    return project.commit(f"Revert\n\nThis reverts commit {project.git('rev-parse', commit)}.")


@pytest.mark.parametrize("second_change", [0.2, 0.5])
def test_a_revert_mends_the_slowdown_that_it_names(project, note, findings, second_change):
    first, second = project.commit("Slow"), project.commit("Slower")
    undone = revert(project, first)
    note(first, 0.2), note(second, second_change), note(undone, -0.17)
    assert findings() == {first: undone, second: None}


def test_a_revert_mends_a_small_slowdown_though_its_own_gain_is_under_the_threshold(
    project, note, findings
):
    slow = project.commit("Slow")
    undone = revert(project, slow)
    note(slow, 0.06), note(undone, -0.045)
    assert findings() == {slow: undone}


def test_gains_add_up_and_mend_the_newest_slowdown_first(project, note, findings):
    commits = [project.commit("Change") for _ in range(5)]
    for commit, change in zip(commits, [0.2, 0.5, -0.1, -0.26, -0.17], strict=True):
        note(commit, change)
    assert findings() == {commits[0]: commits[4], commits[1]: commits[3]}


def test_a_slowdown_that_two_comparisons_cover_is_counted_once(project, note, findings):
    slow, after, quick = (project.commit("Change") for _ in range(3))
    note(slow, 0.2), note(after, 0.21, base=project.first), note(quick, -0.17)
    assert findings() == {slow: quick}


def test_one_slowdown_in_a_gap_does_not_hide_another(project, note, findings):
    slow, _, after = (project.commit("Change") for _ in range(3))
    note(slow, 0.2), note(after, 0.8, base=project.first)
    assert findings() == {slow: None, after: None}


def test_a_gap_with_no_change_mends_a_slowdown_within_it(project, note, findings):
    slow, _, after = (project.commit("Change") for _ in range(3))
    note(slow, 0.2), note(after, 0, base=project.first)
    assert findings() == {slow: after}


def test_a_merged_branchs_commit_does_not_mend_a_crash_that_it_never_had(
    project, store, note, findings
):
    project.git("checkout", "-q", "-b", "side")
    side = project.commit("Slow, on a branch", file="rlstore/side.py")
    project.git("checkout", "-q", "main")
    broken = project.commit("Break")
    project.git("merge", "-q", "--no-edit", "side")
    note(side, 0.2), note(broken, None), note("HEAD", None)
    assert findings() == {broken: None}
    assert findings(side) == {side: None}
    board = Board(store, project.repo, "HEAD")
    (elsewhere,) = board.elsewhere
    assert (elsewhere.short, board.previous[elsewhere.hash][:8]) == (side, project.first)


@pytest.mark.parametrize("laptop_goes_on", [False, True])
def test_a_mend_holds_for_a_second_machine_unless_that_sees_otherwise(
    project, store, note, laptop_goes_on
):
    slow, quick = project.commit("Slow"), project.commit("Quick")
    note(slow, 0.2), note(quick, -0.17), note(slow, 0.3, on="laptop")
    if laptop_goes_on:
        note(quick, 0, on="laptop")
    standing = [f.first.machine for f in Board(store, project.repo, "HEAD").findings if f.stands]
    assert standing == (["laptop"] if laptop_goes_on else [])
