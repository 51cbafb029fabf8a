"""A tuple may be items, an array, or fields."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore import errors
from tests.schema.support import buffer, copies

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def blackjack(count):
    gym = pytest.importorskip("gymnasium")
    return gym.make_vec("Blackjack-v1", count).reset(seed=0)[0]


def fields_of(batch):
    return [batch["observation", str(i)].tolist() for i in range(len(batch["observation"].keys()))]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_fields_where_only_they_fit_and_where_the_schema_has_them(count, tmp_path):
    first, second = blackjack(count), blackjack(3)
    write = lambda rb: rb.extend({"observation": first, "action": np.zeros(count)})  # noqa: E731
    for rb in copies(write, tmp_path):
        rb.extend({"observation": second, "action": [0, 0, 0]})
        rb.add({"observation": (1, 2, 0), "action": 0})
        rb.extend({"observation": ((3, 4, 1),), "action": (0,)})
        ends = ([1, 3], [2, 4], [0, 1])
        expected = [[*a, *b, *c] for a, b, c in zip(first, second, ends, strict=True)]
        assert fields_of(rb[:]) == expected


@pytest.mark.parametrize("others", [{}, {"action": np.zeros(3)}])
def test_where_both_fit_it_is_items_and_the_warning_says_how_to_choose(others):
    value, rb = blackjack(3), buffer()
    with pytest.warns(UserWarning, match=r"items.*fields(.|\n)*list\(value\)") as caught:
        rb.extend({"observation": value, **others})
    assert len(caught) == 1 and caught[0].filename == __file__
    assert rb[0]["observation"].tolist() == value[0].tolist()
    items, fields = buffer(), buffer()
    items.extend({"observation": list(value), **others})
    fields.extend({"observation": {str(i): field for i, field in enumerate(value)}, **others})
    assert items[0]["observation"].tolist() == value[0].tolist()
    assert fields_of(fields[:]) == [field.tolist() for field in value]


@pytest.mark.parametrize("others", [{}, {"action": 0}])
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_fields_for_a_key_that_holds_tuples_as_arrays(others, convert, tmp_path):
    def batch(value, count):
        return {**{key: np.zeros(count, int) for key in others}, "observation": value}

    three, four = (tuple(map(convert, blackjack(count))) for count in (3, 4))
    for rb in copies(lambda rb: rb.add({**others, "observation": (1, 2, 0)}), tmp_path):
        with pytest.warns(UserWarning, match=r"list\(value\).*stack\(value, 1\)") as caught:
            items = rb.extend(batch(three, 3))
        assert len(caught) == 1 and caught[0].filename == __file__
        expected = [field.tolist() for field in three]
        assert rb[items]["observation"].tolist() == expected
        assert rb[rb.extend(batch(list(three), 3))]["observation"].tolist() == expected
        for value, fields in ((np.stack(three, 1), three), (four, four)):
            slots = rb.extend(batch(value, len(fields[0])))
            assert rb[slots]["observation"].T.tolist() == [field.tolist() for field in fields]


def test_fields_for_a_variable_that_holds_tuples_as_arrays():
    ws = rlstore.Workspace()
    ws.set("observation", 0, [(1, 2, 0)] * 4)
    ws.set("observation", 1, blackjack(4))
    assert ws.get("observation", 1).T.tolist() == [field.tolist() for field in blackjack(4)]
    ws = rlstore.Workspace()
    ws.set("observation", 0, [(1, 2, 0)] * 3)
    with pytest.warns(UserWarning, match="stack"):
        ws.set("observation", 1, blackjack(3))
    ws.set("observation", 2, blackjack(4))  # three items, whose size has changed
    assert ws.get("observation", 2)[0].tolist() == blackjack(4)[0].tolist()


def test_zipped_steps_are_items():
    steps = [(np.full(4, n), n, {"a": n}, f"s{n}", (np.ones((2, 2)), np.ones(5))) for n in range(3)]
    rb = buffer()
    for _ in range(2):
        names = ["x", "n", "info", "text", "observation"]
        rb.extend(dict(zip(names, zip(*steps, strict=True), strict=True)))
    assert rb[2]["x"].tolist() == [2] * 4 and rb[:]["info", "a"].tolist() == [0, 1, 2] * 2
    assert rb[:]["observation", "1"].shape == (6, 5)


@pytest.mark.parametrize(
    "value",
    [
        (np.ones((2, 2), np.uint8), np.ones(3, np.float32)),
        (torch.ones(2), torch.ones(3)),
        (np.ones(2), 7),
        ("go left", 7),
        ({"a": 1}, np.ones(2)),
        ((np.ones(2), 7), (1, 2.5, True)),
    ],
)
def test_a_tuple_that_does_not_stack_is_fields(value):
    by_name = buffer()
    rb = buffer()
    rb.add({"observation": value})
    rb.add({"observation": value})
    rb.extend([{"observation": value}] * 2)
    by_name.extend([{"observation": {"0": value[0], "1": value[1]}}] * 4)
    found, expected = (TensorDict(each[:]["observation"]).to_dict() for each in (rb, by_name))
    assert set(found) == {"0", "1"} and str(found) == str(expected)


def test_a_tuple_that_stacks_is_an_array_and_a_list_is_never_fields():
    rb = buffer()
    rb.add({"observation": (14, 10, False)})
    assert rb[0]["observation"].tolist() == [14, 10, 0]
    value = [np.ones(2), np.ones(3)]
    with pytest.raises(errors.ShapeError, match="pass a tuple"):
        buffer().add({"observation": value})
    rb = buffer()
    rb.add({"observation": tuple(value)})
    assert rb[0]["observation", "1"].shape == (3,)
    with pytest.raises(errors.EntryError, match=r'new key \("observation", "2"\)'):
        rb.add({"observation": (*value, 1)})


def test_nested_fields_of_a_batch():
    value = ((np.zeros(4), np.ones((4, 2))), {"a": (np.ones(4), ("w", "x", "y", "z"))})
    rb = buffer()
    for _ in range(2):
        rb.extend({"observation": value})
    assert rb[:]["observation", "0", "1"].shape == (8, 2)
    assert rb[7]["observation", "1", "a", "1"] == "z"


def test_a_workspace_and_a_collector_agree():
    ws = rlstore.Workspace()
    ws.set("action", 0, torch.zeros(4))
    ws.set("observation", 0, blackjack(4))
    ws[1] = {"observation": blackjack(4), "action": torch.zeros(4)}
    assert ws["observation", "2"].shape == (2, 4)
    steps = rlstore.rollout("Blackjack-v1", 2, seed=0).select("observation")
    rb = buffer()
    rb.extend(steps)
    rb.extend({"observation": blackjack(3)})
    assert rb[2:]["observation", "0"].tolist() == blackjack(3)[0].tolist()


def test_a_policy_may_write_fields_rows_messages_and_none():
    pytest.importorskip("gymnasium")
    state, chats = torch.rand(3, 4), [[{"role": "user"}], [], ["a", "b"]]

    def policy(step):
        more = {"state": (state, -state), "rows": state.unbind(), "chat": chats, "gone": None}
        return {"action": torch.zeros(3, dtype=torch.int64), **more}

    ws = rlstore.rollout("CartPole-v1", 2, policy, num_envs=3)
    assert torch.equal(ws["state", "1"][1], -state) and torch.equal(ws.get("rows", 1)[2], state[2])
    assert ws["chat"] == [chats] * 2 and "gone" not in ws
