"""A card for machines that have none: Triton's interpreter, with what it would hide made visible.

with card() as seen:
    assert cost(lambda: rb.sample(8)) == (1, 0)     # launches and waits
for target in TARGETS:
    compile_all(seen, target)
"""

import os
import random
import weakref
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlstore.kernels import fused

TARGETS = [80, 90]
aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount}
WAITING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
FREE |= {aten.dim}  # torch 2.11 dispatches it for a NestedTensor
launched = []  # the name of every kernel that has run


@contextmanager
def kernels(mode):
    """Run the block as a process would that has `RLSTORE_KERNELS=mode`."""
    try:
        with mock.patch.dict(os.environ, RLSTORE_KERNELS=mode):
            fused.mode.cache_clear()
            yield
    finally:
        fused.mode.cache_clear()


@contextmanager
def card(watch=True):
    """Interpret the kernels, with their programs in shuffled order.

    With `watch`, a race or an access outside a live tensor fails. The result maps each variant
    that was launched to what compiles it.
    """
    pytest.importorskip("triton")
    from rlstore.kernels.fused import interpreter
    from rlstore.kernels.fused.launch import variant

    seen, order, run, programs = {}, random.Random(0), interpreter.run, interpreter.programs
    watcher = Watcher(interpreter.engine.interpreter_builder)

    def recorded(kernel, grid, arguments, warps):
        launched.append(kernel.__name__)
        seen.setdefault(variant(kernel, arguments, warps), (kernel, arguments, warps))
        with watcher.launch(kernel.__name__, watch):
            run(kernel, grid, arguments, warps)

    def shuffled(grid):
        return order.sample(found := list(programs(grid)), len(found))

    with (
        kernels("interpret"),
        mock.patch.multiple(interpreter, run=recorded, programs=shuffled),
        mock.patch.object(torch.Tensor, "data_ptr", _noted_data_ptr),
    ):
        yield seen


def compile_all(seen, capability):
    """Compile the variants that `card` saw, and return each one's name and PTX."""
    from triton.backends.compiler import GPUTarget

    from rlstore.kernels.fused.launch import build

    built = [build(*recipe, GPUTarget("cuda", capability, 32)) for recipe in seen.values()]
    assert built and all(kernel.asm["cubin"] for kernel in built)
    return [(kernel.name, kernel.asm["ptx"]) for kernel in built]


_storages = weakref.WeakValueDictionary()  # those whose addresses a kernel may have been given
_data_ptr = torch.Tensor.data_ptr


def _noted_data_ptr(tensor):
    storage = tensor.untyped_storage()
    _storages[id(storage)] = storage
    return _data_ptr(tensor)


class Watcher:
    """Holds the loads and stores of each launch against what a card would make of them.

    Programs run at once, so none may touch a word that another writes, unless both write the same
    value. So do the threads of a program, which must have a barrier between two such accesses.
    """

    def __init__(self, builder):
        self.builder = builder

    @contextmanager
    def launch(self, name, watch):
        if not watch:
            yield
            return
        self.name, self.accesses, self.barriers, self.live = name, [], 0, None
        load, store = self.builder.create_masked_load, self.builder.create_masked_store

        def loaded(pointers, mask, *rest):
            self.note(pointers, mask, None)
            return load(pointers, mask, *rest)

        def stored(pointers, value, mask, *rest):
            self.note(pointers, mask, value)
            return store(pointers, value, mask, *rest)

        def barrier():
            self.barriers += 1

        hooks = {"create_masked_load": loaded, "create_masked_store": stored}
        with mock.patch.multiple(self.builder, create_barrier=barrier, **hooks):
            yield
        self.look_for_races()

    def note(self, pointers, mask, value):
        used = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[used].astype(np.int64)
        if not len(addresses):
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        assert not (addresses % size).any(), f"{self.name} has a misaligned access"
        if self.live is None:
            spans = sorted((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in _storages.values())
            starts, stops = np.array([(0, 0), *spans]).T
            self.live = starts, np.maximum.accumulate(stops)
        inside = addresses + size <= self.live[1][self.live[0].searchsorted(addresses, "right") - 1]
        assert inside.all(), f"{self.name} reaches outside its tensors"
        if value is not None:
            value = np.broadcast_to(value.data, used.shape)[used].view(f"i{size}")
        program = hash(self.builder.grid_idx)
        self.accesses.append((addresses, value, program, self.barriers))

    def look_for_races(self):
        if not self.accesses:
            return
        sizes = [len(access[0]) for access in self.accesses]
        address = np.concatenate([access[0] for access in self.accesses])
        value = np.concatenate([0 * a if v is None else v for a, v, *_ in self.accesses])
        facts = [(v is not None, program, phase) for _, v, program, phase in self.accesses]
        writes, program, phase = np.repeat(np.array(facts), sizes, 0).T
        contested = np.isin(address, address[writes == 1])
        table = np.stack([address, phase, program, writes, value])[:, contested]
        address, phase, program, writes, value = table[:, np.lexsort(table[1::-1])]
        unordered = (program[1:] != program[:-1]) | (phase[1:] == phase[:-1])
        clash = (writes[1:] != writes[:-1]) | (value[1:] != value[:-1])
        racing = (address[1:] == address[:-1]) & unordered & clash
        # Neighbours suffice within a program. Between programs, any read of a written word races.
        word = np.cumsum(np.diff(address, prepend=-1) != 0)
        shared = np.isin(word, word[1:][(word[1:] == word[:-1]) & (program[1:] != program[:-1])])
        assert not (racing.any() or (shared & (writes == 0)).any()), f"{self.name} has a race"


class Cost(NamedTuple):
    launches: int
    waits: int


class Operations(TorchDispatchMode):
    """Notes the torch operations that do work, and counts those that need a value from a device."""

    def __init__(self):
        super().__init__()
        self.names, self.waits = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        packet, kwargs = func.overloadpacket, kwargs or {}
        indexes = packet in (aten.index, aten.index_put_, aten.index_put)
        by_mask = indexes and any(i is not None and i.dtype is torch.bool for i in args[1])
        unsized = packet is aten.repeat_interleave and kwargs.get("output_size") is None
        self.waits += packet in WAITING or by_mask or unsized
        if not (func.is_view or packet in FREE or func.namespace != "aten"):
            self.names.append(packet.__name__)
        return func(*args, **kwargs)


class Downloads(TorchFunctionMode):
    """Counts the copies to the host, which the dispatcher doesn't see on CPU tensors."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("numpy", "tolist", "cpu", "__array__")
        return func(*args, **(kwargs or {}))


def traced(call):
    """What `call` launches, by name, and how often it waits, if every tensor is on a card."""
    before = len(launched)
    with Downloads() as downloads, Operations() as operations:
        call()
    names = launched[before:] + operations.names + ["download"] * downloads.count
    return names, downloads.count + operations.waits


def cost(call):
    """A launch is a kernel, a copy, or a torch operation that isn't a view or an allocation."""
    names, waits = traced(call)
    return Cost(len(names), waits)
