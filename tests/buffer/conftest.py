import pytest

from tests.buffer.support import COLUMNS, SAMPLERS, STORAGES
from tests.fused.support import card

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
INTERPRETED = pytest.param("interpreted", marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _interpreter(request):
    """The kind "interpreted" is a tensor storage that runs the Triton kernels on the CPU."""
    given = getattr(request.node, "callspec", None)
    if given and any(
        value == "interpreted" for value in given.params.values() if type(value) is str
    ):
        with card(watch=False):
            yield
    else:
        yield


@pytest.fixture(params=[*STORAGES, INTERPRETED, CUDA])
def kind(request):
    """Each storage."""
    return request.param


@pytest.fixture(params=[*COLUMNS, INTERPRETED, CUDA])
def columns(request):
    """Each storage that has columns."""
    return request.param


@pytest.fixture(params=SAMPLERS)
def draws(request):
    """Each sampler of single items."""
    return request.param
