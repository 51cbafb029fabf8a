"""`rlstore.load`: opens whatever was saved."""

import os
from collections.abc import Callable
from typing import Any

import torch

from rlstore.arguments import a_callable, whole
from rlstore.devices import as_device
from rlstore.disk import checkpoint
from rlstore.disk.folder import as_path
from rlstore.errors import ArgumentError


def load(
    path: str | os.PathLike[str],
    *,
    transform: Callable[[Any], Any] | None = None,
    scratch_dir: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    max_size: int | None = None,
    sampler: object = None,
    hindsight: object = None,
) -> Any:
    """A copy of the `Workspace` or `ReplayBuffer` saved at `path`, or of a `scratch_dir`'s items.

    Args:
        transform: the buffer's, which is code and isn't saved.
        scratch_dir: copy the buffer into a memmap storage in this new folder.
        device: where the workspace or the buffer's samples go, in place of the saved device. A
            storage that wasn't on the CPU goes there too.
        max_size: the size of the buffer's storage. If the items don't fit, its eviction rule says
            which are kept.
        sampler: draw with this one. A `Sampler` of your own is code, and must be given again.
        hindsight: the buffer's `Hindsight`, which is code too. False leaves a saved one out.
    """
    place = None if device is None else as_device(device)
    if transform is not None:
        a_callable("transform", transform)
    if scratch_dir is not None:
        as_path("scratch_dir", scratch_dir)
    size = None if max_size is None else whole("max_size", max_size)
    of_buffers = {
        "transform": transform,
        "scratch_dir": scratch_dir,
        "max_size": size,
        "sampler": sampler,
        "hindsight": hindsight,
    }

    def opened(source: checkpoint.Checkpoint) -> object:
        if source.kind != "workspace":
            from rlstore.buffer import copies, replay, saving

            changes = saving.Changes(transform, scratch_dir, place, size, sampler, hindsight)
            return copies.opened(replay.ReplayBuffer, source, changes)
        if given := [name for name, value in of_buffers.items() if value is not None]:
            raise ArgumentError(f"{path} is a workspace, which takes no {' or '.join(given)}.")
        from rlstore.workspace.core import Workspace
        from rlstore.workspace.saving import read

        return Workspace._over(read(source, place))

    return checkpoint.read(path, opened)
