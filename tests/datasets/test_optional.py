from tests.support import python


def test_minari_is_imported_only_when_used_and_its_absence_names_the_extra():
    script = """
import sys
import rlstore
from rlstore.datasets import from_minari, to_minari
assert not {"minari", "h5py", "gymnasium"} & set(sys.modules)
sys.modules["minari"] = None
rb = rlstore.ReplayBuffer(storage=rlstore.ListStorage(1))
for call in (lambda: from_minari("a-v0", rb), lambda: to_minari(rb, "a-v0")):
    try:
        call()
    except rlstore.errors.ExtraError as error:
        print(error)
"""
    assert python("-c", script).count('pip install ".[minari]"') == 2
