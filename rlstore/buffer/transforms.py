"""Several transforms as one, and the part of a TorchRL transform that acts on writes."""

from collections.abc import Iterable

from rlstore.arguments import a_callable, warn
from rlstore.buffer.options import Transform

# These define an inverse, which changes no value unless it is given keys or switched on.
_IDLE = {"Transform", "_CallableTransform", "CatFrames", "DTypeCastTransform", "Timer"}
_IDLE |= {"DeviceCastTransform", "ExcludeTransform", "ModuleTransform", "RemoveEmptySpecs"}
_IDLE |= {"RenameTransform", "Stack", "Tokenizer"}


class Pipeline(tuple[Transform, ...]):
    """Transforms that are called one after another. Pickles of buffers name this class."""

    def __call__(self, batch: object) -> object:
        for transform in self:
            if (batch := transform(batch)) is None:
                break
        return batch


def inserted(old: Transform | None, position: int | None, new: Transform) -> Pipeline:
    """The transform `old`, with `new` at `position` among its parts, or with None at the end."""
    parts = list(parts_of(old))
    parts.insert(len(parts) if position is None else position, a_callable("transform", new))
    return Pipeline(parts)


def parts_of(transform: Transform | None) -> Iterable[Transform]:
    """The transforms in a `Pipeline` or in TorchRL's `Compose`, or else the one given."""
    if isinstance(transform, Pipeline):
        return transform
    if type(transform).__name__ == "Compose" and hasattr(transform, "inv"):
        return transform.transforms  # type: ignore[union-attr]
    return () if transform is None else (transform,)


def acts_on_writes(transform: Transform) -> bool:
    """Whether a TorchRL buffer would change what is written to it by this transform's inverse."""
    if not hasattr(transform, "inv") and not isinstance(transform, Pipeline):
        return False
    if (parts := list(parts_of(transform))) != [transform]:
        return any(map(acts_on_writes, parts))
    if any(getattr(transform, name, None) for name in ("in_keys_inv", "inverse", "as_inverse")):
        return True
    kinds = (kind for kind in type(transform).__mro__ if vars(kind).keys() & {"inv", "_inv_call"})
    return next(kinds, object).__name__ not in _IDLE


def warn_of_inverse(transform: Transform | None) -> None:
    """Warn if only half of `transform` would run."""
    if names := [type(part).__name__ for part in parts_of(transform) if acts_on_writes(part)]:
        warn(
            f"This buffer transforms only its samples, so the inverse of {', '.join(names)}, "
            "which TorchRL runs on each write, won't run.\nUse the buffers of rlstore.torchrl, "
            "which run it, or write transform.inv(data). For MultiStepTransform, pass n_step= and "
            "gamma= instead."
        )
