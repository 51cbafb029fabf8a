import pytest

from tests.buffer.support import COLUMNS, SAMPLERS, STORAGES

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=[*STORAGES, CUDA])
def kind(request):
    """Each storage."""
    return request.param


@pytest.fixture(params=[*COLUMNS, CUDA])
def columns(request):
    """Each storage that has columns."""
    return request.param


@pytest.fixture(params=SAMPLERS)
def draws(request):
    """Each sampler of single items."""
    return request.param
