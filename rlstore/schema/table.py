"""The table of entries that workspaces and buffers print, as text and as HTML."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from rlstore.schema.keys import show

_HEADER = ("key", "dtype", "shape", "bytes")


class Line(NamedTuple):
    """One entry. `shape` is that of an element, without the batch dimensions."""

    key: tuple[str, ...]
    dtype: str
    shape: str
    nbytes: int


def shape_text(low: Sequence[int], high: Sequence[int]) -> str:
    """A shape whose sizes lie between `low` and `high`, such as "(5..60, 16)"."""
    sizes = [f"{a}" if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True)]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def as_text(title: str, lines: Iterable[Line]) -> str:
    """The title, and beneath it aligned columns if there are any lines."""
    rows = [_cells(line) for line in lines]
    if not rows:
        return title
    rows.insert(0, _HEADER)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  {{:<{}}}  {{:<{}}}  {{:<{}}}  {{:>{}}}".format(*widths)
    return "\n".join([title, *(layout.format(*row) for row in rows)])


def as_html(title: str, lines: Iterable[Line]) -> str:
    """The same table for a notebook. All text is escaped."""
    body = "".join(_html_row("td", _cells(line)) for line in lines)
    return (
        f"<table><caption>{escape(title)}</caption>"
        f"<thead>{_html_row('th', _HEADER)}</thead><tbody>{body}</tbody></table>"
    )


def _cells(line: Line) -> tuple[str, str, str, str]:
    return show(line.key) if line.key else "(item)", line.dtype, line.shape, f"{line.nbytes:,}"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    sides = ("left", "left", "left", "right")
    inner = "".join(
        f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
    )
    return f"<tr>{inner}</tr>"
