import rlstore
from rlstore.cli import main
from tests.disk.test_checkpoints import used
from tests.support import python


def words(text):
    return [line.split() for line in text.splitlines()]


def test_info_loads_no_torch(tmp_path):
    used().save(tmp_path)
    code = (
        "import runpy, sys\n"
        "try: runpy.run_module('rlstore', run_name='__main__')\n"
        "finally: assert 'torch' not in sys.modules"
    )
    shown = python("-c", code, "info", "--verify", tmp_path)
    assert "11 items: LazyTensorStorage(11), PrioritizedSampler(alpha=0.6" in shown
    assert ['"dense"', "float32", "(2,", "3)", "264"] in words(shown)
    assert "(2, *)" in shown
    assert "Every checksum matches" in shown


def test_info_on_a_workspace_and_on_a_folder_in_use(tmp_path, capsys):
    rb, ws = used("memmap", scratch_dir=tmp_path / "live"), rlstore.Workspace()
    ws[0] = ws[1] = rb[:3]
    ws.save(tmp_path / "ws")
    for name, title in [("ws", "2 steps, with batch size 3"), ("live", "11 items")]:
        assert main(["info", str(tmp_path / name)]) == 0
        shown = capsys.readouterr().out
        assert title in shown
        assert ['"map"', "uint8", "(*,", "*,", "2)"] in [line[:5] for line in words(shown)]
        assert ['"text"', "str"] in [line[:2] for line in words(shown)]


def test_an_error_is_one_message(tmp_path, capsys):
    assert main(["info", str(tmp_path)]) == 1
    assert (
        capsys.readouterr().err
        == f"rlstore: {tmp_path} isn't an rlstore folder: it has no manifest.json.\n"
    )
