"""Joins a storage and a sampler: for a new buffer, or in a process that is handed a shared one."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rlstore.buffer.children import Birth
from rlstore.buffer.core import Core
from rlstore.buffer.guard import Guard
from rlstore.buffer.intake import Intake
from rlstore.buffer.options import Options
from rlstore.errors import ArgumentError
from rlstore.memory.base import Memory
from rlstore.samplers.base import BaseSampler
from rlstore.samplers.uniform import RandomSampler
from rlstore.slots.base import LOADS
from rlstore.storage.base import Storage

if TYPE_CHECKING:
    from rlstore.system.files import Handle

Parts = tuple[Storage, Callable[[], BaseSampler], Options, Birth, Memory, "Handle"]
"""The arguments of `rejoin`."""


def check_parts(storage: object, sampler: object, options: Options) -> Intake:
    """Refuse parts that can't make a buffer, and return its intake, which has the sampler."""
    if not isinstance(storage, Storage):
        raise ArgumentError(
            "storage must be rlstore's ListStorage, LazyTensorStorage or LazyMemmapStorage, such "
            f"as LazyTensorStorage(100_000), but is {_named(storage)}."
        )
    if not isinstance(sampler, BaseSampler):
        sampler = RandomSampler() if sampler is None else _users_own(sampler)
    if sampler.bound:
        raise ArgumentError(
            "This sampler belongs to another buffer. Give each buffer a sampler of its own."
        )
    storage.check_free(options.shared)
    intake = Intake(options, sampler)
    intake.check_leaving(storage.linking)
    intake.check_late(storage.late, storage.linking)
    sampler.check(storage.max_size, options.batch_size, bool(options.max_uses))
    return intake


def _users_own(sampler: object) -> BaseSampler:
    from rlstore.samplers.custom import Custom, Sampler

    if not isinstance(sampler, Sampler):
        raise ArgumentError(
            "sampler must be one of rlstore's, such as RandomSampler(), or an instance of a "
            f"subclass of rlstore.Sampler, but is {_named(sampler)}."
        )
    return Custom(sampler)


def _named(value: object) -> str:
    kind = value if isinstance(value, type) else type(value)
    return f"{'the class' if kind is value else 'a'} {kind.__module__}.{kind.__qualname__}"


def join(storage: Storage, intake: Intake, seed: int) -> Guard:
    """Join a storage to the sampler of `intake`, and return the new buffer's lock."""
    options = intake.options
    if options.shared:
        from rlstore.buffer.sharing import SharedGuard
        from rlstore.memory.sharing import shared_memory

    core = Core(storage, intake, seed, shared_memory() if options.shared else Memory())
    if contents := storage.contents:
        core.intake.check_stored(contents.schema, bool(contents.linker))

    def guarded() -> Guard:
        core.bind()
        core.settled[0] = storage.slots.state[LOADS]
        return SharedGuard(core) if options.shared else Guard(core)

    guard = core.memory.change(guarded)
    storage.attach(core, core.intake.linked, options.shared)
    return guard


def handle(guard: Guard) -> Parts:
    """What another process needs to `rejoin` a shared buffer: descriptors, and no items."""
    from rlstore.buffer.sharing import SharedGuard

    assert isinstance(guard, SharedGuard)
    core, (lock, birth) = guard.core, guard.send()
    return core.storage, core.sampler.recipe(), core.options, birth, core.memory, lock


def rejoin(
    storage: Storage,
    sampler: Callable[[], BaseSampler],
    options: Options,
    birth: Birth,
    memory: Memory,
    lock: "Handle",
) -> Guard:
    """The lock of a shared buffer, in a process that has been sent its `handle`."""
    from rlstore.buffer.sharing import SharedGuard

    memory.refresh()
    core = Core(storage, Intake(options, sampler()), birth.seed, memory)
    core.bind()
    guard = SharedGuard(core, lock)
    guard.arrive(birth)
    return guard
