"""The peak resident memory of a process that fills a buffer and samples from it."""

from asv_bench.workloads import control, graphs, peaks, workspace


class Control:
    params, param_names = (["random", "prioritized"],), ("sampler",)

    def peakmem_fill(self, sampler: str) -> None:
        control.full(sampler).sample()


class Graphs:
    def peakmem_fill(self) -> None:
        graphs.full().sample()


class Frames:
    """Fill and lap a ring of 20,000 deduplicated stacks of four frames, from 64 streams."""

    unit = "times nbytes"

    def track_peak(self) -> float:
        return peaks.frames(64, 4, 20_000)


class Pool:
    """Fill a ring with ragged rows, and lap it with longer ones, 200 MB in all."""

    unit = "times the payload"

    def track_peak(self) -> float:
        return peaks.pool(200_000_000)


class ShortRows:
    """The heap to fill, save, resume and load a memmap of 1,000,000 short ragged rows."""

    unit = "bytes"

    def track_heap(self) -> float:
        return 1e6 * max(peaks.short_rows(1_000_000).values())


class Workspace:
    """The peak resident memory of a process that makes a rollout of 30,000 steps."""

    def peakmem_rollout(self) -> None:
        workspace.rollout(30_000)()
