"""Turns whatever a workspace returns into plain Python, and builds one with every kind of entry."""

import numpy as np
import torch
from gymnasium.spaces import GraphInstance

from rlstore import Ragged, Workspace


def plain(row):
    """One element: a string, `(shape, values)`, or `(shape, [(index, value), ...])` if sparse."""
    if isinstance(row, str):
        return row
    if row.is_sparse:
        pairs = zip(row._indices().t().tolist(), row._values().tolist(), strict=True)
        return tuple(row.shape), list(pairs)
    return tuple(row.shape), row.tolist()


def elements(value, ndim):
    """The plain elements of a value with `ndim` batch dimensions, row-major."""
    if isinstance(value, list):
        return value if ndim == 1 else [text for step in value for text in step]
    if isinstance(value, Ragged):
        assert value.dim() == ndim
        return [plain(row) for row in value.rows()]
    if value.is_nested:
        return [plain(row) for row in value.unbind()]
    if value.is_sparse:
        shape, pairs = plain(value)
        return [
            (shape[ndim:], [(index[ndim:], x) for index, x in pairs if tuple(index[:ndim]) == at])
            for at in np.ndindex(shape[:ndim])
        ]
    return [plain(row) for row in value.flatten(0, ndim - 1)]


def contents(ws):
    return {key: elements(ws[key], 2) for key in ws.keys()}  # noqa: SIM118


def coo(indices, values, shape):
    indices = torch.tensor(indices, dtype=torch.int64).reshape(len(values), len(shape)).t()
    values = torch.tensor(values, dtype=torch.float32)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def graph(nodes, edges):
    features = np.arange(nodes * 2, dtype=np.float32).reshape(nodes, 2)
    if not edges:
        return GraphInstance(features, None, None)
    links = np.arange(edges * 2, dtype=np.int32).reshape(edges, 2) % nodes
    return GraphInstance(features, np.full((edges, 3), edges, np.float32), links)


def mixed_step(t):
    return {
        "dense": torch.arange(6.0).view(3, 2) + 10 * t,
        "grown": torch.full((3, 1 + t), t),
        "rows": [torch.full((n, 2), t + n / 4) for n in (t, 0, 2)],
        "map": [torch.rand(b + 1, t + b + 1) for b in range(3)],
        "sparse": coo([[0, t], [2, 7], [2, 7]], [1, 2, t], (3, 9)),
        "text": [f"{t}", "", "日本語"],
        "graph": [graph(2 + b, t * b) for b in range(3)],
        "next": {"done": torch.tensor([[t == 1], [False], [t == 0]])},
    }


def mixed(length=4, **kwargs):
    ws = Workspace(**kwargs)
    for t in range(length):
        ws[t] = mixed_step(t)
    return ws
