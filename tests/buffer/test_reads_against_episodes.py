"""The state machine of episodes, with time offsets, hindsight and a mixture on top."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule, run_state_machine_as_test
from tensordict import TensorDict

import rlstore
from tests.buffer import test_against_episodes as episodes
from tests.buffer import test_against_frames as frames
from tests.buffer.support import ADDED, flat, items_of

DESIRED = ("observation", "desired_goal")
AROUND = {("observation",): (-2, 0), ("action",): (3, -1, 0, 1, 1, 30)}
DEEP = {("observation", "agents"): (-1, 2), DESIRED: (1,), ("next",): (0, 1, -3)}
READS = {
    "offsets": (AROUND, None),
    "offsets of next": (DEEP, None),
    "future": ({}, "future"),
    "final, offsets": (AROUND, "final"),
    "episode, offsets of next": (DEEP, "episode"),
}


def reward(achieved, goal):
    return (3 * goal - achieved).sum(-1)


class Machine(episodes.Machine):
    offsets, strategy, share = {}, None, 0.6

    def new_buffer(self):
        if self.strategy or ("next",) in self.offsets:
            self.n = 1
        hindsight = self.strategy and rlstore.Hindsight(reward, self.strategy, self.share)
        self.options |= {"time_offsets": self.offsets, "hindsight": hindsight}
        self.mixture = None
        return super().new_buffer()

    def make(self, stream, done):
        one = super().make(stream, done)
        name = float(one.episode[0].item["action"])
        for side, t in ((one.item, one.t), (one.item["next"], one.t + 1)):
            side["observation"]["achieved_goal"] = torch.tensor([name, t])
            side["observation"]["desired_goal"] = torch.tensor([-name, -t])
        return one

    def stored_of(self, one):
        """What is stored of the episode of a step."""
        return [each for each in one.episode if each.slot >= 0]

    def as_read(self, one, goal):
        """The entries of a step in a sample without time offsets, for a new `goal` or None."""
        entries = self.expected(one.slot)
        if goal is not None:
            paid = reward(one.item["next"]["observation"]["achieved_goal"], goal)
            seen = {"desired_goal": goal}
            entries |= flat(
                {"observation": seen, "next": {"observation": seen, "reward": paid[None]}}
            )
        return entries

    def goals(self, batch):
        """The new goal of each step, or None. An episode's own goals are negative."""
        found = batch[DESIRED].cpu().reshape(batch.numel(), -1, 2)[:, 0]
        return [goal if goal[0] > 0 else None for goal in found]

    def allowed(self, one):
        """The goals that a step may get."""
        steps = self.stored_of(one)
        first = {"future": one.t, "final": steps[-1].t, "episode": 0}[self.strategy]
        reached = (
            each.item["next"]["observation"]["achieved_goal"] for each in steps if each.t >= first
        )
        return {tuple(goal.tolist()) for goal in reached}

    def check(self, batch):
        slots, goals = batch["index"].ravel().tolist(), self.goals(batch)
        skipped = {*ADDED, "is_pad", "source"}
        found = items_of(batch.exclude(*self.offsets), skipped)
        wanted = [{} for _ in slots]
        for slot, goal, entries in zip(slots, goals, wanted, strict=True):
            if slot >= 0:
                assert goal is None or tuple(goal.tolist()) in self.allowed(self.stored[slot])
                entries |= self.as_read(self.stored[slot], goal)
        for slot, ours, theirs in zip(slots, found, wanted, strict=True):
            assert_entries(
                ours, slot >= 0 and {k: v for k, v in theirs.items() if not self.is_named(k)}
            )
        for key, offsets in self.offsets.items():
            self.check_offsets(batch, key, offsets, slots, goals)
        assert ("is_pad" in batch) == bool(self.offsets)

    def is_named(self, leaf):
        return any(leaf[: len(key)] == key for key in self.offsets)

    def check_offsets(self, batch, key, offsets, slots, goals):
        shape = (*batch.batch_size, len(offsets))
        found = iter(items_of(TensorDict({key[-1]: batch.get(key)}, shape), (), key[:-1]))
        assert batch["is_pad", *key].shape == shape
        pads = iter(batch["is_pad", *key].ravel().tolist())
        for slot, goal in zip(slots, goals, strict=True):
            for offset in offsets:
                if slot < 0:
                    assert next(pads) is True
                    assert_entries(next(found), False)
                    continue
                one = self.stored[slot]
                nearest = min(self.stored_of(one), key=lambda each: abs(each.t - one.t - offset))
                assert next(pads) is (nearest.t != one.t + offset)
                entries = self.as_read(nearest, goal)
                assert next(found) == {k: v for k, v in entries.items() if k[: len(key)] == key}

    @precondition(lambda self: self.strategy and self.count and self.windows())
    @rule()
    def every_goal_comes_and_a_slice_has_one_for_each_episode(self):
        batch = self.rb.sample(3000 if self.draws == "random" else 20)
        slots, goals = batch["index"].ravel().tolist(), self.goals(batch)
        if self.draws == "random":
            pairs = [
                (s, tuple(g.tolist())) for s, g in zip(slots, goals, strict=True) if g is not None
            ]
            assert abs(len(pairs) - self.share * len(slots)) <= 1
            if len(self.stored) < 8:
                assert set(pairs) == {
                    (s, g) for s, one in self.stored.items() for g in self.allowed(one)
                }
            return
        draws = batch.get("episode", torch.arange(20)[:, None].expand(20, batch.shape[-1])).ravel()
        last, before = None, None
        for draw, slot, goal in zip(draws.tolist(), slots, goals, strict=True):
            run = slot >= 0 and (draw, id(self.stored[slot].episode))
            goal = None if goal is None else goal.tolist()
            assert not run or run != last or goal == before
            last, before = run, goal

    @precondition(lambda self: self.count and self.windows())
    @rule(size=st.integers(1, 5))
    def mix(self, size):
        if self.mixture is None:
            self.mixture = rlstore.Mixture({"few": self.rb, "many": self.rb}, [2, 5])
            self.mixed = []
        batch = self.mixture.sample(size)
        self.check(batch)
        if "episode" in batch:
            assert batch["episode"].unique_consecutive().tolist() == list(range(size))
            rows = batch["episode"].diff(prepend=batch["episode"][:1] - 1) > 0
            self.mixed += batch["source"][rows].tolist()
        else:
            self.mixed += batch["source"].view(size, -1)[:, 0].tolist()
        assert abs(self.mixed.count(0) - Fraction(2, 7) * len(self.mixed)) < 1


