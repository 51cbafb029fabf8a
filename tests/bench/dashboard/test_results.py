"""Results from elsewhere: another machine, a restored cache, and rlstore 0.1.0."""

import importlib
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from asv.results import iter_results

from asv_bench import gpu, peers, trees
from asv_bench.compare import rounds, worker
from asv_bench.rows import OURS, Outcome
from tests.bench.dashboard.project import FINE, Project

CARD = "Toy Card 9"


@pytest.fixture
def run_gpu_script(project, tmp_path, monkeypatch):
    """Runs it on a pretended card, with two folders and no git history. Returns its output."""

    def run(base, head):
        folders = [trees.export(commit, project.repo, tmp_path / "far") for commit in (base, head)]

        def step(command, log, seconds):
            if command[0] == "asv_bench.compare":
                compare = importlib.import_module("asv_bench.compare.__main__")
                compare.main([*command[1:], f"--suite={project.suite}"])
            elif command[0] == "asv_bench.peers":
                row = Outcome({OURS: "20 µs"}, [("2.50×", "≥ 3×", False)], ratios={"TorchRL": 2.5})
                record = Path(command[-1].removeprefix("--record="))
                peers.as_run({"device": {"sample on the card": row}}, "cuda").write(record)
            return "passed"

        with monkeypatch.context() as patch:
            patch.setattr(gpu, "step", step)
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_name", lambda: CARD)
            patch.setattr(rounds, "name_gpu", lambda tree, suite: CARD)
            patch.setattr(rounds, "Worker", lambda *given: worker.Worker(*given[:3], fork=True))
            patch.setattr(peers, "rlstore", SimpleNamespace(__file__=folders[1] / "rlstore" / "x"))
            (project.suite / "card").touch()
            sides = [f"--base={folders[0]}", f"--head={folders[1]}"]
            assert gpu.main([*sides, "--quick", f"--output={tmp_path / 'gpu'}"]) == 0
            (project.suite / "card").unlink()
        return tmp_path / "gpu"

    return run


def workflow_builds():
    """The options of each of the workflow's calls of the dashboard."""
    workflow = yaml.safe_load((trees.ROOT / ".github/workflows/dashboard.yml").read_text())
    scripts = [shlex.split(step.get("run", "")) for step in workflow["jobs"]["build"]["steps"]]
    return [words[3:] for words in scripts if "asv_bench.dashboard" in words]


def test_the_workflow_puts_what_the_gpu_script_measured_on_the_site(
    project, reader, run_gpu_script, monkeypatch
):
    slow = project.commit("Wait for the card", sample="return 3e-4 if device == 'cuda' else 2e-4")
    monkeypatch.chdir(run_gpu_script(project.first, slow).parent)
    builds = [options for options in workflow_builds() if "peers.json" not in options]
    for options in builds:
        project.build(*options)
    assert [project.build(*options) for options in builds] == [[], []]

    assert reader.open().findings("cuda") == {
        slow: ["control.Sample(cuda) +50% (+50% to +50%) 200 µs → 300 µs"]
    }
    assert reader.findings("cpu") == {}
    assert CARD in reader.text("#cuda-card.worsened")
    assert FINE in reader.text("#cpu-card.fine")
    assert f"sample on the card 20 µs 2.50× TorchRL ≥ 3×: missed {slow}" in reader.text("#peers")
    assert reader.click("#cuda .finding a").wait_for_graph().lines() == [{slow: 300}]
    assert CARD in reader.text("#above")

    project.commit("Tidy up")
    project.build("--machine=github")
    assert f"Not measured at this commit At {slow}" in reader.open().text("#cuda-card.worsened")


def test_results_for_an_unknown_source_are_refused(project, run_gpu_script, capsys):
    lost = project.commit("Try something")
    folder = run_gpu_script(project.first, lost)
    project.git("reset", "--hard", project.first)
    assert project.build(f"--add={folder}", status=2) == []
    assert "Commit or fetch that source" in capsys.readouterr().err


@pytest.mark.slow
def test_a_restored_cache_and_a_second_machines_results_are_kept(project, reader, tmp_path, npm):
    earlier = Project(tmp_path / "earlier", npm)
    slow = earlier.commit("Check the batch", sample="return 240e-6")
    earlier.build()
    shutil.copytree(earlier.results, project.results, copy_function=shutil.copyfile)
    assert project.commit("Check the batch", sample="return 240e-6") == slow
    last = project.commit("Tidy up")
    assert project.build() == [last]
    assert list(reader.open().findings()) == [slow]

    earlier.set_load(3)
    earlier.build("--machine=laptop", "--last=1")
    assert project.build(f"--add={earlier.results}") == [slow]
    assert list(reader.open().findings()) == [slow]
    assert "Still 1 worse" in reader.text("#cpu-card")  # one case, though on two machines
    lines = sorted(reader.open_graph("control.Add").lines(), key=len)
    assert lines == [{slow: 30}, dict.fromkeys([project.first, slow, last], 10)]

    read_by_asv = {
        (each.params["machine"], each.commit_hash[:8]): each.get_result_value(name, [])
        for each in iter_results(str(project.results))
        for name in ["control.Add.time_per_op"]
    }
    assert read_by_asv["laptop", slow] == [pytest.approx(30e-6)]


def test_results_that_the_first_release_measured_still_show(project, reader):
    """The dashboard of 0.1.0 wrote that folder, for these three commits."""
    slow = project.commit("Check the batch", sample="return 240e-6")
    broken = project.commit("Check the step", add="raise KeyError('reward')")
    shutil.copytree(Path(__file__).with_name("results_0_1_0"), project.results)
    old = {project.first: 200, slow: 240, broken: 240}
    project.build("--publish-only", status=3)
    assert list(reader.open().findings()) == [broken]
    assert reader.open_graph("control.Sample").lines() == [old]
    assert "here: CPU not recorded; torch not recorded" in reader.texts("#above .machine")

    mended = project.commit("Mend the step", add="return 10e-6")
    assert project.build("--last=1") == [mended]
    assert sorted(reader.open_graph("control.Sample").lines(), key=len) == [{mended: 240}, old]
    assert list(reader.open().findings(which="mended")) == [broken]
