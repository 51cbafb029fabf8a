"""What was measured of one commit on one machine, in the form that the dashboard keeps."""

import json
import math
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from asv_bench.catalog import Entry
from asv_bench.machine import Machine

# The first four are the paired comparison's verdicts. "unpaired" is a figure with nothing to
# compare it with. "absent" is a case that skipped itself, or whose feature the commit predates.
Status = Literal["same", "improved", "worsened", "unsure", "unpaired", "crashed", "absent"]
# What made a run. "gap" is the dashboard too, with one comparison for several commits.
Origin = Literal["dashboard", "gap", "added", "plain asv"]


@dataclass(frozen=True)
class Reading:
    """How one case of a benchmark did, beside the commit `base`."""

    benchmark: str
    values: tuple[str, ...]  # of its parameters, each as its repr
    version: str
    status: Status
    value: float | None = None
    base: str | None = None
    before: float | None = None  # the base's figure, at the speed that the machine had for `value`
    change: float | None = None  # 0.2 is 20% worse
    noise: float | None = None  # half the width of the interval of log(1 + change)
    detail: str = ""  # the traceback, or why there is no figure
    samples: list[float] = field(default_factory=list)

    @property
    def interval(self) -> tuple[float, float]:
        """The least and the most that the change may be."""
        factor = math.exp(self.noise)
        return (1 + self.change) / factor - 1, (1 + self.change) * factor - 1

    def alone(self) -> "Reading":
        """Without its base and its verdict, for when that base is no earlier commit."""
        status = self.status if self.value is None else "unpaired"
        return replace(self, status=status, base=None, before=None, change=None, noise=None)


@dataclass(frozen=True)
class PeerRow:
    """A row of the table of peers."""

    family: str
    name: str
    device: str
    ours: str  # rlstore's figure, with its unit
    ratios: dict[str, float]  # each peer's time over rlstore's
    targets: list[tuple[str, str, bool | None]]  # the ratio, the target, and whether it was met


@dataclass(frozen=True)
class Run:
    """The readings and rows of peers that one command measured.

    Other commands than the dashboard may have no git history at hand. They give `commit` and each
    reading's `base` as a `trees.fingerprint`, and the dashboard finds the commits.
    """

    commit: str
    machine: Machine
    entries: list[Entry] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    peers: list[PeerRow] = field(default_factory=list)
    origin: Origin = "added"
    time: float = field(default_factory=time.time)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Run":
        parts = {
            "machine": Machine(**data["machine"]),
            "readings": [Reading(**r | {"values": tuple(r["values"])}) for r in data["readings"]],
            "peers": [PeerRow(**row) for row in data["peers"]],
        }
        return cls(**data | parts)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), "utf-8")
