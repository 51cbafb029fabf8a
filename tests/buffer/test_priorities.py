import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import PrioritizedSampler
from rlstore.memory.base import Memory
from rlstore.samplers.tree import MassTree
from tests.buffer.support import assert_frequencies, buffer


def filled(kind, count, size=None, **arguments):
    sampler = PrioritizedSampler(**{"alpha": 1.0, "beta": 1.0, "eps": 0.0, **arguments})
    rb = buffer(kind, sampler, size or count)
    rb.extend({"x": torch.arange(count)})
    return rb


def counts(rb, draws=30_000):
    return rb.sample(draws)["index"].bincount(minlength=len(rb)).cpu()


def masses(rb):
    rb.can_sample()
    return rb._core.drawer.export()["masses"].collect()[: len(rb)].tolist()


def test_equal_priorities_in_a_capacity_of_three(kind):
    assert_frequencies(counts(filled(kind, 3)), [1, 1, 1])


def test_frequencies_and_weights_follow_the_formulas(kind):
    rb, priorities = filled(kind, 300, 500, alpha=0.7, beta=0.5, eps=0.01), torch.rand(300) * 5
    rb.update_priority(torch.arange(300), priorities)
    q = (priorities.double() + 0.01) ** 0.7
    assert_frequencies(counts(rb, 200_000), q)
    for beta in (0.5, 1.0):
        rb.sampler.beta = beta
        batch = rb.sample(64).cpu()
        expected = (q[batch["index"]] / q.min()) ** -beta
        torch.testing.assert_close(batch["priority_weight"], expected.float())


@pytest.mark.parametrize("capacity", [1, 15, 16, 128, 500, 4096, 20_000])
def test_the_tree_against_a_cumulative_sum(capacity):
    memory, rng, expected = Memory(), np.random.default_rng(0), np.zeros(capacity)
    tree = memory.change(lambda: MassTree(memory, capacity))
    for count in (1, 7, 300, 5):
        slots = rng.integers(-1, -(-capacity // 5), count)
        new = rng.integers(0, 4, count).astype(float)
        slots[0], new[slots == 0], new[0] = 0, 1.0, 1.0
        for slot, mass in zip(slots, new, strict=True):
            if slot >= 0:
                expected[slot] = mass
        tree.assign(slots, new)
        positive = expected[expected > 0]
        assert (tree.total, tree.least, tree.most) == (
            expected.sum(),
            positive.min(),
            positive.max(),
        )
        uniforms = np.append(rng.random(200), [0.0, 1.0])
        found = tree.draw(uniforms)
        right = expected.cumsum().searchsorted(uniforms * expected.sum(), "right")
        right[-1] = np.flatnonzero(expected)[-1]  # a draw at the total mass
        assert found.tolist() == right.tolist()


def test_a_million_updates_leave_no_error_behind(kind):
    rb, rng = filled(kind, 1000), np.random.default_rng(0)
    for _ in range(200):
        rb.update_priority(rng.integers(1000, size=5000), rng.choice([1e-8, 1e8], 5000))
    last = rng.choice([1e-8, 3e-8], 1000)
    rb.update_priority(np.arange(1000), last)
    assert_frequencies(counts(rb, 100_000), last)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0])
def test_a_bad_priority_among_good_ones_is_refused(kind, bad):
    rb = filled(kind, 3)
    values = torch.tensor([5.0, bad, 5.0])
    rows = torch.nested.nested_tensor([values[:1], values, values[:0]], layout=torch.jagged)
    for priority in (values, torch.stack([values, torch.ones(3)], 1), rows):
        with pytest.raises(ValueError, match="position 1"):
            rb.update_priority([0, 1, 2], priority)
    assert masses(rb) == [1, 1, 1]
    rb = buffer(kind, "prioritized")
    with pytest.raises(ValueError, match="td_error"):
        rb.extend({"td_error": values})
    assert len(rb) == 0


def test_a_priority_of_zero_is_never_drawn(kind):
    rb = filled(kind, 4)
    rb.update_priority([0, 1, 2, 3], [1, 0, 1, 1])
    batch = rb.sample(1000)
    assert set(batch["index"].tolist()) == {0, 2, 3}
    assert batch["priority_weight"].tolist() == [1] * 1000
    rb.update_priority([0, 2, 3], 0)
    assert not rb.can_sample()
    with pytest.raises(RuntimeError, match="eps"):
        rb.sample(1)


def test_a_new_item_takes_the_largest_priority_so_far(kind):
    rb = filled(kind, 2, 5, alpha=0.5)
    rb.update_priority(0, 100)
    rb.add({"x": 2})
    rb.update_priority([0, 2], [4, 4])
    rb.add({"x": 3})
    assert masses(rb) == [2, 1, 2, 10]
    rb.empty()
    rb.add({"x": 0})
    assert masses(rb) == [1]


def test_or_the_largest_that_is_stored(kind):
    rb = filled(kind, 2, 5, max_priority_within_buffer=True)
    rb.update_priority(0, 100)
    rb.update_priority([0, 1], [0.25, 0.5])
    rb.add({"x": 2})
    assert masses(rb) == [0.25, 0.5, 0.5]


