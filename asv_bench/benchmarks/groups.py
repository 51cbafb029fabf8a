"""Groups of rollouts, and late keys."""

from asv_bench.timed import Timed
from asv_bench.workloads import Operation, groups


class WriteAndSample(Timed):
    """`extend` by a group of 8 rows of 512 tokens, then `sample` of 16 groups of 20,000 rows."""

    def operation(self) -> Operation:
        return groups.replay(20_000)


class Queue(Timed):
    """`extend`, `update` and `sample` of one group, behind so many rows that aren't ready."""

    params, param_names = ([1_000, 200_000],), ("waiting",)
    operation = staticmethod(groups.queue)


class Shared(Timed):
    """On a shared buffer: write 1,024 rollouts, give each a late key, or read 256 of them."""

    params, param_names = (groups.JOBS,), ("job",)
    calls = 1
    operation = staticmethod(groups.shared)
