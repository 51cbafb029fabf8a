"""A Minari dataset of control steps, in episodes of 1,000, in a temporary folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch

import rlstore
from asv_bench.workloads import Operation

LENGTH, NAME = 1000, "control-v0"


@cache
def folder(episodes: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rlstore-bench-")


@contextmanager
def datasets(episodes: int) -> Iterator[None]:
    """Minari looks in our folder, which has the dataset."""
    with patch.dict(os.environ, MINARI_DATASETS_PATH=folder(episodes).name):
        if not os.listdir(folder(episodes).name):
            try:
                rlstore.datasets.to_minari(recorded(episodes), NAME, progress=False)
            except rlstore.errors.ExtraError as error:
                raise NotImplementedError(error) from None
        yield


def empty(episodes: int) -> Any:
    return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(episodes * LENGTH))


def recorded(episodes: int) -> Any:
    buffer, done = empty(episodes), (torch.arange(LENGTH) == LENGTH - 1)[:, None]
    for _ in range(episodes):
        seen = torch.randn(LENGTH + 1, 17)
        following = {"observation": seen[1:], "reward": torch.randn(LENGTH, 1), "terminated": done}
        buffer.extend(
            {"observation": seen[:-1], "action": torch.randn(LENGTH, 6), "next": following}
        )
    return buffer


def read(episodes: int) -> Operation:
    def run() -> None:
        with datasets(episodes):
            rlstore.datasets.from_minari(NAME, empty(episodes), progress=False)

    return run


def write(episodes: int) -> Operation:
    buffer = recorded(episodes)

    def run() -> None:
        with datasets(episodes):
            rlstore.datasets.to_minari(buffer, "copy-v0", progress=False)
            shutil.rmtree(os.path.join(folder(episodes).name, "copy-v0"))

    return run
