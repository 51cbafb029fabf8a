"""A write is stored exactly, or refused whole."""

import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

import rlstore
from rlstore import errors
from tests.buffer.support import RAGGED, assert_whole, buffer, canon, item, snapshot


def refused(rb, write, error, *words):
    before = snapshot(rb)
    with pytest.raises(error) as caught:
        write()
    assert isinstance(caught.value, rlstore.Error)
    for word in words:
        assert word in str(caught.value)
    assert snapshot(rb) == before


def both_ways(rb, one):
    return (lambda: rb.add(one)), (lambda: rb.extend([one]))


def test_a_size_change_is_refused_until_it_is_declared(kind):
    rb = buffer(kind)
    rb.add({"nodes": torch.ones(4, 3)})
    for write in both_ways(rb, {"nodes": torch.ones(1, 3)}):
        refused(rb, write, ValueError, '"nodes"', "(1, 3)", "(4, 3)", 'ragged=["nodes"]')
    refused(rb, lambda: rb.add({"nodes": np.ones((4, 5))}), ValueError, 'ragged={"nodes": 1}')
    rb = buffer(kind, ragged=["nodes"])
    written = [torch.rand(4, 3), torch.rand(1, 3)]
    for nodes in written:
        rb.add({"nodes": nodes})
    assert [canon(rb[i]["nodes"]) for i in range(2)] == list(map(canon, written))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0, 0.7),
        (torch.tensor(0), torch.tensor(0.7)),
        (np.uint8(1), 300),
        (np.uint8(1), -1),
        (np.ones(2, np.uint8), np.array([1, 300])),
        (np.int64(1), np.uint64(2**63)),
        (np.int64(1), 2**64),
        (np.int32(1), float("nan")),
        (True, 2),
        (0.5, 1e300),
        (0.5, 2**24 + 1),
        (np.ones(2, np.float16), np.array([1.0, 1e5])),
        (0.5, 1j),
        (0.5, "text"),
        ("text", 0.5),
        (0.5, None),
        (0.5, object()),
        (torch.ones(3), torch.ones(3).to_sparse()),
        (torch.ones(3), 1.0),
        (torch.ones(3), torch.ones(1)),
        (torch.ones(1), torch.ones(1, 1)),
        (0.5, {"deeper": 0.5}),
    ],
)
def test_a_value_that_would_change_is_refused(kind, first, second):
    rb = buffer(kind)
    rb.add({"x": first})
    for write in both_ways(rb, {"x": second}):
        refused(rb, write, rlstore.Error, '"x"', "Nothing was written")


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (0, 3.0, torch.tensor(3)),
        (np.uint8(1), 255, torch.tensor(255, dtype=torch.uint8)),
        (0.5, 3, torch.tensor(3.0)),
        (0.5, 0.1, torch.tensor(0.1)),
        (0.5, float("inf"), torch.tensor(float("inf"))),
        (True, 0, torch.tensor(False)),
        (np.ones(2, np.float32), np.array([0.1, np.inf]), torch.tensor([0.1, np.inf])),
        (np.ones(2), [1, 2], torch.tensor([1, 2], dtype=torch.float64)),
    ],
)
def test_a_cast_that_keeps_the_value_is_stored(kind, first, second, stored):
    rb = buffer(kind)
    rb.add({"x": first})
    for write in both_ways(rb, {"x": second}):
        write()
        assert canon(rb[len(rb) - 1]["x"]) == canon(stored)


def test_the_first_write_fixes_dtypes(kind):
    rb = buffer(kind, dtypes={"observation": torch.float16, "count": np.int8})
    rb.add(
        {
            "observation": np.ones(2),
            "count": 3,
            "float": 0.5,
            "int": 1,
            "double": np.float64(1),
            "next": {"observation": np.ones(2), "reward": 0, "done": False},
        }
    )
    assert {key: value.dtype for key, value in rb[0].items(True, True)} == {
        "observation": torch.float16,
        "count": torch.int8,
        "float": torch.float32,
        "int": torch.int64,
        "double": torch.float64,
        ("next", "observation"): torch.float16,
        ("next", "reward"): torch.float32,
        ("next", "done"): torch.bool,
    }


def test_other_keys_are_refused_after_the_ring_has_wrapped(kind, draws):
    rb = buffer(kind, draws, 3)
    rb.extend({"a": torch.arange(5), "b": {"c": torch.arange(5)}})
    for one, word in [
        ({"a": 1}, 'lacks ("b", "c")'),
        ({"a": 1, "b": {"c": 1}, "d": 1}, 'new key "d"'),
        ({"a": 1, "b": {"e": 1}}, 'new key ("b", "e")'),
        ({"a": 1, "b": {"c": 1}, "index": 1}, '"index" is reserved'),
    ]:
        for write in both_ways(rb, one):
            refused(rb, write, KeyError, word)


