"""The mode in which networks give a step its target: they learn nothing, and see no other step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# A buffer with such a name belongs to the weights: a noisy layer's noise, a pruning
# mask, the vectors of a spectral norm. Any other may be a statistic of the batches seen.
_OF_WEIGHTS = re.compile(r"^(weight|bias)(_|$)|(^|_)(eps|epsilon|noise)(_|$)|^_[uv]$")


@contextmanager
def bootstrapping(*networks: nn.Module) -> Iterator[None]:
    """Within this there are no gradients, and `networks` neither use nor keep batch statistics.

    Modules with statistics run in evaluation mode. Others, such as dropout, keep their mode.
    Whatever is written to a buffer all the same goes to a copy, which is then dropped.
    """
    saved = _saved_buffers(networks)
    paused = []
    if saved:
        paused = [m for network in networks for m in with_statistics(network) if m.training]
    try:
        for module in paused:
            module.training = False
        for table, name, buffer in saved:
            table[name] = buffer.clone()
        with torch.no_grad():
            yield
    finally:
        for table, name, buffer in saved:
            table[name] = buffer
        for module in paused:
            module.training = True


def with_statistics(network: nn.Module) -> list[nn.Module]:
    """The modules of `network` that hold statistics, themselves or in a submodule."""
    found = []
    for child in network._modules.values():
        if child is not None:
            found += with_statistics(child)
    names = [name for name, _ in network._buffers.items()]
    if found or not all(map(_OF_WEIGHTS.search, names)):
        found.append(network)
    return found


def _saved_buffers(
    networks: tuple[nn.Module, ...],
) -> list[tuple[dict[str, Tensor | None], str, Tensor]]:
    """The buffers that a state dict would hold, with their places. The others are caches."""
    saved = []
    modules: list[nn.Module | None] = list(networks)
    while modules:
        module = modules.pop()
        if module is None:
            continue
        state = module.__dict__  # a module's own attribute look-up takes twice as long
        if state["_modules"]:
            modules += state["_modules"].values()
        if table := state["_buffers"]:
            for name, buffer in table.items():
                if not (
                    buffer is None
                    or name in module._non_persistent_buffers_set
                    or isinstance(buffer, nn.UninitializedBuffer)
                ):
                    saved.append((table, name, buffer))
    return saved
