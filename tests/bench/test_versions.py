import importlib
import sys

import pytest

from asv_bench import versions

FILES = {
    "__init__": "",
    "shared": "WIDTH = 17\nUNUSED = 1\n",
    "workload": '''"""Some steps."""
from .shared import WIDTH

def steps(count):
    return [0] * count * WIDTH

def sample():
    return steps(256)

def other():
    return steps(1)
''',
    "family": """
from . import workload

class Sample:
    params = (["list"],)
    calls = 10
    operation = staticmethod(workload.sample)
""",
}


@pytest.fixture
def version(tmp_path, monkeypatch):
    def of(package, old="", new=""):
        assert old in "".join(FILES.values())
        (tmp_path / package).mkdir()
        for name, source in FILES.items():
            (tmp_path / package / f"{name}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return versions.version(importlib.import_module(f"{package}.family").Sample)

    yield of
    versions._parse.cache_clear()
    for name in [name for name in sys.modules if name.startswith("versioned_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("def sample():", "# A comment.\ndef sample():", False),
        ("def sample():", 'def sample():\n    """A docstring."""', False),
        ("Some steps.", "Other words.", False),
        ("steps(count)", "steps(count: int) -> list", False),
        ("steps(256)", "steps(\n        256,\n    )", False),
        ("steps(1)", "steps(2)", False),
        ("UNUSED = 1", "UNUSED = 2", False),
        ('["list"]', '["list", "memmap"]', False),
        ("steps(256)", "steps(512)", True),
        ("[0] *", "[1.0] *", True),
        ("WIDTH = 17", "WIDTH = 18", True),
        ("calls = 10", "calls = 20", True),
        ("workload.sample", "workload.other", True),
    ],
)
def test_a_version_changes_with_what_is_measured_and_nothing_else(version, old, new, changes):
    assert (version("versioned_a") != version("versioned_b", old, new)) is changes
