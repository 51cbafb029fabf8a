"""The types of other libraries and of the standard one, and the warnings about a write."""

import array
import collections
import dataclasses
import enum
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from tests.schema.support import buffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PIXELS = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


class Frames:
    def __array__(self, dtype=None, copy=None):
        return PIXELS

    def __len__(self):
        return 2


class Move(enum.Enum):
    LEFT, FAR, NAMED = 3, (1, 2), "up"


ARRAYS = {
    "frames": (Frames, PIXELS),
    "image": (lambda: pytest.importorskip("PIL.Image").fromarray(PIXELS), PIXELS),
    "jax": (lambda: pytest.importorskip("jax.numpy").asarray(PIXELS), PIXELS),
    "series": (lambda: pytest.importorskip("pandas").Series([1, 2]), np.array([1, 2])),
    "stack": (lambda: collections.deque(PIXELS, maxlen=2), PIXELS),
    "deque": (lambda: collections.deque([1, 2]), np.array([1, 2])),
    "range": (lambda: range(3), np.arange(3)),
    "array": (lambda: array.array("h", [1, 2]), np.array([1, 2], np.int16)),
    "view": (lambda: memoryview(PIXELS), PIXELS),
    "enum": (lambda: Move.LEFT, np.array(3)),
    "pair": (lambda: Move.FAR, np.array([1, 2])),
    "int enum": (lambda: enum.IntEnum("Kind", "A B").B, np.array(2)),
    "size": (lambda: torch.Size([1, 2]), np.array([1, 2])),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "jax")) for n in ARRAYS]
)
def test_what_stands_for_an_array_is_stored_as_one(name):
    make, expected = ARRAYS[name]
    rb, ws = buffer(), rlstore.Workspace()
    for _ in range(2):
        rb.add({"x": make()})
        rb.extend([{"x": make()}])
        rb.extend({"x": [make()]})
    stored = rb[:]["x"].numpy()
    assert stored.dtype == expected.dtype and np.array_equal(stored, [expected] * 6)
    ws.set("x", 0, [make(), make()])
    assert np.array_equal(ws.get("x", 0)[1], expected)


def _attrs(**fields):
    return pytest.importorskip("attrs").make_class("Step", list(fields), slots=True)(**fields)


def _pydantic(**fields):
    return pytest.importorskip("pydantic").create_model("Step", **dict.fromkeys(fields, object))(
        **fields
    )


RECORDS = {
    "dataclass": lambda **f: dataclasses.make_dataclass("Step", list(f), slots=True)(**f),
    "namedtuple": lambda **f: collections.namedtuple("Step", f)(**f),
    "namespace": types.SimpleNamespace,
    "attrs": _attrs,
    "pydantic": _pydantic,
    "row": lambda **f: pytest.importorskip("pandas").Series(f),
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_is_stored_by_field(name):
    record, rb = RECORDS[name], buffer()
    step = record(x=PIXELS, move=Move.NAMED, gone=None, next=record(reward=0.5))
    rb.add(step)
    rb.add(step)
    rb.extend([step])
    rb.extend(collections.deque([step]))
    if name != "row":
        rb.extend(record(x=PIXELS[None], move=["up"], next=record(reward=[0.5])))
    batch = rb[:]
    assert set(batch.keys(True, True)) >= {"x", ("next", "reward")} and "gone" not in batch
    assert np.array_equal(batch["x"], [PIXELS] * len(rb)) and set(batch["move"]) == {"up"}
    assert batch["next", "reward"].tolist() == [0.5] * len(rb)


def test_what_stands_for_text_is_stored_as_text():
    rb = buffer()
    rb.add({"a": collections.UserString("ab"), "b": bytearray(b"ab"), "c": np.array([b"a"])})
    assert rb[0].to_dict() == {"a": "ab", "b": b"ab", "c": [b"a"]}


def test_a_table_is_stored_by_column():
    table, rb = np.array([(1, 0.5, "a"), (2, 1.5, "b")], "i2,f4,U1"), buffer()
    rb.extend(table)
    rb.add(table[0])
    assert rb[:]["f0"].tolist() == [1, 2, 1] and list(rb[:]["f2"]) == ["a", "b", "a"]


def test_a_data_frame_is_stored_by_column():
    columns = {"n": [1, 2], "text": ["a", "b"], "info": [{"x": 1}, {"x": 2}], "tags": [["t"], []]}
    frame, rb = pytest.importorskip("pandas").DataFrame(columns, index=["p", "q"]), buffer()
    rb.extend(frame)
    rb.add(frame.iloc[0])
    assert rb[:]["n"].tolist() == rb[:]["info", "x"].tolist() == [1, 2, 1]
    assert (list(rb[:]["text"]), list(rb[:]["tags"])) == (["a", "b", "a"], [["t"], [], ["t"]])


def test_what_stands_for_nothing_is_refused_by_name():
    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("it is on a card")

    for value in (Broken(), {1, 2}, iter([1]), object(), dataclasses.make_dataclass("A", ["a"])):
        with pytest.raises(errors.DtypeError, match=r'"x" is a \w+.* Nothing was written'):
            buffer().add({"x": value})


@pytest.mark.parametrize(
    "write",
    [
        lambda rb, x: rb.add({"time": x}),
        lambda rb, x: rb.add({"time": [x, 0.5]}),
        lambda rb, x: rb.extend({"n": np.zeros(1), "time": [x]}),
        lambda rb, x: rb.extend([{"time": x}]),
    ],
)
def test_a_python_float_whose_whole_part_changes_gets_one_warning(write, tmp_path):
    rb, times = buffer(), [1.7e9 + 30, 1.7e9 + 30.5]
    for harmless in (1.7e9, 0.1, 1e30, float("inf")):
        write(rb, harmless)
    with pytest.warns(UserWarning, match='dtypes={"time": torch.float64}') as caught:
        for time in times:
            write(rb, time)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert rb[:]["time"].dtype is torch.float32
    for dtype in (torch.float32, torch.float64):
        rb = buffer(dtypes={"time": dtype})
        write(rb, times[0])
        rb.save(tmp_path)
        write(rb := rlstore.load(tmp_path), times[1])
    assert rb[:]["time"].view(2, -1)[:, 0].tolist() == times


def test_a_workspace_warns_of_it_too():
    with pytest.warns(UserWarning, match="torch.float64"):
        rlstore.Workspace().set("time", 0, [1.7e9 + 30])


@pytest.mark.parametrize("names", [[None, "time"], ["time", None], [None, "time", None]])
def test_a_rollout_that_overflows_gets_one_warning_whose_advice_stores_rows(names):
    shape = [25 if name else 4 // (len(names) - 1) for name in names]
    rollout, rb = TensorDict(x=torch.rand(shape), batch_size=shape, names=names), buffer(size=4)
    with pytest.warns(UserWarning, match="drops 96") as caught:
        rb.extend(rollout)
        rb.extend(rollout)
    assert len(caught) == 1
    call = str(caught[0].message).split("call ")[1].split(", where")[0]
    rb = buffer(size=4)
    eval(f"rb.{call}")
    rows = rollout["x"].movedim(names.index("time"), -1).reshape(4, 25)
    assert torch.equal(torch.stack(rb[:]["x"].unbind()), rows)
    buffer(size=100).extend(rollout)
