"""`RayCollector`: Collectors in Ray actors, which write straight to the shards of a buffer."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

import torch

from rlstore.arguments import real, whole
from rlstore.distributed import actors
from rlstore.distributed.buffer import RayReplayBuffer
from rlstore.errors import ArgumentError, StateError, WaitError
from rlstore.extras import require

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from rlstore.workspace.core import Workspace

MAX_COLLECTORS = 4096
MAX_RETURNS = 100_000  # the newest that are kept until they are asked for
RETRIES = 5  # of one batch, so that an environment which always crashes ends in an error


class RayCollector:
    """A group of Ray actors that each run a `Collector`, and write to `buffer` in the background.

    Nothing is collected before `start`. A killed actor is restarted with the newest policy. An
    exception in one stops them all, and is raised by the next call here.

    Args:
        env: a Gymnasium id, or a function that makes an environment.
        policy: as for `Collector`. The actors use a copy, until `update_policy_weights_`.
        buffer: the `RayReplayBuffer` to write to.
        num_collectors: the number of actors. Ray spreads them over the nodes.
        frames_per_batch: the frames in each write.
        total_frames: the most to collect, by all actors together, rounded up to whole batches.
        num_envs, max_steps, init_random_frames, initial_state, dtypes, device, info, state: for
            each actor's `Collector`.
        first_stream, seed: as for one `Collector` that had all the environments.
        postproc: is called in the actor on each Workspace, without gradients, and edits it or
            returns what to write instead. It is sent with the policy, and may share its modules.
        options: Ray's options for each actor, such as `{"num_cpus": 1}`.
    """

    def __init__(
        self,
        env: object,
        policy: object = None,
        *,
        buffer: RayReplayBuffer,
        num_collectors: int = 1,
        frames_per_batch: int,
        total_frames: int = -1,
        num_envs: int = 1,
        max_steps: int | None = None,
        init_random_frames: int = 0,
        initial_state: object = None,
        dtypes: object = None,
        first_stream: int = 0,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        postproc: Callable[["Workspace"], object] | None = None,
        options: Mapping[str, object] | None = None,
        info: object = None,
        state: bool = False,
    ) -> None:
        from rlstore.distributed.gatherer import Gatherer

        if not isinstance(buffer, RayReplayBuffer):
            raise ArgumentError(
                f"buffer must be a RayReplayBuffer, but is a {type(buffer).__name__}.\n"
                "To fill a local buffer, use Collector(workers=...)."
            )
        if not (postproc is None or callable(postproc)):
            raise ArgumentError(f"postproc must be callable or None, but is {postproc!r:.80}.")
        count = whole("num_collectors", num_collectors, 1, MAX_COLLECTORS)
        size = whole("frames_per_batch", frames_per_batch)
        total = whole("total_frames", total_frames, low=-1)
        self._total = math.inf if total < 0 else total
        settings = {
            "frames_per_batch": size,
            "num_envs": whole("num_envs", num_envs),
            "max_steps": max_steps,
            "init_random_frames": whole("init_random_frames", init_random_frames, low=0),
            "initial_state": initial_state,
            "dtypes": dtypes,
            "first_stream": whole("first_stream", first_stream, low=0),
            "seed": None if seed is None else whole("seed", seed, low=0),
            "device": device,
            "info": info,
            "state": state,
        }
        job = actors.pickled((_portable(env), settings), "env")
        options = {"max_task_retries": RETRIES, **actors.checked_options(options)}
        self._buffer, self._policy = buffer, (policy, postproc)  # the buffer must outlive this
        self._work = work = _Work(
            size, [actors.connected().put((job, buffer._writer())), self._weights()]
        )
        with ExitStack() as cleanup:
            self._actors = actors.spawn(
                Gatherer, [(number,) for number in range(count)], options, cleanup
            )
            opening = [actor.open.remote(work.sent, 0) for actor in self._actors]
            for number, reference in enumerate(opening):
                actors.answer(reference, buffer._front.fleet.timeout, f"Collector {number}")
            cleanup.callback(work.stop, self._actors)
            for number, actor in enumerate(self._actors):
                name = f"rlstore-ray-collector-{number}"
                threading.Thread(None, work.drive, name, (actor, number), daemon=True).start()
            self._close = weakref.finalize(self, cleanup.pop_all().close)

    def _weights(self) -> "ObjectRef":
        return actors.connected().put(actors.pickled(self._policy, "The policy"))

    @property
    def frames(self) -> int:
        """The frames that the buffer has acknowledged so far."""
        self._work.raise_failure()
        return self._work.written

    def start(self, frames: int | None = None) -> None:
        """Collect in the background until there are `frames` in all, by default `total_frames`.

        Call it again with a larger number to keep the actors in step with a learner.
        """
        limit = self._total if frames is None else min(whole("frames", frames, low=0), self._total)
        with self._work.checked():
            self._work.limit = limit
            self._work.changed.notify_all()

    def wait(self, frames: int | None = None, *, timeout: float | None = None) -> int:
        """Wait until there are `frames` in all, by default all that were started. Count them."""
        timeout = None if timeout is None else real("timeout", timeout)
        with self._work.checked() as work:
            started = max(work.limit, work.asked)
            goal = started if frames is None else whole("frames", frames, low=0)
            if goal == math.inf or goal > -(-min(started, goal) // work.size) * work.size:
                raise ArgumentError(
                    f"This would wait forever: {started:,} frames were started, and the wait is "
                    f"for {goal:,}.\nCall start() with enough frames, and wait for a number."
                )
            if not work.changed.wait_for(lambda: work.written >= goal or work.over, timeout):
                raise WaitError(f"After {timeout:g} s, {work.written:,} of {goal:,} frames are in.")
        with work.checked():
            return work.written

    def episode_returns(self) -> list[float]:
        """The returns of the episodes that have ended since the last call."""
        self._work.raise_failure()
        returns = self._work.returns
        return [returns.popleft() for _ in range(len(returns))]

    def update_policy_weights_(self) -> None:
        """Have each actor use a copy of the policy, as it is now, from its next batch on."""
        weights = self._weights()
        with self._work.checked() as work:
            work.sent, work.version = [work.sent[0], weights], work.version + 1

    def close(self) -> None:
        """End the actors, once they have written the batches that they began. The buffer stays."""
        self._close()
        if not self._work.reported:
            self._work.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _portable(env: object) -> Callable[..., object]:
    """A function that makes `env`, even in a process that hasn't registered its id."""
    require("gymnasium", "gym", "Collecting")
    from rlstore.collect.environments import factory_of

    if (factory := factory_of(env)) is None:
        raise ArgumentError(
            f"Each actor makes its own environments, but env is a {type(env).__name__}.\n"
            "Pass an id, or a function that makes one."
        )
    return factory


