"""The state machine of episodes again, with burn-in, slices across episodes and compression."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test

import rlstore
from tests.buffer import test_against_episodes as episodes
from tests.buffer.support import buffer

pytest.importorskip("lz4")

PIXELS = ("observation", "pixels")


def pixels(stack):
    """`[8, 4, 3 * 3]`: three RGB frames joined last, of which some compress and some don't."""
    frames = []
    for episode, t in stack.tolist():
        noise = np.random.default_rng([episode, t]).integers(0, 256, (8, 4, 3), np.uint8)
        frames.append(noise if (episode + t) % 3 == 0 else np.full_like(noise, t))
    return torch.from_numpy(np.concatenate(frames, -1))


class Machine(episodes.Machine):
    draws = "slices"

    @initialize(
        size=st.integers(4, 14),
        n=st.integers(1, 3),
        repeats=st.integers(0, 7),
        window=st.integers(1, 4),
        burn_in=st.integers(0, 3),
        cross_episodes=st.booleans(),
        strict_length=st.booleans(),
        prioritized=st.booleans(),
    )
    def start(self, size, n, repeats, window, prioritized, **slices):
        self.window, self.slices, self.prioritized = window, slices, prioritized
        self.history, self.priorities, self.repeats = {}, {}, repeats
        super().start(size=size, n=n, repeats=repeats & 3)

    def new_buffer(self):
        options = {**self.options, "n_step": self.n, "gamma": episodes.GAMMA}
        if "frame_stack" in options:
            options["frame_stack"] = {**options["frame_stack"], PIXELS: (3, -1)}
        if self.repeats & 4 and self.kind not in ("device", "interpreted", "cuda"):
            options["compress"] = ["observation"]
        slices = {"slice_len": self.window + self.slices["burn_in"], **self.slices}
        sampler = rlstore.SliceSampler(**slices)
        if self.prioritized:
            sampler = rlstore.PrioritizedSliceSampler(alpha=1, beta=1, eps=0, **slices)
        kind = {"live": "memmap", "shared": "tensor"}.get(self.kind, self.kind)
        return buffer(kind, sampler, self.size, shared=self.kind == "shared", **options)

    def make(self, stream, done):
        one = super().make(stream, done)
        for side in (one.item, one.item["next"]):
            side["observation"]["pixels"] = pixels(side["observation"]["stack"])
        self.history.setdefault(stream, []).append(one)
        return one

    def slices_from(self, run):
        """The slices of a list of consecutive steps, whose stored ones come last."""
        slots, burn_in = [one.slot for one in run if one.slot >= 0], self.slices["burn_in"]
        padded = [-1] * burn_in + slots + [-1] * self.window
        starts = len(slots) - self.window + 1
        if slots and not self.slices["strict_length"]:
            starts = max(starts, 1)
        return {tuple(padded[at : at + burn_in + self.window]) for at in range(starts)}

    def windows(self):
        runs = [one.episode for one in self.stored.values()]
        runs = self.history.values() if self.slices["cross_episodes"] else runs
        return set().union(*map(self.slices_from, runs))

    @precondition(lambda self: self.prioritized and self.windows())
    @rule(cut=st.booleans())
    def only_the_window_makes_the_priority(self, cut):
        batch, burn_in = self.rb.sample(400), self.slices["burn_in"]
        errors = torch.where(batch["step_mask"] if burn_in else batch["index"] >= 0, 1.0, 9.0)
        errors[:, burn_in] = 1 + batch["index"][:, burn_in] % 2
        errors[:, :burn_in] = torch.nan
        batch["td_error"] = errors
        self.rb.update_tensordict_priority(batch[:, burn_in:] if cut else batch)
        batch = self.rb.sample(400)
        priorities = 1.0 + batch["index"][:, burn_in, None] % 2
        weights = (priorities.min() / priorities).expand(batch.shape)
        assert torch.equal(batch["priority_weight"], weights)


def run(kind, examples, **more):
    machine = type("Case", (Machine,), {"kind": kind, **more})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )


KINDS = ["list", "tensor", "device", "live", "shared"]


@pytest.mark.parametrize("kind", KINDS)
def test_against_lists_of_steps(kind):
    run(kind, 15 if kind == "tensor" else 5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "interpreted"])
def test_at_length(kind):
    run(kind, 15 if kind == "interpreted" else 80)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["interpreted"])
def test_on_a_card_that_makes_the_links(kind):
    run(kind, 15, always_dense=True)
