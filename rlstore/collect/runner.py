"""Opens the environments of one process, seeds them, and runs the loop that suits them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlstore.collect.claims import Claim
from rlstore.collect.environments import open_vector
from rlstore.collect.infos import merge_any_infos
from rlstore.collect.interfaces import (
    attribute,
    check_batched,
    first_reset,
    follows_gymnasium,
    singles_of,
)
from rlstore.collect.loop import HostLoop
from rlstore.collect.settings import Policies, Settings, by_agent
from rlstore.collect.tensors.loop import TensorLoop, may_simulate, must_simulate
from rlstore.errors import ArgumentError, Error
from rlstore.workspace.core import Workspace

if TYPE_CHECKING:
    from rlstore.collect.agents.crew import AgentLoop


class Runner:
    """Fills workspaces from `count` environments, or as many as `env` has.

    Call `start`, then `collect`. Nothing shows whether a VectorEnv that returns tensors on the CPU
    takes NumPy actions, as Gymnasium's do. So it is on trial in the host's loop: if it fails before
    its first step is through, it is collected as a simulator.
    """

    _loop: "HostLoop | TensorLoop | AgentLoop"

    def __init__(
        self, env: object, count: int | None, settings: Settings, cleanup: ExitStack
    ) -> None:
        self._settings, self._cleanup = settings, cleanup
        self._env, self.vectorised = open_vector(env, count, cleanup)
        if isinstance(self._env, list):
            self.count = len(self._env)
        else:
            check_batched(self._env, settings.max_steps)
            merge_any_infos(self._env.unwrapped, bool(settings.info), cleanup)
            self.count = int(attribute(self._env, "num_envs"))

    def start(self, first_stream: int, policy: Policies | None) -> None:
        settings, env = self._settings, self._env
        self.policy = policy
        seed = action_seed = self._torch_seed = None
        if settings.seed is not None:
            seed = settings.seed + first_stream
            mixed = np.random.SeedSequence([settings.seed, first_stream])
            action_seed, self._torch_seed = mixed.generate_state(2).tolist()
        self._seed, self._action_seed = seed, action_seed
        self._streams = np.arange(first_stream, first_stream + self.count)
        self._random_states: dict[torch.Generator, torch.Tensor] = {}
        if isinstance(env, list):
            from rlstore.collect.agents import open_loop

            self._claim, self._draws, self._on_trial = Claim(env), False, False
            self._loop = open_loop(env, self._streams, policy, seed, action_seed, settings)
            self.device = settings.device or self._loop.device
            return
        if settings.state or by_agent(policy):
            asked = "state=True" if settings.state else "A dict of policies"
            raise ArgumentError(
                f"{asked} is for PettingZoo's environments, and this one has a single agent.\n"
                f"{'Leave it out' if settings.state else 'Pass one policy'}."
            )
        self._claim = Claim(singles_of(env) or [env])
        self._loop_cleanup = self._cleanup.enter_context(ExitStack())
        # A simulator may seed torch's global generators, and draw from them in every step.
        self._draws = not follows_gymnasium(env)
        first = self._reset()
        possible = may_simulate(env, first[0])
        certain = possible and must_simulate(env, first[0])
        self._on_trial = possible and not certain
        try:
            self._open(TensorLoop if certain else HostLoop, first)
        except Error:  # its spaces don't describe its observations
            if not self._on_trial:
                raise
            self._simulate(first)

    def _reset(self) -> tuple[object, object]:
        self._random_states = {}
        with self._own_random_numbers() if self._draws else nullcontext():
            return first_reset(self._env, self._seed)

    def _open(self, kind: type[HostLoop | TensorLoop], first: tuple[object, object]) -> None:
        self._loop = kind(
            self._env, first, self._streams, self._action_seed, self._settings, self._loop_cleanup
        )
        self._draws |= kind is TensorLoop
        self.device = self._settings.device or self._loop.device

    def _simulate(self, first: tuple[object, object]) -> None:
        """End a trial that has failed."""
        self._loop_cleanup.close()
        self._on_trial = False
        self._open(TensorLoop, first)

    def collect(
        self, steps: int, random_steps: int, interaction: InteractionType | None
    ) -> Workspace:
        """`steps` transitions from each environment, of which the first take random actions."""
        self._claim.check()
        try:
            batch = self._run(steps, random_steps, interaction)
        except Exception:
            if not (self._on_trial and isinstance(self._loop, HostLoop) and self._loop.balked):
                raise
            self._draws = True
            self._simulate(self._reset())  # the step may have been half taken
            batch = self._run(steps, random_steps, interaction)
        self._on_trial = False
        self._claim.check()
        return batch

    def _run(self, steps: int, random_steps: int, interaction: InteractionType | None) -> Workspace:
        loop, acts = self._loop, self.policy is not None
        if not (acts or self._draws):
            return loop.run(steps, steps, acts)
        loop.use(self.policy, self.device)
        mode = set_interaction_type(interaction or InteractionType.RANDOM)
        with torch.no_grad(), mode, self._own_random_numbers():
            return loop.run(steps, random_steps if acts else steps, acts)

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """With a seed, draws from torch neither depend on the caller's nor disturb them."""
        if self._torch_seed is None:
            yield
            return
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        outside = {each: each.get_state() for each in (torch.default_generator, *cards)}
        for generator in outside:
            if generator in self._random_states:
                generator.set_state(self._random_states[generator])
            else:
                generator.manual_seed(self._torch_seed)
        try:
            yield
        finally:
            for generator, state in outside.items():
                self._random_states[generator] = generator.get_state()
                generator.set_state(state)
