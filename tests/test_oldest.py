"""`make test-oldest` tries the very releases that pyproject.toml names as the oldest."""

import re
import tomllib

from tests.support import ROOT


def test_the_oldest_releases_are_the_declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needs = project["dependencies"] + [
        x for e in ("gym", "pyg", "ray", "minari") for x in extras[e]
    ]
    floors = re.findall(r"^([\w-]+)(?:\[.*\])?>=([\d.]+)", "\n".join(needs), re.M)
    pins = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / ".ci" / "oldest.txt").read_text(), re.M)
    assert dict(pins) == dict(floors) != {}
