import pytest

from rlstore.distributed import RayReplayBuffer
from tests.buffer.support import buffer
from tests.distributed import stand_ins


@pytest.fixture
def sharded(monkeypatch):
    """`sharded(sizes, ...)` has a shard of each size in this process. See `support.buffer`."""
    pytest.importorskip("ray")
    stand_ins.install(monkeypatch)
    made = []

    def sharded(sizes=(10, 10), draws="random", kind="tensor", folder=None, own=None, **options):
        def make(number):
            place = {"scratch_dir": folder / str(number), "resume": True} if folder else {}
            return buffer("memmap" if folder else kind, draws, sizes[number], **place, **options)

        made.append(RayReplayBuffer(make, len(sizes), **own or {}))
        return made[-1]

    yield sharded
    for rb in made:
        rb.close()
