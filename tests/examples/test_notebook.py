import re

import pytest

from asv_bench.workloads import notebook

for _name in ("nbclient", "ipykernel", "matplotlib", "gymnasium"):
    pytest.importorskip(_name)


@pytest.mark.slow
def test_it_runs_in_a_kernel_and_plots_a_policy_that_reaches_the_goal():
    ran, times = notebook.in_kernel()
    outputs = [output for cell in ran.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    # The ice defeats even the best policy in about a quarter of episodes, and a random one in 99%.
    assert int(re.search(r"reaches the goal in (\d+)%", printed)[1]) >= 55
    assert "image/png" in outputs[-1]["data"]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert 0 < times["imports"] < times["first-sample"] < times["end"]
