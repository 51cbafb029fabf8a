"""Storages and samplers by short name. TorchRL has the same classes, so it can be the `library`."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

BATCH = 256
STORAGES = ["list", "tensor", "memmap"]
SAMPLERS = ["random", "passes", "prioritized"]


def storage(library: ModuleType, kind: str, size: int, device: str = "cpu", **options: Any) -> Any:
    if kind == "tensor":
        return library.LazyTensorStorage(size, device=device, **options)
    if device != "cpu":
        raise NotImplementedError(f"a {kind} storage lives on the CPU")
    return {"list": library.ListStorage, "memmap": library.LazyMemmapStorage}[kind](size, **options)


def sampler(library: ModuleType, kind: str, size: int, alpha: float, beta: float) -> Any:
    if kind == "prioritized":
        return library.PrioritizedSampler(size, alpha=alpha, beta=beta)
    return {"random": library.RandomSampler, "passes": library.SamplerWithoutReplacement}[kind]()


def endless(buffer: Iterable[Any]) -> Iterator[Any]:
    """The batches of a training loop, pass after pass."""
    while True:
        yield from buffer
