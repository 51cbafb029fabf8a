import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def _usual_start_method():
    """Importing TorchRL chooses spawn, with which each of Gymnasium's workers takes seconds."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(chosen, force=True)


@pytest.fixture(autouse=True)
def _no_earlier_modes(monkeypatch):
    """Before Gymnasium 1.4, a VectorEnv leaves its autoreset mode in this dict."""
    monkeypatch.setattr("gymnasium.Env.metadata", {"render_modes": []})
