"""Makes a `ReplayBuffer` from a saved one: for `rlstore.load`, a pickle or another process."""

from collections.abc import Callable
from contextlib import nullcontext

from rlstore.buffer import assembly, saving
from rlstore.buffer.children import Birth
from rlstore.buffer.options import Transform
from rlstore.buffer.output import Finisher
from rlstore.buffer.replay import UNTRACED, ReplayBuffer
from rlstore.disk.manifest import distrusted
from rlstore.disk.streams import Source
from rlstore.errors import StateError
from rlstore.ragged.layout import NEVER_UNPICKLED
from rlstore.samplers.base import BaseSampler

# The attributes that every buffer has, and that a copy makes anew.
_OWN = {"_guard", "_core", "_finisher", "_options", "_prefetcher", "_pacer", "_direct", "_paced"}


def opened(cls: type[ReplayBuffer], source: Source, changes: saving.Changes) -> ReplayBuffer:
    """A new buffer like the one saved in `source`, but for `changes`."""
    buffer, arguments = cls.__new__(cls), saving.arguments_for(source, changes)
    own_sampler = changes.sampler is not None
    # Unless the caller gave an argument that could be refused, a refusal shows a damaged source.
    gave_any = own_sampler or changes.max_size or changes.hindsight
    try:
        with nullcontext() if gave_any else distrusted():
            ReplayBuffer.__init__(buffer, **arguments)
        buffer._guard.run(saving.fill, buffer._core, source, own_sampler, writes=True)
    except BaseException:
        arguments["storage"].release()
        raise
    return buffer


def pickled(buffer: ReplayBuffer) -> tuple[object, ...]:
    """The arguments of `unpickled` that give a copy of `buffer`."""
    if buffer._options.shared:
        raise StateError(
            "A shared buffer goes to another process only through multiprocessing: as the "
            "argument of a Process, say. A pickle would no longer be shared. To keep a copy, "
            "use save() or state_dict()."
        )
    state = buffer.state_dict()
    for name, tensor in state["arrays"].items():
        if tensor.dtype in NEVER_UNPICKLED:
            state["arrays"][name] = tensor.numpy()
    return type(buffer), state, *_code(buffer)


def unpickled(cls: type[ReplayBuffer], state: object, *code: object) -> ReplayBuffer:
    return opened(cls, saving.state_source(state), _with_code(*code))


def extra_attributes(buffer: ReplayBuffer) -> dict[str, object]:
    """The attributes that a subclass has added."""
    return {name: value for name, value in vars(buffer).items() if name not in _OWN | UNTRACED}


def _code(buffer: ReplayBuffer) -> list[object]:
    """The arguments of `_with_code`: those of the buffer that a state dict doesn't hold."""
    sampler = None if isinstance(buffer.sampler, BaseSampler) else buffer.sampler
    code: list[object] = [buffer._finisher.transform, sampler, buffer._options.hindsight]
    return code[:1] if sampler is None and code[2] is None else code


def _with_code(
    transform: object, sampler: object = None, hindsight: object = None
) -> saving.Changes:
    return saving.Changes(transform, sampler=sampler, hindsight=hindsight)


def for_process(buffer: ReplayBuffer) -> tuple[Callable[..., object], tuple[object, ...], object]:
    """`__reduce__`, when it is `multiprocessing` that pickles the buffer."""
    cls, guard, transform = type(buffer), buffer._guard, buffer._finisher.transform
    if buffer._options.shared:
        return _received, (cls, assembly.handle(guard), transform), extra_attributes(buffer)
    parts = cls, buffer._export(saving.as_source), guard.run(guard.next_birth), *_code(buffer)
    return _received_copy, parts, extra_attributes(buffer)


def _received_copy(
    cls: type[ReplayBuffer], source: Source, birth: Birth, *code: object
) -> ReplayBuffer:
    buffer = opened(cls, source, _with_code(*code))
    buffer._guard.arrive(birth)
    return buffer


def _received(
    cls: type[ReplayBuffer], handle: assembly.Parts, transform: Transform | None
) -> ReplayBuffer:
    buffer, guard = cls.__new__(cls), assembly.rejoin(*handle)
    buffer._start(guard, Finisher(guard.core.options, None, transform))
    return buffer