class _Work:
    """What the collector shares with its threads, each of which keeps one actor busy."""

    def __init__(self, size: int, sent: list["ObjectRef"]) -> None:
        self.size, self.sent, self.version = size, sent, 0
        self.limit: float = 0
        self.asked = self.written = 0
        self.returns: deque[float] = deque(maxlen=MAX_RETURNS)
        self.changed = threading.Condition()
        self.over = self.reported = False
        self._failure: BaseException | None = None

    def drive(self, actor: "ActorHandle", number: int) -> None:
        frames = 0
        try:
            while True:
                with self.changed:
                    self.changed.wait_for(lambda: self.over or self.asked < self.limit)
                    if self.over:
                        return
                    self.asked += self.size
                    actors.connected()
                    reference = actor.collect.remote(self.sent, self.version, frames)
                returns = actors.answer(reference, None, f"Collector {number}")
                frames += self.size
                with self.changed:
                    self.written += self.size
                    self.returns.extend(returns)
                    self.changed.notify_all()
        except BaseException as error:
            error.add_note(f"This happened in collector {number}, and has stopped them all.")
            with self.changed:
                if not self.over:
                    self._failure, self.over = error, True
                self.changed.notify_all()

    def raise_failure(self) -> None:
        if self._failure is not None:
            self.reported = True
            raise self._failure

    @contextmanager
    def checked(self) -> Iterator[Self]:
        with self.changed:
            self.raise_failure()
            if self.over:
                raise StateError("This collector is closed.\nMake a new one.")
            yield self

    def stop(self, handles: list["ActorHandle"]) -> None:
        with self.changed:
            self.over = True
            self.changed.notify_all()
        actors.close_all(handles)
        with self.changed:
            self.changed.wait_for(lambda: self.written == self.asked or self._failure, 1.0)
