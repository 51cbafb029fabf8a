import re
from pathlib import Path

import asv
import pytest

from asv_bench import offline, trees
from asv_bench.dashboard import graphs


def test_asvs_page_needs_nothing_remote_afterwards():
    page = (Path(asv.__file__).parent / "www" / "index.html").read_text()
    local = offline.localise(page)
    assert not re.search(r'src="(https?:)?//|<link[^>]*//', local)
    assert local.count('"vendor/') == len(offline.REMOTE_TAG.findall(page)) > 0


@pytest.mark.parametrize(("script", "text"), [patch[:2] for patch in graphs.PATCHES])
def test_asvs_scripts_have_the_text_that_is_patched(script, text):
    assert (Path(asv.__file__).parent / "www" / script).read_text().count(text) == 1


def test_an_unknown_remote_script_is_refused():
    with pytest.raises(trees.UsageError, match="new.js"):
        offline.localise('<script src="https://example.com/new.js"></script>')


def test_a_damaged_download_is_refused(tmp_path):
    (tmp_path / f"{offline.PACKAGES[0].folder}.tgz").write_bytes(b"half a file")
    with pytest.raises(trees.UsageError, match="delete it"):
        offline.fetch(tmp_path)
