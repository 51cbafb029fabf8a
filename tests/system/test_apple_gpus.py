"""Apple's GPUs have no float64, so a buffer makes no such tensor unless it was given one.

The code for a device runs on CPU tensors here. Bookkeeping is in NumPy, which isn't watched.
`tests/losses/test_precision.py` has the same check for losses and estimators.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlstore
from tests.buffer.support import buffer, step

DRAWS = ["random", "passes", "prioritized", "slices", "padded", "prioritized slices", "episodes"]


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(getattr(x, "dtype", None) is torch.float64 for x in tree_leaves(result)):
            raise TypeError(f"{function} made a float64 tensor")
        return result


def steps(reward, **more):
    made = [step(number, done=number % 6 == 5, **more) for number in range(12)]
    for one in made:
        one["next"]["reward"] = reward
    return made


def test_the_check_sees_a_stored_double():
    rb = buffer("device")
    rb.add({"x": torch.ones(1, dtype=torch.float64)})
    with NoDoubles(), pytest.raises(TypeError, match="float64"):
        rb.sample(1)


@pytest.mark.parametrize("draws", DRAWS)
def test_writing_sampling_and_saving(draws, tmp_path):
    rb = buffer("device", draws, 30)
    rb.extend(steps(1.0, weight=0.5))  # Python's floats are doubles while they are on the host
    with NoDoubles():
        items = steps(torch.tensor(1.0), weight=torch.tensor(0.5))
        rb.extend(items[:-1])
        rb.add(items[-1])
        rb.save(tmp_path / "saved")
        rb.loads(tmp_path / "saved")
        assert rb.sample(2)["weight"].max().item() == rb[3]["weight"].item() == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_n_step_returns(dtype):
    rb = buffer("device", "passes", 20, n_step=3, gamma=0.5)
    with NoDoubles():
        rb.extend(steps(torch.ones(1, dtype=dtype)))
        returns = rb.sample(12)["next", "reward"]
    assert sorted(returns.flatten().tolist()) == [1] * 2 + [1.5] * 2 + [1.75] * 8


ERRORS = {
    "one each": lambda shape, dtype: torch.full(shape, 4, dtype=dtype),
    "several each": lambda shape, dtype: torch.full((*shape, 5), 4, dtype=dtype),
    "ragged": lambda shape, dtype: rlstore.Ragged.from_list(
        [torch.full((1 + n % 3,), 4, dtype=dtype) for n in range(shape.numel())], shape
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("draws", ["prioritized", "prioritized slices"])
def test_priority_updates(draws, errors, dtype):
    rb = buffer("device", draws, 20)
    with NoDoubles():
        rb.extend(steps(torch.ones(1), td_error=torch.ones(2, dtype=dtype)))
        index = rb.sample(4)["index"]
        rb.update_priority(index, ERRORS[errors](index.shape, dtype))
        weights = rb.sample(200)["priority_weight"]
    assert weights.min().item() == pytest.approx(4 ** -(rb.sampler.alpha * rb.sampler.beta))
