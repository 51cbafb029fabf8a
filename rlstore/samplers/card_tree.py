"""A mass for each slot, on a card, and draws in proportion to it."""

import numpy as np
import torch
from torch import Tensor

from rlstore.columns.board import POSITIVE, Board
from rlstore.kernels.fused import sumtree
from rlstore.kernels.fused.launch import Argument, launch
from rlstore.kernels.rows import send
from rlstore.samplers.priorities import Prioritized
from rlstore.schema.parts import on_host
from rlstore.slots.base import Slots

_ONE_PROGRAM = (1, 1, 1)
_NONE = range(0)


class CardTree:
    """A sum tree on a card: the twin of `MassTree`, with one launch for each call.

    A `gated` tree keeps the mass that a slot is given apart from whether a window starts there. See
    `kernels.fused.sumtree`.
    """

    def __init__(self, ring: Slots, board: Board, gated: bool) -> None:
        self._ring, self._board, self._device = ring, board, board.tensor.device
        capacity = ring.capacity
        shifts = range(4, capacity.bit_length() + 4, 4)
        leaves, *widths = [((capacity >> shift) + 1) * sumtree.FANOUT.value for shift in shifts]
        nodes = sum(widths) + 1
        with torch.inference_mode(False):
            array = board.tensor.new_zeros(
                leaves + 3 * nodes + 2 * capacity * gated, dtype=torch.float64
            )
        gates = array[leaves + 3 * nodes :]
        self.nbytes, self._gated = array.nbytes, gated
        self._given, self._open = (gates[:capacity], gates[capacity:]) if gated else (array, gates)
        self._tree = array, (capacity, leaves, nodes)
        self._changed = (*self._tree, gates.data_ptr() if gated else 0, board.tensor[POSITIVE:])
        board.positive = board.tensor[POSITIVE] = 0

    def has_mass(self) -> bool:
        """Whether any slot has. This waits for the card only if the host can't prove it."""
        if self._board.positive <= 0:
            self._board.fetch()
        return self._board.positive > 0

    def has_windows(self) -> bool:
        return bool(self._open.any())

    def masses(self) -> np.ndarray:
        """Those that the slots in use were given."""
        return on_host(self._given[: self._ring.filled])

    def renew(
        self,
        closed: range,
        opened: range | Tensor,
        mass: float,
        largest: bool = False,
        unset: range = _NONE,
    ) -> None:
        """Clear the slots `closed`, then give `mass` to those `opened`. A range numbers items."""
        board = self._board
        board.positive = max(board.positive - len(closed), 0)
        some = map(_slots, (closed, unset, opened))
        arguments: tuple[Argument, ...] = *self._changed, *some, float(mass), largest
        launch(sumtree.renew, _ONE_PROGRAM, self._device, *arguments, warps=8)
        if isinstance(opened, range):
            board.positive = max(board.positive, len(opened))

    def assign(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Set masses in order. Negative slots are skipped."""
        order, board = slots.argsort(kind="stable"), self._board
        slots, masses = slots[order], masses[order]
        slots[:-1][slots[:-1] == slots[1:]] = -1  # of those that are equal, the last wins
        board.positive -= len(masses) - (positive := int(np.count_nonzero(masses[slots >= 0])))
        sent, starts = send([slots, masses], self._device)
        address = sent.data_ptr()
        arguments = *self._changed, (address, 0, len(slots)), address + starts[1]
        launch(sumtree.assign, _ONE_PROGRAM, self._device, *arguments, warps=8)
        if not self._gated:
            board.positive = max(board.positive, positive)

    def draw(
        self,
        uniforms: np.ndarray,
        shape: tuple[int, ...],
        after: Tensor | None,
        masked: bool,
        weighted: Prioritized | None,
    ) -> dict[str, Tensor]:
        """A sample's info: for each of `uniforms` a slot, or the steps that `after` links to it."""
        new = self._board.tensor.new_empty
        info, outputs, eras, beta = {"index": new(shape)}, [0] * 4, (0, 0), 0.0
        if masked:
            info["step_mask"] = new(shape, dtype=torch.bool)
            outputs[1] = info["step_mask"].data_ptr()
        if weighted:
            table = weighted.generations.in_use()
            numbers, starts = send([uniforms, table], self._device)
            info["priority_weight"] = weights = new(shape, dtype=torch.float32)
            info["index_generation"] = generations = new(shape)
            outputs[2:] = weights.data_ptr(), generations.data_ptr()
            eras, beta = (numbers.data_ptr() + starts[1], len(table)), float(weighted.beta)
        else:
            numbers = send([uniforms], self._device)[0]
        outputs[0] = info["index"].data_ptr()
        steps = (1, 0) if after is None else (shape[1], after.data_ptr())
        sizes = (shape[0], steps[0], self._ring.first, steps[1])
        grid = (-(-shape[0] // sumtree.DRAWS.value), 1, 1)
        arguments = *self._tree, numbers.data_ptr(), sizes, tuple(outputs), eras, beta
        launch(sumtree.draw, grid, self._device, *arguments)
        return info


def _slots(some: range | Tensor) -> tuple[int, int, int]:
    if isinstance(some, range):
        return 0, some.start, len(some)
    return some.data_ptr(), 0, some.shape[0]
