"""What a batched environment says of itself: its attributes, and how its episodes restart."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, TypeAlias

import gymnasium
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import vector as wrappers

from rlstore.collect.serial import Serial
from rlstore.errors import ArgumentError, UnsupportedError

BatchedEnv: TypeAlias = VectorEnv | gymnasium.Env
"""A VectorEnv, or a simulator that is an Env but steps a batch."""

# Wrappers that a reset of some environments doesn't disturb. Any other may keep state for all.
_MASKABLE = (
    wrappers.TransformObservation,
    wrappers.TransformAction,
    wrappers.TransformReward,
    wrappers.VectorizeTransformObservation,
    wrappers.VectorizeTransformAction,
    wrappers.VectorizeTransformReward,
    wrappers.RecordEpisodeStatistics,
    wrappers.DictInfoToList,
)


def layers(env: BatchedEnv) -> Iterator[BatchedEnv]:
    """The wrappers of `env` from the outermost inward, and then what they wrap."""
    while isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        yield env
        env = env.env
    yield env


def attribute(env: BatchedEnv, name: str, default: object = None) -> Any:
    """The attribute of the outermost layer that has it. Wrappers don't pass attributes on."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), default)


def single_action_space(env: BatchedEnv) -> gymnasium.Space | None:
    """The action space of one environment of a batch, or None if `env` doesn't show it."""
    if (single := attribute(env, "single_action_space")) is not None:
        return single
    # A simulator may have only the space of its whole batch.
    space, count = attribute(env, "action_space"), attribute(env, "num_envs", 1)
    simulates = count != 1 and attribute(env, "device") is not None
    if not (simulates and isinstance(space, (Box, MultiDiscrete)) and space.shape[:1] == (count,)):
        return None
    if isinstance(space, MultiDiscrete):
        return space[0]
    return Box(space.low[0], space.high[0], space.shape[1:], space.dtype)


def is_batched(env: BatchedEnv) -> bool:
    """Whether `env` steps a batch: a VectorEnv, or an Env that has a VectorEnv's attributes."""
    if isinstance(env, VectorEnv):
        return True
    count, single = attribute(env, "num_envs"), single_action_space(env)
    if not (isinstance(env, gymnasium.Env) and isinstance(count, Integral)) or single is None:
        return False
    if count != 1 or not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        return True
    # A batch of one may be presented as a single environment, with unbatched actions.
    space, batch = env.action_space, batch_space(single, 1)
    return space != single and (space.shape == batch.shape if batch.shape else space == batch)


def follows_gymnasium(env: BatchedEnv) -> bool:
    """Whether `env` is a VectorEnv other than ManiSkill's, which has conventions of its own."""
    return isinstance(env, VectorEnv) and type(env).__module__.partition(".")[0] != "mani_skill"


def is_native(env: BatchedEnv) -> bool:
    """Whether a batched environment does its own batching, and isn't a list of single ones."""
    return not isinstance(env.unwrapped, (Serial, SyncVectorEnv, AsyncVectorEnv))


def singles_of(env: BatchedEnv) -> list[gymnasium.Env]:
    """The single environments of a batch, if it has them in this process."""
    base = env.unwrapped
    return base.envs if isinstance(base, (Serial, SyncVectorEnv)) else []


def is_envpool(env: BatchedEnv) -> bool:
    return _comes_from("envpool", env)


def _comes_from(package: str, env: BatchedEnv) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(env).__mro__)


def autoreset_of(env: BatchedEnv) -> AutoresetMode | None:
    """The mode of a batched environment, or None if it declares none."""
    base = env.unwrapped
    # The attribute comes first: environments of one class may share one metadata dict.
    metadata = {} if _has_borrowed_mode(env) else env.metadata
    if mode := getattr(base, "autoreset_mode", None) or metadata.get("autoreset_mode"):
        return AutoresetMode(mode)
    unknown = isinstance(env, VectorEnv) and not _comes_from("mani_skill", base)
    return None if unknown or isinstance(base, VectorEnv) else AutoresetMode.SAME_STEP


def _has_borrowed_mode(env: BatchedEnv) -> bool:
    """Whether the mode in the metadata of a simulator may be that of an unrelated VectorEnv.

    Before Gymnasium 1.4, its Sync and Async write theirs into the metadata of their environments.
    All classes that define none share that dict.
    """
    shared = env.metadata is gymnasium.Env.metadata and "autoreset_mode" in env.metadata
    older = [int(part) for part in gymnasium.__version__.split(".")[:2]] < [1, 4]
    return shared and older and not isinstance(env, VectorEnv)


def obstacle_of(env: BatchedEnv) -> str | None:
    """What keeps the environments of a batch from being reset singly, if anything."""
    mode = autoreset_of(env)
    if mode is AutoresetMode.DISABLED:
        return None
    if is_envpool(env):  # after a lost life, its own reset goes on with the game, and ours doesn't
        return "episodic_life=True" if env.config.get("episodic_life") else None
    *outer, base = layers(env)
    for wrapper in outer:
        if not isinstance(wrapper, _MASKABLE):
            return type(wrapper).__name__
    if is_native(base):
        return type(base).__name__
    # Without shared memory its workers would reset a second time, in the step after.
    unshared = isinstance(base, AsyncVectorEnv) and not base.shared_memory
    return "shared_memory=False" if unshared and mode is AutoresetMode.NEXT_STEP else None


def check_batched(env: BatchedEnv, max_steps: int | None) -> None:
    """Refuse a batched environment whose steps would be misread."""
    base = env.unwrapped
    if _comes_from("mani_skill", base) and not attribute(env, "auto_reset"):
        raise UnsupportedError(
            "This ManiSkill environment doesn't restart its episodes.\n"
            "Wrap it as ManiSkillVectorEnv(env), and leave auto_reset on."
        )
    if is_envpool(base) and (base.is_async or base.config["max_num_players"] > 1):
        raise UnsupportedError(
            "The rows of this pool's batches aren't its environments in order, since it is "
            "asynchronous or has several players.\nMake it without batch_size and max_num_players."
        )
    if _has_borrowed_mode(env) and AutoresetMode(env.metadata["autoreset_mode"]) != (
        mode := autoreset_of(env)
    ):
        warnings.warn(
            f"{base} is taken to have {mode}, although its metadata names another mode. It shares "
            "that dict with other classes, and this release of Gymnasium writes to it.\nGive it a "
            'dict of its own: metadata = {"autoreset_mode": ...}.',
            stacklevel=2,
        )
    if max_steps is not None and (obstacle := obstacle_of(env)):
        raise ArgumentError(
            f"max_steps needs environments that can be reset singly, and {obstacle} prevents "
            "that.\nGive the limit to the environments themselves, as max_episode_steps."
        )


def first_reset(env: BatchedEnv, seed: int | None) -> tuple[object, object]:
    """The first observations and info of a batched environment."""
    # A pool is seeded when it is made, and warns of any seed given to `reset`. Spare the warning
    # where the seeds agree.
    if is_envpool(env.unwrapped) and env.unwrapped.config["seed"] == seed:
        seed = None
    outcome = env.reset(seed=seed)
    if not (isinstance(outcome, (tuple, list)) and len(outcome) == 2):
        raise UnsupportedError(
            f"The environment's reset() must return (observation, info), but returned "
            f"{outcome!r:.80}.\nMove it to Gymnasium's interface."
        )
    return outcome[0], outcome[1]
