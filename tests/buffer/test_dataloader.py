"""A buffer as the dataset of a `DataLoader`."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Subset, default_collate

from rlstore import LazyTensorStorage, ListStorage, Ragged, ReplayBuffer
from rlstore.buffer import addressed
from tests.ragged.support import coo, plain, plains


def item(n):
    return {
        "n": n,
        "graph": {"nodes": torch.full((n, 2), n), "links": torch.arange(2 * n).view(2, n)},
        "map": torch.ones(n, n + 1),
        "sparse": coo([[n]], [1.0], (9,)),
        "text": "é" * n,
    }


def filled(storage=LazyTensorStorage):
    rb = ReplayBuffer(storage=storage(9))
    rb.extend([item(n) for n in range(6)])
    return rb


def contents(data):
    def of(entry):
        if isinstance(entry, Ragged) or getattr(entry, "is_nested", False):
            return type(entry), plains(
                entry.rows() if isinstance(entry, Ragged) else entry.unbind()
            )
        return plain(entry) if isinstance(entry, torch.Tensor) else entry

    keys = ["n", ("graph", "nodes"), ("graph", "links"), "map", "sparse", "text"]
    return type(data), data.batch_size, [of(data[key]) for key in keys]


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_each_batch_is_one_read(storage, monkeypatch):
    reads, read = [], addressed.read
    monkeypatch.setattr(addressed, "read", lambda core, i: reads.append(i) or read(core, i))
    rb = filled(storage)
    batches = list(DataLoader(rb, batch_size=4, shuffle=True))
    assert [len(index) for index in reads] == [4, 2]
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(6))
    assert [contents(batch) for batch in batches] == [contents(rb[b["n"]]) for b in batches]


@pytest.mark.posix
def test_a_subset_in_a_worker():
    rb = filled()
    loader = DataLoader(Subset(rb, [5, 0, 3]), 2, num_workers=1, multiprocessing_context="fork")
    assert list(map(contents, loader)) == [contents(rb[[5, 0]]), contents(rb[[3]])]


@pytest.mark.parametrize(
    "collate",
    [
        list,
        lambda items: items,
        lambda items: items[:],
        lambda items: [] + items,  # noqa: RUF005
        lambda items: [items[i] for i in range(len(items))],
        lambda items: items.sort(key=lambda item: item["n"]) or items,
        lambda items: pickle.loads(pickle.dumps(items)),
    ],
)
def test_a_collate_fn_of_ones_own_gets_a_list_of_items(collate):
    rb = filled()
    wanted = [contents(rb[i]) for i in range(6)]
    (items,) = DataLoader(rb, batch_size=6, collate_fn=collate)
    rb.close()
    assert isinstance(items, list) and list(map(contents, items)) == wanted


@pytest.mark.parametrize("collate", [None, torch.stack, lambda items: torch.stack(tensors=items)])
def test_bare_tensors(collate):
    rb, data = ReplayBuffer(storage=LazyTensorStorage(4)), torch.randn(4, 3)
    rb.extend(data)
    assert torch.equal(torch.stack(list(DataLoader(rb, 2, collate_fn=collate))), data.view(2, 2, 3))


def test_edited_items_and_other_lists_collate_as_torch_has_it():
    def doubled(items):
        for each in items:
            each["a"] = each["a"] * 2
        return default_collate(items)

    rb = ReplayBuffer(storage=LazyTensorStorage(4))
    rb.extend({"a": [1, 2]})
    assert next(iter(DataLoader(rb, 2, collate_fn=doubled)))["a"].tolist() == [2, 4]
    assert next(iter(DataLoader(rb, 2, collate_fn=torch.stack)))["a"].tolist() == [1, 2]
    assert default_collate([TensorDict(a=torch.ones(3))] * 2)["a"].shape == (2, 3)


def test_a_subclass_still_makes_its_own_items():
    class Numbers(ReplayBuffer):
        def __getitem__(self, index):
            return int(super().__getitem__(index)["a"]) + 10

    rb = Numbers(storage=LazyTensorStorage(4))
    rb.extend({"a": [1, 2]})
    assert next(iter(DataLoader(rb, 2))).tolist() == [11, 12]
