"""TensorDict's tutorial with a ragged entry: each call works, or its error names one that does."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack, pad
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from rlstore import Ragged, Workspace, load
from rlstore.errors import UnsupportedError

# A row has as many features as the batch has elements in each dimension.
LENGTHS = torch.tensor([[1, 0, 3], [2, 3, 3], [4, 1, 2]])
MASK = LENGTHS % 2 == 1
WEIGHTS = torch.arange(1.0, 10).view(3, 3)
LINEAR = TensorDictModule(torch.nn.Linear(3, 2), ["x"], ["x"])


def pair():
    """A TensorDict with a ragged "x", and its twin in which "x" is padded."""
    padded = torch.rand(3, 3, 4, 3) + 1
    entries = {"dense": torch.rand(3, 3, 5), "nested": {"y": torch.rand(3, 3)}}
    ragged = TensorDict(entries, batch_size=[3, 3]).set("x", Ragged.from_padded(padded, LENGTHS))
    return ragged, ragged.clone(False).set("x", padded)


MOVES = [
    lambda td: td[MASK],
    lambda td: td[..., 0],
    lambda td: td[None, 1:, [2, 0]],
    lambda td: td.masked_select(MASK),
    lambda td: td.view(-1).unflatten(0, (1, 9)).squeeze(0),
    lambda td: td.permute(1, 0).split([1, 2])[1].chunk(3, 1)[2].unbind(0)[1],
    lambda td: td.gather(1, LENGTHS % 3),
    lambda td: td.expand(2, 3, 3).repeat(1, 2, 1).flip(1).roll(1, 2),
    lambda td: torch.cat([td, td.clone()], 1),
    lambda td: torch.stack([td, td.clone()]),
    lambda td: lazy_stack([td, td.clone()]).contiguous(),
    lambda td: td.flatten_keys().unflatten_keys().select("x").lock_(),
    lambda td: TensorDict.from_dict(td.to_dict(), batch_size=[3, 3]),
]
COMPUTATIONS = [
    lambda td: 1 - (td + 1) ** 2 / td,
    lambda td: (-td).abs().sqrt().clamp_max(1.2).lerp(td, 0.5).maximum(td / 2),
    lambda td: td * WEIGHTS,
    lambda td: td / WEIGHTS[0],
    lambda td: td > WEIGHTS / 4,
    lambda td: td.lerp(td * 2, WEIGHTS),
    lambda td: td.clamp(WEIGHTS / 8, WEIGHTS / 4),
    lambda td: (lazy_stack(td.unbind(0)) * WEIGHTS).contiguous(),
    lambda td: td.select("x").apply(WEIGHTS[0].mul),
    lambda td: td.select("x").where(MASK, WEIGHTS[0]),
    lambda td: td.where(MASK, td * 2),
    lambda td: torch.where(MASK, td, td * 2),
    lambda td: td > 1.5,
    lambda td: td == td.clone(),
    lambda td: td.apply(lambda entry: entry * 2).double(),
    torch.zeros_like,
    LINEAR,
]


@pytest.mark.parametrize("call", MOVES + COMPUTATIONS)
def test_a_call_gives_what_it_gives_on_padded_rows(call):
    got, wanted = map(call, pair())
    lengths = call(TensorDict(x=LENGTHS, batch_size=[3, 3]))["x"] if call in MOVES else LENGTHS
    assert got.batch_size == wanted.batch_size == got["x"].shape
    assert_close(got["x"].rows(), Ragged.from_padded(wanted["x"], lengths).rows())


def test_a_mask_picks_rows_beneath_a_default_device():
    td = pair()[0][0]
    with torch.device("cpu"):  # every torch function now passes through Python code of torch's
        got = td.where(MASK[0], 0.0)["x"].rows()
    assert_close(got, [row * keep for row, keep in zip(td["x"].rows(), MASK[0], strict=True)])


def test_weights_of_the_batch_and_of_the_features_in_one_compiled_graph():
    def weighted(td):
        return td.mul(WEIGHTS[0])["x"] + td["x"] * WEIGHTS[1]

    td, twin = (each[2] for each in pair())
    got = torch.compile(weighted, fullgraph=True, backend="eager")(td)
    assert_close(got.rows(), Ragged.from_padded(weighted(twin), LENGTHS[2]).rows())


def test_a_lazy_stack_of_other_sizes_is_treated_as_before():
    pair()
    stack = lazy_stack([TensorDict(x=torch.ones(n)) for n in (1, 2)])
    assert [len(td["x"]) for td in stack.memmap_like().unbind(0)] == [1, 2]


def test_all_and_any_look_at_the_values():
    td = pair()[0].select("x")
    assert (td >= 1).all() and (td > 1.5).any() and not (td > 1.5).all() and not (td < 1).any()


def test_printing_shows_the_rows():
    assert "Ragged[0..4, 3]" in repr(pair()[0])


def test_to_padded_tensor_pads():
    td, twin = pair()
    real = (torch.arange(4) < LENGTHS[..., None])[..., None]
    assert (td.to_padded_tensor(-1.0) == twin.set("x", twin["x"].where(real, -1))).all()
    assert isinstance(td["x"], Ragged)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda td: td.memmap_(), "to_padded_tensor"),
        (lambda td: td.memmap_like(), "to_padded_tensor"),
        (lambda td: lazy_stack([TensorDict(inner=td)] * 2).memmap_like(), "to_padded_tensor"),
        (lambda td: td.consolidate(), "to_padded_tensor"),
        (lambda td: td.update_(td.clone()), r"td\.update\("),
        (lambda td: td.fill_("x", 1), r"td\.set"),
        (lambda td: td.masked_fill(MASK, 0), r"torch\.where"),
        (lambda td: td.requires_grad_(), "map_values"),
        (lambda td: td.sum(), "segment_sum"),
        (lambda td: td.softmax(-1), "segment_softmax"),
        (lambda td: td.numpy(), "padded"),
        (lambda td: pad(td, [0, 1]), "torch.cat"),
    ],
)
def test_a_refusal_names_what_works(call, advice):
    with pytest.raises(UnsupportedError, match=advice):
        call(pair()[0])


def test_the_advice_for_saving_works(tmp_path):
    td = pair()[0]
    with pytest.raises(UnsupportedError, match=r"torch\.save.*from_tensordict.*to_padded_tensor"):
        td.save(tmp_path / "refused")
    torch.save(td, tmp_path / "pickled")
    Workspace.from_tensordict(td).save(tmp_path / "workspace")
    td.to_padded_tensor().save(tmp_path / "padded")
    assert_close(torch.load(tmp_path / "pickled", weights_only=False)["x"].rows(), td["x"].rows())
    assert_close(load(tmp_path / "workspace")["x"].rows(), td["x"].rows())
    assert_close(TensorDict.load(tmp_path / "padded")["x"], td["x"].padded()[0])
