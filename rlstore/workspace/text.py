"""A variable whose elements are strings, or other Python values such as lists of them."""

from rlstore.schema.cells import Cell, to_bytes, value_of
from rlstore.schema.leaves import Leaf, TextEntry, text_entry
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.variable import Variable


class Text(Variable):
    """A variable of text: T × B cells in one list, row-major. A skipped step has empty strings."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self.cells = list(snapshot.leaf.cells)

    def get(self, t: int) -> list[object]:
        return list(map(value_of, self.step(t).cells))

    def read(self, start: int, stop: int) -> list[object]:
        return [self.get(t) for t in range(start, stop)]

    def step_entry(self, t: int) -> TextEntry:
        return text_entry(self.get(t), (self.batch,))

    def entry(self) -> TextEntry:
        return text_entry(list(map(value_of, self.cells)), (len(self.marks), self.batch))

    def step(self, t: int) -> Leaf:
        return Leaf(self.cells[t * self.batch : (t + 1) * self.batch], (self.batch,))

    def steps(self, start: int, stop: int) -> Leaf:
        return Leaf(self.cells[start * self.batch : stop * self.batch], (stop - start, self.batch))

    def reserve(self, t: int, leaf: Leaf, earlier: object = None) -> list[Cell]:
        return leaf.cells

    def put(self, t: int, data: list[Cell], mark: int) -> None:
        self.cells.extend([""] * (t * self.batch - len(self.cells)))
        self.cells[t * self.batch : (t + 1) * self.batch] = data
        self._mark(t, mark)

    def describe(self) -> tuple[str, str, int]:
        dtype = "object" if bytes in map(type, self.cells) else "str"
        return dtype, "()", sum(len(to_bytes(cell)) for cell in self.cells)
