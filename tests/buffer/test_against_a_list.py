"""A state machine holds each storage and sampler against a plain Python list."""

import copy

import numpy as np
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
from tests.buffer.support import RAGGED, buffer, flat, item, items_of

ITEMS = [item(n) for n in range(40)]
EXPECTED = list(map(flat, ITEMS))
ids = st.integers(0, len(ITEMS) - 1)


class Machine(RuleBasedStateMachine):
    kind = draws = None

    @initialize(size=st.integers(1, 9))
    def start(self, size):
        self.size = size
        self.rb = self.new_buffer()
        self.forget()

    def new_buffer(self):
        prioritized = self.draws == "prioritized"
        draws = rlstore.PrioritizedSampler(alpha=1, beta=1, eps=0) if prioritized else self.draws
        kind, shared = self.kind.removeprefix("shared "), self.kind.startswith("shared")
        return buffer(kind, draws, self.size, ragged=RAGGED, batch_size=2, shared=shared)

    def forget(self):
        self.ids, self.priorities, self.peak, self.cursor = [], [], 1.0, 0

    def append(self, number):
        slot, self.cursor = self.cursor, (self.cursor + 1) % self.size
        self.ids[slot : slot + 1], self.priorities[slot : slot + 1] = [number], [self.peak]
        return slot

    def slots(self, data):
        return data.draw(st.lists(st.integers(0, len(self.ids) - 1), min_size=1, max_size=4))

    @rule(number=ids)
    def add(self, number):
        assert self.rb.add(ITEMS[number]) == self.append(number)

    @rule(numbers=st.lists(ids, max_size=12))
    def extend(self, numbers):
        kept = [self.append(number) for number in numbers[-self.size :]]
        slots = self.rb.extend([ITEMS[number] for number in numbers])
        assert slots.tolist() == [-1] * (len(numbers) - len(kept)) + kept

    @precondition(lambda self: self.ids)
    @rule(numbers=st.lists(ids, max_size=12), key=st.sampled_from(list(ITEMS[0])))
    def write_badly(self, numbers, key):
        bad = {**ITEMS[0], key: torch.ones(1, 1, 1, 1)}
        with pytest.raises(rlstore.Error):
            self.rb.extend([*(ITEMS[number] for number in numbers), bad])
        with pytest.raises(rlstore.Error):
            self.rb[0] = bad

    @precondition(lambda self: self.ids)
    @rule(data=st.data())
    def assign(self, data):
        slots = self.slots(data)
        numbers = [data.draw(ids) for _ in slots]
        self.rb[slots] = [ITEMS[number] for number in numbers]
        for slot, number in zip(slots, numbers, strict=True):
            self.ids[slot] = number

    @precondition(lambda self: self.ids and self.draws == "prioritized")
    @rule(data=st.data())
    def update(self, data):
        slots = self.slots(data)
        priorities = [data.draw(st.sampled_from([0.25, 1.0, 8.0])) for _ in slots]
        self.rb.update_priority(slots, priorities)
        for slot, priority in zip(slots, priorities, strict=True):
            self.priorities[slot], self.peak = priority, max(self.peak, priority)

    @precondition(lambda self: self.ids)
    @rule(count=st.integers(1, 5))
    def sample(self, count):
        batch = self.rb.sample(count)
        slots = batch["index"].tolist()
        assert items_of(batch) == [EXPECTED[self.ids[slot]] for slot in slots]
        if self.draws == "prioritized":
            weights = min(self.priorities) / np.array(self.priorities)[slots]
            assert batch["priority_weight"].tolist() == weights.tolist()

    @precondition(lambda self: self.ids and self.draws == "passes")
    @rule()
    def iterate(self):
        slots = [slot for batch in self.rb for slot in batch["index"].tolist()]
        assert sorted(slots) == list(range(len(self.ids)))

    @rule(really=st.integers(0, 2))
    def empty(self, really):
        if not really:
            self.rb.empty()
            self.forget()

    @rule()
    def reload(self):
        other = self.new_buffer()
        other.load_state_dict(copy.deepcopy(self.rb.state_dict()))
        if self.ids:
            assert torch.equal(self.rb.sample()["index"], other.sample()["index"])
        self.rb = other

    @invariant()
    def holds_the_list(self):
        assert len(self.rb) == len(self.ids)
        if self.ids:
            assert items_of(self.rb[:]) == [EXPECTED[number] for number in self.ids]


def run(kind, draws, examples):
    machine = type("Case", (Machine,), {"kind": kind, "draws": draws})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


def test_against_a_list(kind, draws):
    run(kind, draws, 12)


@pytest.mark.parametrize("kind", ["shared tensor", "shared memmap"])
def test_a_shared_buffer_against_a_list(kind):
    run(kind, "prioritized", 12)


@pytest.mark.parametrize("kind", ["interpreted"])
def test_the_kernels_against_a_list(kind):
    run(kind, "prioritized", 3)


@pytest.mark.slow
def test_at_length(kind, draws):
    run(kind, draws, 30 if kind == "interpreted" else 150)
