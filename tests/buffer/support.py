"""Items of every kind, buffers of every kind, and a byte-exact way to compare what comes out."""

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

import rlstore
from rlstore.memory.base import DeviceMemory

STORAGES = ["list", "tensor", "memmap", "device"]
COLUMNS = STORAGES[1:]
SAMPLERS = ["random", "passes", "prioritized"]
RAGGED = {"nodes": 0, "edge_index": 1, "map": (0, 1)}
ADDED = {"index", "priority_weight", "index_generation", "step_mask", "episode"}


def storage(kind, size, **options):
    """The kind "device" runs the code of a GPU storage on CPU tensors."""
    if kind == "cuda":
        return rlstore.LazyTensorStorage(size, device="cuda", **options)
    classes = {"list": rlstore.ListStorage, "memmap": rlstore.LazyMemmapStorage}
    made = classes.get(kind, rlstore.LazyTensorStorage)(size, **options)
    if kind == "device":
        made.memory = DeviceMemory(torch.device("cpu"))
    return made


def sampler(kind):
    if not isinstance(kind, str):
        return kind
    return {
        "random": rlstore.RandomSampler,
        "passes": rlstore.SamplerWithoutReplacement,
        "prioritized": rlstore.PrioritizedSampler,
        "slices": lambda: rlstore.SliceSampler(slice_len=3),
        "padded": lambda: rlstore.SliceSampler(slice_len=4, strict_length=False),
        "prioritized slices": lambda: rlstore.PrioritizedSliceSampler(slice_len=3),
        "episodes": rlstore.EpisodeSampler,
    }[kind]()


def buffer(kind="tensor", draws="random", size=10, **options):
    names = (
        "ragged",
        "dtypes",
        "late",
        "dedupe",
        "frame_stack",
        "compress",
        "scratch_dir",
        "resume",
    )
    ours = {name: options.pop(name) for name in names if name in options}
    return rlstore.ReplayBuffer(
        storage=storage(kind, size, **ours), sampler=sampler(draws), **options
    )


def item(number):
    """An item with every kind of entry, all of which follow from its "id"."""
    rng = np.random.default_rng(number)
    n, edges, height, width, nnz = rng.integers(0, 5, 5).tolist()
    if number % 13 == 5:
        n *= 20
    sparse = torch.sparse_coo_tensor(
        torch.from_numpy(rng.integers(0, 2, (2, nnz)) * np.array([[10**10 - 1], [2]])),
        torch.from_numpy(rng.random(nnz, np.float32)),
        (10**10, 3),
        check_invariants=True,
    )
    return {
        "id": torch.tensor(number),
        "dense": torch.from_numpy(rng.random((2, 3), np.float32)),
        "inner": {"half": torch.tensor([number / 7], dtype=torch.bfloat16)},
        "nodes": torch.from_numpy(rng.random((n, 3), np.float32)),
        "edge_index": torch.from_numpy(rng.integers(0, 9, (2, edges))),
        "map": torch.from_numpy(rng.integers(0, 255, (height, width, 2), np.uint8)),
        "sparse": sparse,
        "text": "é漢🙂a"[: number % 5],
    }


def canon(value):
    """One element's value in a form that is equal only for the same dtype, shape and bytes."""
    if isinstance(value, str):
        return value
    value = torch.as_tensor(value).cpu()
    if value.is_sparse:
        return tuple(value.shape), canon(value._indices()), canon(value._values())
    data = value.reshape(-1).clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
    return value.dtype, tuple(value.shape), data


def flat(one, prefix=()):
    """A plain item as {key: canon}."""
    leaves = {}
    for name, value in one.items():
        if isinstance(value, dict):
            leaves |= flat(value, (*prefix, name))
        else:
            leaves[*prefix, name] = canon(value)
    return leaves


def rows(entry, batch):
    """The elements of a batched entry, row-major."""
    if is_non_tensor(entry):
        return np.array(entry.tolist(), object).reshape(-1).tolist()
    if not batch:
        return [entry]
    if isinstance(entry, rlstore.Ragged):
        return entry.rows()
    if entry.is_nested:
        return list(entry.unbind())
    if not entry.is_sparse:
        return list(entry.flatten(0, len(batch) - 1))
    indices, values, found = entry._indices().cpu(), entry._values().cpu(), []
    for position in np.ndindex(*batch):
        own = (torch.tensor(position) == indices[: len(batch)].T).all(1)
        size = entry.shape[len(batch) :]
        found.append(
            torch.sparse_coo_tensor(
                indices[len(batch) :, own], values[own], size, check_invariants=True
            )
        )
    return found


def items_of(batch, skip=ADDED, prefix=()):
    """A TensorDict as a list of {key: canon}, row-major."""
    found = [{} for _ in range(batch.batch_size.numel())]
    for name in set(batch.keys()) - set(skip):
        entry = batch.get(name)
        if isinstance(entry, TensorDictBase) and not is_non_tensor(entry):
            for one, inner in zip(found, items_of(entry, (), (*prefix, name)), strict=True):
                one |= inner
        elif found:
            for one, row in zip(found, rows(entry, batch.batch_size), strict=True):
                one[*prefix, name] = canon(row)
    return found


def assert_whole(batch):
    """Each item of `batch` is exactly the one that its id stands for."""
    assert items_of(batch) == [flat(item(n)) for n in batch["id"].reshape(-1).tolist()]


def snapshot(rb):
    return len(rb), items_of(rb[:]) if len(rb) else []


def step(number, *, done=False, stream=None, following=None, **more):
    """A step whose observation is its number, and continues to `following` or the next number."""
    one = {
        "observation": torch.tensor([float(number)]),
        "next": {
            "observation": torch.tensor([float(number + 1 if following is None else following)]),
            "reward": torch.tensor([1.0]),
            "done": torch.tensor([done]),
        },
        **more,
    }
    return one if stream is None else {**one, "stream": stream}


def episodes(*lengths):
    """Finished episodes of steps that are numbered from 0."""
    ends = set(np.cumsum(lengths).tolist())
    return [step(number, done=number + 1 in ends) for number in range(sum(lengths))]


def numbers(batch):
    return batch["observation"][..., 0].long().tolist()


def assert_frequencies(counts, masses):
    """A chi-squared test at about five standard deviations."""
    counts, masses = np.asarray(counts, float), np.asarray(masses, float)
    assert not counts[masses == 0].any()
    expected = (counts.sum() * masses / masses.sum())[masses > 0]
    statistic = ((counts[masses > 0] - expected) ** 2 / expected).sum()
    freedom = max(len(expected) - 1, 1)
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5 + 10, (counts, expected)
