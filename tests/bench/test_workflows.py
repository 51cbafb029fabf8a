import pytest

from asv_bench.trees import ROOT

yaml = pytest.importorskip("yaml")


@pytest.mark.parametrize("path", sorted(ROOT.glob(".github/workflows/*.yml")), ids=lambda p: p.name)
def test_no_expression_is_pasted_into_a_shell_or_a_script(path):
    """So no title, branch name or other text of a pull request can become code."""
    steps = [s for job in yaml.safe_load(path.read_text())["jobs"].values() for s in job["steps"]]
    code = "".join(step.get("run", "") + step.get("with", {}).get("script", "") for step in steps)
    assert code
    assert "${{" not in code
