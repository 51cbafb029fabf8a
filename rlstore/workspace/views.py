"""`Workspace.variables`, through which SaLinA's and BBRL's agents look at a workspace."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from rlstore.errors import ArgumentError, EntryError
from rlstore.schema.keys import Key, NestedKey, as_key, as_nested_key, show
from rlstore.workspace.indices import time_to_read
from rlstore.workspace.variable import Variable
from rlstore.workspace.variables import Variables


class VariableView:
    """One variable, for reading only, with the methods of SaLinA's temporal tensors."""

    def __init__(self, variables: Variables, key: Key) -> None:
        self._variables, self._key = variables, key
        self._held()

    def _held(self) -> Variable:
        variable = self._variables.find(self._key)  # anew, since a write may replace it
        if isinstance(variable, dict):
            raise EntryError(f"{show(self._key)} isn't a variable, but has others beneath it.")
        return variable

    def time_size(self) -> int:
        return len(self._held().marks)

    def batch_size(self) -> int:
        return self._held().batch

    def get(self, t: int, batch_dims: None = None) -> Tensor | list[object]:
        _refuse_part(batch_dims)
        return self._held().get(time_to_read(t, self.time_size(), show(self._key)))

    def get_full(self, batch_dims: None = None) -> Tensor | list[object]:
        _refuse_part(batch_dims)
        return self._held().read(0, self.time_size())


class VariablesView(Mapping[NestedKey, VariableView]):
    """The variables of a workspace by key. It follows later writes, and can't be written to."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def __getitem__(self, key: NestedKey) -> VariableView:
        return VariableView(self._variables, as_key(key))

    def __contains__(self, key: object) -> bool:
        return ((key,) if isinstance(key, str) else key) in self._variables.by_key

    def __iter__(self) -> Iterator[NestedKey]:
        return iter(list(map(as_nested_key, self._variables.by_key)))

    def __len__(self) -> int:
        return len(self._variables.by_key)

    def __repr__(self) -> str:
        return f"variables({list(self)})"


def _refuse_part(batch_dims: object) -> None:
    if batch_dims is not None:
        raise ArgumentError("batch_dims must be None. For part of the batch, use ws[:, a:b].")
