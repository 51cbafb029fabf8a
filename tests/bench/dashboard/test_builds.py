"""What a build measures, and what the site shows after several builds."""

import json
import re
from dataclasses import replace

import pytest

from asv_bench import dashboard, trees
from asv_bench.compare import rounds
from tests.bench.dashboard.project import FINE, UNPAIRED


@pytest.mark.slow
def test_the_machines_load_neither_hides_a_slowdown_nor_makes_one(project, reader):
    """Each commit is measured on another day, at another speed."""
    project.build()
    figures = {project.first: 200}
    for load, microseconds in [(0.5, 200), (1.5, 200), (1, 240)]:
        commit = project.commit("Change", sample=f"return {microseconds}e-6")
        project.set_load(load)
        assert project.build() == [commit]
        figures[commit] = load * microseconds
    assert reader.open().findings() == {
        commit: ["control.Sample(cpu) +20% (+20% to +20%) 200 µs → 240 µs"]
    }
    assert reader.open_graph("control.Sample").lines() == [figures]


def test_unchanged_commits_give_no_finding_and_a_readme_no_measurement(project, reader, capsys):
    same = project.commit("Tidy up")
    assert project.build() == [project.first, same]
    readme = project.commit("Reword the README", file="README.md")
    capsys.readouterr()
    assert project.build() == project.build() == []
    log = capsys.readouterr().out
    assert f"{same} Tidy up: nothing to measure" in log
    assert readme not in log
    assert reader.open().findings() == {}
    assert reader.verdicts() == {same: FINE, project.first: UNPAIRED}
    assert f"This commit: {FINE}" in reader.text("#cpu-card.fine")
    assert project.build("--again", "--last=1") == [same]


@pytest.mark.slow
def test_a_longer_or_older_range_adds_to_what_was_measured(project, reader):
    commits = [project.first, *(project.commit("Tidy up") for _ in range(4))]
    assert project.build("--last=3") == commits[2:]
    assert project.build("--last=4") == [commits[1]]
    assert project.build(f"--range={project.first}") == [project.first]
    assert list(reader.open().verdicts()) == commits[::-1]
    assert commits[-1] in reader.text("#newest")
    assert reader.open_graph("control.Add").lines() == [dict.fromkeys(commits, 10)]


def test_a_comment_keeps_the_history_and_a_new_workload_is_a_break(project, reader):
    project.build()
    project.edit("workload", "BATCHES = 1", "# A comment.\nBATCHES = 1")
    assert project.build() == []
    second = project.commit("Tidy up")
    project.build()
    project.edit("workload", "BATCHES = 1", "BATCHES = 2")
    third = project.commit("Tidy up again")
    assert project.build() == [third]
    assert reader.open().findings() == {}
    lines = reader.open_graph("control.Sample").lines()
    assert sorted(lines, key=len) == [{third: 400}, {project.first: 200, second: 200}]
    assert f"{third} Tidy up again new workload" in reader.texts("#main-graph .tick")
    assert reader.open_graph("control.Add").texts(".badge.break") == []


@pytest.mark.slow
def test_a_new_parameter_keeps_the_history_from_before_it(project, reader):
    project.build("--filter=Add")
    project.edit("control", '`add` of one step."""', '"""; params, param_names = [[1]], ["steps"]')
    project.edit("workload", "def add():", "def add(steps):")
    second = project.commit("Tidy up")
    project.build("--filter=Add", "--last=1")
    assert reader.open_graph("control.Add").lines() == [{second: 10}]
    assert reader.open_graph("control.Add_without_parameters").lines() == [{project.first: 10}]
    assert "no longer in the suite" in reader.text("#above")


@pytest.mark.slow
def test_a_renamed_benchmarks_findings_do_not_stand_for_ever(project, reader):
    broken = project.commit("Drop sample", sample="raise KeyError('gone')")
    project.build("--last=1", status=3)
    project.edit("control", "class Sample", "class Draw")
    project.edit("workload", "rlstore.sample(", "rlstore.add(")
    project.build("--last=1")
    project.build("--publish-only")
    assert reader.open().findings() == {}
    assert FINE in reader.text("#cpu-card.fine")
    assert reader.findings(which="mended")[broken][0].endswith("no longer in the suite")
    assert reader.open_tiles() == ["Add", "Draw", "Sample"]


@pytest.mark.slow
def test_a_filter_leaves_no_dead_tile_and_takes_away_no_live_one(project, reader):
    project.build("--filter=Add")
    assert reader.open_tiles() == ["Add"]
    assert reader.click(".benchmark-container").wait_for_graph().lines() == [{project.first: 10}]
    assert project.build(r"--filter=Sample\.time_per_op\('cpu'\)") == [project.first]  # as for asv
    assert reader.open_tiles() == ["Add", "Sample"]


@pytest.mark.slow
def test_the_commit_that_mends_a_crash_cannot_hide_a_slowdown(project, reader):
    broken = project.commit("Break", sample="import os; os.abort()")
    project.build("--filter=Sample", status=3)
    slow = project.commit("Mend, slowly", sample="return 300e-6")
    project.build("--filter=Sample")
    (row,) = reader.open().findings()[slow]
    assert re.search(rf"\+50% .* against {project.first}", row)
    (row,) = reader.findings(which="mended")[broken]
    assert row.endswith(f"the process died: Aborted mended by {slow}")

    quick = project.commit("Speed up", sample="return 200e-6")
    project.build("--filter=Sample")
    assert reader.open().findings() == {}
    assert reader.findings(which="mended")[slow][0].endswith(f"mended by {quick}")


