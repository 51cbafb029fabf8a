"""Turns an `env=` argument into a batched environment."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

import gymnasium
from gymnasium.envs import registration
from gymnasium.vector import VectorEnv

from rlstore.collect.interfaces import BatchedEnv, attribute, is_batched
from rlstore.collect.serial import Serial
from rlstore.errors import ArgumentError

if TYPE_CHECKING:
    from rlstore.collect.agents.groups import ZooEnv


def factory_of(env: object) -> Callable[[], object] | None:
    """What makes `env`, or None if it is an environment already."""
    if isinstance(env, str):
        return partial(gymnasium.make, _spec(env))  # a worker's registry may lack the id
    if _is_environment(env):
        return None
    if callable(env):
        return env
    raise ArgumentError(
        "env must be a Gymnasium id, an Env, a VectorEnv, a PettingZoo environment or a "
        f"function that makes one, but is a {type(env).__name__}."
    )


def _spec(name: str) -> registration.EnvSpec:
    """The spec of an id. Without a version it is the newest, as in `gymnasium.make`."""
    module, _, bare = name.rpartition(":")
    atari = bare.startswith("ALE/") or "NoFrameskip" in bare
    try:
        if module or (atari and bare not in gymnasium.registry):
            importlib.import_module(module or "ale_py")  # it registers its ids
        namespace, title, version = registration.parse_env_id(bare)
        if version is None and bare not in gymnasium.registry:
            version = registration.find_highest_version(namespace, title)
        return gymnasium.spec(registration.get_env_id(namespace, title, version))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ArgumentError(
            f"Gymnasium has no environment {name!r}: {error}\n"
            "Correct the id, or install and import the package that registers it."
        ) from None


def _is_environment(env: object) -> TypeGuard[gymnasium.Env]:
    zoo = sys.modules.get("pettingzoo")  # without it, there are none of its environments
    return isinstance(
        env, (gymnasium.Env, VectorEnv, *([zoo.ParallelEnv, zoo.AECEnv] if zoo else []))
    )


def shares_of(
    num_envs: int, workers: int, env: object, factory: Callable[[], object] | None
) -> list[int | None]:
    """How many environments each process has. None is as many as `env` gives."""
    if workers and factory is None:
        raise ArgumentError(
            f"Each worker makes its own environments, but env is a {type(env).__name__}.\n"
            "Pass an id, or a function that makes one."
        )
    if num_envs < workers and (num_envs > 1 or isinstance(env, str)):
        raise too_few(num_envs, workers)
    processes = max(workers, 1)
    if num_envs == 1:
        return [None] * processes
    return [(num_envs + processes - 1 - i) // processes for i in range(processes)]


def too_few(num_envs: int, workers: int) -> ArgumentError:
    return ArgumentError(
        f"num_envs={num_envs} is the total, and can't be split among {workers} workers.\n"
        f"Pass num_envs={workers} or more."
    )


def open_vector(
    env: object, count: int | None, cleanup: ExitStack
) -> "tuple[BatchedEnv | list[ZooEnv], bool]":
    """`count` environments, or as many as `env` has, and whether they came as a vector.

    PettingZoo's are given as a list. Those made here are closed by `cleanup`.
    """
    factory = factory_of(env)

    def make() -> BatchedEnv:
        if factory is None:
            return env
        made = factory()
        if not _is_environment(made):
            raise ArgumentError(
                f"The factory returned a {type(made).__name__}, but must return an Env, a "
                "VectorEnv or a PettingZoo environment."
            )
        cleanup.callback(made.close)
        return made

    first = make()
    if is_batched(first):
        if count not in (None, width := attribute(first, "num_envs")):
            raise ArgumentError(
                f"num_envs asks for {count} environments here, but the vector environment has "
                f"{width}.\nLeave num_envs out."
            )
        return first, True
    if isinstance(first, gymnasium.Env) and (width := attribute(first, "num_envs", 1)) != 1:
        advice = f"If it steps its {width} environments at once, give it a single_action_space."
    else:
        advice = ""
    singles = [first, *(make() for _ in range((count or 1) - 1))]
    if len({id(single.unwrapped) for single in singles}) < len(singles):
        raise ArgumentError(
            f"num_envs asks for {count} environments, but env gives the same one each time.\n"
            "Pass an id, or a function that makes a new one at each call."
        )
    if not isinstance(first, gymnasium.Env):
        return singles, False
    return Serial(singles, advice), False
