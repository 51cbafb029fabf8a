"""What is known of a benchmark without running it: its cases and its description."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypedDict

from asv_bench import versions


class Entry(TypedDict):
    """A benchmark as asv's benchmarks.json lists it, with `operation` and `data` added."""

    name: str
    params: list[list[str]]  # each value as its repr
    param_names: list[str]
    type: str
    unit: str
    version: str
    operation: str  # what one operation is
    data: str  # what it works on


@dataclass(frozen=True)
class Case:
    """An asv benchmark at one setting of its parameters."""

    name: str
    asv_id: str
    timed: bool  # otherwise a process yields one figure, such as its peak memory
    unit: str
    device: str
    has_device: bool = False  # whether "device" is one of its parameters
    benchmark: str = ""
    values: tuple[str, ...] = ()
    version: str = ""

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def asv_name(self) -> str:
        """The text that asv's --bench searches."""
        return f"{self.benchmark}({', '.join(self.values)})" if self.values else self.benchmark


def title(benchmark: str) -> str:
    return benchmark.removesuffix(".time_per_op")


def cases(entry: Entry) -> Iterator[Case]:
    name = entry["name"]
    for index, values in enumerate(itertools.product(*entry["params"])):
        shown = [value.strip("'") for value in values]
        device = dict(zip(entry["param_names"], shown, strict=True)).get("device")
        yield Case(
            name=f"{title(name)}({', '.join(shown)})" if shown else title(name),
            asv_id=f"{name}-{index}" if shown else name,
            timed=entry["type"] == "time",
            unit=entry["unit"],
            device=device or "cpu",
            has_device=device is not None,
            benchmark=name,
            values=values,
            version=entry["version"],
        )


def describe(function: Callable[..., object]) -> dict[str, str]:
    """The `version`, `operation` and `data` of the benchmark that asv calls `function`."""
    owner = type(function.__self__) if inspect.ismethod(function) else function
    family = sys.modules[owner.__module__]
    modules = dict.fromkeys(module for module, _ in versions.statements_used(owner))
    workload = next((sys.modules[name] for name in modules if name != family.__name__), family)
    own = [function, owner, vars(owner).get("operation"), family]
    operation = next(filter(None, (_summary(part) for part in own if part)), "")
    data = _summary(workload)
    return {
        "version": versions.version(owner),
        "operation": operation,
        "data": "" if data == operation else data,
    }


def _summary(documented: object) -> str:
    return " ".join((documented.__doc__ or "").strip().partition("\n\n")[0].split())
