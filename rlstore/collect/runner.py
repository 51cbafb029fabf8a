"""Opens the environments of one process, seeds them, and runs the loop that suits them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlstore.collect.claims import Claim
from rlstore.collect.environments import open_vector
from rlstore.collect.interfaces import attribute, check_batched, first_reset, is_native
from rlstore.collect.loop import HostLoop
from rlstore.collect.settings import Settings
from rlstore.collect.tensors.loop import TensorLoop, is_simulator
from rlstore.workspace.core import Workspace


class Runner:
    """Fills workspaces from `count` environments, or as many as `env` has.

    Call `start`, then `collect`.
    """

    def __init__(self, env: Any, count: int | None, settings: Settings, cleanup: ExitStack) -> None:
        self._settings, self._cleanup = settings, cleanup
        self._env, self.vectorised = open_vector(env, count, settings.max_steps, cleanup)
        check_batched(self._env, settings.max_steps)
        self.count = int(attribute(self._env, "num_envs"))

    def start(self, first_stream: int, policy: Any) -> None:
        settings, env = self._settings, self._env
        self.policy = policy
        seed = action_seed = self._torch_seed = None
        if settings.seed is not None:
            seed = settings.seed + first_stream
            mixed = np.random.SeedSequence([settings.seed, first_stream])
            action_seed, self._torch_seed = mixed.generate_state(2).tolist()
        self._random_states: dict[torch.Generator, torch.Tensor] = {}
        self._claim = Claim(env)
        # A simulator may seed torch's global generators, and draw from them in every step.
        with self._own_random_numbers() if is_native(env) else nullcontext():
            first = first_reset(env, seed)
        streams = np.arange(first_stream, first_stream + self.count)
        kind = TensorLoop if is_simulator(env, first[0]) else HostLoop
        self._loop = kind(env, first, streams, action_seed, settings, self._cleanup)
        self.device = settings.device or self._loop.device

    def collect(self, steps: int, random_steps: int, interaction: Any) -> Workspace:
        """`steps` transitions from each environment, of which the first take random actions."""
        self._claim.check()
        loop, acts = self._loop, self.policy is not None
        if not acts and isinstance(loop, HostLoop):
            batch = loop.run(steps, steps, acts)
        else:
            loop.actor.use(self.policy, self.device)
            mode = set_interaction_type(interaction or InteractionType.RANDOM)
            with torch.no_grad(), mode, self._own_random_numbers():
                batch = loop.run(steps, random_steps if acts else steps, acts)
        self._claim.check()
        return batch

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
