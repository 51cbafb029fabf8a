"""Compressed Atari steps, beside uncompressed ones and TorchRL's `CompressedListStorage`."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Limit, Race, Row, Within
from asv_bench.workloads import Operation, compressed, frames


def torchrl_sample(source: str, codec: str) -> Operation:
    """With its default codec or with LZ4. The keys are flat, as it doesn't compress nested ones."""
    import lz4.block

    def pack(tensor: torch.Tensor) -> bytes:
        return lz4.block.compress(tensor.numpy().tobytes())

    def unpack(packed: bytes, about: dict[str, Any]) -> torch.Tensor:
        values = lz4.block.decompress(packed, return_bytearray=True)
        return torch.frombuffer(values, dtype=about["dtype"]).view(about["shape"])

    data = _torchrl.data()
    codecs = {"compression_fn": pack, "decompression_fn": unpack} if codec == "lz4" else {}
    buffer = data.ReplayBuffer(storage=data.CompressedListStorage(frames.EPISODE, **codecs))
    buffer.extend(compressed.episode(source).flatten_keys())
    return lambda: buffer.sample(256)


def rows(device: str) -> Iterator[Row]:
    yield Limit("memory of real Pong steps", compressed.pong_bytes, 700, "bytes a step")
    for layout in compressed.LAYOUTS:
        ratio = partial(compressed.noise_ratio, layout)
        yield Limit(f"memory of noise, {layout}", ratio, 1.02, "times uncompressed")
    for source, layout in product(compressed.SOURCES, compressed.LAYOUTS):
        contenders = {
            "rlstore": partial(compressed.sample, source, layout),
            "uncompressed": partial(compressed.sample, source, layout, compress=False),
            "TorchRL": [partial(torchrl_sample, source, codec) for codec in ("default", "lz4")],
        }
        targets = [Within(3, "uncompressed"), Faster(1, "TorchRL")]
        yield Race(f"sample 256, {source}, {layout}", contenders, targets)
    for layout in compressed.LAYOUTS:
        contenders = {
            "rlstore": partial(compressed.extend, "Pong", layout),
            "uncompressed": partial(compressed.extend, "Pong", layout, compress=False),
        }
        yield Race(f"write 8 steps, Pong, {layout}", contenders)
    contenders = {
        "rlstore": compressed.stacked_last,
        "stacked first": partial(frames.sample, "frame_stack", batch=256),
    }
    yield Race("sample 256, uncompressed, stacked last", contenders)
