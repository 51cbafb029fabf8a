"""Values that aren't plain arrays, and a change of `alpha`."""

from asv_bench.timed import Timed
from asv_bench.workloads import Operation, values


class Add(Timed):
    """`add` of one small step. A string, or a chat of four messages, has 2,000 characters."""

    params, param_names = (list(values.ITEMS),), ("kind",)
    calls = 100

    def operation(self, kind: str) -> Operation:
        return values.add(kind)


class Sample(Timed):
    """`sample` of 256 such steps."""

    params, param_names = (["string", "chat", "agents"],), ("kind",)
    calls = 3

    def operation(self, kind: str) -> Operation:
        return values.sample(kind)


class Anneal(Timed):
    """An assignment to `sampler.alpha`, with 100,000 items stored."""

    def operation(self) -> Operation:
        return values.anneal(100_000)
