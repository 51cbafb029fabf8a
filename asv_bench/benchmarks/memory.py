"""The peak resident memory of a process that fills a buffer and samples from it."""

from asv_bench.workloads import control, graphs, workspace


class Control:
    params, param_names = (["random", "prioritized"],), ("sampler",)

    def peakmem_fill(self, sampler: str) -> None:
        control.full(sampler).sample()


class Graphs:
    def peakmem_fill(self) -> None:
        graphs.full().sample()


class Workspace:
    """The peak resident memory of a process that makes a rollout of 30,000 steps."""

    def peakmem_rollout(self) -> None:
        workspace.rollout(30_000)()
