from contextlib import nullcontext

import pytest

from rlstore.kernels import scan_torch
from rlstore.returns import evaluate
from tests.fused.support import card


@pytest.fixture(params=["loop", "torch", pytest.param("kernel", marks=pytest.mark.slow)])
def backend(request, monkeypatch):
    """Run a test on the compiled loops, on torch's operations, and on the Triton kernel."""
    if request.param == "torch":
        for module in (evaluate, scan_torch):
            monkeypatch.setattr(module, "launch", lambda *arguments: None)
    with card() if request.param == "kernel" else nullcontext():
        yield request.param
