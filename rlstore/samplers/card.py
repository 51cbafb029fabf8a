"""What draws for a sampler when its storage keeps a board: no draw waits for the card.

Each starts from what its sampler knows, which is all that was saved, and then keeps its own state.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from rlstore.columns.board import REPLAYS, Board
from rlstore.disk.streams import Chunked
from rlstore.kernels.fused import capturing, sumtree
from rlstore.kernels.fused.launch import launch
from rlstore.kernels.rows import upload
from rlstore.samplers.base import BaseSampler, Draw, Drawer, NoBatch
from rlstore.samplers.card_tree import CardTree
from rlstore.samplers.chains import changed
from rlstore.samplers.priorities import VANISHED
from rlstore.samplers.prioritized import PrioritizedSampler
from rlstore.samplers.random import Random
from rlstore.samplers.slices import SliceSampler
from rlstore.slots.ring import Ring
from rlstore.transfer.base import Undrawn

S = TypeVar("S", bound=BaseSampler)


class _CardDrawer(Drawer, Generic[S]):
    """The twin on a card of `sampler`, which still answers whatever needs no kernel."""

    def __init__(self, sampler: S, board: Board) -> None:
        assert isinstance(sampler.slots, Ring)
        self._sampler, self._ring, self._board = sampler, sampler.slots, board

    def shortage(self, count: int) -> Callable[[], str] | None:
        return self._sampler.shortage(count)


class CardUniform(_CardDrawer[BaseSampler]):
    """The twin on a card of a `RandomSampler`. It leaves the draw to the kernel that reads rows.

    A call takes one random number from the host. A CUDA graph would replay that number, so in a
    graph the card counts the draws itself.
    """

    capturable = True

    def draw(self, count: int, random: Random) -> Draw:
        board, counter = self._board, 0
        if capturing():
            board.captured = True
            key, counter = random.name, board.tensor[REPLAYS:].add_(1).data_ptr()
        else:
            key = random.host.bit_generator.random_raw()
        lottery = (board.address, self._ring.capacity, key - 2**63, 0, counter)
        index = board.tensor.new_empty(count)
        return Draw(Undrawn(index, lottery), (count,), {"index": index})


class CardPasses(_CardDrawer[BaseSampler]):
    """The twin on a card of a `SamplerWithoutReplacement`.

    The host keeps the order. A batch's slots are uploaded once, for both the read and the sample.
    """

    def draw(self, count: int, random: Random) -> Draw | NoBatch:
        if isinstance(draw := self._sampler.draw(count, random), NoBatch):
            return draw
        index = upload(draw.slots, self._board.tensor.device)  # type: ignore[arg-type]
        return Draw(index, draw.shape, {"index": index})

    def export(self) -> dict[str, Chunked]:
        return self._sampler.export()


class _TreeDrawer(_CardDrawer[S]):
    """A twin on a card that draws from a `CardTree`."""

    def __init__(self, sampler: S, board: Board, gated: bool) -> None:
        super().__init__(sampler, board)
        self._tree = CardTree(self._ring, board, gated)
        self.nbytes = self._tree.nbytes

    def _adopt(self, known: range, masses: np.ndarray) -> None:
        """Take over the masses of the stored items that are numbered in `known`."""
        if len(slots := self._ring.by_age(known.start, known.stop)):
            self._tree.assign(slots, masses[slots])

    def shortage(self, count: int) -> Callable[[], str] | None:
        return None if self._tree.has_mass() else self._why_no_mass

    def _why_no_mass(self) -> str:
        return VANISHED

    def set_masses(self, slots: np.ndarray, masses: np.ndarray) -> None:
        self._tree.assign(slots, masses)


class CardPrioritized(_TreeDrawer[PrioritizedSampler]):
    """The twin on a card of a `PrioritizedSampler`."""

    def __init__(self, sampler: PrioritizedSampler, board: Board) -> None:
        super().__init__(sampler, board, gated=False)
        self._seen, masses = sampler.known()
        self._adopt(self._seen, masses)

    def catch_up(self) -> None:
        sampler, stored = self._sampler, range(self._ring.first, self._ring.next)
        if stored != self._seen:
            self._tree.renew(*changed(self._seen, stored), *sampler.new_mass_rule())
            self._seen = stored

    def draw(self, count: int, random: Random) -> Draw:
        info = self._tree.draw(random.host.random(count), (count,), None, False, self._sampler)
        return Draw(info["index"], (count,), info)

    def export(self) -> dict[str, Chunked]:
        return self._sampler.exported(self._tree.masses())


class CardSlices(_TreeDrawer[SliceSampler]):
    """The twin on a card of a `SliceSampler`, prioritized or not.

    `links` is the storage's column of links, and `after` leads from each step to its successor: see
    `kernels.fused.linking`.
    """

    def __init__(self, sampler: SliceSampler, board: Board, links: Tensor, after: Tensor) -> None:
        self._weighted = sampler.priorities
        super().__init__(sampler, board, gated=bool(self._weighted))
        self._links, self._after, self._padded = links, after, "step_mask" in sampler.adds
        self._seen, self._given_to = range(0), 0
        if self._weighted:
            known, masses = self._weighted.known()
            self._adopt(known, masses)
            self._given_to = known.stop

    def catch_up(self) -> None:
        ring, stored = self._ring, range(self._ring.first, self._ring.next)
        if stored == self._seen:
            return
        gone, new = changed(self._seen, stored)
        starts = self._links.new_empty(len(new) + self._padded * (len(new) + len(gone)))
        grid = (-(-max(len(new), len(gone)) // sumtree.GROUPS.value), 1, 1)
        windows = (ring.first, ring.capacity, self._sampler.slice_len - 1, self._padded)
        change = (gone.start, len(gone), new.start, len(new))
        arguments = starts, self._links, self._after, windows, change
        launch(sumtree.find_windows, grid, starts.device, *arguments)
        if self._weighted:
            unset = range(max(self._given_to, new.start), new.stop)
            self._tree.renew(gone, starts, *self._weighted.new_mass_rule(), unset)
        else:
            self._tree.renew(gone, starts, 1.0)
        self._seen = stored

    def _why_no_mass(self) -> str:
        if self._weighted and self._tree.has_windows():
            return VANISHED
        self._sampler.chains.catch_up()
        return SliceSampler.why_no_window(self._sampler)

    def draw(self, count: int, random: Random) -> Draw:
        uniforms, shape = random.host.random(count), (count, self._sampler.slice_len)
        info = self._tree.draw(uniforms, shape, self._after, self._padded, self._weighted)
        return Draw(info["index"].view(-1), shape, info, None, [None, "time"])

    def export(self) -> dict[str, Chunked]:
        return self._weighted.exported(self._tree.masses()) if self._weighted else {}
