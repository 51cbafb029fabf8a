"""Reading and writing a Minari dataset, in seconds an episode of 1,000 steps."""

from asv_bench.timed import Timed
from asv_bench.workloads import Operation, minari_datasets


class Episodes(Timed):
    """One episode's share of reading or writing a dataset of four."""

    params, param_names = (["read", "write"],), ("job",)
    calls, per = 1, 4

    def operation(self, job: str) -> Operation:
        return getattr(minari_datasets, job)(self.per)
