"""One site, read in a browser. Its history has a 20% slowdown and a crash."""

import re
from importlib import metadata

import pytest

from asv_bench import machine
from tests.bench.dashboard.project import FINE, UNPAIRED, Project
from tests.bench.dashboard.reader import Reader


@pytest.fixture(scope="module")
def project(tmp_path_factory, npm):
    project = Project(tmp_path_factory.mktemp("planted"), npm)
    project.quiet = project.commit("Reword a <b>comment</b> " + "x" * 300)
    project.slow = project.commit("Check the batch", sample="return 240e-6")
    project.broken = project.commit("Check the step", add="raise KeyError('reward')")
    project.last = project.commit("Tidy up")
    project.build(status=3)
    return project


def test_the_front_page_has_the_slowdown_and_the_crash_at_their_commits(project, reader):
    assert reader.open().findings() == {
        project.broken: ["control.Add crashed KeyError: 'reward'"],
        project.slow: ["control.Sample(cpu) +20% (+20% to +20%) 200 µs → 240 µs"],
    }
    assert reader.verdicts() == {
        project.last: "1 crashed, of 2 measured",
        project.broken: "1 crashed, of 2 measured",
        project.slow: "1 slower, of 2 measured",
        project.quiet: FINE,
        project.first: UNPAIRED,
    }
    assert f"{project.last} Tidy up" in reader.text("#newest")
    card = reader.text("#cpu-card.crashed")
    assert f"1 crashing since {project.broken} Check the step" in card
    assert f"1 worse, by up to 20%, since {project.slow} Check the batch" in card
    assert "Reword a <b>comment</b>" in reader.text(".chart.changes:has(canvas)")
    assert "in add" in reader.click(".finding summary").text(".finding pre")


def test_a_finding_leads_to_its_graph(project, reader):
    reader.open().click(".finding.worsened a").wait_for_graph()
    before = dict.fromkeys([project.first, project.quiet], 200)
    after = dict.fromkeys([project.slow, project.broken, project.last], 240)
    assert reader.lines() == [before | after]


def test_a_crash_is_not_shown_as_the_last_good_figure(project, reader):
    rows = reader.open("list.html").texts("#cpu tr")
    assert rows[1] == f"control.Add crashed {project.last}"
    assert rows[2].startswith(f"control.Sample(cpu) 240 µs {project.last} +20%")
    assert reader.open_tiles() == ["Add crashed", "Sample worsened"]
    reader.open_graph("control.Add")
    assert f"crashed since {project.broken} Check the step KeyError" in reader.text("#above")
    assert f"{project.last} Tidy up crashed" in reader.texts("#main-graph .tick")


def test_a_graph_says_what_was_measured_where_and_at_which_commits(project, reader):
    above = reader.open_graph("control.Sample").text("#above")
    assert "One operation: sample of 256 steps. The data: A thousand made-up steps." in above
    assert f"{machine.processor()}, " in above
    assert f"no CUDA card; torch {metadata.version('torch')}" in above
    assert f"{project.slow} Check the batch worsened" in reader.texts("#main-graph .tick")
    assert "200 µs" in reader.texts("#main-graph .flot-y-axis .tickLabel")
    assert not re.search(r"time_per_op|class Timed|\de\+\d", reader.page.inner_text("body"))


def test_cuda_without_a_card_is_not_measured_and_says_why(reader):
    why = "none of these results is from a machine with a CUDA card"
    assert f"Not measured Why: {why}" in reader.open().text("#cuda-card")
    reader.open_graph("control.Sample")
    assert reader.texts("#above .alert") == []
    reader.click("#graphdisplay-navigation-params a:text-is('cuda')")
    assert f"Not measured: {why}" in reader.text("#above .alert")
    reader.click("#graphdisplay-navigation-params a:text-is('cpu')")
    reader.page.locator("#main-graph").wait_for(state="hidden")
    assert f"Not measured: {why}" in reader.text("#above .alert")


def test_a_point_and_a_hash_lead_to_the_commit(project, reader):
    place = reader.open_graph("control.Sample").point_at(2)
    assert reader.text(".tooltip") == f"240 µs @ {project.slow} Check the batch"
    for _ in range(2):
        with reader.context.expect_page() as opened:
            reader.page.mouse.click(*place)
        assert opened.value.locator("h1").inner_text() == "Check the batch"
        opened.value.wait_for_load_state()
        opened.value.close()
    reader.click(f"#main-graph .hash:text-is('{project.broken}')")
    assert "+def add(device): raise KeyError('reward')" in reader.text(".diff")
    assert reader.text("#cpu h3") == "CPU: 1 crashed, of 2 measured"


def test_each_control_of_a_graph_works(project, reader):
    reader.open_graph("control.Sample")
    for button in ["#log-scale", "#zoom-y-axis", "#date-scale", "#show-legend", "#date-scale"]:
        assert reader.click(button).wait_for_graph().texts("#main-graph .tickLabel")
    reader.click("#graphdisplay-navigation-params a:text-is('device')")
    reader.page.locator("#main-graph .tick").first.wait_for(state="detached")
    assert reader.wait_for_graph().texts("#main-graph .flot-x-axis .tickLabel") == ["cpu"]


def test_every_link_leads_to_a_page(project, reader):
    seen, todo = set(), {f"{reader.address}index.html"}
    while todo:
        seen.add(address := todo.pop())
        path = address.removeprefix(reader.address)
        if re.match(r"graphs.html#\w", path):
            reader.open(path).wait_for_graph()
        else:
            assert reader.open(path).text("h1:visible")
            reader.page.wait_for_function("!window.$?.active")
            assert reader.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        todo |= set(reader.page.evaluate("[...document.links].map(link => link.href)")) - seen
    assert len([address for address in seen if "/commits/" in address]) == 5


@pytest.mark.parametrize(
    ("address", "page", "heading"),
    [
        ("#control.Sample.time_per_op", "graphs.html#*", "control.Sample"),
        ("#/regressions", "index.html", "Did anything get slower or break?"),
        ("#/summarylist", "list.html", "The latest figure of each benchmark"),
    ],
)
def test_asvs_own_addresses_still_lead_somewhere(reader, address, page, heading):
    reader.page.goto(reader.address + address, wait_until="commit")
    reader.page.wait_for_url(reader.address + page)
    assert reader.text(f":is(h1, h2):text-is('{heading}')") == heading


def test_the_reader_notices_a_failed_request_and_a_script_error(browser, tmp_path):
    page = "<script src=gone.js></script><script>nope()</script><img src=//a.invalid/far.png>"
    (tmp_path / "index.html").write_text(page)
    reader = Reader(browser, tmp_path).open()
    reader.close()
    assert "gone.js" in str(reader.problems)
    assert "far.png" in str(reader.problems)
    assert "nope is not defined" in str(reader.problems)
