"""Hands out batches: drawn on demand, or ahead of it on a thread."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from rlstore.buffer.core import Want
from rlstore.buffer.output import Finisher
from rlstore.buffer.stages import Info
from rlstore.distributed.drawing import drawer_for
from rlstore.distributed.front import Front
from rlstore.errors import EmptyError, WaitError

_NAP = 0.02


class _Received(NamedTuple):
    """A finished batch from the shards."""

    data: object
    info: Info
    within: int  # the number of its pass


class Receiver:
    """Draws one process's batches from the shards, and prefetches them if asked to."""

    def __init__(self, front: Front, finisher: Finisher) -> None:
        self.drawer = drawer_for(front)
        self._front, self._finisher = front, finisher
        self._ahead: deque[Future[_Received | None]] = deque()
        self._thread = ThreadPoolExecutor(1, "rlstore-ray-prefetch")
        self._taking, self._drawing = threading.RLock(), threading.Lock()

    def _draw(self, want: Want, ahead: bool = False, renew: bool = True) -> _Received | None:
        with self._drawing:
            drawn, within = self.drawer.draw(want, renew), self.drawer.passes
        return drawn and _Received(*self._finisher.sample(drawn, ahead), within)

    def take(self, want: Want, timeout: float | None) -> _Received:
        never = math.inf if self._front.sampler.waits else -math.inf
        deadline = never if timeout is None else time.monotonic() + timeout
        while (batch := self._next(want)) is None:
            if time.monotonic() < deadline:
                time.sleep(_NAP)
            elif reason := self.drawer.shortage(want.size, want.keys):
                if timeout is None:
                    raise EmptyError(reason)
                raise WaitError(f"No batch could be drawn in {timeout:g} s. {reason}")
        return batch

    def _next(self, want: Want) -> _Received | None:
        options = self._front.options
        with self._taking:
            if want.size != options.batch_size or want.keys is not None:
                return self._draw(want)
            batch = self._ahead.popleft().result() if self._ahead else self._draw(want)
            while batch and len(self._ahead) < (options.prefetch or 0):
                draw = self._finisher.on_callers_streams(self._draw)
                self._ahead.append(self._thread.submit(draw, want, True))
            return batch

    def batches(self, want: Want) -> Iterator[object]:
        """The batches of a new pass. For a sampler that makes no passes, they never end."""
        with self._taking:
            self.restart()
            if self._front.options.max_uses:
                return self._counted(want)
            first = self.take(want, None)
        return self._rest(first, want)

    def _counted(self, want: Want) -> Iterator[object]:
        """The batches of a pass with `max_uses`. A draw uses its items, so none is made ahead."""
        while self._front.sampler.waits:
            yield self.take(want, None).data
        batch = self._draw(want)
        while batch:
            yield batch.data
            batch = self._draw(want, renew=False) if batch.within == self.drawer.passes else None

    def _rest(self, batch: _Received, want: Want) -> Iterator[object]:
        within = batch.within
        while True:
            yield batch.data
            with self._taking:
                try:
                    batch = self.take(want, None)
                except EmptyError:
                    if within:
                        return
                    raise
                if batch.within != within:  # it is kept for `sample`
                    self._ahead.appendleft(Future())
                    self._ahead[0].set_result(batch)
                    return

    def restart(self) -> None:
        """Drop the pass, and what was drawn ahead. An error that such a draw met is raised."""
        with self._taking:
            dropped, self._ahead = self._ahead, deque()
            wait(dropped)
            with self._drawing:
                self.drawer.end_pass()
            for future in dropped:
                future.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
