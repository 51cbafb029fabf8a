from pathlib import Path

import pytest
import torch

from asv_bench import gpu


def test_a_step_reports_how_it_ended(tmp_path):
    log = tmp_path / "log"
    assert gpu.step(["timeit", "-n1", "-r1", "print('ran')"], log, 60) == "passed"
    assert "ran" in log.read_text()
    assert gpu.step(["no_such_module"], None, 60) == "failed with status 1"
    assert gpu.step(["timeit", "import time; time.sleep(600)"], None, 0.1) == "ran out of time"


def test_a_failed_step_fails_the_script_but_the_others_run(monkeypatch, tmp_path):
    commands = []

    def step(command, log, seconds):
        commands.append(command)
        assert seconds < 600
        return "failed with status 1" if command[0] == "pytest" else "passed"

    monkeypatch.setattr(gpu, "step", step)
    assert gpu.main(["--device=cpu", f"--output={tmp_path}"]) == 1
    assert [c[0] for c in commands] == ["pytest", "asv_bench.peers", "asv_bench.compare"]
    assert str(Path(__file__).with_name("test_suite.py")) in commands[0]
    assert {"--device-cases", f"--filter={gpu.FILTER}"} <= set(commands[2])
    assert 500 < int(commands[2][-1].removeprefix("--limit=")) < gpu.DEADLINES["compare"]


def test_tests_that_a_fixture_marks_are_collected_too(monkeypatch, tmp_path):
    mark = "pytest.mark" + ".cuda"
    files = {"a/conftest": mark, "a/test_1": "", "a/b/test_2": "", "c/test_3": mark, "c/test_4": ""}
    for name, text in files.items():
        path = tmp_path / "tests" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(gpu.trees, "ROOT", tmp_path)
    assert {Path(file).stem for file in gpu.cuda_test_files()} == {"test_1", "test_2", "test_3"}


def test_a_missing_card_is_an_error_not_a_pass(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "no CUDA device" in capsys.readouterr().err
