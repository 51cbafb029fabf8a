"""Remembers each writer's last write, so that one which Ray sends again isn't applied twice."""

import secrets

import numpy as np

from rlstore.storage.base import Storage

NAME = "ledger"
WRITERS = 16_384  # past this many, the one that wrote least recently is forgotten

_OWNER, _HISTORY = range(2)  # the first row
_WRITER, _SERIAL, _EARLIER, _END = range(4)  # each of the others


def new_id() -> int:
    return secrets.randbits(62) + 1


class Ledger:
    """A shard's record of each writer's last write.

    It is an array in the storage's folder, if there is one, and so is as durable as the items.

    A write is entered before it starts, with the number that `slots.next` will have once it is
    done. The one store that commits the items thus commits the entry too.

    `history` names what the shard has been through. It changes if and only if the shard starts
    without the ledger that `owner`, the whole buffer, left there: that is, if items are lost.
    """

    def __init__(self, storage: Storage, owner: int) -> None:
        self._storage, self._memory = storage, storage.memory
        table = self._memory.blocks.get(NAME)
        if table is None or table.shape != (1 + WRITERS, 4) or table[0, _OWNER] != owner:
            self.resumed = False
            self._table = np.zeros((1 + WRITERS, 4), np.int64)
            self._table[0, _OWNER], self._table[0, _HISTORY] = owner, new_id()
            self._place()
        else:
            self.resumed, self._table = True, table
        self.history = int(self._table[0, _HISTORY])
        writers = self._table[:, _WRITER].tolist()
        self._rows = {writer: row for row, writer in enumerate(writers) if row and writer}
        self.drop_unfinished()

    def _place(self) -> None:
        if self._memory.durable:
            self._table = self._memory.create_copy(NAME, self._table)

    def end_of(self, writer: int, serial: int) -> int | None:
        """`slots.next` after this write, if it has been applied."""
        row = self._rows.get(writer)
        if row is None or self._table[row, _SERIAL] < serial:
            return None
        return int(self._table[row, _END])

    def enter(self, writer: int, serial: int, count: int) -> int:
        """Note a write of `count` items that is about to start, and return its `end_of`."""
        table = self._table
        row = self._rows.get(writer) or self._admit(writer)
        end = self._storage.slots.number_for(count) + count
        # In this order, the entry is right wherever the process dies.
        table[row, _EARLIER] = table[row, _SERIAL]
        table[row, _END] = end
        table[row, _SERIAL] = serial
        return end

    def _admit(self, writer: int) -> int:
        table = self._table
        row = 1 + int(np.where(table[1:, _WRITER] == 0, -1, table[1:, _END]).argmin())
        self._rows.pop(int(table[row, _WRITER]), None)
        table[row] = 0
        table[row, _WRITER], self._rows[writer] = writer, row
        return row

    def drop_unfinished(self) -> None:
        """Take back the entry of a write that was refused or cut short."""
        table = self._table[1:]
        unfinished = table[:, _END] > self._storage.slots.next
        table[unfinished, _SERIAL] = table[unfinished, _EARLIER]
        table[unfinished, _END] = self._storage.slots.next

    def follow_restore(self) -> None:
        """The storage has been replaced with a checkpoint, which has numbers of its own."""
        self._table = self._table.copy()
        self._table[1:, _END] = 0
        self._place()
