"""Compresses the items of a write before the lock is taken, so that others needn't wait."""

from collections.abc import Callable

import numpy as np

from rlstore.buffer import inputs
from rlstore.buffer.core import Core
from rlstore.errors import Error
from rlstore.schema.parts import as_batch

Write = Callable[[object], int | np.ndarray]


def encoded_ahead(core: Core, write: Write, data: object) -> Write:
    """Encode `data` now, and return a function that stores it in place of `write`.

    `write` is `core.add` or `core.extend`. Without the lock the schema may be out of date, so data
    that doesn't fit it is left for `write` to store or refuse.
    """
    contents, intake = core.storage.contents, core.intake
    schema, many = contents and contents.schema, isinstance(data, inputs.Incoming)
    try:
        if schema and not many and (payload := schema.encode_quickly(data, ())):
            batch = list(map(as_batch, payload, schema.parts))
            checked = intake.checked(schema, batch, np.zeros(1, np.int64))
        else:
            if isinstance(data, inputs.Incoming):
                items = data
            else:
                items = inputs.one_item(data, core.storage.known())
            if not len(items.streams):
                return write
            checked = core.take(items)
    except Error:
        return write

    def finish(data: object) -> int | np.ndarray:
        now = core.storage.contents
        if now.schema.specs != checked.schema.specs if now else contents:
            return write(data)
        slots = core.write(checked)
        return slots if many else slots.item()

    return finish
