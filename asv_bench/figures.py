"""Copy the tables that `make peers` printed into docs/performance.md.

The page chooses what it shows: each table keeps its rows, and takes their figures from the run. A
section that has no table yet gets all the rows of its family.
"""

import argparse
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_SECTION = re.compile(r"^### (\w+)\n(.*?)(?=^#|\Z)", re.M | re.S)
_TABLE = re.compile(r"(?:^\|.*\n)+", re.M)

Table = list[dict[str, str]]


def tables(markdown: str) -> dict[str, Table]:
    """The table in the section of each family."""
    return {family: _parsed(section) for family, section in _SECTION.findall(markdown)}


def _parsed(section: str) -> Table:
    if not (found := _TABLE.search(section)):
        return []
    header, _, *lines = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in found[0].splitlines()
    )
    return [dict(zip(header, line, strict=True)) for line in lines]


def _without_target(row: dict[str, str]) -> dict[str, str]:
    """The target is all that says what a ratio is of, so its words move to the ratio."""
    row = {name: cell for name, cell in row.items() if name != "Result"}
    targets = row.pop("Target", "").split("; ")
    if row["Ratio"] and all(targets):
        pairs = zip(row["Ratio"].split("; "), targets, strict=True)
        row["Ratio"] = "; ".join(ratio + target.partition("×")[2] for ratio, target in pairs)
    return row


def _written(table: Table) -> str:
    names = [name for name in table[0] if any(row.get(name) for row in table)]
    rule = ["---" if name in ("Operation", "Ratio") else "--:" for name in names]
    lines = [names, rule, *([row.get(name, "") for name in names] for row in table)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def updated(page: str, run: str) -> str:
    """`page`, with the figures of `run`. A row that wasn't run keeps those that it has."""
    measured = tables(run)

    def section(found: re.Match[str]) -> str:
        new = {row["Operation"]: _without_target(row) for row in measured.get(found[1], [])}
        if not new:
            return found[0]
        if not (old := _parsed(found[2])):
            return f"{found[0].rstrip()}\n\n{_written(list(new.values()))}\n"
        names = dict.fromkeys(name for row in (*new.values(), *old) for name in row)
        rows = [dict.fromkeys(names, "") | new.get(row["Operation"], row) for row in old]
        return _TABLE.sub(lambda _: _written(rows), found[0], count=1)

    return _SECTION.sub(section, page).rstrip() + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.figures", description=__doc__)
    parser.add_argument("run", type=Path, help="a file with the output of `make peers`")
    run = parser.parse_args().run.read_text(encoding="utf-8")
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8"), run), encoding="utf-8")


if __name__ == "__main__":
    main()
