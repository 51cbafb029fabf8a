"""A state machine that holds every operation of a Workspace against nested Python lists."""

import copy
import json
import pickle
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlstore import Ragged, Workspace
from rlstore.errors import ShapeError, StateError
from rlstore.schema.keys import as_key
from rlstore.schema.tree import nest
from tests.workspace.helpers import contents, coo, elements, plain

KEYS = ["dense", "line", ("deep", "grid"), ("deep", "cube"), "sparse", "text"]
RANKS = {"dense": 1, "line": 1, ("deep", "grid"): 2, ("deep", "cube"): 3}
EMPTY = object()  # a row without values, whose shape the model doesn't care about


@dataclass
class Step:
    rows: list | None = None  # None if it was skipped
    dense: bool = False
    gap: bool = True


@dataclass
class Model:
    """`shape` is that of the elements, as long as the variable is dense."""

    filler: object = EMPTY
    shape: tuple | None = None
    steps: list = field(default_factory=list)

    def rows(self, t, batch):
        if self.steps[t].rows is not None:
            return self.steps[t].rows
        return [self.filler if self.shape is None else plain(torch.zeros(self.shape))] * batch

    def put(self, t, step):
        self.steps += [Step()] * (t + 1 - len(self.steps))
        self.steps[t] = step

    def take(self, picks, batch):
        steps = []
        for pairs in picks:
            sources = [self.steps[t] for t, _ in pairs]
            rows = [self.rows(t, batch)[b] for t, b in pairs]
            steps.append(merged(sources, rows))
        return Model(self.filler, self.shape, steps)


def merged(sources, rows):
    if sources and all(step.rows is None for step in sources):
        return Step()
    dense = all(step.dense for step in sources) and len({row[0] for row in rows}) == 1
    return Step(rows, dense, any(step.gap for step in sources))


def assert_rows(found, expected):
    assert len(found) == len(expected)
    for row, wanted in zip(found, expected, strict=True):
        assert (0 in row[0] or row[1] == []) if wanted is EMPTY else row == wanted


