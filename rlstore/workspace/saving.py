"""A workspace in a checkpoint."""

import torch

from rlstore.devices import saved_device
from rlstore.disk import checkpoint
from rlstore.disk.manifest import distrusted
from rlstore.disk.streams import Chunked, Source
from rlstore.schema.arrays import dtype_name, numpy_dtype, to_numpy, to_tensor, torch_dtype
from rlstore.workspace import state
from rlstore.workspace.variables import Variables


def write(variables: Variables, path: object) -> None:
    content, tensors = state.dump(variables)
    for i, described in enumerate(content["variables"]):
        values = tensors[f"{i}.values"]
        described |= {"dtype": dtype_name(values.dtype), "device": str(values.device)}
    arrays = {name: Chunked.of(to_numpy(tensor)) for name, tensor in tensors.items()}
    checkpoint.write(path, "workspace", content, arrays)


def read(source: Source, device: torch.device | None) -> Variables:
    tensors = {}
    for name in source.names():
        number, _, part = name.partition(".")
        if part != "values":
            tensors[name] = torch.from_numpy(source.read(name))
            continue
        described = source.content["variables"][int(number)]
        with distrusted():
            dtype = torch_dtype(getattr(torch, described["dtype"]))
        values = to_tensor(source.read(name, dtype=numpy_dtype(dtype)), dtype)
        stays = described["kind"] in ("text", "object")
        tensors[name] = values if stays else values.to(device or saved_device(described["device"]))
    with distrusted():
        return state.restore(source.content, tensors)
