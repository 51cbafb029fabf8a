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
from asv_bench.workloads import Operation, control, episodes, graphs, pixels, returns, wide
from asv_bench.workloads.buffers import BATCH


def control_columns(device: str) -> list[torch.Tensor]:
    copies = control.SIZE // control.CHUNK
    return [torch.cat([chunk] * copies) for chunk in control.steps(device).values(True, True)]


def torch_sample(columns: list[torch.Tensor], count: int = BATCH) -> Operation:
    size, device = len(columns[0]), columns[0].device

    def run() -> list[torch.Tensor]:
        index = torch.randint(size, (count,), device=device)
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


def torch_write(device: str, size: int) -> Operation:
    columns, start = wide.columns("wide", device, size), cycle(range(0, size, wide.STREAMS))
    rows = list(wide.steps(device)[0].values(True, True))

    def run() -> None:
        first = next(start)
        for column, values in zip(columns, rows, strict=True):
            column[first : first + wide.STREAMS] = values[: size - first]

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

    size = wide.SIZE if device == "cuda" else wide.SIZE // 10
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
        "wide: uniform sample": (
            partial(wide.sample, "wide", 1, device, size),
            _torchrl.fronts(wide.sample, "wide", 1, device, size),
            lambda: torch_sample(wide.columns("wide", device, size), wide.BATCHES["wide"]),
        ),
        "wide: write": (
            partial(wide.write, 1, device, size),
            _torchrl.fronts(wide.write, 1, device, size),
            partial(torch_write, device, size),
        ),
        "wide: write, sample with n_step=3": (partial(wide.write_and_sample, device, size),),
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
    wanted = [Faster(3, "TorchRL"), Faster(1.5, "plain torch")] if device == "cuda" else []
    for name, builders in races.items():
        names = ("rlstore", "TorchRL", "plain torch")
        contenders = dict(zip(names, builders, strict=False))
        yield Race(name, contenders, [target for target in wanted if target.peer in contenders])
