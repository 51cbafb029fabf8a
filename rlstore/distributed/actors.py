"""All calls into Ray: starting actors, waiting for their answers, and ending them."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from rlstore.errors import ArgumentError, Error, StateError, WaitError
from rlstore.extras import require

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

T = TypeVar("T")
CLOSING = 10.0  # seconds
_BUNDLED = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


@cache
def library(module: str = "ray") -> ModuleType:
    return require(module, "ray", "rlstore.distributed")


def connected() -> ModuleType:
    """Ray, once it runs. Left to itself it would start, with its dashboard, at the first call."""
    ray = library()
    if not ray.is_initialized():
        raise StateError(
            "This process isn't connected to Ray.\nCall rlstore.distributed.init_local() for this "
            "machine alone, or ray.init(address=...) to join a cluster."
        )
    return ray


def checked_options(options: object) -> dict[str, object]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentError(
            f'options must be a dict of Ray\'s actor options, such as {{"num_cpus": 1}}, but is '
            f"{options!r:.80}."
        )
    for name in {"max_concurrency", "name", "lifetime"} & set(options or ()):
        raise ArgumentError(f"options can't set {name!r} for these actors. Leave it out.")
    return dict(options or {})


def spawn(
    cls: type,
    arguments: Sequence[tuple[object, ...]],
    options: Mapping[str, Any],
    cleanup: ExitStack,
    stay: bool = False,
) -> list["ActorHandle"]:
    """An actor for each tuple of `arguments`, spread over the nodes. `cleanup` kills them.

    They reserve nothing unless `options` does, and are restarted whenever they die. With `stay`,
    that happens on the same node for as long as it lives, which is what a placement group ensures.
    """
    ray = connected()
    defaults = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    options = {**defaults, "enable_task_events": False, **options}
    remote = ray.remote(cls)
    try:
        remote.options(**options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"Ray refuses these options: {error}") from None
    places = [options.get("scheduling_strategy", "SPREAD")] * len(arguments)
    if stay and not {"scheduling_strategy", "label_selector"} & options.keys():
        bundle = {"memory": 1 << 20, **(options.get("resources") or {})}  # it can't be empty
        bundle |= {kind: options[name] for name, kind in _BUNDLED.items() if options.get(name)}
        group = ray.util.placement_group([bundle] * len(arguments), strategy="SPREAD")
        cleanup.callback(_while_connected, ray.util.remove_placement_group, group, _job())
        strategy = library("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        places = [strategy(group, index) for index in range(len(arguments))]
    actors = []
    for place, each in zip(places, arguments, strict=True):
        actors.append(remote.options(**options | {"scheduling_strategy": place}).remote(*each))
        cleanup.callback(_while_connected, ray.kill, actors[-1], _job())
    return actors


def _job() -> tuple[str, str] | None:
    ray = library()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _while_connected(function: Callable[[T], object], argument: T, job: object) -> None:
    """What belonged to an earlier connection ended with it."""
    with suppress(library().exceptions.RayError):
        if _job() == job:
            function(argument)


def answer(reference: "ObjectRef | list[ObjectRef]", timeout: float | None, who: str) -> Any:
    """What a call to the actor `who` returned. What it raised is raised here, as itself."""
    ray = connected()
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, Error):
            raise error.cause from None
        raise
    except ray.exceptions.GetTimeoutError:
        raise WaitError(
            f"{who} gave no answer in {timeout:g} s, and may still carry out the call.\nCheck "
            "that the cluster has a node with the resources that it needs, or raise timeout=."
        ) from None
    except ray.exceptions.RayActorError as error:
        raise StateError(
            f"{who} is gone: it was closed, the process that made it ended, or it died more "
            "often than Ray was told to try again."
        ) from error


def close_all(handles: list["ActorHandle"]) -> None:
    """Give the actors a short time to finish their calls and `close`, before they are killed."""
    ray = library()
    if ray.is_initialized():
        with suppress(Exception):  # the handles may be those of an earlier connection
            closing = [handle.close.remote() for handle in handles]
            ray.wait(closing, num_returns=len(closing), timeout=CLOSING)


def was_restarted() -> bool:
    """Whether this is an actor whose place an earlier process had."""
    ray = library()
    if not ray.is_initialized():
        return False
    context = ray.get_runtime_context()
    with warnings.catch_warnings(action="ignore"):  # Ray warns of calls in a driver, and of its own
        return bool(context.get_actor_id() and context.was_current_actor_reconstructed)


def pickled(value: object, name: str) -> bytes:
    """`value`, with any functions and classes that only this process has."""
    file, pickler = io.BytesIO(), library().cloudpickle
    try:
        torch.save(value, file, pickle_module=pickler)
    except Exception as error:
        raise ArgumentError(
            f"{name} can't be sent to Ray's actors: {error}\n"
            "Have it refer only to what can be pickled."
        ) from error
    return file.getvalue()


def unpickled(data: bytes, device: torch.device | str = "cpu") -> Any:
    """Undo `pickled`, with all tensors on `device`. Like all that Ray delivers, it is trusted."""
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)
