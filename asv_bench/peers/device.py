"""Replay that stays on the device, beside TorchRL and the obvious torch code.

The target is for a GPU. On the CPU these rows only prove that the contenders run.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

import torch

from asv_bench.peers import _torchrl
from asv_bench.peers.control import torchrl_add, torchrl_sample_and_update
from asv_bench.peers.episodes import torchrl_slices
from asv_bench.peers.graphs import stored, torchrl_sample
from asv_bench.peers.returns import torchrl as torchrl_estimate
from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import Operation, control, episodes, graphs, pixels, returns
from asv_bench.workloads.buffers import BATCH


def control_columns(device: str) -> list[torch.Tensor]:
    copies = control.SIZE // control.CHUNK
    return [torch.cat([chunk] * copies) for chunk in control.steps(device).values(True, True)]


def torch_sample(columns: list[torch.Tensor]) -> Operation:
    size, device = len(columns[0]), columns[0].device

    def run() -> list[torch.Tensor]:
        index = torch.randint(size, (BATCH,), device=device)
        return [column[index] for column in columns]

    return run


def torch_sample_and_update(device: str) -> Operation:
    columns, new = control_columns(device), cycle(control.priorities(device))
    masses = torch.ones(control.SIZE, device=device)

    def run() -> object:
        index = torch.multinomial(masses, BATCH, replacement=True)
        weight = (masses[index] / masses.min()) ** -control.BETA
        masses[index] = (next(new) + 1e-8) ** control.ALPHA
        return [column[index] for column in columns], weight

    return run


def torch_graphs(device: str) -> Operation:
    items = stored(device)

    def run() -> list[torch.Tensor]:
        chosen = [items[i] for i in torch.randint(len(items), (BATCH,)).tolist()]
        return [
            torch.nested.as_nested_tensor([graph[key] for graph in chosen], layout=torch.jagged)
            for key in graphs.RAGGED
        ]

    return run


def rows(device: str) -> Iterator[Row]:
    def images() -> list[torch.Tensor]:
        return list(pixels.items(pixels.SIZES["tensor"], device).values(True, True))

    races = {
        "pixels: uniform sample": (
            partial(pixels.sample, "tensor", "random", device),
            _torchrl.fronts(pixels.sample, "tensor", "random", device),
            lambda: torch_sample(images()),
        ),
        "control: uniform sample": (
            partial(control.sample, device),
            _torchrl.fronts(control.sample, device),
            lambda: torch_sample(control_columns(device)),
        ),
        "control: prioritized sample + update": (
            partial(control.sample_and_update, device),
            partial(torchrl_sample_and_update, device),
            partial(torch_sample_and_update, device),
        ),
        "graphs: sample as jagged tensors": (
            partial(graphs.sample, "tensor", device),
            partial(torchrl_sample, device),
            partial(torch_graphs, device),
        ),
        "control: add": (
            partial(control.add, "random", device),
            partial(torchrl_add, "random", device),
        ),
        "control: write 8 steps, sample slices": (
            partial(episodes.write_and_sample, "slices", device),
            [partial(torchrl_slices, cached, device) for cached in (False, True)],
        ),
    }
    for shape in returns.SHAPES:
        case = ("gae", shape, "scalar", device)
        name = f"GAE, [{shape.replace('x', ', ')}, 1]"
        races[name] = (partial(returns.estimate, *case), torchrl_estimate(*case)[-1])  # vectorised
    targets = [Faster(3, "TorchRL", fallback="plain torch")] if device == "cuda" else []
    for name, builders in races.items():
        names = ("rlstore", "TorchRL", "plain torch")
        yield Race(name, dict(zip(names, builders, strict=False)), targets)
