import runpy

from tests.support import ROOT


def test_the_network_learns_from_packed_graphs(capsys):
    main = runpy.run_path(str(ROOT / "examples" / "variable_sizes.py"))["main"]
    assert main(["--steps", "30", "--updates", "150"]) < 0.1
    assert "Padded, the graphs would take" in capsys.readouterr().out
