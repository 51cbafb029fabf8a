"""The table of peers: rlstore, other libraries and bare loops, side by side in one process.

Each public module here is a family, found by its `rows(device)`, which yields the `Race` and
`Limit` rows of `asv_bench.rows`. Yielding a row must cost nothing: the set-up, and the import of
any peer, belong in the functions that the row holds.
"""

import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

import rlstore
from asv_bench import machine, trees
from asv_bench.rows import OURS, Outcome, Row
from asv_bench.runs import PeerRow, Run
from asv_bench.units import markdown

DEVICE_FAMILY = "device"  # the rows with a target on a GPU; the other families are for the CPU
RESULTS = {True: "met", False: "**missed**", None: "not measured"}


def select(pattern: str, device: str, on_device: bool) -> Iterator[tuple[str, Row]]:
    """The rows in which `pattern` is found, searching "family: row name"."""
    for _, family, _ in pkgutil.iter_modules(__path__):
        if not family.startswith("_") and (family == DEVICE_FAMILY) == on_device:
            for row in importlib.import_module(f"{__name__}.{family}").rows(device):
                if re.search(pattern, f"{family}: {row.name}"):
                    yield family, row


def report(
    rows: list[tuple[str, Row]], device: str, quick: bool, record: Path | None = None
) -> tuple[str, bool]:
    """Measure `rows`. Return the Markdown, and whether rlstore ran in all of them.

    The file `record` gets the same figures, for the dashboard.
    """
    torch.set_num_threads(1)
    families: dict[str, dict[str, Outcome]] = {}
    all_ran = True
    for number, (family, row) in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {family}: {row.name}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        try:
            outcome = row.run(device, quick)
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome({OURS: "**crashed**"}, [], [f"{row.name} crashed: {error!r}"])
            all_ran = False
        families.setdefault(family, {})[row.name] = outcome
    if record:
        as_run(families, device).write(record)

    verdicts = [v[2] for f in families.values() for o in f.values() for v in o.verdicts]
    where = machine.describe("torchrl", "cpprb", "flashbax")
    if device == "cuda":
        where = f"{torch.cuda.get_device_name()}; {where}"
    parts = [f"{where}. Medians of alternating turns, on one torch thread by default."]
    parts += [f"### {family}\n\n{table(outcomes)}" for family, outcomes in families.items()]
    parts.append(
        f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed, "
        f"{verdicts.count(None)} not measured."
    )
    return "\n\n".join(parts), all_ran


def as_run(families: dict[str, dict[str, Outcome]], device: str) -> Run:
    rows = [
        PeerRow(
            family, name, device, outcome.cells[OURS].strip("*"), outcome.ratios, outcome.verdicts
        )
        for family, outcomes in families.items()
        for name, outcome in outcomes.items()
    ]
    gpu = torch.cuda.get_device_name() if device == "cuda" else None
    source = trees.fingerprint(Path(rlstore.__file__).parents[1])
    return Run(source, machine.current(gpu), peers=rows)


def table(outcomes: dict[str, Outcome]) -> str:
    columns = list(dict.fromkeys(name for o in outcomes.values() for name in o.cells))
    lines = [
        ["Operation", *columns, "Ratio", "Target", "Result"],
        ["---", *["--:"] * len(columns), "--:", "---", "---"],
    ]
    for name, outcome in outcomes.items():
        judged = [(ratio, target, RESULTS[met]) for ratio, target, met in outcome.verdicts]
        verdict = ["; ".join(filter(None, (parts[i] for parts in judged))) for i in range(3)]
        lines.append([name, *(outcome.cells.get(column, "") for column in columns), *verdict])
    notes = dict.fromkeys(note for o in outcomes.values() for note in o.notes)
    return "\n\n".join([markdown(lines), *notes])
