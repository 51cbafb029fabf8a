"""Turns drawn items into what the caller gets: tensors on the right device, transformed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor

from rlstore.arguments import a_callable
from rlstore.buffer.core import Drawn
from rlstore.buffer.intake import stages_for
from rlstore.buffer.options import Options, Transform
from rlstore.devices import CPU
from rlstore.errors import ArgumentError
from rlstore.kernels.rows import upload
from rlstore.lazy import Deferred
from rlstore.samplers.base import Info
from rlstore.schema.arrays import Array, to_tensor
from rlstore.schema.branches import with_batch_dims
from rlstore.schema.field import Output
from rlstore.schema.tensordicts import put_entries
from rlstore.transfer import has_kernels

if TYPE_CHECKING:
    from rlstore.buffer import stages
else:
    stages = Deferred("rlstore.buffer.stages")

T = TypeVar("T")


class Finisher:
    """Turns gathered rows into the batch that the caller gets: decoded, on its device, transformed.

    `home` is the storage's device, or None if its values are NumPy arrays.
    """

    def __init__(
        self, options: Options, home: torch.device | None, transform: Transform | None
    ) -> None:
        self.transform = None if transform is None else a_callable("transform", transform)
        self._stages = stages_for(options)
        self._taken = sum((stage.takes for stage in self._stages), ())
        self._device = options.device or home or CPU
        self._pin = options.pin_memory and torch.cuda.is_available()
        self._plain = home is None and self._device == CPU and not self._pin
        self._stream: torch.cuda.Stream | None = None
        self._queued: type[Output] | None = None
        if self._device == home and has_kernels(home):
            from rlstore.transfer.card_output import CardOutput

            self._queued = CardOutput
        self._places = {home or CPU, self._device}

    def on_callers_streams(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, for a prefetch thread to queue its work where this thread now queues its."""
        streams = [torch.cuda.current_stream(card) for card in self._places if card.type == "cuda"]

        def run(*arguments: object) -> T:
            for stream in streams:
                torch.cuda.set_stream(stream)
            return function(*arguments)

        return run

    def items(self, drawn: Drawn, ahead: bool = False) -> tuple[object, Info]:
        """The items and what the sampler says of them. `ahead` is set on the prefetch thread."""
        schema, payload, draw, extras, generations, _, stored = drawn
        output = Output(CPU) if self._plain else self._placed(ahead)
        shape = torch.Size(draw.shape)
        branches = schema.branches
        if self._taken and extras is not None:
            schema = schema.only(stages.keys_left(schema, self._taken))[0]
            if branches:  # a stage may put a dimension before those that the groups above it kept
                above = {key[:depth] for key in self._taken for depth in range(len(key))}
                branches = {key: branch for key, branch in branches.items() if key not in above}
        batch = schema.decode(payload, shape, output, draw.names)
        info = {name: output.later(array) for name, array in draw.info.items()}
        if self._stages and extras is not None:
            found = stages.Found(extras, drawn.schema, stored or schema, draw, output)
            for stage in self._stages:
                info |= stage.finish(batch, found)
        if type(batch) is TensorDict:
            put_entries(batch, info)
        if generations is not None:  # not in the batch, where a stored key may have that name
            info["index_generation"] = output.later(generations)
        output.finish()
        return with_batch_dims(batch, branches) if branches else batch, info

    def sample(self, drawn: Drawn, ahead: bool = False) -> tuple[object, Info]:
        batch, info = self.items(drawn, ahead)
        return batch if self.transform is None else transformed(self.transform, batch), info

    def _placed(self, ahead: bool) -> Output:
        if self._queued:
            return self._queued(self._device)
        if ahead and self._pin and self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        return _Placed(self._device, self._pin, self._stream if ahead else None)


def transformed(transform: Transform, batch: object) -> object:
    if (batch := transform(batch)) is None:
        raise ArgumentError("The transform returned None. Have it return the batch.")
    return batch


class _Placed(Output):
    """An `Output` that moves each tensor to `device`.

    It goes through pinned memory if `pin` is set, and on `stream` if one is given.
    """

    __slots__ = ("_pin", "_stream")

    def __init__(self, device: torch.device, pin: bool, stream: torch.cuda.Stream | None) -> None:
        super().__init__(device)
        self._pin, self._stream = pin, stream

    def tensor(self, array: Array, dtype: torch.dtype) -> Tensor:  # type: ignore[override]
        tensor = to_tensor(array, dtype)
        if not (self._pin and tensor.is_cpu):
            return tensor if tensor.device == self.device else tensor.to(self.device)
        pinned = tensor.pin_memory()
        if self._stream is None:
            return pinned.to(self.device, non_blocking=True)
        # The copy overlaps the learner's kernels, and only the prefetch thread waits for it.
        with torch.cuda.stream(self._stream):
            moved = pinned.to(self.device, non_blocking=True)
        self._stream.synchronize()
        moved.record_stream(torch.cuda.current_stream(self.device))
        return moved

    def numbers(self, array: Array) -> Tensor:
        if not isinstance(array, Tensor):
            if self.device != CPU:
                return upload(array, self.device)
            array = torch.from_numpy(array)
        return self.tensor(array, array.dtype)

    def later(self, array: Array) -> Tensor:
        return self.numbers(array)
