"""A sharded buffer reads values as a local one does."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from rlstore.distributed import RayReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_objects_tuples_and_warnings(sharded, tmp_path):
    rb, chats = sharded((4, 4), dtypes={"chat": object}), [[], [{"role": "user"}], None]
    rb.add({"chat": [], "pair": (np.ones(2), 1), "time": 0.0, "gone": None})
    with pytest.warns(UserWarning, match="float32") as caught:
        for _ in range(2):
            pair = (np.ones((2, 2)), np.ones(2))
            rb.extend({"chat": chats[1:], "pair": pair, "time": [1.7e9 + 30] * 2})
    assert len(caught) == 1
    rb.save(tmp_path)
    other = sharded((4, 4), dtypes={"chat": object})
    other.loads(tmp_path)
    batch = other[other.slots()]
    assert list(batch["chat"]) == chats + chats[1:] and batch["pair", "0"].shape == (5, 2)
    with pytest.warns(UserWarning, match="drops 92"):
        sharded((4, 4)).extend(TensorDict({"x": torch.ones(4, 25)}, [4, 25], names=[None, "time"]))


@pytest.mark.usefixtures("sharded")
def test_batch_dimensions_are_kept():
    def make():
        return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(1e1, keep_batch_dims=True))

    with RayReplayBuffer(make, 2.0) as rb:
        rb.extend({"agents": TensorDict(x=torch.ones(4, 3), batch_size=[4, 3])})
        assert rb.sample(5)["agents"].shape == (5, 3)


def test_alpha_is_refused(sharded):
    rb = sharded(draws="prioritized")
    with pytest.raises(errors.UnsupportedError, match="make_buffer"):
        rb.sampler.alpha = 0.5
    assert rb.sampler.alpha == 0.6
