"""A state machine holds late keys and groups against plain lists."""

import pickle
import tempfile
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, buffer, flat, item, items_of

ITEMS = [item(n) for n in range(30)]
LATE = ["dense", "nodes", "inner"]
EARLY = ["id", "map", "group"]
BATCH = 2
numbers = st.integers(0, len(ITEMS) - 1)
late_keys = st.sampled_from([[], LATE, LATE, ["nodes"], ["dense", "inner"]])


@dataclass(eq=False)
class Held:
    values: dict
    slot: int = -1
    generation: int = -1
    uses: int = 0


class Machine(RuleBasedStateMachine):
    """`groups` is oldest first. A sampler of single items has groups of one."""

    kind = None

    @initialize(
        draws=st.sampled_from(["oldest", "oldest", "any", "any", "random", "prioritized", "fifo"]),
        members=st.integers(1, 3),
        spare=st.integers(0, 7),
        uses=st.sampled_from([None, 1, 2]),
        eviction=st.sampled_from(["oldest", "oldest", "wait"]),
        prefetch=st.sampled_from([None, None, 2]),
        name=st.sampled_from([torch.tensor, str]),
    )
    def start(self, draws, members, spare, uses, eviction, prefetch, name):
        self.draws, self.eviction, self.prefetch, self.name = draws, eviction, prefetch, name
        self.grouped, self.in_order = draws in ("oldest", "any"), draws in ("oldest", "fifo")
        self.members = members if self.grouped else 1
        self.size, self.uses = BATCH * self.members + spare, uses or self.in_order or None
        self.folder = tempfile.TemporaryDirectory()
        self.rb, self.groups, self.items, self.given = self.new_buffer(), [], [], []

    def teardown(self):
        if hasattr(self, "rb"):
            self.rb.close()
            self.folder.cleanup()

    def new_buffer(self):
        sampler = rlstore.FifoSampler() if self.draws == "fifo" else self.draws
        if self.grouped:
            sampler = rlstore.GroupSampler(size=self.members, oldest_first=self.in_order)
        options = {"eviction": self.eviction, "max_uses": self.uses and int(self.uses)}
        options |= {"ragged": {key: RAGGED[key] for key in ("nodes", "map")}, "late": LATE}
        options |= {"batch_size": BATCH, "prefetch": self.prefetch, "shared": self.kind == "shared"}
        if self.kind == "live":
            options |= {"scratch_dir": self.folder.name, "resume": True}
        kind = {"live": "memmap", "shared": "tensor"}.get(self.kind, self.kind)
        return buffer(kind, sampler, self.size, **options)

    def leave(self, held):
        for group in [group for group in self.groups if held in group]:
            self.groups.remove(group)
            self.items = [each for each in self.items if each not in group]

    def join(self, held):
        name = held.values["group"]
        open_ = [g for g in self.groups if len(g) < self.members and g[0].values["group"] == name]
        if not open_:
            self.groups.append([])
        (open_ or self.groups)[-1].append(held)
        self.items.append(held)

    def undraw(self):
        self.rb._prefetcher.paused(bool)  # a batch that was drawn ahead may predate a change

    @rule(
        some=st.lists(st.tuples(numbers, st.integers(0, 2)), min_size=1, max_size=7), has=late_keys
    )
    def write(self, some, has):
        items = [ITEMS[n] | {"group": self.name(group)} for n, group in some]
        new = [Held({key: one[key] for key in EARLY + has}) for one in items]
        data = [held.values for held in new]
        write, data = (self.rb.add, data[0]) if len(new) == 1 else (self.rb.extend, data)
        if self.eviction == "wait" and len(self.items) + len(new) > self.size:
            with pytest.raises((TimeoutError, errors.CapacityError, errors.StateError)):
                write(data, timeout=0)
            return
        while self.items and len(self.items) + len(new) > self.size:
            self.leave(self.items[0])
        written = [
            torch.as_tensor(x).view(-1).tolist() for x in write(data, return_generation=True)
        ]
        for held, slot, generation in zip(new, *written, strict=True):
            held.slot, held.generation = slot, generation
            self.join(held)
        for held in new[: max(len(new) - self.size, 0)]:
            self.leave(held)
        assert [held.slot >= 0 for held in new] == [held in self.items for held in new]
        self.given += new
        self.undraw()

    def some(self, data):
        some = data.draw(st.lists(st.sampled_from(self.given[-12:]), min_size=1, max_size=5))
        return some, [held.slot for held in some], [held.generation for held in some]

    @precondition(lambda self: self.given)
    @rule(data=st.data(), keys=late_keys.filter(bool), first=st.integers(0, 20))
    def update(self, data, keys, first):
        some, slots, generations = self.some(data)
        new = [{key: ITEMS[first + i][key] for key in keys} for i in range(len(some))]
        there = [held in self.items for held in some]
        assert self.rb.update(slots, new, generations).tolist() == there
        for held, values in zip(some, new, strict=True):
            held.values = held.values | values
        self.undraw()

    @rule(key=st.sampled_from(LATE))
    def score_all(self, key):
        lacking = [held for held in self.items if key not in held.values]
        self.rb.update(self.rb.slots(lacks=[key]), [{key: ITEMS[7][key]}] * len(lacking))
        for held in lacking:
            held.values = held.values | {key: ITEMS[7][key]}
        self.undraw()

    @precondition(lambda self: self.given)
    @rule(data=st.data())
    def remove(self, data):
        some, slots, generations = self.some(data)
        there = [held in self.items for held in some[:2]]
        assert self.rb.remove(slots[:2], generations[:2]).tolist() == there
        for held in some[:2]:
            self.leave(held)

    @rule(keys=st.sampled_from([None, None, None, ["id"], ["nodes", "id"], ["inner", "dense"]]))
    def sample(self, keys):
        read = keys or EARLY + LATE
        ready = [
            group
            for group in self.groups
            if len(group) == self.members and all(set(read) <= set(h.values) for h in group)
        ]
        possible = len(ready) >= (BATCH if self.uses or self.grouped else 1)
        assert keys or self.rb.can_sample() == possible
        if not possible:
            with pytest.raises(TimeoutError):
                self.rb.sample(keys=keys, timeout=0)
            return
        batch = self.rb.sample(keys=keys)
        by_slots = {tuple(held.slot for held in group): group for group in ready}
        drawn = [by_slots[tuple(slots)] for slots in batch["index"].view(BATCH, -1).tolist()]
        assert batch.ndim == 1 + self.grouped
        assert drawn == ready[:BATCH] or not self.in_order
        assert drawn[0] is not drawn[1] or not (self.uses or self.grouped)
        members = [held for group in drawn for held in group]
        assert items_of(batch) == [flat({key: h.values[key] for key in read}) for h in members]
        for held in members if self.uses and keys is None else ():
            held.uses += 1
            if held.uses == self.uses:
                self.leave(held)

    @rule(really=st.integers(0, 4))
    def empty(self, really):
        if not really:
            self.rb.empty()
            self.groups, self.items = [], []

    @rule()
    def reload(self):
        if self.kind == "live":
            self.rb.close()
            self.rb, self.given = self.new_buffer(), list(self.items)
            generations = self.rb.get([])["index_generation"].tolist() if self.items else []
            for held, generation in zip(self.items, generations, strict=True):
                held.generation = generation
        elif self.kind == "shared":
            self.rb.load_state_dict(self.rb.state_dict())
        else:
            other = self.new_buffer()
            other.load_state_dict(pickle.loads(pickle.dumps(self.rb.state_dict())))
            self.rb.close()
            self.rb = other

    @invariant()
    def holds_the_lists(self):
        assert self.rb.slots().tolist() == [held.slot for held in self.items]
        for key in ["id", *LATE] if self.items else ():
            having = [held for held in self.items if key in held.values]
            slots = self.rb.slots(has=[key] if key in LATE else [])
            assert slots.tolist() == [held.slot for held in having]
            assert items_of(self.rb.get([key], slots)) == [
                flat({key: h.values[key]}) for h in having
            ]
            if len(having) < len(self.items):
                with pytest.raises(errors.EntryError, match=f'has no "{key}" yet'):
                    self.rb.get([key])


def run(kind, examples):
    machine = type("Case", (Machine,), {"kind": kind})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


KINDS = ["list", "tensor", "device", "live", "shared"]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("cuda", marks=pytest.mark.cuda)])
def test_against_lists(kind):
    run(kind, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "interpreted"])
def test_at_length(kind):
    run(kind, 4 if kind == "interpreted" else 60)
