import pytest

from rlstore.kernels import scan_torch
from rlstore.returns import evaluate


@pytest.fixture(params=["loop", "torch"])
def backend(request, monkeypatch):
    """Run a test on the compiled loops, and again on the operations that other devices use."""
    if request.param == "torch":
        for module in (evaluate, scan_torch):
            monkeypatch.setattr(module, "launch", lambda *arguments: None)
    return request.param