def test_a_new_item_takes_its_own_priority(kind):
    sampler = PrioritizedSampler(alpha=1, eps=0, reduction="mean")
    rb = buffer(kind, sampler, 3, priority_key=("info", "error"))
    rb.extend({"info": {"error": torch.tensor([[9.0, 9], [1, 3], [4, 4], [5, 7]])}})
    rb.add({"info": {"error": np.array([0.5, 0.5])}})
    assert masses(rb) == [0.5, 4, 6]
    rb = buffer(kind, PrioritizedSampler(alpha=1, eps=0), ragged=["td_error"])
    rb.extend({"td_error": [torch.tensor([1.0, 3.0]), torch.zeros(0)]})
    rb.add({"td_error": torch.tensor([2.0])})
    assert masses(rb) == [3, 0, 2]


def test_an_update_for_an_overwritten_slot_is_skipped(kind):
    rb = filled(kind, 4)
    batch = rb.sample(100).set("td_error", torch.full((100,), 0.5))
    rb.extend({"x": torch.arange(2)})
    rb.update_tensordict_priority(batch)
    assert masses(rb) == [1, 1, 0.5, 0.5]
    rb.empty()
    rb.extend({"x": torch.arange(3)})
    rb.update_priority(batch["index"], batch["td_error"], batch["index_generation"])
    assert masses(rb) == [1, 1, 1]


def test_the_last_duplicate_wins_and_minus_one_is_skipped(kind):
    rb = filled(kind, 3, 4)
    rb.update_priority(torch.tensor([0, 2, 0, -1] * 500), torch.arange(2000.0))
    rb.add({"x": 3})
    assert masses(rb) == [1998, 1, 1997, 1998]


def test_assignment_keeps_the_priority(kind):
    rb = filled(kind, 2)
    rb.update_priority([0, 1], [3, 5])
    rb[0] = {"x": 7, "priority_weight": 1.0}
    assert masses(rb) == [3, 5]


@pytest.mark.parametrize(("reduction", "expected"), [("max", 4), ("mean", 3), (0.5, 3.5)])
def test_several_errors_of_an_item_are_reduced(reduction, expected):
    rb, errors = filled("tensor", 3, reduction=reduction), torch.tensor([2.0, 4.0])
    rb.update_priority([0], errors[None].requires_grad_())
    rb.update_priority([1], torch.nested.nested_tensor([errors], layout=torch.jagged))
    rb.update_priority([2], rlstore.Ragged.from_list([errors]))
    assert masses(rb) == [expected] * 3


def test_priorities_in_any_form(kind):
    rb = filled(kind, 4)
    rb.update_priority(np.int32(0), np.float16(2))
    rb.update_priority(torch.tensor([[1]], dtype=torch.int32), torch.tensor([3]).bfloat16())
    rb.update_priority([2, 3], np.array([[5], [4]])[::-1])
    rb.update_priority([], [])
    assert masses(rb) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("index", "priority", "words"),
    [
        ([0, 3], [2, 2], "Slot 3 holds no item"),
        ([0, 99], [2, 2], "Slot 99"),
        ([0, -2], [2, 2], "Slot -2"),
        ([0.0, 1.0], [2, 2], "integer"),
        (torch.tensor([True, False]), [2, 2], "integer"),
        ([0, 1], [2, 2, 2], r"\(3,\)"),
        ([0, 1], [2], r"\(1,\)"),
        ([0, 1], torch.full((2, 2), 2.0), "broadcast"),
        ([0, 1], "high", "priority"),
        ([0, 1], None, "priority"),
    ],
)
def test_a_bad_update_changes_nothing(kind, index, priority, words):
    rb = filled(kind, 3, 5)
    with pytest.raises(rlstore.Error, match=words):
        rb.update_priority(index, priority)
    assert masses(rb) == [1, 1, 1]


def test_an_update_names_the_entry_that_it_lacks():
    rb = filled("tensor", 3)
    with pytest.raises(KeyError, match="td_error"):
        rb.update_tensordict_priority(rb.sample(2))
    with pytest.raises(KeyError, match="index_generation"):
        rb.update_tensordict_priority(TensorDict({"index": [0], "td_error": [1.0]}, [1]))


def test_the_presets():
    assert rlstore.TensorDictReplayBuffer is rlstore.ReplayBuffer
    rb = rlstore.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=0.3, storage=rlstore.ListStorage(4), batch_size=2
    )
    rb.add({"x": 1})
    assert (rb.sampler.alpha, rb.sampler.beta) == (0.5, 0.3)
    assert rb.sample()["priority_weight"].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("way", ["written", "updated", "ragged"])
def test_errors_in_half_precision_neither_overflow_nor_vanish(kind, dtype, way):
    # The sum of the first row is beyond float16, and so are the squares of both.
    errors = torch.tensor([[60_000.0], [1e-6]], dtype=dtype).repeat(1, 300)
    rb = buffer(kind, rlstore.PrioritizedSampler(alpha=2, beta=1, reduction="mean"), 2)
    rb.extend({"td_error" if way == "written" else "x": errors})
    if way != "written":
        given = rlstore.Ragged.from_list(list(errors)) if way == "ragged" else errors
        rb.update_priority([0, 1], given)
    large, small = (errors[:, 0].double() + 1e-8).tolist()
    weights = rb.sample(4)["priority_weight"].double().cpu()
    assert weights.tolist() == pytest.approx([(small / large) ** 2] * 4, rel=1e-5, abs=0)
    with pytest.raises(ValueError, match="infinite"):
        rb.update_priority([0], torch.tensor([torch.finfo(dtype).max], dtype=dtype) * 2)
