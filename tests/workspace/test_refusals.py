"""Bad input is refused by name, and changes nothing."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlstore import Workspace
from rlstore.errors import (
    ArgumentError,
    CapacityError,
    DtypeError,
    EmptyError,
    EntryError,
    RangeError,
    ShapeError,
    StateError,
)
from rlstore.schema.keys import MAX_DEPTH, MAX_KEYS
from rlstore.workspace.variables import MAX_JUMP
from tests.workspace.helpers import contents, mixed, mixed_step

OVERRUN = torch.nested.nested_tensor_from_jagged(torch.zeros(3, 2), torch.tensor([0, 1, 2, 9]))
BAD_VALUES = [
    ("dense", torch.zeros(3, 2, 1), ShapeError, "rank 2.*rank 1"),
    ("rows", [torch.zeros(1)] * 3, ShapeError, "rank 1.*rank 2"),
    ("sparse", torch.zeros(3, 9, 2).to_sparse(), ShapeError, "rank 2"),
    ("sparse", torch.zeros(3, 9).to_sparse(1), ShapeError, "sparse dimension"),
    ("dense", torch.zeros(3, 2).double(), DtypeError, "float64.*float32"),
    ("dense", np.zeros((3, 2)), DtypeError, "float64.*float32"),
    ("rows", [torch.zeros(1, 2).long()] * 3, DtypeError, "int64.*float32"),
    ("grown", [[0.7], [1], [1]], DtypeError, "0.7"),
    ("dense", torch.zeros(3, 2).to_sparse(), DtypeError, "is sparse.*strided"),
    ("sparse", torch.zeros(3, 9), DtypeError, "is strided.*sparse"),
    ("dense", ["a", "b", "c"], DtypeError, "is text"),
    ("text", [1, 2, 3], DtypeError, "variable is text"),
    ("dense", torch.zeros(3, 2, device="meta"), DtypeError, "meta"),
    ("dense", torch.zeros(4, 2), ShapeError, "batch size 4.*is 3"),
    ("dense", torch.zeros(1, 2), ShapeError, "batch size 1.*is 3"),
    ("new", torch.zeros(4), ShapeError, "batch size 4"),
    ("text", ["a"], ShapeError, "batch size 1"),
    ("new", torch.tensor(1.0), ShapeError, "batch dimension"),
    ("new", [[], [], []], ShapeError, "empty sequence"),
    ("new", object(), DtypeError, "is a object"),
    ("rows", OVERRUN, ShapeError, "offsets"),
    ("next", torch.zeros(3), EntryError, "can't be a variable"),
    ("dense", {"x": torch.zeros(3)}, EntryError, "can't be a variable"),
]


@pytest.mark.parametrize("t", [0, 2, 4])
@pytest.mark.parametrize(("key", "value", "error", "message"), BAD_VALUES)
def test_a_fault_in_the_last_key_refuses_the_whole_step(key, value, error, message, t):
    ws = mixed(2)
    before, table = contents(ws), repr(ws)
    good = {**mixed_step(5), "dense": torch.zeros(3, 7), "other": torch.zeros(3)}
    good.pop(key, None)
    with pytest.raises(error, match=f'^"{key}".*{message}(.|\n)*Nothing was written'):
        ws[t] = {**good, key: value}
    with pytest.raises(error, match=f'^"{key}"'):
        ws.set(key, t, value)
    assert contents(ws) == before and repr(ws) == table


def test_a_step_of_plain_tensors_is_refused_whole():
    ws = Workspace()
    step = TensorDict(a=torch.zeros(2), next={"b": torch.zeros(2)}, batch_size=[2])
    ws[0] = step
    for t in (0, 1):
        with pytest.raises(DtypeError, match=r'\("next", "b"\)'):
            ws[t] = (step + 1).set(("next", "b"), torch.ones(2).long())
    assert ws["a"].tolist() == [[0, 0]]


def test_another_device():
    ws = Workspace()
    ws.set("x", 0, torch.zeros(2))
    for value in (torch.zeros(2), np.zeros(2, np.float32)):
        with pytest.raises(DtypeError, match='"x" is on the device cpu.*is on meta'):
            ws.to("meta").set("x", 1, value)


def test_set_full_is_refused_whole():
    ws = mixed(2)
    before = contents(ws)
    with pytest.raises(ShapeError, match=r'\("next", "b"\) has batch size 4'):
        ws.set_full("next", {"done": torch.ones(2, 3, 1).bool(), "b": torch.zeros(2, 4)})
    with pytest.raises(DtypeError, match='"dense" has dtype int64'):
        ws.set_full("dense", torch.zeros(2, 3, 2).long())
    assert contents(ws) == before


EYES = [torch.eye(n).to_sparse() for n in (2, 3)]


@pytest.mark.parametrize(
    ("ragged", "first", "second", "fix"),
    [
        ((), torch.zeros(1, 3), torch.zeros(1, 5), 'ragged=["x"]'),
        (["y"], torch.zeros(1, 2, 3), torch.zeros(1, 2, 5), 'ragged={"x": 1}'),
        ((), torch.zeros(1, 3), [torch.zeros(3)], 'ragged=["x"]'),
        (["x"], torch.zeros(1, 2, 3), torch.zeros(1, 4, 5), 'ragged={"x": (0, 1)}'),
        ({"x": 1}, torch.zeros(1, 2, 3), [torch.zeros(3, 3)], 'ragged={"x": (0, 1)}'),
        ((), EYES[:1], EYES[1:], 'ragged={"x": (0, 1)}'),
        ({"x": 0}, EYES[:1], EYES[1:], 'ragged={"x": (0, 1)}'),
    ],
)
def test_pins_forbid_other_sizes_and_spell_out_the_declaration(ragged, first, second, fix):
    ws = Workspace(ragged=ragged)
    ws.set("x", 0, first)
    with pytest.raises(ShapeError, match='^"x"') as refusal:
        ws.set("x", 1, second)
    assert fix in str(refusal.value) and ws.time_size() == 1
    declared = eval(f"Workspace({fix})")
    declared.set("x", 0, first)
    declared.set("x", 1, second)
    assert declared["x"].shape == (2, 1)


def test_pins_apply_to_a_first_write():
    ws = Workspace(ragged={"y": 3})
    with pytest.raises(ShapeError, match='"x" is ragged'):
        ws.set("x", 0, [torch.zeros(1), torch.zeros(2)])
    with pytest.raises(ShapeError, match='"y".*dimension 3'):
        ws.set("y", 0, torch.zeros(2, 3))
    with pytest.raises(ShapeError, match='"grown" is ragged'):
        Workspace.from_tensordict(mixed().to_tensordict(), ragged=())
    assert ws.keys() == []


def test_a_jump_in_t():
    ws = Workspace()
    ws.set("x", MAX_JUMP, torch.ones(1))
    ws.set("y", 2 * MAX_JUMP, torch.ones(1))
    for t in (3 * MAX_JUMP + 2, 10**30):
        with pytest.raises(RangeError, match='"x".*at most 100,000'):
            ws.set("x", t, torch.ones(1))
        with pytest.raises(RangeError, match="at most 100,000"):
            ws.copy_time(0, t, 1)
    assert len(ws["x"]) == MAX_JUMP + 1


def test_memory_that_cannot_be_allocated():
    ws = Workspace()
    with pytest.raises(CapacityError, match='"x" needs [0-9,]+ bytes'):
        ws.set("x", 1000, torch.zeros(()).expand(2**20, 2**25))
    assert ws.keys() == []


def test_too_many_keys():
    ws = Workspace()
    ws[0] = {str(i): torch.zeros(1) for i in range(MAX_KEYS)}
    with pytest.raises(EntryError, match='"more".*1,024 keys'):
        ws.set("more", 0, torch.zeros(1))
    assert len(ws.keys()) == MAX_KEYS


def test_nesting_too_deep():
    ws, loop = Workspace(), {}
    loop["again"] = loop
    ws.set(("k",) * MAX_DEPTH, 0, torch.zeros(1))
    for key, value in [(("j",) * (MAX_DEPTH + 1), torch.zeros(1)), ("loop", loop)]:
        with pytest.raises(EntryError, match="nested deeper"):
            ws.set(key, 0, value)


X = torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ws: ws.set("dense", -1, X), RangeError, "negative"),
        (lambda ws: ws.set("dense", 1.0, X), ArgumentError, "integer"),
        (lambda ws: ws.set("dense", True, X), ArgumentError, "integer"),
        (lambda ws: ws.set(["dense"], 0, X), EntryError, "A key is"),
        (lambda ws: ws.set((), 0, X), EntryError, "A key is"),
        (lambda ws: ws.__setitem__(0, X), EntryError, "has no keys"),
        (lambda ws: ws.__setitem__(0, {1: X}), EntryError, "Keys are strings"),
        (lambda ws: ws.get("nope", 0), EntryError, '"nope".*has only "dense"'),
        (lambda ws: ws.get("dense", 4), RangeError, '"dense" has 4 steps'),
        (lambda ws: ws.get("dense", -5), RangeError, "t=-5"),
        (lambda ws: ws[4], RangeError, "t=4"),
        (lambda ws: ws.get_time_truncated("rows", 2, 2), RangeError, '"rows"'),
        (lambda ws: ws.subtime(4, 6), RangeError, "4 steps"),
        (lambda ws: ws.subtime(-1, 2), RangeError, "t=-1"),
        (lambda ws: ws.select_batch([3]), RangeError, "no element 3"),
        (lambda ws: ws.select_batch([0.5]), ArgumentError, "vector of integers"),
        (lambda ws: ws.select_batch(1), ArgumentError, "vector of integers"),
        (lambda ws: ws.select_batch([True]), RangeError, "mask"),
        (lambda ws: ws.select_batch(slice(0, 2, 0)), ArgumentError, "step other than 0"),
        (lambda ws: ws.select_batch(slice("a")), ArgumentError, "needs integers"),
        (lambda ws: ws.select_batch_n(0), ArgumentError, "n must"),
        (lambda ws: ws.select_batch_n(10**13), ArgumentError, "to 100,000,000"),
        (lambda ws: ws.sample_subworkspace(10**13, 2, 1), ArgumentError, "to 50,000,000"),
        (lambda ws: Workspace().select_batch_n(1), EmptyError, "no batch"),
        (lambda ws: ws.select_subtime([0, 3, 0], 2), RangeError, "t=3"),
        (lambda ws: ws.select_subtime([0, -1, 0], 1), RangeError, "t=-1"),
        (lambda ws: ws.select_subtime([0], 2), ShapeError, "batch size is 3"),
        (lambda ws: ws.sample_subworkspace(1, 4, 1), ArgumentError, "n_batch_elements"),
        (lambda ws: ws.sample_subworkspace(1, 1, 5), ArgumentError, "n_timesteps"),
        (lambda ws: ws.copy_time(3, 0, 2), RangeError, '"dense" has 4 steps'),
        (lambda ws: ws.copy_time(0, 1, 1, ["dense", "nope"]), EntryError, '"nope"'),
        (lambda ws: ws.copy_time(0, 1, 1, "dense"), ArgumentError, "list of keys"),
        (lambda ws: ws.copy_n_last_steps(5), ArgumentError, "from 0 to 4"),
        (lambda ws: ws.get_transitions(), EntryError, '"env/done"'),
        (lambda ws: ws.get_transitions(filter_key="dense"), DtypeError, "bool"),
        (lambda ws: ws.cat_batch([]), ArgumentError, "list"),
        (lambda ws: ws.cat_batch([ws, mixed(3)]), ShapeError, r"\[4, 3\]"),
        (lambda ws: ws.remove_variable("nope"), EntryError, '"nope"'),
        (lambda ws: ws.to(torch.float64), ArgumentError, "device"),
        (lambda ws: Workspace(ragged="rows"), ArgumentError, "list of keys"),
        (lambda ws: Workspace.from_tensordict({}), ArgumentError, "TensorDict"),
    ],
)
def test_bad_arguments(call, error, message):
    ws = mixed()
    before = contents(ws)
    with pytest.raises(error, match=message):
        call(ws)
    assert contents(ws) == before


def test_cat_batch_refuses_other_keys_and_dtypes():
    ws, other = mixed(), mixed()
    other.remove_variable("dense")
    with pytest.raises(EntryError, match='"dense" is missing from workspace 1'):
        Workspace.cat_batch([ws, other])
    other["dense"] = ws["dense"].double()
    with pytest.raises(DtypeError, match='"dense" has dtype float64'):
        Workspace.cat_batch([ws, other])


def test_variables_of_different_lengths():
    ws = mixed(2)
    ws.set("rows", 2, mixed_step(2)["rows"])
    for call in (ws.time_size, ws.to_tensordict, lambda: ws.subtime(0, 1)):
        with pytest.raises(ShapeError, match='has 2 steps, but "rows" has 3'):
            call()
    with pytest.raises(StateError, match='^extend .*"dense" was not set at t=2'):
        ws._require_complete("extend")


@pytest.mark.parametrize("key", ["dense", "grown", "rows", "sparse", "text"])
def test_a_skipped_step_is_named_until_it_is_set(key):
    ws = Workspace()
    for t in (0, 2):
        ws.set(key, t, mixed_step(t)[key])
    for each in (ws, ws.select_batch([0]), ws.cat_batch([ws, ws]), ws.select_subtime([0, 0, 0], 2)):
        with pytest.raises(StateError, match=f'"{key}" was not set at t=1'):
            each._require_complete("GAE")
    ws.set(key, 1, mixed_step(1)[key])
    ws._require_complete("GAE")


@pytest.mark.parametrize("index", [slice(0, 2), (slice(None), 0)])
def test_assigning_to_a_slice_is_pointed_to_the_calls_that_write(index):
    ws = Workspace()
    ws.set("x", 0, torch.zeros(2))
    with pytest.raises(ArgumentError, match=r"ws\[t\] = step"):
        ws[index] = 0
