"""A variable whose elements are strings."""

from rlstore.schema.leaves import Leaf, TextEntry, text_entry
from rlstore.workspace.snapshot import Snapshot
from rlstore.workspace.variable import Variable


class Text(Variable):
    """A variable of strings: T × B in one list, row-major. A skipped step has empty ones."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self.strings = list(snapshot.leaf.strings)

    def get(self, t: int) -> list[str]:
        return self.strings[t * self.batch : (t + 1) * self.batch]

    def read(self, start: int, stop: int) -> list[list[str]]:
        return [self.get(t) for t in range(start, stop)]

    def step_entry(self, t: int) -> TextEntry:
        return text_entry(self.get(t), (self.batch,))

    def entry(self) -> TextEntry:
        return text_entry(self.strings, (len(self.marks), self.batch))

    def step(self, t: int) -> Leaf:
        return Leaf(self.get(t), (self.batch,))

    def steps(self, start: int, stop: int) -> Leaf:
        strings = self.strings[start * self.batch : stop * self.batch]
        return Leaf(strings, (stop - start, self.batch))

    def reserve(self, t: int, leaf: Leaf, earlier: object = None) -> list[str]:
        return leaf.strings

    def put(self, t: int, data: list[str], mark: int) -> None:
        self.strings.extend([""] * (t * self.batch - len(self.strings)))
        self.strings[t * self.batch : (t + 1) * self.batch] = data
        self._mark(t, mark)

    def describe(self) -> tuple[str, str, int]:
        return "str", "()", len(encode("".join(self.strings)))


def encode(string: str) -> bytes:
    return string.encode("utf-8", "surrogatepass")