@pytest.mark.slow
def test_a_package_that_cannot_be_imported_is_a_crash_of_everything(project, reader):
    broken = project.commit("Mistype", sample="return (")
    assert project.build("--last=1", status=3) == [broken]
    rows = reader.open().findings()[broken]
    assert [row.partition(" crashed SyntaxError")[0] for row in rows] == [
        "control.Add",
        "control.Sample(cpu)",
    ]


@pytest.mark.slow
def test_only_the_suite_can_skip_a_case_with_not_implemented_error(project, reader):
    refusal = "def sample(device):\n    raise NotImplementedError('it needs a package')"
    project.edit("workload", "def sample(device):", refusal)
    broken = project.commit("Start again", add="raise NotImplementedError('later')")
    project.build("--last=1", status=3)
    assert reader.open().findings() == {broken: ["control.Add crashed NotImplementedError: later"]}
    page = reader.open(f"commits/{broken}/index.html").text("#cpu")
    assert "control.Sample(cpu) not measured: it needs a package" in page


@pytest.mark.slow
def test_a_slowdown_among_commits_that_were_passed_over_is_found(project, reader):
    project.build()
    slow = project.commit("Check the batch", sample="return 240e-6")
    after, last = project.commit("Tidy up"), project.commit("Tidy up again")
    assert project.build("--last=1") == [after, last]
    (row,) = reader.open().findings()[after]
    assert row.endswith(f"against {project.first}, so any commit since may be the cause")
    assert project.build(f"--range={slow}", "--last=1") == [slow]
    assert list(reader.open().findings()) == [slow]


@pytest.mark.slow
def test_a_name_that_was_lost_among_commits_passed_over_is_still_a_crash(project, reader):
    project.build("--filter=Add")
    project.commit("Drop add", add="pass\ndel add")
    after, last = project.commit("Tidy up"), project.commit("Tidy up again")
    project.build("--filter=Add", "--last=1", status=3)
    assert list(reader.open().findings()) == [after]
    assert reader.verdicts()[last] == "1 crashed, of 1 measured"


@pytest.mark.slow
def test_a_slowdown_that_stays_unconfirmed_is_named_until_it_is_settled(
    project, reader, monkeypatch
):
    slow = project.commit("Check the batch", sample="return 240e-6")
    project.commit("Tidy up")
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "QUICK", replace(rounds.QUICK, most_rounds=1))
        project.build("--last=2", "--filter=Sample")
    assert reader.open().findings() == {}
    row = f"control.Sample(cpu) +20%, too noisy to tell {slow} Check the batch"
    assert reader.texts(".suspects tr") == [row]
    project.build(f"--range={slow}", "--last=1", "--again", "--filter=Sample")
    assert list(reader.open().findings()) == [slow]
    assert reader.texts(".suspects tr") == []


@pytest.mark.slow
def test_a_commit_that_takes_too_long_is_published_and_finished_later(project, reader, capsys):
    """A hang in every case would otherwise hold up each build until the workflow is stopped."""
    stuck = project.commit("Wait", sample="import time; time.sleep(2); raise TimeoutError")
    assert project.build("--last=1", "--limit=1", status=3) == [stuck]
    assert "left 1 of them for the next build" in capsys.readouterr().out
    assert project.build("--last=1", status=3) == [stuck]
    assert reader.open().verdicts() == {stuck: "1 crashed, of 2 measured"}


@pytest.mark.slow
def test_ctrl_c_publishes_the_finished_commits_and_the_next_build_goes_on(
    project, reader, monkeypatch
):
    second, together = project.commit("Tidy up"), rounds.together

    def interrupt_a_pair(workers, *arguments):
        if len(workers) == 2:  # the first commit has no earlier one to take turns with
            raise KeyboardInterrupt
        return together(workers, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "together", interrupt_a_pair)
        assert project.build("--filter=Add", status=130) == [project.first]
    assert f"Not measured yet: 1 newer, up to {second}" in reader.open().text(".alert")
    assert project.build("--filter=Add") == [second]


@pytest.mark.slow
def test_a_damaged_result_is_named_and_measured_again(project, capsys):
    project.build()
    (file,) = project.results.glob("here/*-*.json")
    file.write_text(json.dumps(json.loads(file.read_text()))[:100])
    assert project.build() == [project.first]
    assert file.name in capsys.readouterr().err


def test_the_newest_commits_of_a_range_come_oldest_first(repo):
    history = trees.git(repo, "rev-list", "--reverse", "HEAD").decode().split()
    assert dashboard.commits(repo, "HEAD", 2) == history[1:]
    assert dashboard.commits(repo, "HEAD~2..HEAD~1", 5) == history[1:2]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--range=nope..HEAD", "Unknown revision"),
        ("--range=HEAD..HEAD", "No commit"),
        ("--filter=nope", "No benchmark matches"),
        ("--suite=nope", "not a package of benchmarks"),
        ("--add=nope", "No such file"),
        (f"--add={__file__}", "not a file that --record wrote"),
        ("--publish-only", "nothing to publish"),
    ],
    ids=lambda text: text.rpartition("/")[2],
)
def test_a_bad_argument_is_named_and_nothing_is_published(project, capsys, option, message):
    assert project.build(option, status=2) == []
    assert message in capsys.readouterr().err
    assert not project.site.exists()
