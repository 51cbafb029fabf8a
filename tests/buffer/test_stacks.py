"""`frame_stack` along any dimension: stacked or joined on the channels, first or last."""

import json
import re

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from tests.buffer.support import buffer, flat, items_of

LAYOUTS = {
    "stacked last": ((40, 40, 1), 4, -1, np.uint8),
    "joined first": ((3, 24, 24), 3, 0, np.uint8),
    "joined last": ((24, 24, 3), 3, 2, np.uint8),
    "in the middle": ((9, 2, 31), 2, 1, np.float32),
    "vectors": ((300,), 5, -1, np.float64),
}


def steps(layout, count, streams=2):
    """As `VecFrameStack` makes them: an episode's first stacks begin with frames of zeros."""
    (shape, depth, dim, dtype), rng = LAYOUTS[layout], np.random.default_rng(0)

    def frame():
        return rng.integers(1, 255, shape).astype(dtype)

    def first():
        return [np.zeros(shape, dtype)] * (depth - 1) + [frame()]

    seen = [first() for _ in range(streams)]
    for t in range(count):
        stream, done = t % streams, t % 41 == 40
        after = [*seen[stream][1:], frame()]
        following = {"observation": np.concatenate(after, dim), "done": done}
        yield {
            "observation": np.concatenate(seen[stream], dim),
            "stream": stream,
            "next": following,
        }
        seen[stream] = first() if done else after


def stacking(kind, layout, size, draws="random", **options):
    declared = {"observation": LAYOUTS[layout][1:3]}
    return buffer(kind, draws, size, frame_stack=declared, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_frame_is_stored_once(columns, layout):
    rb, given = stacking(columns, layout, 60), list(steps(layout, 120))
    for one in given[:5]:
        rb.add(one)
    for start in range(5, 120, 23):
        rb.extend(given[start : start + 23])
    assert items_of(rb[:]) == [flat(one) for one in given[60:]]
    assert rb[3]["observation"].is_contiguous() and rb.sample(2)["observation"].is_contiguous()
    assert items_of(rb[3]) == [flat(given[63])]
    frame_bytes = given[0]["observation"].nbytes / LAYOUTS[layout][1]
    assert rb.nbytes / 60 < 1.6 * frame_bytes + 200


def test_stacks_that_repeat_nothing_and_strided_ones_are_kept_exactly():
    rb, stacks = stacking("tensor", "stacked last", 8), torch.rand(6, 4, 5, 5).movedim(1, -1)
    done = torch.zeros(6, dtype=torch.bool)
    rb.extend({"observation": stacks.bfloat16(), "next": {"done": done}})
    assert torch.equal(rb[:]["observation"], stacks.bfloat16())
    assert rb[:0]["observation"].shape == (0, 5, 5, 4)


def test_padded_slices_and_checkpoints(tmp_path):
    rb = stacking("tensor", "joined last", 20, "padded")
    plain, given = buffer("tensor", "padded", 20), list(steps("joined last", 5))
    for each in (rb, plain):
        each.extend(given)
    rb.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    batch = rlstore.load(tmp_path, max_size=9).sample(6)
    real = batch["step_mask"]
    assert items_of(batch[real]) == items_of(plain[batch["index"][real]])
    assert not real.all() and not batch["observation"][~real].any()
    with pytest.raises(errors.ArgumentError, match="frame_stack"):
        buffer("tensor", "padded", 20, frame_stack={"observation": (3, 0)}).loads(tmp_path)


@pytest.mark.parametrize("layout", ["stacked last", "joined first", "joined last"])
def test_the_advice_for_a_bare_count_names_the_dimension(layout):
    given = list(steps(layout, 9))
    if layout == "joined last":  # so that only the last dimension fits
        for one in given:
            for side in (one, one["next"]):
                side["observation"] = side["observation"][:8, :8]
    with pytest.raises(errors.ShapeError, match="Nothing was written") as caught:
        buffer(frame_stack={"observation": LAYOUTS[layout][1]}).extend(given)
    advice = eval(re.search(r"frame_stack=(\{.*\})", str(caught.value))[1])
    frames, dim = advice["observation"]
    assert (frames, dim % 3) == (LAYOUTS[layout][1], LAYOUTS[layout][2] % 3)
    (rb := buffer(frame_stack=advice)).extend(given)
    assert items_of(rb[:]) == [flat(one) for one in given]


@pytest.mark.parametrize("declared", [(4, 3), (4, -4), (3, -1)])
def test_a_dimension_that_holds_no_such_stack_is_refused(declared):
    rb = buffer(frame_stack={"observation": declared})
    with pytest.raises(errors.ShapeError, match=r"\(40, 40, 4\)"):
        rb.add(next(steps("stacked last", 1)))
    assert len(rb) == 0


@pytest.mark.parametrize("declared", [(4,), (4, "last"), (0, 1), (4, 1, 1)])
def test_a_malformed_declaration_is_refused(declared):
    with pytest.raises(errors.ArgumentError, match="frame_stack"):
        rlstore.LazyTensorStorage(5, frame_stack={"observation": declared})
