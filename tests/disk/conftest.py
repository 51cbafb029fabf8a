from tests.buffer.conftest import columns, draws, kind  # noqa: F401
