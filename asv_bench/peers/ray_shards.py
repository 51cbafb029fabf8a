"""The pixels workload on Ray, beside TorchRL's Ray buffer, which is one actor.

Each row has a Ray of its own on loopback, so that no other row shares the machine with one.
"""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np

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
    return ray_shards.steady(ray_shards.operation(job, buffer))


def bare(job: str) -> Operation:
    """One array of the same bytes to or from an actor that does nothing, by the object store."""
    ray = importlib.import_module("ray")
    array = np.ones((ray_shards.ITEMS[job], ray_shards.ITEM_BYTES), np.uint8)

    class Idle:
        def give(self) -> np.ndarray:
            return array

        def take(self, values: np.ndarray) -> None:
            pass

    actor = ray.remote(num_cpus=0, enable_task_events=False)(Idle).remote()

    def read() -> np.ndarray:
        if job == "learn":
            actor.take.remote(array[:, 0].astype(np.float64))
        return ray.get(actor.give.remote()).copy()

    def write() -> None:
        ray.get(actor.take.remote(array))

    return ray_shards.steady(write if job == "extend" else read)


def rows(device: str) -> Iterator[Row]:
    for job, name in NAMES.items():
        contenders = {
            OURS: partial(ray_shards.on_ray, job, 1),
            "rlstore, 2 shards": partial(ray_shards.on_ray, job, 2),
            "TorchRL": [
                partial(torchrl, job, front) for front in ("ReplayBuffer", "TensorDictReplayBuffer")
            ],
            "bare Ray": partial(bare, job),
        }
        lead = 1 if job == "sample" else 2  # a sample is nearly all Ray's own time
        yield OnRay(
            name, contenders, [Faster(lead, "TorchRL")], ray_shards.CALLS, ray_shards.ITEMS[job]
        )
