"""What the root's classes take of TorchRL's arguments, and what they say of the others."""

import copy
import pickle

import pytest
import torch

import rlstore
from rlstore.errors import ArgumentError

STORAGES = [rlstore.ListStorage, rlstore.LazyTensorStorage, rlstore.LazyMemmapStorage]


def doubled(batch):
    return 2 * batch


@pytest.mark.parametrize("storage", STORAGES)
def test_device_and_compilable(storage):
    rb = rlstore.ReplayBuffer(storage=storage(4, device="cpu", compilable=True), compilable=True)
    rb.add(torch.ones(2))
    assert rb.sample(1).tolist() == [[1, 1]]


@pytest.mark.parametrize("storage", [rlstore.ListStorage, rlstore.LazyMemmapStorage])
def test_a_storage_on_the_host_takes_no_other_device(storage):
    with pytest.raises(ArgumentError, match=r"ReplayBuffer\(device="):
        storage(4, device="cuda")


def test_a_compilable_buffer_is_not_traced_and_can_be_copied():
    rb, graphs = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(4), compilable=True), []

    def step(data):
        rb.extend(data)
        return rb.sample(2) + 1

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(3)).tolist() == [2, 2] and len(graphs) == 1
    other = pickle.loads(pickle.dumps(rb))
    other.add(torch.tensor(1.0))
    assert (len(rb), len(other)) == (3, 4)


def test_scratch_dir(tmp_path):
    assert rlstore.LazyMemmapStorage(4).scratch_dir is None
    assert rlstore.LazyMemmapStorage(4, scratch_dir=tmp_path).scratch_dir == str(tmp_path)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_append_transform(prefetch):
    rb = rlstore.ReplayBuffer(storage=rlstore.ListStorage(4), batch_size=1, prefetch=prefetch)
    rb.add(torch.tensor(1))
    assert rb.sample() == 1
    assert rb.append_transform(doubled).append_transform(torch.neg).sample() == -2
    assert pickle.loads(pickle.dumps(rb)).sample() == -2
    with pytest.raises(ArgumentError, match="callable"):
        rb.append_transform(3)
    with pytest.raises(ArgumentError, match="returned None"):
        rb.append_transform(lambda batch: None).append_transform(doubled).sample()


@pytest.mark.parametrize("eviction", ["oldest", "reservoir"])
def test_write_count(eviction):
    rb, written = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(4), eviction=eviction), 0
    for count in 3, 2, 7, 1, 13, 0:
        rb.extend(torch.ones(count))
        assert rb.write_count == (written := written + count)
    rb.remove([0])
    rb.add(torch.tensor(1.0))
    assert copy.deepcopy(rb).write_count == written + 1
    rb.empty()
    assert rb.write_count == 0


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (rlstore.SliceSampler, "num_slices"),
        (rlstore.SliceSampler, "traj_key"),
        (rlstore.PrioritizedSliceSampler, "end_key"),
        (rlstore.PrioritizedSliceSampler, "max_capacity"),
        (rlstore.LazyTensorStorage, "ndim"),
        (rlstore.LazyMemmapStorage, "existsok"),
        (rlstore.ReplayBuffer, "collate_fn"),
        (rlstore.ReplayBuffer, "writer"),
        (rlstore.ReplayBuffer(storage=rlstore.ListStorage(1)).append_transform, "invert"),
    ],
)
def test_the_other_arguments_name_the_module_that_takes_them(make, name):
    with pytest.raises(ArgumentError, match=rf"{name}=.*rlstore\.torchrl"):
        make(**{name: 2})
