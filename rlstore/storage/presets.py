"""The three storages."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from rlstore.arguments import flag, only_in_torchrl
from rlstore.columns.column import Column
from rlstore.devices import CPU, as_device
from rlstore.errors import ArgumentError
from rlstore.kernels import fused
from rlstore.memory.base import DeviceMemory, Memory
from rlstore.schema.keys import NestedKey
from rlstore.schema.parts import Part
from rlstore.schema.rules import Rules
from rlstore.storage.base import Storage, not_on_a_device
from rlstore.storage.repeats import Repeats
from rlstore.system import require_posix

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
else:
    DTypeLike = object  # numpy.typing is slow to import

# A Mapping's key type is invariant, so `NestedKey` there would refuse a dict[str, ...].
DtypesByKey = Mapping[Any, torch.dtype | DTypeLike]
StacksByKey = Mapping[Any, int | tuple[int, int]]
RaggedKeys = Collection[NestedKey] | Mapping[Any, int | tuple[int, ...]]


class ListStorage(Storage):
    """A storage that keeps each entry of each item as an object, and allocates nothing up front.

    Args:
        max_size: the most items that it holds.
        ragged: keys whose size varies, as `["nodes"]` (dimension 0) or `{"edge_index": 1}`.
        dtypes: the dtype to store a key as, in place of that of the first write. With `object`,
            it holds any value that JSON can, or bytes.
        late: keys that a write may leave out, and that `update` brings afterwards.
        keep_batch_dims: a TensorDict within an item comes back with its own batch dimensions.
        dedupe, frame_stack: as for `LazyTensorStorage`. These keys' frames are kept in one pool.
        compress: keys to store compressed with LZ4, which is lossless.
        device: can only be the CPU.
        compilable: TorchRL's switch. It changes nothing in a storage.
    """

    name = "ListStorage"

    def __init__(
        self,
        max_size: int,
        *,
        ragged: RaggedKeys | None = None,
        dtypes: DtypesByKey | None = None,
        late: Collection[NestedKey] | None = None,
        dedupe: Collection[NestedKey] | None = None,
        frame_stack: StacksByKey | None = None,
        compress: Collection[NestedKey] | None = None,
        keep_batch_dims: bool = False,
        device: torch.device | str | None = "cpu",
        compilable: bool = False,
    ) -> None:
        _check_on_host(self.name, device)
        super().__init__(
            max_size,
            Rules(ragged, dtypes, keep_batch_dims, late),
            Repeats(dedupe, frame_stack, compress),
        )

    def check_free(self, shared: bool) -> None:
        if shared:
            raise ArgumentError(
                "A ListStorage can't be shared between processes. Use a LazyTensorStorage or a "
                "LazyMemmapStorage."
            )
        super().check_free(shared)

    def _make_column(self, memory: Memory, name: str, capacity: int, part: Part) -> Column:
        from rlstore.columns.lists import ListPool, ListTable

        return (ListPool if part.rank else ListTable)(memory, name, capacity, part)

    def _check_room(self, nbytes: int) -> None:
        """Nothing is allocated up front."""


class LazyTensorStorage(Storage):
    """A storage with a column for each entry, allocated at the first write.

    Args:
        max_size: the most items that it holds.
        device: where the columns are.
        ragged: keys whose size varies, as `["nodes"]` (dimension 0) or `{"edge_index": 1}`.
        dtypes: the dtype to store a key as, in place of that of the first write. With `object`,
            it holds any value that JSON can, or bytes.
        late: keys that a write may leave out, and that `update` brings afterwards.
        keep_batch_dims: a TensorDict within an item comes back with its own batch dimensions.
        dedupe: keys to store once for both the root and "next".
        frame_stack: keys that are stacks of frames, each of which is stored once. A key has the
            size of its dimension 0, or `(frames, dimension)`: `(4, -1)` for frames stacked last,
            and `(3, 0)` for three RGB frames joined as `[9, H, W]`.
        compress: keys to store compressed with LZ4, which is lossless. The device must be the CPU.
        compilable: as for `ListStorage`.
    """

    name = "LazyTensorStorage"

    @only_in_torchrl("ndim consolidated shared_init cleanup_memmap")
    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str | int = "cpu",
        ragged: RaggedKeys | None = None,
        dtypes: DtypesByKey | None = None,
        late: Collection[NestedKey] | None = None,
        dedupe: Collection[NestedKey] | None = None,
        frame_stack: StacksByKey | None = None,
        compress: Collection[NestedKey] | None = None,
        keep_batch_dims: bool = False,
        compilable: bool = False,
    ) -> None:
        super().__init__(
            max_size,
            Rules(ragged, dtypes, keep_batch_dims, late),
            Repeats(dedupe, frame_stack, compress),
        )
        place = as_device(device)
        if self.compresses and place != CPU:
            raise not_on_a_device(place)
        if place != CPU or (fused.interpreted() and not self.compresses):
            self.memory = DeviceMemory(place)


class LazyMemmapStorage(Storage):
    """A `LazyTensorStorage` in mapped files, so that it can be larger than memory.

    Args:
        max_size: the most items that it holds.
        scratch_dir: a folder that keeps the items even if the process is killed. Without one, the
            file is in the temporary folder, has no name, and is gone when the process ends.
        resume: go on with the items that `scratch_dir` holds, if any.
        ragged, dtypes, late, keep_batch_dims, dedupe, frame_stack, compress: as for
            `LazyTensorStorage`.
        device, compilable: as for `ListStorage`.
    """

    name = "LazyMemmapStorage"
    scratch_dir: str | None = None
    """The path of its live folder, if it has one."""

    @only_in_torchrl("ndim existsok shared_init auto_cleanup")
    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        ragged: RaggedKeys | None = None,
        dtypes: DtypesByKey | None = None,
        late: Collection[NestedKey] | None = None,
        dedupe: Collection[NestedKey] | None = None,
        frame_stack: StacksByKey | None = None,
        compress: Collection[NestedKey] | None = None,
        keep_batch_dims: bool = False,
        device: torch.device | str | None = "cpu",
        compilable: bool = False,
    ) -> None:
        _check_on_host(self.name, device)
        super().__init__(
            max_size,
            Rules(ragged, dtypes, keep_batch_dims, late),
            Repeats(dedupe, frame_stack, compress),
        )
        require_posix(
            "A LazyMemmapStorage",
            "Use a LazyTensorStorage. Its buffer's loads(path) opens what a memmap buffer saved.",
        )
        self._resume = flag("resume", resume)
        if resume and scratch_dir is None:
            raise ArgumentError("resume=True needs the scratch_dir to resume from.")
        if scratch_dir is None:
            from rlstore.memory.arena import Arena

            self.memory = Arena(on_disk=True)
        else:
            self._open(scratch_dir, resume)

    def _open(self, scratch_dir: object, resume: bool) -> None:
        from rlstore.disk.folder import as_path
        from rlstore.disk.manifest import NAME, distrusted, malformed
        from rlstore.memory.live import LiveFolder

        path = as_path("scratch_dir", scratch_dir)
        self.scratch_dir, self.memory = str(path), LiveFolder.open(path, resume)
        try:
            with malformed(str(path / NAME)):
                if self.memory.document is not None:
                    self.check_saved(self.memory.document["storage"])
                with distrusted(), self.memory.in_order():
                    self.recover()
        except BaseException:
            self.release()
            raise


def _check_on_host(storage: str, device: torch.device | str | None) -> None:
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise ArgumentError(
            f"A {storage} is in host memory, so its device can't be {device!r}. To have samples "
            "sent there, pass ReplayBuffer(device=...)."
        )
