"""`make test-oldest` tries the very releases that pyproject.toml names as the oldest."""

import re
import tomllib

from tests.support import ROOT


def test_the_oldest_releases_are_the_declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = extras.keys() - {"bench", "dev", "docs"}
    needs = project["dependencies"] + [need for extra in for_users for need in extras[extra]]
    floors = re.findall(r"^([\w-]+)(?:\[.*\])?>=([\d.]+)", "\n".join(needs), re.M)
    pins = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / ".ci" / "oldest.txt").read_text(), re.M)
    assert dict(pins) == dict(floors) != {}
