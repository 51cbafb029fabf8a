"""A state machine holds single keys, and items that leave out of turn, against a plain dict."""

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
KEYS = list(ITEMS[0])
BATCH = 2
new_items = st.tuples(st.integers(0, len(ITEMS) - 1), st.integers(0, 3))


class Newest(rlstore.Sampler):
    def draw(self, items, n, rng):
        return None if len(items) < n else range(len(items) - n, len(items))


@dataclass
class Held:
    values: dict
    generation: int
    uses: int = 0


class Machine(RuleBasedStateMachine):
    kind = eviction = None

    @initialize(
        size=st.integers(BATCH, 9),
        uses=st.sampled_from([None, 1, 2]),
        draws=st.sampled_from(["random", "passes", "prioritized", "fifo", "own"]),
        prefetch=st.sampled_from([None, None, 2]),
    )
    def start(self, size, uses, draws, prefetch):
        self.size, self.draws, self.prefetch = size, draws, prefetch
        self.uses = uses or (1 if draws == "fifo" else None)
        self.folder = tempfile.TemporaryDirectory()
        self.rb = self.new_buffer()
        self.held, self.given = {}, set()  # by slot, oldest first; every slot and generation so far

    def teardown(self):
        if hasattr(self, "rb"):
            self.rb.close()
            self.folder.cleanup()

    def new_buffer(self):
        own = {"fifo": rlstore.FifoSampler(), "own": Newest()}
        options = {"eviction": self.eviction, "max_uses": self.uses, "priority_key": "score"}
        options |= {"ragged": RAGGED, "batch_size": BATCH, "shared": self.kind == "shared"}
        if self.kind == "live":
            options |= {"scratch_dir": self.folder.name, "resume": True}
        kind = {"live": "memmap", "shared": "tensor"}.get(self.kind, self.kind)
        draws = own.get(self.draws, self.draws)
        return buffer(kind, draws, self.size, prefetch=self.prefetch, **options)

    def survivors(self, new):
        """What the rule keeps, oldest first. It is None for a reservoir, which may keep any."""
        both = [held.values for held in self.held.values()] + new
        if self.eviction == "lowest":
            ranked = sorted(range(len(both)), key=lambda i: both[i]["score"])
            return [both[i] for i in sorted(ranked[-self.size :])]
        return None if self.eviction == "reservoir" else both[-self.size :]

    @rule(some=st.lists(new_items, min_size=1, max_size=11), singly=st.booleans())
    def write(self, some, singly):
        new = [{**ITEMS[n], "score": torch.tensor(score / 2)} for n, score in some]
        new = new[:1] if singly else new
        write, data = (self.rb.add, new[0]) if singly else (self.rb.extend, new)
        if self.eviction == "wait" and len(self.held) + len(new) > self.size:
            with pytest.raises((TimeoutError, errors.CapacityError, errors.StateError)):
                write(data, timeout=0)
            return
        expected, size = self.survivors(new), min(len(self.held) + len(new), self.size)
        written = [
            torch.as_tensor(x).view(-1).tolist() for x in write(data, return_generation=True)
        ]
        for values, slot, generation in zip(new, *written, strict=True):
            assert (slot == -1) == (generation == -1) and (slot, generation) not in self.given
            if slot >= 0:
                self.held.pop(slot, None)
                self.held[slot] = Held(values, generation)
                self.given.add((slot, generation))
        assert len(self.held) == size
        if expected is not None:
            assert [id(held.values) for held in self.held.values()] == list(map(id, expected))

    def addresses(self, data):
        """Slots and generations, of which some are stale, and a mask of those that aren't."""
        known = st.sampled_from([(-1, -1), *sorted(self.given)])
        pairs = data.draw(st.lists(known, min_size=1, max_size=4))
        there = [s in self.held and self.held[s].generation == g for s, g in pairs]
        return *map(list, zip(*pairs, strict=True)), there

    def call(self, method, data, *more):
        """Call `update` or `remove`, with generations or without. Return where it acted."""
        slots, generations, there = self.addresses(data)
        more = [each(len(slots)) for each in more]
        if data.draw(st.booleans()):
            generations, there = None, [slot in self.held for slot in slots]
            if set(slots) - {-1, *self.held}:
                with pytest.raises(errors.RangeError, match="holds no item"):
                    method(slots, *more)
                return []
        assert method(slots, *more, generations).tolist() == there
        return [(i, slot) for i, slot in enumerate(slots) if there[i]]

    @rule(data=st.data())
    def remove(self, data):
        for _, slot in self.call(self.rb.remove, data):
            self.held.pop(slot, None)

    @precondition(lambda self: self.given)
    @rule(data=st.data(), keys=st.sets(st.sampled_from([*KEYS, "score"]), min_size=1, max_size=3))
    def update(self, data, keys):
        drawn = data.draw(st.lists(new_items, min_size=4, max_size=4))
        whole = [{**ITEMS[n], "score": torch.tensor(score / 2)} for n, score in drawn]
        new = [{key: one[key] for key in keys} for one in whole]
        for i, slot in self.call(self.rb.update, data, lambda count: new[:count]):
            self.held[slot].values = {**self.held[slot].values, **new[i]}
        self.rb._prefetcher.paused(bool)  # a batch that was drawn ahead may have the old values

    def expected(self, slots, keys):
        return [flat({key: self.held[slot].values[key] for key in keys}) for slot in slots]

    @precondition(lambda self: self.held)
    @rule(keys=st.lists(st.sampled_from(KEYS), max_size=3))
    def get(self, keys):
        found = self.rb.get(keys)
        assert items_of(found) == self.expected(self.held, keys)
        assert found["index_generation"].tolist() == [h.generation for h in self.held.values()]

    @rule(keys=st.sampled_from([None, None, ["nodes", "id"]]))
    def sample(self, keys):
        whole = self.draws == "own" or (self.uses and self.draws != "passes")
        possible = len(self.held) >= (BATCH if whole else 1)
        assert self.rb.can_sample() == possible
        if self.prefetch and not self.uses:  # such a batch may predate writes
            self.rb._prefetcher.paused(bool)
        if not possible:
            with pytest.raises(TimeoutError):
                self.rb.sample(keys=keys, timeout=0)
            return
        batch, info = self.rb.sample(return_info=True, keys=keys)
        slots = batch["index"].tolist()
        assert items_of(batch) == self.expected(slots, keys or [*KEYS, "score"])
        assert info["index_generation"].tolist() == [self.held[slot].generation for slot in slots]
        if self.draws == "fifo":
            assert slots == list(self.held)[:BATCH]
        if self.draws == "own" and not self.prefetch:
            assert slots == list(self.held)[-BATCH:]
        if self.uses:
            assert len(set(slots)) == len(slots)
            for slot in slots if keys is None else ():
                self.held[slot].uses += 1
                if self.held[slot].uses == self.uses:
                    del self.held[slot]

    @rule(really=st.integers(0, 3))
    def empty(self, really):
        if not really:
            self.rb.empty()
            self.held = {}

    @rule()
    def reload(self):
        if self.kind == "live":
            self.rb.close()
            self.rb = self.new_buffer()
            generations = self.rb.get([])["index_generation"].tolist() if self.held else []
            for held, generation in zip(self.held.values(), generations, strict=True):
                held.generation = generation
            self.given = {(slot, held.generation) for slot, held in self.held.items()}
        elif self.kind == "shared":
            self.rb.load_state_dict(self.rb.state_dict())
        else:
            other = self.new_buffer()
            other.load_state_dict(pickle.loads(pickle.dumps(self.rb.state_dict())))
            if other.can_sample():
                first, second = (rb.sample(keys=[])["index"] for rb in (self.rb, other))
                assert torch.equal(first, second)
            self.rb.close()
            self.rb = other

    @invariant()
    def holds_the_dict(self):
        assert self.rb.slots().tolist() == list(self.held) and len(self.rb) == len(self.held)
        if self.held:
            assert items_of(self.rb[:]) == self.expected(sorted(self.held), [*KEYS, "score"])


def run(kind, eviction, examples):
    machine = type("Case", (Machine,), {"kind": kind, "eviction": eviction})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


RULES = ["oldest", "lowest", "reservoir", "wait"]
KINDS = ["list", "tensor", "device", "live", "shared"]
CUDA = pytest.param("cuda", "lowest", marks=pytest.mark.cuda)


@pytest.mark.parametrize(
    ("kind", "eviction"),
    [*((kind, RULES[(i + j) % 4]) for i, kind in enumerate(KINDS) for j in (0, 1)), CUDA],
)
def test_against_a_dict(kind, eviction):
    run(kind, eviction, 10)


@pytest.mark.slow
@pytest.mark.parametrize("eviction", RULES)
@pytest.mark.parametrize("kind", [*KINDS, "interpreted"])
def test_at_length(kind, eviction):
    run(kind, eviction, 15 if kind == "interpreted" else 100)
