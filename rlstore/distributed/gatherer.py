"""What runs in the actor of a `RayCollector`."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from rlstore.collect.collector import Collector
from rlstore.distributed import actors
from rlstore.distributed.fleet import LostShardError

if TYPE_CHECKING:
    from ray import ObjectRef


class Gatherer:
    """The actor that runs one `Collector` of a `RayCollector`.

    Each call says all that it depends on, so Ray can repeat it in a restarted process.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._collector: Collector | None = None
        self._version = -1

    def prepare(self, sent: list["ObjectRef"], version: int, frames: int) -> Collector:
        """Take over the policy, and open the environments if they aren't open.

        `sent` refers to the job and the policy, which are fetched only if they are new. `frames`
        were collected here so far.
        """
        if self._collector is None:
            job, self._buffer = actors.answer(sent[0], None, "The owner of the collector")
            self._env, self._options = actors.unpickled(job)
        if version != self._version:
            data = actors.answer(sent[1], None, "The owner of the collector")
            self._policy, self._postproc = actors.unpickled(data, self._options["device"] or "cpu")
            self._version = version
            if self._collector is not None:
                self._collector._policy = self._collector._runner.policy = self._policy
        if self._collector is None:
            self._collector = self._open(self._options["num_envs"], frames)
            if (count := self._collector._count) != self._options["num_envs"] and self._number:
                self._collector.close()  # a vector environment has more streams than it was given
                self._collector = self._open(count, frames)
        return self._collector

    def _open(self, streams: int, frames: int) -> Collector:
        options = dict(self._options)
        options["first_stream"] += self._number * streams
        options["init_random_frames"] = max(options["init_random_frames"] - frames, 0)
        if frames and options["seed"] is not None:  # or a restart would repeat the same episodes
            mixed = np.random.SeedSequence([options["seed"], frames])
            options["seed"] = int(mixed.generate_state(1)[0])
        return Collector(self._env, self._policy, **options)

    def open(self, sent: list["ObjectRef"], version: int) -> None:
        self.prepare(sent, version, 0)

    def collect(self, sent: list["ObjectRef"], version: int, frames: int) -> list[float]:
        """Write a batch to the buffer, and return the returns of the episodes that it ended."""
        steps = next(self.prepare(sent, version, frames))
        ended = steps["next", "done"]
        if ("next", "cut") in steps:  # the batch ended there, not the episode
            ended = ended & ~steps["next", "cut"]
        returns = steps["next", "episode_reward"][ended[..., 0]].squeeze(1).tolist()
        if self._postproc is not None:
            with torch.no_grad():
                result = self._postproc(steps)
            steps = steps if result is None else result
        while True:
            try:
                self._buffer.extend(steps)
                return returns
            except LostShardError:
                pass  # raised before anything is written; the learner's copy reports it too

    def close(self) -> None:
        if self._collector is not None:
            self._collector.close()
