"""The table that a buffer prints."""

import numpy as np

from rlstore.buffer.core import Core
from rlstore.columns.column import Column
from rlstore.schema.field import Spec
from rlstore.schema.table import Line, shape_text
from rlstore.storage.contents import Contents


def table(core: Core, name: str) -> tuple[str, list[Line]]:
    """A title, and a line for each entry. Bytes that an entry shares with its twin count once."""
    title = (
        f"{name}({len(core.slots):,} items, storage={core.storage!r}, sampler={core.sampler!r}, "
        f"batch_size={core.options.batch_size})"
    )
    contents = core.storage.contents
    if contents is None:
        return title, []
    lines = []
    counted: set[Column] = set()
    for spec in contents.schema.specs:
        columns = {contents.owners[position] for position in contents.schema.positions[spec.key]}
        nbytes = sum(column.nbytes for column in columns - counted)
        counted |= columns
        shape = _shape(contents, spec) + (" sparse" if spec.kind == "sparse" else "")
        lines.append(Line(spec.key, spec.dtype_text, shape, nbytes))
    return title, lines


def _shape(contents: Contents, spec: Spec) -> str:
    slots, dims = contents.slots.by_age(), list(spec.varying)
    if not (dims and len(slots)):
        return spec.shape_text
    position = contents.schema.positions[spec.key][-1]
    if spec.kind == "sparse":
        sizes = contents.read_fixed(position, slots)[:, dims]
    elif spec.kind == "lz4":
        sizes = contents.read_fixed(position, slots)
    else:
        sizes = contents.owners[position].extents(slots)
    low, high = (np.array([size or 0 for size in spec.shape]) for _ in range(2))
    low[dims], high[dims] = sizes.min(0), sizes.max(0)
    return shape_text(low.tolist(), high.tolist())