def assert_entries(found, wanted):
    """`wanted` is False for a step of padding, which is zeros and empty rows."""
    if wanted is False:
        assert not any(np.frombuffer(data, np.uint8).any() for *_, data in found.values())
    else:
        assert found == wanted


class WithFrames(Machine, frames.Machine):
    """With burn-in, slices across episodes, compression and stacks along the last dimension."""


def run(kind, draws, reads, examples, **more):
    offsets, strategy = READS[reads]
    given = {"kind": kind, "offsets": offsets, "strategy": strategy, **more}
    machine = (
        type("Case", (WithFrames,), given)
        if draws == "frames"
        else type("Case", (Machine,), {"draws": draws, **given})
    )
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


def rotated(kinds):
    """Each way to read with each sampler, and the storages in turn."""
    pairs = [(draws, reads) for draws in [*episodes.DRAWS, "frames"] for reads in READS]
    return [(kinds[(i + i // len(READS)) % len(kinds)], *pair) for i, pair in enumerate(pairs)]


KINDS = ["list", "tensor", "device", "live", "shared"]


@pytest.mark.parametrize(("kind", "draws", "reads"), rotated(KINDS)[2::3])
def test_against_lists_of_episodes(kind, draws, reads):
    run(kind, draws, reads, 4)


@pytest.mark.parametrize("draws", ["random", "frames"])
@pytest.mark.parametrize(
    "kind", [pytest.param("interpreted", marks=pytest.mark.slow), episodes.KINDS[-1]]
)
def test_the_kernels_against_lists_of_episodes(kind, draws):
    run(kind, draws, "episode, offsets of next", 4, always_dense=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "draws", "reads"), rotated(KINDS))
def test_at_length(kind, draws, reads):
    run(kind, draws, reads, 20 if draws == "frames" else 10)
