"""Kernels that are compiled anew for the keys and the dtypes of a buffer."""

import pytest
import torch

from rlstore.slots.ring import BACK
from rlstore.storage.links import BROKEN
from tests.buffer.support import buffer
from tests.fused.support import TARGETS, card, compile_all

DTYPES = [torch.float64, torch.float32, torch.uint8]  # rows of 3 are compared in each size of word


def episode(keys, length=6, reward=torch.float32):
    """Steps whose observation has `keys` entries."""

    def observed(start):
        time = torch.arange(start, start + length)[:, None].repeat(1, 3)
        return {f"key{i}": (time + i).to(DTYPES[i % 3]) for i in range(keys)}

    following = {
        "observation": observed(1),
        "reward": torch.ones(length, dtype=reward),
        "done": torch.zeros(length, dtype=torch.bool),
    }
    return {"observation": observed(0), "next": following}


def only(seen, name):
    return {variant: recipe for variant, recipe in seen.items() if recipe[0].__name__ == name}


def test_any_entry_of_an_observation_breaks_a_link():
    steps = episode(7, 16)
    for i in range(7):
        steps["observation"][f"key{i}"][2 * i + 2, i % 3] += 1
    with card():
        rb = buffer("tensor", "slices", 16)
        rb.extend(steps)
        backs = rb.state_dict()["arrays"]["links"][1:, BACK]
    assert backs.tolist() == [1, BROKEN] * 7 + [1]


def test_the_code_that_links_hardly_grows_with_the_entries_of_an_observation():
    with card(watch=False) as seen:
        for keys in (1, 12):
            buffer("tensor", "slices").extend(episode(keys))
    one, many = (ptx.count("ld.global") for _, ptx in compile_all(only(seen, "link"), TARGETS[0]))
    assert one == many


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
)
def test_the_sum_of_rewards_compiles_for_other_dtypes(dtype):
    with card(watch=False) as seen:
        rb = buffer("tensor", "random", n_step=2, gamma=1)
        rb.extend(episode(1, reward=dtype))
        batch = rb.sample(9)
    assert batch["next", "reward"].tolist() == batch["steps_to_next_obs"].tolist()
    assert [name for name, _ in compile_all(only(seen, "look_ahead"), TARGETS[0])] == ["look_ahead"]
