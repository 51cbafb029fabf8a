import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from rlstore.system import POSIX

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("linux") and not (POSIX and sys.platform == "linux"):
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and not POSIX:
        pytest.skip("needs POSIX")


# On Windows, leave out the files that use POSIX themselves, and skip what rlstore refuses there.
_USES_POSIX = re.compile(r'import (fcntl|resource)|get_context\("fork|os\.(fork|killpg)|SIGKILL')
collect_ignore = [
    str(path)
    for path in ([] if POSIX else Path(__file__).parent.rglob("test_*.py"))
    if _USES_POSIX.search(path.read_text("utf-8"))
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if not POSIX and call.excinfo and "needs a POSIX system" in str(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs POSIX")
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_threads(monkeypatch):
    """A queue would wait for ever for a thread that an earlier test left, such as tqdm's."""
    living = threading.enumerate
    earlier = set(living()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in living() if t not in earlier])