class AgainstLists(RuleBasedStateMachine):
    @initialize(batch=st.integers(1, 3))
    def start(self, batch):
        self.ws, self.models, self.batch = Workspace(), {}, batch
        self.reads, self.counter = [], 0

    def numbers(self, shape):
        size = torch.Size(shape).numel()
        self.counter += size
        return torch.arange(self.counter - size, self.counter, dtype=torch.float32).view(shape) + 1

    def value(self, data, key):
        """A step of `key` as a user would write it, and as the model holds it."""
        batch, size = self.batch, st.sampled_from([2, 2, 2, 3, 1, 0])
        if key == "text":
            texts = data.draw(st.lists(st.text(max_size=3), min_size=batch, max_size=batch))
            return texts, Step(list(texts), False, False)
        if key == "sparse":
            rows = []
            for _ in range(batch):
                at = data.draw(st.lists(st.integers(0, 3), max_size=3))
                width = data.draw(st.sampled_from([4, 4, 4, 10**10]))
                rows.append(coo(at, self.numbers([len(at)]).tolist(), (width,)))
            return rows, Step([plain(row) for row in rows], False, False)
        shapes = st.just((2,)) if key == "dense" else st.tuples(*[size] * RANKS[key])
        forms = ["tensor", "array"] + ([] if key == "dense" else ["list", "ragged", "jagged"])
        form = data.draw(st.sampled_from(forms))
        if form in ("tensor", "array"):
            value = self.numbers((batch, *data.draw(shapes)))
            step = Step(elements(value, 1), True, False)
            return value.numpy() if form == "array" else value, step
        fixed = data.draw(shapes)[1:]
        rows = [
            self.numbers((data.draw(size), *fixed) if form == "jagged" else data.draw(shapes))
            for _ in range(batch)
        ]
        step = Step([plain(row) for row in rows], False, False)
        if form == "jagged":
            return torch.nested.nested_tensor(rows, layout=torch.jagged), step
        return Ragged.from_list(rows) if form == "ragged" else rows, step

    def record(self, key, t, step):
        shape = step.rows[0][0] if step.dense else None
        model = self.models.setdefault(key, Model("" if key == "text" else EMPTY, shape))
        if model.shape != shape:
            model.shape = None
        model.put(t, step)

    def lengths(self):
        return {len(model.steps) for model in self.models.values()}

    def even(self):
        return len(self.lengths()) == 1

    def become(self, ws, picks):
        self.reads.append((self.ws, None, contents(self.ws)))
        self.models = {key: model.take(picks, self.batch) for key, model in self.models.items()}
        self.ws, self.batch = ws, len(picks[0])

    # Writes.

    @rule(data=st.data(), key=st.sampled_from(KEYS), t=st.integers(0, 4))
    def set(self, data, key, t):
        value, step = self.value(data, key)
        self.ws.set(key, t, value)
        self.record(key, t, step)

    @rule(data=st.data(), extra=st.sets(st.sampled_from(KEYS), min_size=1), jump=st.integers(0, 1))
    def set_step(self, data, extra, jump):
        t, tree = max(self.lengths(), default=0) + jump, {}
        for key in [key for key in KEYS if key in extra or key in self.models]:
            value, step = self.value(data, key)
            tree[as_key(key)] = value
            self.record(key, t, step)
        self.ws[t] = nest(tree)

    @rule(data=st.data(), key=st.sampled_from(KEYS), t=st.integers(0, 4))
    def refused_step(self, data, key, t):
        tree = nest({as_key(key): self.value(data, key)[0]})
        with pytest.raises(ShapeError, match='"wrong" has batch size'):
            self.ws[t] = {**tree, "wrong": torch.zeros(self.batch + 1)}

    @rule(key=st.sampled_from(list(RANKS)), length=st.integers(1, 4))
    def set_full(self, key, length):
        value = self.numbers((length, self.batch, *[2] * RANKS[key]))
        self.ws.set_full(key, value)
        self.models.pop(key, None)
        for t, step in enumerate(value):
            self.record(key, t, Step(elements(step, 1), True, False))
        value.zero_()

    @precondition(lambda self: self.models)
    @rule(data=st.data(), to=st.integers(0, 4))
    def copy_time(self, data, to):
        keys = data.draw(st.lists(st.sampled_from(list(self.models)), min_size=1, unique=True))
        length = min(len(self.models[key].steps) for key in keys)
        start = data.draw(st.integers(0, length - 1))
        count = data.draw(st.integers(1, length - start))
        self.ws.copy_time(start, to, count, keys)
        for key in keys:
            for t, step in enumerate(self.models[key].steps[start : start + count], to):
                self.models[key].put(t, step)

    @precondition(even)
    @rule(data=st.data())
    def copy_n_last_steps(self, data):
        n = data.draw(st.integers(1, *self.lengths()))
        self.ws.copy_n_last_steps(n)
        for model in self.models.values():
            model.steps[:n] = model.steps[-n:]

    @precondition(lambda self: len(self.models) > 2)
    @rule(data=st.data())
    def remove_variable(self, data):
        key = data.draw(st.sampled_from(list(self.models)))
        self.ws.remove_variable(key)
        del self.models[key]

    # Reads, which are kept to see that they never change.

    @precondition(lambda self: self.models)
    @rule(data=st.data())
    def get(self, data):
        key = data.draw(st.sampled_from(list(self.models)))
        model = self.models[key]
        t = data.draw(st.integers(0, len(model.steps) - 1))
        value = self.ws[t][key] if data.draw(st.booleans()) else self.ws.get(key, t)
        assert_rows(elements(value, 1), model.rows(t, self.batch))
        if key in RANKS:
            assert (type(value) is torch.Tensor) == (
                model.shape is not None or model.steps[t].dense
            )
        self.reads.append((value, 1, copy.deepcopy(elements(value, 1))))

    @precondition(lambda self: self.models)
    @rule(data=st.data())
    def get_time_truncated(self, data):
        key = data.draw(st.sampled_from(list(self.models)))
        model = self.models[key]
        start = data.draw(st.integers(0, len(model.steps) - 1))
        stop = data.draw(st.integers(start + 1, len(model.steps) + 1))
        value = self.ws.get_time_truncated(key, start, stop)
        times = range(len(model.steps))[start:stop]
        assert_rows(elements(value, 2), [row for t in times for row in model.rows(t, self.batch)])
        self.reads.append((value, 2, copy.deepcopy(elements(value, 2))))

    # New workspaces, with which the run goes on.

    @precondition(even)
    @rule(data=st.data())
    def subtime(self, data):
        start = data.draw(st.integers(0, max(self.lengths()) - 1))
        stop = data.draw(st.integers(start + 1, *self.lengths()))
        picks = [[(t, b) for b in range(self.batch)] for t in range(start, stop)]
        self.become(self.ws.subtime(start, stop), picks)

    @precondition(even)
    @rule(data=st.data())
    def select_batch(self, data):
        indices = st.integers(-self.batch, self.batch - 1)
        columns = data.draw(st.lists(indices, min_size=1, max_size=3))
        picks = [[(t, b) for b in columns] for t in range(*self.lengths())]
        self.become(self.ws.select_batch(torch.tensor(columns)), picks)

    @precondition(even)
    @rule(data=st.data())
    def select_subtime(self, data):
        size = data.draw(st.integers(1, *self.lengths()))
        starts = [data.draw(st.integers(0, max(self.lengths()) - size)) for _ in range(self.batch)]
        picks = [[(t + i, b) for b, t in enumerate(starts)] for i in range(size)]
        self.become(self.ws.select_subtime(torch.tensor(starts), size), picks)

    @precondition(lambda self: self.even() and 1 < max(self.lengths()) <= 12 // self.batch)
    @rule(data=st.data())
    def get_transitions(self, data):
        (length,) = self.lengths()
        done = [[data.draw(st.booleans()) for _ in range(self.batch)] for _ in range(length)]
        done[0][0] = False
        self.ws.set_full("env/done", torch.tensor(done))
        ws = self.ws.get_transitions()
        ws.remove_variable("env/done")
        kept = [(t, b) for t in range(length - 1) for b in range(self.batch) if not done[t][b]]
        self.become(ws, [kept, [(t + 1, b) for t, b in kept]])

    @precondition(lambda self: self.even() and self.batch < 4)
    @rule(data=st.data(), width=st.integers(1, 2))
    def cat_batch(self, data, width):
        mine, batch, (length,) = (self.ws, self.models), self.batch, self.lengths()
        self.ws, self.models, self.batch = Workspace(), {}, width
        for key in reversed(mine[1]):
            for t in sorted({length - 1, data.draw(st.integers(0, length - 1))}):
                value, step = self.value(data, key)
                self.ws.set(key, t, value)
                self.record(key, t, step)
        for key, left in mine[1].items():
            right = self.models[key]
            if left.shape != right.shape:
                left.shape = right.shape = None
            left.steps = [
                merged([left.steps[t], right.steps[t]], left.rows(t, batch) + right.rows(t, width))
                for t in range(length)
            ]
        self.ws, self.models = Workspace.cat_batch([mine[0], self.ws]), mine[1]
        self.batch = batch + width

    @rule(way=st.sampled_from(["pickle", "state", "copy", "to", "zero_grad"]))
    def same_again(self, way):
        before = self.ws
        if way == "pickle":
            self.ws = pickle.loads(pickle.dumps(before))
        elif way == "state":
            meta, tensors = before._state()
            self.ws = Workspace._from_state(json.loads(json.dumps(meta)), tensors)
        elif way == "zero_grad":
            return before.zero_grad()
        else:
            self.ws = copy.copy(before) if way == "copy" else before.to("cpu")
        self.reads.append((before, None, contents(before)))

    @precondition(even)
    @rule()
    def through_tensordict(self):
        td = self.ws.to_tensordict()
        assert td.batch_size == (*self.lengths(), self.batch)
        assert contents(Workspace.from_tensordict(td)) == contents(self.ws)

    @invariant()
    def agrees(self):
        # Reading the workspace itself would make every overwrite copy, and leave the rest untested.
        ws = Workspace._over(clone_internals(self.ws._variables))
        assert set(ws.keys()) == set(self.models)
        for key, model in self.models.items():
            value, times = ws[key], range(len(model.steps))
            assert_rows(elements(value, 2), [r for t in times for r in model.rows(t, self.batch)])
            if key in RANKS:
                assert isinstance(value, Ragged) == (model.shape is None)
        gaps = any(step.gap for model in self.models.values() for step in model.steps)
        if gaps or len(self.lengths()) > 1:
            with pytest.raises(StateError):
                ws._require_complete("this")
        else:
            ws._require_complete("this")

    @invariant()
    def reads_are_unchanged(self):
        for value, ndim, expected in self.reads[-4:]:
            assert (elements(value, ndim) if ndim else contents(value)) == expected


def clone_internals(variables):
    """The same tapes under new bookkeeping."""
    clone = copy.copy(variables)
    clone.hold({key: copy.copy(variable) for key, variable in variables.by_key.items()})
    for variable in clone.by_key.values():
        for name, part in vars(variable).items():
            if hasattr(part, "read_one"):
                setattr(variable, name, copy.copy(part))
    return clone


TestAgainstLists = AgainstLists.TestCase
TestAgainstLists.settings = settings(max_examples=60, stateful_step_count=25)
