import multiprocessing

import pytest


@pytest.fixture(autouse=True)
def _usual_start_method():
    """Importing TorchRL chooses spawn, with which each of Gymnasium's workers takes seconds."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(chosen, force=True)
