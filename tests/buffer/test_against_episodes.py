"""A state machine holds links, windows, n-step sums and shared frames against lists of episodes."""

import tempfile
from dataclasses import dataclass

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
from tests.buffer.support import ADDED, buffer, canon, flat, items_of

GAMMA = 0.5
DRAWS = ["random", "slices", "padded", "prioritized slices", "episodes"]
REWARD = ("next", "reward")


@dataclass
class Step:
    episode: list  # of all its steps so far
    t: int
    item: dict
    done: bool
    slot: int = -1  # while it is stored


def observation(episode, t, dense):
    """A stack of the last three frames, padded with the first, and an entry that may be ragged."""
    frames = [[episode, max(t - back, 0)] for back in (2, 1, 0)]
    agents = torch.full((0 if dense else (episode + t) % 3, 2), float(t))
    return {"stack": torch.tensor(frames), "agents": agents}


class Machine(RuleBasedStateMachine):
    kind = draws = None
    always_dense = False  # a card links and draws only dense steps by itself

    @initialize(size=st.integers(3, 14), n=st.integers(1, 3), repeats=st.integers(-2, 3))
    def start(self, size, n, repeats):
        self.size, self.n = size, 3 if self.draws == "random" else n
        self.dense, repeats = repeats < 0 or self.always_dense, max(repeats, 0)
        self.options = {} if self.dense else {"ragged": [("observation", "agents")]}
        repeats *= not self.dense
        if self.kind != "list" and repeats & 1:
            self.options["dedupe"] = ["observation"]
        if self.kind != "list" and repeats & 2:
            self.options["frame_stack"] = {("observation", "stack"): 3}
        self.folder = tempfile.TemporaryDirectory()
        if self.kind == "live":
            self.options |= {"scratch_dir": self.folder.name, "resume": True}
        self.rb = self.new_buffer()
        self.stored, self.cursor, self.open, self.count = {}, 0, {}, 0

    def teardown(self):
        if hasattr(self, "rb"):
            self.rb.close()
            self.folder.cleanup()

    def new_buffer(self):
        kind = {"live": "memmap", "shared": "tensor"}.get(self.kind, self.kind)
        options = {"n_step": self.n, "gamma": GAMMA, "shared": self.kind == "shared"}
        return buffer(kind, self.draws, self.size, **options, **self.options)

    def make(self, stream, done):
        self.count += 1
        number, steps = self.open.setdefault(stream, (self.count, []))
        t = len(steps)
        following = {"reward": torch.tensor([float(self.count)]), "done": torch.tensor([done])}
        one = {
            "stream": torch.tensor(stream),
            "action": torch.tensor(self.count),
            "observation": observation(number, t, self.dense),
            "next": {"observation": observation(number, t + 1, self.dense), **following},
        }
        steps.append(Step(steps, t, one, done))
        if done:
            del self.open[stream]
        return steps[-1]

    def store(self, steps):
        for one in steps[-self.size :]:
            if self.cursor in self.stored:
                self.stored[self.cursor].slot = -1
            one.slot, self.stored[self.cursor] = self.cursor, one
            self.cursor = (self.cursor + 1) % self.size

    moves = st.tuples(st.integers(0, 2), st.sampled_from([False, False, False, True]))

    @rule(move=moves)
    def add(self, move):
        one = self.make(*move)
        self.store([one])
        assert self.rb.add(one.item) == one.slot

    @rule(moves=st.lists(moves, min_size=1, max_size=9), one_stream=st.booleans())
    def extend(self, moves, one_stream):
        steps = [self.make(0 if one_stream else stream, done) for stream, done in moves]
        self.store(steps)
        assert self.rb.extend([one.item for one in steps]).tolist() == [one.slot for one in steps]

    @precondition(lambda self: self.stored)
    @rule(data=st.data())
    def assign(self, data):
        one = self.stored[data.draw(st.sampled_from(sorted(self.stored)))]
        with pytest.raises(rlstore.Error, match="stream"):
            self.rb[one.slot] = {**one.item, "stream": 9}
        one.item["next"]["reward"] = -one.item["next"]["reward"]
        self.rb[one.slot] = one.item

    @rule(really=st.integers(0, 3))
    def empty(self, really):
        if not really:
            self.rb.empty()
            for one in self.stored.values():
                one.slot = -1
            self.stored, self.cursor = {}, 0

    @rule()
    def reload(self):
        if self.kind == "live":
            self.rb.close()
            self.rb = self.new_buffer()
            # A folder knows a stream only by its stored steps.
            self.open = {stream: e for stream, e in self.open.items() if e[1][-1].slot >= 0}
            return
        other = self.new_buffer()
        other.load_state_dict(self.rb.state_dict())
        if self.windows():
            assert torch.equal(self.rb.sample(9)["index"], other.sample(9)["index"])
        self.rb = other

    def windows(self):
        """The slots of everything that may be drawn."""
        found = set()
        for one in self.stored.values():
            ahead = tuple(later.slot for later in one.episode[one.t :])
            first_stored = one.t == 0 or one.episode[one.t - 1].slot < 0
            if self.draws == "random":
                found.add(ahead[:1])
            elif self.draws == "episodes":
                found |= {ahead} if one.t == 0 and one.episode[-1].done else set()
            elif self.draws == "padded":
                found |= {(*ahead, -1, -1, -1)[:4]} if len(ahead) >= 4 or first_stored else set()
            elif len(ahead) >= 3:
                found.add(ahead[:3])
        return found

    def expected(self, slot):
        one = self.stored[slot]
        summed = one.episode[one.t : one.t + self.n]
        reward = sum(GAMMA**k * each.item["next"]["reward"] for k, each in enumerate(summed))
        following = {**summed[-1].item["next"], "reward": reward}
        return flat(
            {**one.item, "next": following, "steps_to_next_obs": torch.tensor([len(summed)])}
        )

    @precondition(lambda self: self.count)
    @rule()
    def sample(self):
        windows = self.windows()
        assert self.rb.can_sample(1) == bool(windows)
        if not windows:
            return
        many = self.rb.sample(400)
        if self.draws == "episodes":
            drawn = many["index"].split(many["episode"].bincount().tolist())
        else:
            drawn = many["index"].view(400, -1)
        assert {tuple(window.tolist()) for window in drawn} == windows
        self.check(self.rb.sample(2))

    def check(self, batch):
        for slot, found in zip(
            batch["index"].ravel().tolist(), items_of(batch, ADDED), strict=True
        ):
            if slot >= 0:
                assert found == self.expected(slot)
            else:
                assert not any(np.frombuffer(data, np.uint8).any() for *_, data in found.values())
                assert found["observation", "agents"] == canon(torch.zeros(0, 2))

    @invariant()
    def holds_the_steps(self):
        assert len(self.rb) == len(self.stored)
        if self.stored:
            assert items_of(self.rb[:]) == [flat(self.stored[s].item) for s in sorted(self.stored)]


def run(kind, draws, examples, **more):
    machine = type("Case", (Machine,), {"kind": kind, "draws": draws, **more})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


KINDS = ["list", "tensor", "device", "live", "shared", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("kind", KINDS)
def test_against_lists_of_episodes(kind, draws):
    run(kind, draws, 8)


@pytest.mark.parametrize("draws", ["random", "padded"])
@pytest.mark.parametrize("kind", ["interpreted", KINDS[-1]])
def test_the_kernels_against_lists_of_episodes(kind, draws):
    run(kind, draws, 3, always_dense=True)


@pytest.mark.slow
@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("kind", [*KINDS, "interpreted"])
def test_at_length(kind, draws):
    run(kind, draws, 25 if kind == "interpreted" else 100)
