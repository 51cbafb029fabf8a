"""Joins a storage and a sampler: for a new buffer, or in a process that is handed a shared one."""

from typing import Any

from rlstore.buffer.children import Birth
from rlstore.buffer.core import Core
from rlstore.buffer.guard import Guard
from rlstore.buffer.options import Options
from rlstore.columns.memory import Memory
from rlstore.columns.ring import LOADS
from rlstore.errors import ArgumentError
from rlstore.samplers.base import Sampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.storage.base import Storage
from rlstore.system.files import Handle


def check_parts(storage: object, sampler: object, options: Options) -> Sampler:
    """Refuse parts that can't make a buffer, and return the sampler to use."""
    if not isinstance(storage, Storage):
        raise ArgumentError(
            "storage must be rlstore's ListStorage, LazyTensorStorage or LazyMemmapStorage, such "
            f"as LazyTensorStorage(100_000), but is {_named(storage)}."
        )
    sampler = RandomSampler() if sampler is None else sampler
    if not isinstance(sampler, Sampler):
        raise ArgumentError(
            f"sampler must be one of rlstore's, such as RandomSampler(), but is {_named(sampler)}."
        )
    if sampler.bound:
        raise ArgumentError(
            "This sampler belongs to another buffer. Give each buffer a sampler of its own."
        )
    storage.check_free(options.shared)
    sampler.check(storage.max_size, options.batch_size)
    return sampler


def _named(value: object) -> str:
    kind = value if isinstance(value, type) else type(value)
    return f"{'the class' if kind is value else 'a'} {kind.__module__}.{kind.__qualname__}"


def join(storage: Storage, sampler: Sampler, options: Options, seed: int) -> Guard:
    core = Core(storage, sampler, options, seed, Memory().shared() if options.shared else Memory())
    if storage.contents is not None:
        core.check_stored(storage.contents)

    def guarded() -> Guard:
        core.bind()
        core.settled[0] = storage.ring.state[LOADS]
        if options.shared:
            from rlstore.buffer.sharing import SharedGuard

        return SharedGuard(core) if options.shared else Guard(core)

    guard = core.memory.change(guarded)
    storage.attach(core, core.linked, options.shared)
    return guard


def handle(guard: Any) -> tuple[Any, ...]:
    """What `rejoin` needs. It holds descriptors of the shared memory, and no items."""
    core, (lock, birth) = guard.core, guard.send()
    sampler = (type(core.sampler), core.sampler.arguments())
    return core.storage, sampler, core.options, birth, core.memory, lock


def rejoin(
    storage: Storage, sampler: Any, options: Options, birth: Birth, memory: Memory, lock: Handle
) -> Guard:
    from rlstore.buffer.sharing import SharedGuard

    memory.refresh()
    core = Core(storage, sampler[0](**sampler[1]), options, birth.seed, memory)
    core.bind()
    guard = SharedGuard(core, lock)
    guard.arrive(birth)
    return guard
