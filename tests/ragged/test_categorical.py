import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule, set_interaction_type
from torch.distributions import Categorical, kl_divergence

from rlstore.errors import ArgumentError, DtypeError, RangeError, ShapeError
from rlstore.ragged import Ragged, RaggedCategorical
from tests.ragged.support import nested, rows_of

MASKED = -math.inf
LOGITS = st.lists(st.lists(st.sampled_from([MASKED, -3.0, 0.0, 0.5, 4.0]), max_size=4), min_size=1)
both_types = pytest.mark.parametrize("build", [nested, Ragged.from_list])


def distribution(logits, build=Ragged.from_list):
    return RaggedCategorical(build([torch.tensor(row, dtype=torch.float64) for row in logits]))


@both_types
@given(LOGITS)
def test_against_lists(build, logits):
    ours = distribution(logits, build)
    draws = ours.sample((3,))
    log_probs, entropies, probs = ours.log_prob(draws), ours.entropy(), rows_of(ours.probs)
    for i, row in enumerate(logits):
        total = sum(map(math.exp, row))
        if not total:
            assert draws[:, i].tolist() == [-1] * 3 and ours.mode[i] == -1
            assert not log_probs[:, i].any() and entropies[i] == 0 and not probs[i].any()
            continue
        p = [math.exp(x) / total for x in row]
        assert probs[i].tolist() == pytest.approx(p)
        assert ours.mode[i] == row.index(max(row))
        assert entropies[i].item() == pytest.approx(-sum(q * math.log(q) for q in p if q))
        assert log_probs[:, i].tolist() == pytest.approx([math.log(p[j]) for j in draws[:, i]])


def test_frequencies_match_the_probabilities():
    wanted = torch.tensor([[0.1, 0.0, 0.6, 0.3], [0.5, 0.5, 0.0, 0.0]])
    ours = RaggedCategorical(Ragged.from_padded(wanted.log(), [4, 2]))
    draws = ours.sample((40_000,))
    for row in range(2):
        found = draws[:, row].bincount(minlength=4) / 40_000
        assert torch.allclose(found, wanted[row], atol=0.01)
    assert abs(torch.corrcoef(draws.T.float())[0, 1]) < 0.02


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,)])
@pytest.mark.parametrize("draws", [(), (1,), (4, 2), (0,)])
def test_shapes(batch, draws):
    ours = RaggedCategorical(Ragged.from_padded(torch.randn(*batch, 3, 1), torch.full(batch, 2)))
    sample = ours.sample(draws)
    assert sample.dtype == torch.int64
    assert sample.shape == ours.log_prob(sample).shape == (*draws, *batch)
    assert ours.batch_shape == ours.mode.shape == ours.entropy().shape == ours.logits.shape == batch


def test_a_cell_of_a_map_is_a_row_major_index():
    maps = [torch.zeros(2, 3), torch.zeros(1, 1)]
    maps[0][1, 0] = 1
    assert RaggedCategorical(Ragged.from_list(maps)).mode.tolist() == [3, 0]


@both_types
def test_gradcheck_with_masked_and_empty_rows(build):
    def through(values):
        masked = values.masked_fill(torch.tensor([0, 1, 0, 1, 0, 0]).bool(), MASKED)
        p, q = (RaggedCategorical(build(v.split([3, 0, 1, 2]))) for v in (masked, values * 2))
        return p.log_prob(torch.tensor([2, -1, -1, 0])), p.entropy(), kl_divergence(p, q)

    assert torch.autograd.gradcheck(through, torch.randn(6).double().requires_grad_())


def test_kl_divergence_against_torch():
    p, q = [[0.0, 1.0, MASKED], [2.0, 0.0], [0.0, 0.0]], [[1.0, 0.0, 3.0], [0.0, 0.5], [0, MASKED]]
    dense = ([Categorical(logits=torch.tensor(row)) for row in rows] for rows in (p, q))
    wanted = [kl_divergence(a, b).item() for a, b in zip(*dense, strict=True)]
    assert kl_divergence(distribution(p), distribution(q)).tolist() == pytest.approx(wanted, 1e-5)
    with pytest.raises(ShapeError):
        kl_divergence(distribution(p), distribution(q[::-1]))


@both_types
@pytest.mark.parametrize("kind", [InteractionType.RANDOM, InteractionType.DETERMINISTIC])
def test_in_a_probabilistic_module(build, kind):
    actor = ProbabilisticTensorDictModule(
        ["logits"], ["action"], distribution_class=RaggedCategorical, return_log_prob=True
    )
    td = TensorDict(logits=build([torch.tensor([MASKED, 0]), torch.zeros(1)]), batch_size=[2])
    with set_interaction_type(kind):
        assert actor(td)["action"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (torch.tensor([2, 0]), RangeError),
        (torch.tensor([-1, 0]), RangeError),
        (torch.tensor([0.0, 0.0]), DtypeError),
        (torch.tensor([[0], [0]]), ShapeError),
        (torch.tensor(0), ShapeError),
        ([0, 0], DtypeError),
    ],
)
def test_bad_indices(value, error):
    with pytest.raises(error):
        distribution([[0, 0], [0, 0, 0]]).log_prob(value)


def test_bad_logits():
    for bad in math.nan, math.inf:
        with pytest.raises(ArgumentError, match="row 1"):
            distribution([[0], [0, bad]])
    with pytest.raises(ShapeError, match="one number"):
        RaggedCategorical(Ragged.from_list([torch.zeros(3, 2)]))
    with pytest.raises(DtypeError, match="logits"):
        RaggedCategorical(torch.zeros(3, 2))


def test_a_choice_that_only_the_first_can_make_has_an_infinite_divergence():
    p, q = (
        RaggedCategorical(Ragged.from_list([torch.tensor([0, last]), torch.zeros(3)]))
        for last in (-200.0, -torch.inf)
    )
    assert torch.distributions.kl_divergence(p, q).tolist() == [torch.inf, 0]
