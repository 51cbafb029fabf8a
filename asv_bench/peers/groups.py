"""Groups beside TorchRL's `PromptGroupSampler`, and rollouts on the move beside TransferQueue.

TransferQueue runs in actors of a Ray of its own on loopback, with its default storage.
"""

import importlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count

import rlstore
from asv_bench.peers import _torchrl
from asv_bench.rows import OURS, Faster, Outcome, Race, Row, Within
from asv_bench.workloads import Operation, groups

SIZE, SMALL, FEW = 20_000, "2,000 rows", "behind 1,000 rows"
NAMES = {"write": "write 1,024 rollouts", "late": "add a late key to 1,024", "read": "read 256"}


@dataclass(frozen=True)
class BesideActors(Race):
    def run(self, device: str, quick: bool) -> Outcome:
        if find_spec("ray") is None:
            return Outcome({OURS: "can't run"}, [], ["Ray isn't installed."])
        # TransferQueue's three actors each ask for a core, whether or not the machine has them.
        with rlstore.distributed.init_local(log_to_driver=False, num_cpus=4):
            try:
                return super().run(device, quick)
            finally:
                if "transfer_queue" in sys.modules:
                    sys.modules["transfer_queue"].close()


def torchrl(front: str) -> Operation:
    library = _torchrl.data()
    samplers = importlib.import_module("torchrl.data.replay_buffers.samplers")
    buffer = getattr(library, front)(
        storage=library.LazyTensorStorage(SIZE),
        sampler=samplers.PromptGroupSampler(num_groups=groups.BATCH, group_key="group"),
        batch_size=groups.BATCH * groups.GROUP,
    )
    return groups.write_and_sample(buffer, SIZE)


def transfer_queue(job: str) -> Operation:
    """It writes over rows that it already has, which spares it finding room and clearing it."""
    library = importlib.import_module("transfer_queue")
    logging.getLogger("transfer_queue.utils.common").setLevel(logging.ERROR)  # or each call warns
    library.init()
    client, (first, late), tasks = library.get_client(), groups.rollouts(), count()
    rows = client.put(first, partition_id="rollouts")
    client.put(late, rows)
    keys = [*first.keys(), groups.LATE]

    def read() -> object:
        found = client.get_meta(keys, groups.READ, "rollouts", task_name=str(next(tasks)))
        return client.get_data(found)

    writes = {"write": partial(client.put, first, rows), "late": partial(client.put, late, rows)}
    return writes.get(job, read)


def rows(device: str) -> Iterator[Row]:
    contenders = {
        OURS: partial(groups.replay, SIZE),
        SMALL: partial(groups.replay, 2_000),
        "TorchRL": [partial(torchrl, f) for f in ("ReplayBuffer", "TensorDictReplayBuffer")],
    }
    targets = [Faster(50, "TorchRL"), Within(1.5, SMALL)]
    yield Race("write a group, sample 16", contenders, targets)
    queues = {OURS: partial(groups.queue, 1_000_000), FEW: partial(groups.queue, 1_000)}
    yield Race("a group through a queue, behind 1,000,000 rows", queues, [Within(1.5, FEW)])
    for job, name in NAMES.items():
        peer = {"TransferQueue": partial(transfer_queue, job)}
        ours = {OURS: partial(groups.shared, job)}
        yield BesideActors(f"shared: {name}", ours | peer, [Faster(20, "TransferQueue")])
        ours = {OURS: partial(groups.on_ray, job, 1), "2 shards": partial(groups.on_ray, job, 2)}
        yield BesideActors(f"on Ray: {name}", ours | peer, [Faster(3, "TransferQueue")])
