"""Ragged batches into networks, beside flat values, padding and PyTorch Geometric's own batching.

"padded" is given its tensors and its mask ready-made.
"""

import random
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from asv_bench.rows import Faster, Race, Row, Within
from asv_bench.workloads import Operation, buffers, networks


def padded_attention(sizes: str) -> Operation:
    flat, counts = networks.sets(sizes, "cpu")
    real = torch.arange(int(counts.max())) < counts[:, None]
    leaves = []
    for values in flat:
        padded = torch.zeros(*real.shape, *values.shape[1:]).index_put_((real,), values.detach())
        leaves.append(padded.transpose(1, 2).requires_grad_())
    call = partial(scaled_dot_product_attention, *leaves, attn_mask=real[:, None, None])
    return networks.with_backward(call, leaves)


def pyg_sample() -> Operation:
    from torch_geometric.data import Batch

    graphs = networks.geometric()
    return lambda: Batch.from_data_list(random.choices(graphs, k=buffers.BATCH))


def pyg_loader() -> Operation:
    from torch_geometric.loader import DataLoader

    batches = DataLoader(networks.geometric(), batch_size=buffers.BATCH, shuffle=True)
    return lambda: list(batches)


def rows(device: str) -> Iterator[Row]:
    contenders = {"rlstore": networks.mlp, "flat": partial(networks.mlp, flat=True)}
    yield Race("3-layer MLP on a Ragged, with backward", contenders, [Within(1.15, "flat")])
    targets = Within(1.2, "padded"), Faster(20, "padded")
    for sizes, target in zip(networks.SIZES, targets, strict=True):
        contenders = {
            "rlstore": partial(networks.attention, sizes),
            "padded": partial(padded_attention, sizes),
        }
        yield Race(f"attention in 512 sets, {sizes}, with backward", contenders, [target])
    yield Race("sample 256 graphs as a Batch", {"rlstore": networks.to_pyg, "PyG": pyg_sample})
    yield Race(
        "a DataLoader's pass of 2,000 graphs", {"rlstore": networks.loader, "PyG": pyg_loader}
    )
