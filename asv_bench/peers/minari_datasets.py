"""50,000 steps from and to a local Minari dataset, beside Minari alone and TorchRL's reader."""

import importlib
import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import partial

from asv_bench.peers import _torchrl
from asv_bench.rows import Race, Row, Within
from asv_bench.workloads import Operation
from asv_bench.workloads.minari_datasets import NAME, datasets, folder, read, write

EPISODES = 50


def minari_read() -> Operation:
    """It only goes through the episodes."""
    minari = importlib.import_module("minari")

    def run() -> int:
        with datasets(EPISODES):
            return sum(map(len, minari.load_dataset(NAME)))

    return run


def minari_write() -> Operation:
    minari = importlib.import_module("minari")
    with datasets(EPISODES):
        dataset = minari.load_dataset(NAME)
    episodes = [minari.data_collector.EpisodeBuffer(**vars(episode)) for episode in dataset]
    spaces = {"observation_space": dataset.observation_space, "action_space": dataset.action_space}

    def run() -> None:
        with datasets(EPISODES), warnings.catch_warnings(action="ignore"):
            minari.create_dataset_from_buffers("copy-v0", episodes, **spaces)
            shutil.rmtree(os.path.join(folder(EPISODES).name, "copy-v0"))

    return run


def torchrl_read() -> Operation:
    _torchrl.data()
    reader = importlib.import_module("torchrl.data.datasets").MinariExperienceReplay

    def run() -> None:
        with (
            datasets(EPISODES),
            tempfile.TemporaryDirectory() as root,
            redirect_stderr(io.StringIO()),
        ):
            reader(NAME, 256, root=root, download=False, load_from_local_minari=True)

    return run


def rows(device: str) -> Iterator[Row]:
    readers = {"rlstore": partial(read, EPISODES), "Minari": minari_read, "TorchRL": torchrl_read}
    yield Race("from_minari, an episode", readers, [Within(1.5, "Minari")], EPISODES)
    writers = {"rlstore": partial(write, EPISODES), "Minari": minari_write}
    yield Race("to_minari, an episode", writers, [Within(1.5, "Minari")], EPISODES)
