"""The pixels workload on Ray, beside TorchRL's Ray buffer, which is one actor.

Each row has a Ray of its own on loopback, so that no other row shares the machine with one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import rlstore
from asv_bench.peers import _torchrl
from asv_bench.rows import OURS, Faster, Outcome, Race, Row
from asv_bench.units import figure
from asv_bench.workloads import Operation, buffers, pixels, ray_shards

NAMES = {"sample": "sample", "learn": "prioritized sample + update", "extend": "extend by 400"}


@dataclass(frozen=True)
class OnRay(Race):
    """Its cells also have the items and the bytes a second, for calls of `items` items."""

    items: int = 1

    def run(self, device: str, quick: bool) -> Outcome:
        if find_spec("ray") is None:
            return Outcome({OURS: "can't run"}, [], ["Ray isn't installed."])
        with rlstore.distributed.init_local(log_to_driver=False):
            outcome = super().run(device, quick)
        for name, cell in outcome.cells.items():
            if cell.endswith(" µs"):
                rate = self.items * 1e6 / float(cell.removesuffix(" µs").replace(",", ""))
                megabytes = rate * ray_shards.ITEM_BYTES / 1e6
                outcome.cells[name] += f" ({figure(rate)} items/s, {figure(megabytes)} MB/s)"
        return outcome


def torchrl(job: str, front: str) -> Operation:
    library, size = _torchrl.data(), ray_shards.SIZE
    sampler = library.RandomSampler
    if ray_shards.SAMPLERS[job] == "prioritized":
        sampler = partial(library.PrioritizedSampler, size, alpha=pixels.ALPHA, beta=pixels.BETA)
    buffer = library.RayReplayBuffer(
        replay_buffer_cls=getattr(library, front),
        storage=partial(library.LazyTensorStorage, size),
        sampler=sampler,
        batch_size=buffers.BATCH,
        remote_config={"num_cpus": 0, "enable_task_events": False},
    )
    return ray_shards.warmed(ray_shards.operation(job, buffer))


def rows(device: str) -> Iterator[Row]:
    for job, name in NAMES.items():
        contenders = {
            OURS: partial(ray_shards.on_ray, job, 1),
            "rlstore, 2 shards": partial(ray_shards.on_ray, job, 2),
            "TorchRL": [
                partial(torchrl, job, front) for front in ("ReplayBuffer", "TensorDictReplayBuffer")
            ],
        }
        yield OnRay(name, contenders, [Faster(2, "TorchRL")], items=ray_shards.ITEMS[job])
