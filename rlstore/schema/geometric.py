"""Takes PyTorch Geometric's `Data`, `HeteroData` and `Batch` apart, without importing it.

Each attribute becomes an entry that varies in the dimension along which PyG joins it. A node type
becomes a nested key, and an edge type three: `(source, relation, target)`.
"""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlstore.errors import EntryError, ShapeError
from rlstore.ragged.layout import Packed, owners_of
from rlstore.ragged.tensor import Ragged
from rlstore.schema.foreign import Stacked
from rlstore.schema.leaves import Varying

if TYPE_CHECKING:
    from torch_geometric.data import Batch
    from torch_geometric.data.data import BaseData
    from torch_geometric.data.storage import BaseStorage

_REBATCH = "Change each graph, and join them with Batch.from_data_list, or pass the list of graphs."
T = TypeVar("T")


def is_graph(value: object) -> bool:
    """Whether `value` is a `Data`, a `HeteroData` or a `Batch` of either."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_batch(graphs: object) -> bool:
    return is_graph(graphs) and isinstance(graphs, sys.modules["torch_geometric.data"].Batch)


def fields_of(graphs: "BaseData", ndim: int) -> dict[str, object]:
    """The attributes of one graph, or of each graph of a `Batch`, as nested dicts."""
    batched = is_batch(graphs)
    if ndim and not batched:
        raise ShapeError("is one graph where a batch is expected.\nPass a list of graphs.")
    if batched and not ndim:
        raise ShapeError(
            "is a Batch where one graph is expected.\nWrite its graphs with extend(), or take "
            "one out, as in batch[0]."
        )
    root: dict[str, object] = {}
    for store in graphs.stores:
        if batched:
            fields = _of_batch(graphs, store)
        else:
            fields = {name: _of_graph(graphs, store, name, value) for name, value in store.items()}
        path = () if store._key is None else store._key
        for name in reversed((path,) if isinstance(path, str) else path):
            fields = {name: fields}
        _merge(root, fields)
    return root


def _merge(into: dict[str, object], fields: dict[str, object]) -> None:
    for name, value in fields.items():
        if name not in into:
            into[name] = value
        elif type(held := into[name]) is dict and type(value) is dict:
            _merge(held, value)
        else:
            raise EntryError(
                f"uses {name!r} both for an attribute and in a node or edge type.\nRename one."
            )


def _plain(value: T) -> T:
    """PyG's `Index` and `EdgeIndex` wrap a tensor."""
    return value.as_tensor() if hasattr(value, "as_tensor") else value


def _of_graph(graph: "BaseData", store: "BaseStorage", name: str, value: object) -> object:
    if isinstance(value, Mapping):
        return {inner: _of_graph(graph, store, inner, each) for inner, each in value.items()}
    if name == "num_nodes" or not isinstance(value, (Tensor, np.ndarray, np.number, int, float)):
        return value
    dim = graph.__cat_dim__(name, value, store)
    if not isinstance(dim, int):  # it is stacked, or is a sparse adjacency matrix
        return value
    # A Batch can't tell a number from a row of one, so both are stored as rows.
    if isinstance(value, (int, float)):
        return Varying([value], 0)
    return Varying(_plain(value), dim % value.ndim) if value.ndim else Varying(value.reshape(1), 0)


def _of_batch(batch: "Batch", store: "BaseStorage") -> dict[str, object]:
    """Undo the joining of one store, by the boundaries and increments that the Batch recorded."""
    if not hasattr(batch, "_slice_dict"):
        raise EntryError(f"is a Batch that doesn't know where its graphs end.\n{_REBATCH}")
    bounds, increments = batch._slice_dict, batch._inc_dict
    if store._key is not None:
        bounds, increments = bounds.get(store._key, {}), increments.get(store._key, {})
    elif hasattr(batch, "node_types"):  # attributes of the whole graph lie beside the types
        bounds = {name: each for name, each in bounds.items() if name in store}
    derived = {"batch", "ptr", *(f"{name}_{end}" for name in bounds for end in ("batch", "ptr"))}
    fields: dict[str, object] = {}
    for name, value in store.items():
        if name in bounds:
            fields[name] = _cut(batch, store, name, value, bounds[name], increments[name])
        elif name == "num_nodes" and hasattr(store, "_num_nodes"):
            fields[name] = Stacked(store._num_nodes)
        elif name not in derived:
            raise EntryError(
                f"is a Batch that got {name!r} after its graphs were joined, so it can't be split "
                f"among them.\n{_REBATCH}"
            )
    return fields


def _cut(
    batch: "Batch", store: "BaseStorage", name: str, value: object, bounds: Any, increments: Any
) -> object:
    if isinstance(value, Mapping):
        return {k: _cut(batch, store, k, v, bounds[k], increments[k]) for k, v in value.items()}
    if isinstance(value, list) and isinstance(bounds, Tensor):
        return Stacked(_of_graph(batch, store, name, each) for each in value)
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise EntryError(
            f"is a Batch whose {name!r} is sparse, or a list of tensors.\nPass the list of graphs."
        )
    dim, value = batch.__cat_dim__(name, value, store), _plain(value)
    counts, values = bounds.diff().to(value.device), value.movedim(dim or 0, 0)
    changed = values.shape[0] != bounds[-1]
    if not changed and increments is not None and increments.any():
        steps = increments.to(value.device).index_select(0, owners_of(counts, values.shape[0]))
        if steps.dim() > 2:  # one for each end of an edge: [units, 2, 1]
            steps = steps.squeeze(-1)
        values = values - steps.view(*steps.shape, *[1] * (values.dim() - steps.dim()))
        changed = name == "edge_index" and bool((values < 0).any())
    if changed:
        raise ShapeError(f"is a Batch whose {name!r} changed after it was joined.\n{_REBATCH}")
    if dim is None:
        return values
    packed = Packed(values.contiguous(), counts.unsqueeze(1), (dim % value.dim(),))
    return Ragged._from_packed(packed, counts.shape)
