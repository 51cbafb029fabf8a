"""TorchRL's buffers, imported at first use."""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from asv_bench.rows import Builder
from asv_bench.workloads import Operation


def data() -> ModuleType:
    module = importlib.import_module("torchrl.data")
    logging.getLogger("torchrl").setLevel(logging.ERROR)  # it logs every allocation, to stdout
    return module


def fronts(workload: Callable[..., Operation], *arguments: Any) -> list[Builder]:
    """`workload` on each of TorchRL's two buffer classes."""

    def build(front: str) -> Operation:
        return workload(*arguments, library=data(), front=front)

    return [partial(build, front) for front in ("ReplayBuffer", "TensorDictReplayBuffer")]
