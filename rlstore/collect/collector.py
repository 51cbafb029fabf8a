"""`rollout` and `Collector`."""

import math
import os
import threading
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

import torch
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type

from rlstore.arguments import flag, whole
from rlstore.collect.actor import declare_state
from rlstore.collect.settings import Policies, Settings, each_of, is_policy
from rlstore.devices import CPU, as_device
from rlstore.errors import ArgumentError, StateError
from rlstore.extras import require
from rlstore.schema.cast import declare_dtypes
from rlstore.workspace.core import Workspace

if TYPE_CHECKING:
    from rlstore.collect.processes import Worker, Workers

_MAX = 2**62


def rollout(
    env: object,
    n_steps: int,
    policy: Policies | None = None,
    *,
    num_envs: int = 1,
    seed: int | None = None,
    info: object = None,
    state: bool = False,
) -> Workspace:
    """Reset `env` and take `n_steps` steps in each of its environments, across episode ends.

    The arguments and the entries are those of `Collector`.
    """
    steps = whole("n_steps", n_steps)
    with _OneBatch(
        env, policy, frames_per_batch=steps, num_envs=num_envs, seed=seed, info=info, state=state
    ) as collector:
        return next(collector)


class Collector:
    """An iterator that steps environments, and gives their transitions as Workspaces.

    Each batch has memory of its own. Any exception while collecting closes the collector, and so
    does the end of the iteration.

    Args:
        env: a Gymnasium id, an `Env`, a `VectorEnv`, a PettingZoo environment, a simulator of
            batched tensors, or a function that makes one.
        policy: writes `"action"` into a TensorDict of batch size `[B]`. None acts at random.
            For PettingZoo's agents, it may be a dict from their names or roles to policies.
        frames_per_batch: the transitions in a batch, a multiple of the environments that fill
            it.
        total_frames: where iteration ends, rounded up to whole batches. With -1 it never does.
        num_envs: the number of environments, over all workers.
        workers: the number of processes that share the environments. With 0, they run here.
        sync: the workers fill each batch together, when it is asked for. If False, each fills
            batches of its own, and keeps one ahead of the caller.
        max_steps: truncate episodes at this length.
        init_random_frames: so many first frames take random actions.
        initial_state: a dict of a recurrent policy's state at the start of an episode.
        dtypes: a dict from keys to dtypes, in place of float32 for floats.
        first_stream: the `"stream"` of the first environment.
        seed: seeds the environments, the random actions and the policy's draws from torch.
        device: where batches go. By default that is the CPU, or a simulator's device.
        progress: show a progress bar.
        info: the values to keep from each step's info, each with a default for the steps that
            lack it. `{"success": False}` gives `("next", "info", "success")`.
        state: keep a PettingZoo environment's `state()`, as `"state"`.
    """

    def __init__(
        self,
        env: object,
        policy: Policies | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        num_envs: int = 1,
        workers: int = 0,
        sync: bool = True,
        max_steps: int | None = None,
        init_random_frames: int = 0,
        initial_state: object = None,
        dtypes: object = None,
        first_stream: int = 0,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        progress: bool = False,
        info: object = None,
        state: bool = False,
    ) -> None:
        require("gymnasium", "gym", "Collecting")
        from rlstore.collect.environments import factory_of, shares_of
        from rlstore.collect.infos import declare_info
        from rlstore.collect.runner import Runner

        self._frames = whole("frames_per_batch", frames_per_batch)
        total = whole("total_frames", total_frames, low=-1)
        self._batches = math.inf if total < 0 else -(-total // self._frames)
        self._random_frames = whole("init_random_frames", init_random_frames, low=0)
        num_envs, workers = whole("num_envs", num_envs), whole("workers", workers, low=0)
        first_stream = whole("first_stream", first_stream, low=0, high=_MAX)
        self._sync, self._policy = flag("sync", sync), policy
        chosen = None if device is None else as_device(device)
        self._device = chosen or CPU
        settings = Settings(
            None if max_steps is None else whole("max_steps", max_steps, high=_MAX),
            declare_state(initial_state),
            declare_dtypes(dtypes),
            None if seed is None else whole("seed", seed, low=0, high=_MAX),
            chosen,
            declare_info(info),
            flag("state", state),
        )
        if not all(x is None or is_policy(x) for x in each_of(policy)):
            raise ArgumentError(
                "policy must be callable or None, or a dict of those for several agents, but is "
                f"{policy!r:.80}."
            )
        if policy is None and settings.initial_state:
            raise ArgumentError("initial_state is the state of a policy, but there is none.")
        if not (sync or workers):
            raise ArgumentError("sync=False needs processes to run in.\nPass workers=1 or more.")
        bars = (
            require("tqdm.auto", "examples", "A progress bar")
            if flag("progress", progress)
            else None
        )
        factory = factory_of(env)
        shares = shares_of(num_envs, workers, env, factory)
        if num_envs > 1:
            self._check_counts([share or 1 for share in shares])

        self._asked = self._yielded = 0
        self._owner, self._bar = os.getpid(), None
        self._workers: Workers | None = None
        self._turn = threading.RLock()
        cleanup = ExitStack()
        self._close = weakref.finalize(self, _clean_up, cleanup, self._owner)
        try:
            if workers:
                from rlstore.collect import processes

                self._workers = processes.Workers(
                    factory, policy, shares, first_stream, settings, cleanup
                )
                self._check_counts([worker.count for worker in self._workers.all])
            else:
                self._runner = Runner(factory or env, shares[0], settings, cleanup)
                self._check_counts([self._runner.count])
                self._runner.start(first_stream, policy)
            if bars:
                frames = None if total < 0 else self._batches * self._frames
                self._bar = cleanup.enter_context(bars.tqdm(total=frames, unit="frame"))
        except BaseException:
            self.close()
            raise

    def _check_counts(self, counts: list[int]) -> None:
        """Refuse a batch that the environments of each process can't fill evenly."""
        self._count = sum(counts)
        for count in [self._count] if self._sync else counts:
            if self._frames % count:
                below = self._frames // count * count
                whose = "" if self._sync else " of a worker"
                raise ArgumentError(
                    f"frames_per_batch={self._frames} can't be divided among the {count} "
                    f"environments{whose}.\nUse a multiple of {count}, such as {below + count}."
                )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Workspace:
        if os.getpid() != self._owner:  # a fork may have copied the lock while it was held
            self._check_open()
        with self._turn:
            return self._next()

    def _next(self) -> Workspace:
        if self._yielded >= self._batches:
            self.close()
            raise StopIteration
        self._check_open()
        try:
            batch = self._collect()
        except StopIteration as error:  # it would pass for the end of the iteration
            self.close()
            raise StateError("The environment or the policy raised StopIteration.") from error
        except BaseException:
            self.close()
            raise
        self._yielded += 1
        if self._bar is not None:
            self._bar.update(self._frames)
        return batch

    def _collect(self) -> Workspace:
        workers = self._workers
        if workers is None:
            batch = self._runner.collect(*self._request(self._count))
            self._device = self._runner.device
        elif self._sync:
            request = self._request(self._count)
            for worker in workers.all:
                workers.ask(worker, *request)
            batch = workers.take_all()
        else:
            if not self._asked:
                self._ask(workers, workers.all)
            worker, batch = workers.take_first()
            self._ask(workers, [worker])
        variables = batch._variables.by_key.values()
        there = all(variable.device in (None, self._device) for variable in variables)
        return batch if there else batch.to(self._device)

    def _ask(self, workers: "Workers", idle: "list[Worker]") -> None:
        for worker in idle:
            if self._asked < self._batches:
                workers.ask(worker, *self._request(worker.count))

    def _request(self, count: int) -> tuple[int, int, InteractionType | None]:
        """The arguments of `Runner.collect` for the next batch, from `count` environments."""
        random_frames = max(self._random_frames - self._asked * self._frames, 0)
        self._asked += 1
        return self._frames // count, -(-random_frames // count), interaction_type()

    def update_policy_weights_(self) -> None:
        """Have each worker use a copy of the policy, as it is now, from its next batch on.

        Without workers the policy itself acts, and this does nothing.
        """
        if self._yielded < self._batches:
            self._check_open()
            if self._workers is not None:
                self._workers.update(self._policy)

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise StateError("This collector belongs to another process.\nMake a new one here.")
        if not self._close.alive:
            raise StateError("This collector is closed.\nMake a new one.")

    def close(self) -> None:
        """Stop the workers, and close the environments that were made from an id or a factory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _OneBatch(Collector):
    """The collector of `rollout`, whose `frames_per_batch` counts the steps of each environment."""

    def _check_counts(self, counts: list[int]) -> None:
        self._count = 1


def _clean_up(cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves them to its parent
        cleanup.close()
