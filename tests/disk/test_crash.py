import pytest

from tests.disk import crash


@pytest.mark.posix
@pytest.mark.parametrize("name", crash.SCENARIOS)
def test_a_killed_writer_tears_and_loses_nothing(name, tmp_path):
    crash.run(name, tmp_path, rounds=10)
