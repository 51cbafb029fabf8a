"""Lists of strings, chat messages, bytes and None."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict, tensorclass
from torch.utils.data import DataLoader

import rlstore
from rlstore import errors
from tests.schema.support import buffer, copies

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASK, REPLY = {"role": "user", "content": "南?"}, {"role": "assistant", "content": "\ud800\0"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "args": {"n": 2**70}}]}
VALUES = {
    "strings": [["a", ""], ["b", "c"], [], ["d"]],
    "chats": [[ASK, REPLY], [ASK, CALL], [], [{"role": "tool", "score": 0.1}]],
    "mixed": [[1, "a"], "plain", None, [["deep"], []]],
    "bytes": [b"\xff\xd8\0", b"", b"\xfe", b"text"],
    "images": [[b"\xff", b""], [{"image": b"\0", "name": "\0"}], [b"a"], []],
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("how", ["add", "items", "column"])
def test_they_come_back_equal(name, how, tmp_path):
    values = VALUES[name]
    items = [{"x": value, "n": n} for n, value in enumerate(values)]

    def write(rb):
        for _ in range(2):
            if how == "add":
                for item in items:
                    rb.add(item)
            else:
                rb.extend(items if how == "items" else {"x": values, "n": np.arange(4)})

    for rb in copies(write, tmp_path):
        assert list(rb[:]["x"]) == values * 2
        batch = rb.sample(5)
        assert list(batch["x"]) == [values[n] for n in batch["n"]]
        assert batch[2]["x"] == values[batch["n"][2]] and rb[1]["x"] == values[1]
    for folder in ("saved", "live"):
        assert json.loads((tmp_path / folder / "manifest.json").read_text())["version"] == 2


@pytest.mark.parametrize("kind", ["list", "tensor", "device"])
def test_a_sample_can_be_written_again_and_reshaped(kind):
    chats, rb, other = VALUES["chats"], buffer(kind), buffer(kind)
    rb.extend({"chat": chats})
    other.extend(rb)
    other.add(rb[1])
    other.extend(list(rb[:2]))
    assert list(other[:]["chat"]) == [*chats, chats[1], *chats[:2]]
    rb[0] = {"chat": []}
    rb.update([1, 2], {"chat": [None, [REPLY]]})
    assert list(rb[:3]["chat"]) == [[], None, [REPLY]]
    assert rb[torch.tensor([[1], [2]])]["chat"] == [[None], [[REPLY]]]
    assert list(torch.cat([rb[:1], rb[2:3]])["chat"]) == [[], [REPLY]]
    assert list(next(iter(DataLoader(other, 2)))["chat"]) == chats[:2]
    assert next(iter(DataLoader(other, 2, collate_fn=list)))[1]["chat"] == chats[1]
    assert "object" in repr(rb)


def test_they_may_come_in_tensordicts_which_turn_an_empty_list_into_a_tensor():
    chats, rb = VALUES["chats"], buffer()
    items = [TensorDict(chat=chat) for chat in chats]
    rb.extend(items)
    rb.add(items[2])
    rb.extend(TensorDict(chat=chats[:2], batch_size=[2]))
    rb.extend(TensorDict(chat=[[], []], batch_size=[2]))
    assert list(rb[:]["chat"]) == [*chats, [], *chats[:2], [], []]


def test_the_optional_field_of_a_tensorclass():
    @tensorclass
    class Step:
        x: torch.Tensor
        tool: str | None = None

    rb = buffer(dtypes={"tool": object})
    for tool in (None, "search", None):
        rb.add(Step(torch.ones(1), tool))
    assert list(rb[:]["tool"]) == [None, "search", None]


@pytest.mark.parametrize("values", [[None, ASK], [ASK, None], [ASK, CALL], [[[1], [2, 3]]]])
def test_a_batch_that_does_not_stack_names_the_declaration_too(values):
    with pytest.raises(rlstore.Error, match="dtypes={key: object}"):
        buffer().extend({"x": values})
    rb = buffer(dtypes={"x": object})
    rb.extend({"x": values})
    assert list(rb[:]["x"]) == values


def test_what_is_stored_is_a_copy():
    rb, chat = buffer(), [dict(ASK)]
    rb.add({"chat": chat})
    chat[0]["content"] = "changed"
    rb[0]["chat"].append(REPLY)
    assert rb[0]["chat"] == [ASK]


def test_messages_may_be_records_and_may_hold_tensors():
    message = dataclasses.make_dataclass("Message", ["role", "content"])
    rb = buffer()
    rb.add({"chat": [message(**ASK)], "words": np.array(["a", "bc"]), "pair": ("a", "b")})
    assert (rb[0]["chat"], rb[0]["words"], rb[0]["pair"]) == ([ASK], ["a", "bc"], ["a", "b"])
    rb = buffer()
    for count in (2, 1, 0):
        rb.add({"turns": [{"role": "user", "value": torch.ones(3)}] * count})
    assert list(rb[:]["turns", "role"]) == [["user"] * 2, ["user"], []]
    assert [len(row) for row in rb[:]["turns", "value"].unbind()] == [2, 1, 0]


def test_bare_values_and_the_text_of_an_episode():
    rb = buffer()
    rb.extend([[ASK], [ASK, REPLY]])
    assert rb[:] == [[ASK], [ASK, REPLY]]
    assert next(iter(DataLoader(rb, 2, collate_fn=list))) == rb[:]
    rb = buffer()
    for words in (["a", "b"], ["c"]):
        entries = {"word": words, "x": torch.ones(len(words))}
        rb.add(TensorDict(entries, [len(words)], names=["time"]))
    assert list(rb[:]["word"]) == [["a", "b"], ["c"]]


@pytest.mark.parametrize(
    "writes",
    [[[], ["a"]], [None, "a"], ["a", None], ["a", ["b"]], [None, [ASK]], [[], [[1, 2], [3]]]],
    ids=str,
)
def test_an_error_names_the_declaration_that_stores_them(writes, tmp_path):
    def write(rb):
        for value in writes:
            rb.add({"n": 1, "x": value, "next": {"x": value}})

    with pytest.raises(rlstore.Error, match='dtypes={"x": object}'):
        write(buffer())
    for rb in copies(write, tmp_path, dtypes={"x": object}):
        assert list(rb[:]["x"]) == list(rb[:]["next", "x"]) == writes


def test_a_declared_key_holds_dicts_whose_keys_vary(tmp_path):
    buffer(dtypes={"info": object}).save(tmp_path)
    rb, infos = rlstore.load(tmp_path), [{"a": 1}, {}, {"b": [0.5, np.int64(2)]}, [[1], [2, 3]]]
    rb.extend([{"n": 0, "info": info} for info in infos])
    rb.extend({"n": [0] * 4, "info": infos})
    assert list(rb[:]["info"]) == infos * 2
    loop = []
    loop.append(loop)
    for bad in ({1: "a"}, {"\0": "a"}, [torch.ones(2)], {"a": object()}, loop):
        with pytest.raises(errors.DtypeError, match=r'"info" .* Nothing was written'):
            rb.add({"n": 0, "info": bad})
    with pytest.raises(errors.ShapeError, match="one dict where a batch"):
        rb.extend({"n": np.zeros(1, int), "info": {"a": [1]}})
    assert len(rb) == 8


def test_an_entry_that_is_always_none_is_skipped():
    rb = buffer()
    for _ in range(2):
        rb.add({"gone": None, "x": 1, "deep": {"gone": None}})
        rb.extend([{"x": 2, "gone": None}, {"x": 3}])
        rb.extend({"gone": None, "x": np.array([4]), "too": [None]})
        rb.extend(TensorDict(x=[5], gone=NonTensorData(None, batch_size=[1]), batch_size=[1]))
    assert list(rb[:].keys()) == ["x"] and rb[:]["x"].tolist() == [1, 2, 3, 4, 5] * 2
    for bad, words in (
        (lambda: rb.add({"x": None}), '"x" is None'),
        (lambda: rb.extend({"x": [1, None]}), "in place of None"),
        (lambda: rb.add({"x": 1, "gone": 2}), "in place of None"),
        (lambda: buffer().add({"gone": None}), "no entries"),
        (lambda: buffer().add(None), "NoneType"),
    ):
        with pytest.raises(rlstore.Error, match=words):
            bad()


@pytest.mark.parametrize("first", ["add", "extend"])
def test_the_first_write_may_have_only_empty_lists(first, tmp_path):
    def write(rb):
        rb.add({"x": []}) if first == "add" else rb.extend({"x": [[]]})
        rb.add({"x": [1, 2]})

    with pytest.raises(errors.ShapeError, match=r'ragged=\["x"\], dtypes={"x": torch.int64}'):
        write(buffer())
    for rb in copies(write, tmp_path, ragged=["x"], dtypes={"x": torch.int16}):
        assert [row.tolist() for row in rb[:]["x"].unbind()] == [[], [1, 2]]
        assert rb[:]["x"].dtype is torch.int16


def test_an_empty_list_takes_the_shape_of_its_twin():
    rb = buffer(ragged=["x"])
    rb.add({"x": [], "next": {"x": np.ones((2, 3), np.uint8)}})
    assert (rb[0]["x"].shape, rb[0]["x"].dtype) == ((0, 3), torch.uint8)


def test_a_workspace_holds_them_too(tmp_path):
    ws, steps = rlstore.Workspace(), [[[ASK], [ASK, CALL]], [[], []], ["plain", None]]
    for t, step in enumerate(steps):
        ws[t] = {"chat": step, "gone": None, "x": torch.ones(2)}
    ws.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    again = rlstore.Workspace.from_tensordict(ws.to_tensordict())
    for each in (ws, rlstore.load(tmp_path), pickle.loads(pickle.dumps(ws)), again):
        assert each.keys() == ["chat", "x"] and each["chat"] == steps
    assert ws.select_batch([1])["chat"] == [step[1:] for step in steps]
    rb = buffer()
    rb.extend(ws)
    assert list(rb[:]["chat"]) == [value for step in steps for value in step]
    with pytest.raises(errors.DtypeError, match='"x" is None'):
        ws[0] = {"x": [None, None]}


@pytest.mark.parametrize("dtypes", [None, {"verdict": object}])
def test_a_late_key_may_be_none_until_its_messages_come(dtypes, tmp_path):
    def write(rb):
        for _ in range(3):
            rb.add({"chat": [ASK], "reward": None})
        rb.update([0, 1], {"verdict": [[REPLY], []], "reward": [1, 0]})
        rb.add({"chat": [], "reward": None})

    for rb in copies(write, tmp_path, late=["reward", "verdict"], dtypes=dtypes):
        assert rb.slots(lacks=["reward"]).tolist() == [2, 3]
        assert list(rb[:2]["verdict"]) == [[REPLY], []]


def test_a_late_key_that_is_declared_is_whole_from_its_first_value():
    rb = buffer(late=["verdict"], dtypes={"verdict": object})
    rb.update(rb.extend({"n": [1, 2]}), {"verdict": [{"a": 1}, {"b": 2}]})
    assert list(rb[:]["verdict"]) == [{"a": 1}, {"b": 2}]
