"""Every release opens the pickles and state dicts in version_1_objects.zip. It is never rewritten.

rlstore 0.1 wrote its files, by `objects.write(folder, objects.OBJECTS)`.
"""

import shutil
from pathlib import Path

import pytest

from tests.disk import objects


@pytest.mark.parametrize("name", objects.OBJECTS)
def test_an_object_goes_on_as_it_did(name, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version_1_objects.zip"), tmp_path)
    objects.assert_goes_on(tmp_path, name, *objects.OBJECTS[name])
