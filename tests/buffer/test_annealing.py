"""Reassigning `alpha`."""

import pickle

import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import buffer, step
from tests.support import in_fork

PRIORITIES = torch.tensor([1.0, 4.0, 0.0, 16.0, 9.0, 2.0])


def filled(kind="tensor", alpha=1.0, slices=False, **options):
    arguments = {"alpha": alpha, "beta": 1, "eps": 0.5}
    sampler = rlstore.PrioritizedSampler(**arguments)
    if slices:
        sampler = rlstore.PrioritizedSliceSampler(slice_len=2, **arguments)
    rb = buffer(kind, sampler, generator=torch.Generator().manual_seed(0), **options)
    rb.update_priority(rb.extend([step(n) for n in range(6)]), PRIORITIES)
    return rb


def assert_draw_alike(rb, model):
    for each in (rb, model):  # a new item takes the largest priority, and an update the new power
        each.extend([step(6), step(7)])
        each.update_priority([1], [3.0])
    found, expected = rb.sample(200), model.sample(200)
    assert torch.equal(found["index"], expected["index"])
    assert torch.allclose(found["priority_weight"], expected["priority_weight"])


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("alpha", [0.5, 0])
def test_the_stored_priorities_take_the_new_power(kind, slices, alpha):
    rb = filled(kind, slices=slices)
    for each in (1e-6, 2, alpha):
        rb.sampler.alpha = each
    assert rb.sampler.alpha == alpha
    assert_draw_alike(rb, filled(kind, alpha, slices))


def test_a_removed_item_stays_out():
    rb = filled()
    rb.remove([3])
    rb.sampler.alpha = 0
    assert set(rb.sample(200)["index"].tolist()) == {0, 1, 2, 4, 5}


def test_it_survives_saving(tmp_path):
    filled().save(tmp_path / "before")
    rb, restarted = filled(), filled()
    rb.sampler.alpha = 0.5
    rb.save(tmp_path / "after")
    restarted.loads(tmp_path / "after")
    for each in (restarted, rlstore.load(tmp_path / "after"), pickle.loads(pickle.dumps(rb))):
        assert_draw_alike(each, filled(alpha=0.5))
    rb.loads(tmp_path / "before")
    assert_draw_alike(rb, filled())


def test_every_process_of_a_shared_buffer_follows():
    with filled(shared=True) as rb:
        in_fork(lambda: setattr(rb.sampler, "alpha", 0.5))
        assert rb.sampler.alpha == 0.5
        assert_draw_alike(rb, filled(alpha=0.5))


def test_what_can_not_be_done_changes_nothing():
    rb = filled()
    rb.update_priority([0], [1e200])
    for alpha in (2, -1, float("nan")):
        with pytest.raises(errors.ArgumentError):
            rb.sampler.alpha = alpha
    assert rb.sampler.alpha == 1
    rb = filled(alpha=0)
    with pytest.raises(errors.StateError, match="1e-6"):
        rb.sampler.alpha = 0.5
    sampler = rlstore.PrioritizedSampler(alpha=0)
    sampler.alpha = 0.25
    assert buffer(draws=sampler).sampler.alpha == 0.25
