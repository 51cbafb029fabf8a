"""The archives hold what releases wrote. If a test of one fails, mend the code that opens it."""

import hashlib
from pathlib import Path

SHA256 = {
    "version_1.zip": "bfaa6acce5d12fb6ee3d9df6061c10e70cf2f0b04c44ab7b3462bd09b6f68f21",
    "version_1_objects.zip": "eb1d45da04c60579c8e46670dd0b667fda820aa5ee0b92f9099d55163e1e68eb",
    "version_2.zip": "f30eda1d6f5d79666311dd40be03deea957bde007c770d1f2068051acf2107d7",
}


def test_no_archive_is_rewritten():
    paths = Path(__file__).parent.glob("*.zip")
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths} == SHA256