def test_an_oversized_write_keeps_the_newest(kind, draws):
    rb = buffer(kind, draws, 5)
    slots = rb.extend(torch.arange(12))
    assert slots[:7].tolist() == [-1] * 7
    assert rb[slots[7:]].tolist() == [7, 8, 9, 10, 11]
    assert set(rb.sample(200).tolist()) == {7, 8, 9, 10, 11}
    assert rb[rb.add(torch.tensor(12))] == 12
    assert sorted(rb[:].tolist()) == [8, 9, 10, 11, 12]


def test_a_fault_in_the_last_key_of_a_large_write_changes_nothing(kind, draws):
    rb = buffer(kind, draws, 20, ragged=RAGGED)
    rb.extend([item(n) for n in range(27)])
    batch = [item(n) for n in range(100, 140)]
    batch[-1]["text"] = 5
    refused(rb, lambda: rb.extend(batch), TypeError, '"text"')
    assert rb.add(item(27)) == 0
    assert_whole(rb.sample(30))


def test_a_refused_first_write_fixes_nothing(kind):
    rb = buffer(kind, ragged=["nodse"])
    refused(rb, lambda: rb.add({"nodes": torch.ones(2)}), KeyError, '"nodse"', '"nodes"')
    rb = buffer(kind, dtypes={"b": torch.uint8})
    refused(rb, lambda: rb.add({"a": 1, "b": 300}), TypeError, '"b"')
    rb.add({"b": 3, "c": "other keys"})
    assert rb[0]["c"] == "other keys"


def test_no_graph_is_kept_alive(kind):
    rb, layer, inputs = buffer(kind, size=50, ragged=["rows"]), torch.nn.Linear(2, 2), []
    for _ in range(25):
        x = torch.rand(3, 2)
        inputs.append(weakref.ref(x))
        rb.add({"out": layer(x), "rows": layer(x)})
        rb.extend({"out": layer(x)[None], "rows": [layer(x)]})
    del x
    gc.collect()
    assert not any(ref() is not None for ref in inputs)
    assert not any(value.requires_grad for value in rb.sample(8).values())


def test_writes_and_samples_are_copies(kind):
    rb, x = buffer(kind, ragged=["rows"]), torch.zeros(2)
    for value in range(3):
        rb.add({"x": x.fill_(value), "rows": x})
    first = rb[:]
    rb.sample(20)["x"].fill_(9)
    rb[1]["rows"].fill_(9)
    rb[:]["rows"].values().fill_(9)
    assert rb[:]["x"][:, 0].tolist() == [0, 1, 2]
    assert rb[:]["rows"].values().tolist() == [0, 0, 1, 1, 2, 2]
    rb.extend({"x": torch.full((10, 2), 7.0), "rows": torch.ones(10, 2)})
    assert first["x"][:, 0].tolist() == [0, 1, 2]


def test_the_callers_data_is_left_alone(kind, draws):
    data = TensorDict({"x": torch.arange(4)}, [4])
    buffer(kind, draws).extend(data)
    assert list(data.keys()) == ["x"]


def read_only(array):
    array.flags.writeable = False
    return array


CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)
ODD = {
    "reversed": (CLEAN[::-1, ::-1].copy()[::-1, ::-1], CLEAN),
    "read-only": (read_only(CLEAN.copy()), CLEAN),
    "fortran": (np.asfortranarray(CLEAN), CLEAN),
    "big-endian": (CLEAN.astype(">f4"), CLEAN),
    "0-d": (np.array(2.5, np.float32), np.float32(2.5)),
    "bfloat16": (torch.tensor([1.5]).bfloat16(),) * 2,
    "uint16": (np.array([65535], np.uint16),) * 2,
    "conjugate": (torch.tensor([1 + 2j]).conj(), torch.tensor([1 - 2j])),
    "negative view": (torch.tensor([1 + 2j]).conj().imag, torch.tensor([-2.0])),
    "expanded": (torch.arange(3.0).expand(2, 3), torch.arange(3.0).repeat(2, 1)),
    "parameter": (torch.nn.Parameter(torch.ones(2)), torch.ones(2)),
    "no elements": (np.zeros((2, 0)),) * 2,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("ragged", [False, True])
def test_odd_arrays_are_stored_like_clean_ones(kind, name, ragged):
    odd, clean = ODD[name]
    rb = buffer(kind, ragged=["x"] if ragged and odd.ndim else None)
    rb.add({"x": odd, "y": 1})
    rb.add({"y": 1, "x": odd})
    rb.extend([{"y": 1, "x": odd}])
    rb.extend({"y": [1], "x": odd[None]})
    rb[0] = {"y": 1, "x": odd}
    assert [canon(rb[i]["x"]) for i in range(4)] == [canon(clean)] * 4


def test_nothing_and_empty_rows(kind, draws):
    rb = buffer(kind, draws, ragged=["x"])
    for nothing in ([], TensorDict({}, [0]), {"y": torch.zeros(0, 2)}, rlstore.Workspace()):
        assert rb.extend(nothing).tolist() == []
    assert len(rb) == 0
    rb.extend({"x": [torch.zeros(0, 2)] * 3})
    assert rb.sample(3)["x"].offsets().tolist() == [0] * 4
    rb.add({"x": torch.ones(1, 2)})
    rb.add({"x": []})
    assert [len(row) for row in rb[:]["x"].unbind()] == [0, 0, 0, 1, 0]


@tensorclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


def test_every_container_is_an_item(kind):
    rb, x, y = buffer(kind), torch.arange(2.0), torch.arange(2)
    rb.add(Record(x[0], y[0], batch_size=[]))
    rb.add(namedtuple("Pair", "x y")(1.0, 1))
    rb.extend(Record(x, y, batch_size=[2]))
    rb.extend(TensorDict({"x": x, "y": y}, [2]))
    rb.extend([TensorDict({"x": 0.0, "y": 0}), {"x": 1.0, "y": np.int8(1)}])
    assert rb[:]["x"].tolist() == rb[:]["y"].tolist() == [0, 1] * 4


def test_bare_tensors(kind, draws):
    rb = buffer(kind, draws)
    rb.extend(torch.arange(8.0).view(4, 2))
    rb.add(np.array([8.0, 9.0]))
    batch, info = rb.sample(3, return_info=True)
    assert torch.equal(batch[:, 0], 2.0 * info["index"])
    assert ("priority_weight" in info) == (draws == "prioritized")
    refused_write = pytest.raises(KeyError, match="bare tensor")
    with refused_write:
        rb.add({"x": 1.0})


def test_steps_are_written_in_order_of_time(kind):
    values = torch.arange(6).view(3, 2)
    ws = rlstore.Workspace()
    ws.set_full("x", values)
    rb = buffer(kind)
    assert rb.extend(ws).tolist() == list(range(6))
    rb = buffer(kind, size=4)
    slots = rb.extend(TensorDict({"x": values.T}, [2, 3], names=[None, "time"]))
    assert slots.tolist() == [-1, 0, 2, -1, 1, 3]
    assert rb[:]["x"].tolist() == [2, 3, 4, 5]


def test_a_workspace_with_a_skipped_step_is_refused():
    ws, rb = rlstore.Workspace(), buffer()
    ws.set("x", 2, torch.zeros(2))
    refused(rb, lambda: rb.extend(ws), RuntimeError, '"x"', "t=0")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"a": torch.zeros(3), "b": torch.zeros(4)}, ['"b"', "(4,)", "(3,)"]),
        ({"a": torch.zeros(3), "b": 1.0}, ['"b"']),
        (TensorDict({"a": torch.zeros(3)}), ["batch size []", "add()"]),
        ([{"a": 1}, {"b": 1}], ["position"]),
        ({}, ["no entries"]),
        ({1: torch.zeros(3)}, ["strings"]),
        (None, ["NoneType"]),
        (({"a": 1} for _ in range(3)), ["generator"]),
    ],
)
def test_a_batch_that_makes_no_sense(data, words):
    rb = buffer()
    refused(rb, lambda: rb.extend(data), rlstore.Error, *words)


def test_limits_are_refused_at_once(kind):
    rb, loop = buffer(kind), {}
    loop["again"] = loop
    refused(rb, lambda: rb.add(loop), KeyError, "limit of 16")
    refused(rb, lambda: rb.add({str(n): n for n in range(2000)}), KeyError, "limit of 1,024")
    with pytest.raises(errors.ArgumentError, match="max_size"):
        buffer(kind, size=2**41)


@pytest.mark.parametrize(("kind", "error"), [("tensor", MemoryError), ("memmap", OSError)])
def test_a_capacity_that_cannot_be_allocated(kind, error):
    rb = buffer(kind, size=10**9)
    refused(rb, lambda: rb.add({"x": torch.zeros(10**6)}), error, "4,000,000,000,000,000 bytes")


def test_a_list_storage_allocates_nothing_up_front():
    rb = buffer("list", size=10**12)
    rb.add({"x": torch.zeros(1000)})
    assert rb.nbytes < 10_000
