"""The twin of `sumtree` in torch operations, which never wait for the device.

Nodes are wide, so that a million slots need only three levels of launches. Each level is padded
to whole groups of children.
"""

import torch
from torch import Tensor

FANOUT = 128


def assign(leaves: Tensor, nodes: Tensor, levels: list[int], slots: Tensor, masses: Tensor) -> None:
    """Set leaves. The last of duplicates wins, and negative slots are skipped."""
    # Which duplicate a scatter keeps is undefined, so give them all the value of the last.
    slots, order = slots.sort(stable=True)
    masses = masses[order[torch.searchsorted(slots, slots, right=True) - 1]]
    # Skipped updates put zero in the last leaf, which is always padding.
    skipped = slots < 0
    slots = slots.masked_fill(skipped, len(leaves) - 1)
    leaves.index_copy_(0, slots, masses.masked_fill(skipped, 0.0))
    for level in range(len(levels) - 1):
        below = leaves.expand(3, -1) if level == 0 else nodes[:, levels[level - 1] : levels[level]]
        below = below.unflatten(1, (-1, FANOUT))
        if below.shape[1] <= len(slots):
            slots = torch.arange(below.shape[1], device=slots.device)
        else:
            slots = slots // FANOUT
            below = below.index_select(1, slots)
        least = below[1].masked_fill(below[1] <= 0, torch.inf).amin(1)
        nodes.index_copy_(
            1, slots + levels[level], torch.stack([below[0].sum(1), least, below[2].amax(1)])
        )


def descend(leaves: Tensor, sums: Tensor, levels: list[int], targets: Tensor) -> Tensor:
    """For each of `targets` in [0, total], the leaf with positive mass that covers it."""
    out = torch.zeros(len(targets), dtype=torch.int64, device=targets.device)
    positions, targets = torch.arange(FANOUT, device=targets.device), targets[:, None]
    for level in range(len(levels) - 2, -1, -1):
        below = leaves if level == 0 else sums[levels[level - 1] : levels[level]]
        masses = below.view(-1, FANOUT).index_select(0, out)
        before = torch.nn.functional.pad(masses[:, :-1].cumsum(1), (1, 0))
        chosen = (((masses > 0) & (before <= targets)) * positions).amax(1, keepdim=True)
        targets = (targets - before.gather(1, chosen)).clamp_min(0)
        out = out * FANOUT + chosen[:, 0]
    return out
