"""Under `torch.compile(fullgraph=True)`, each operation gives its eager values and gradients."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close

from rlstore import ragged
from rlstore.ragged import Ragged, broadcast_rows, map_values
from tests.ragged.support import rows_of

# Empty rows, a shortest row of each kind that torch tells apart, equal sizes, other batch sizes.
LENGTHS = [(3, 2, 7, 4), (2, 9, 5, 6), (0, 5, 1, 3), (1, 8, 8, 2), (4, 4, 4, 4), (2, 6, 0, 3, 9, 1)]
SCORE, WEIGHT = nn.Linear(4, 1), torch.randn(4)
NETWORK = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.LeakyReLU(0.1, True), nn.Dropout(0.0))
if torch.__version__ >= "2.14":  # 2.11 can't trace its call on a subclass of Tensor
    NETWORK.append(nn.RMSNorm(4))
TABLE = nn.Embedding(2, 3)


def pooling(x):
    weights = ragged.segment_softmax(map_values(SCORE, x))
    return ragged.segment_sum(map_values(torch.mul, x, weights))


def reductions(x):
    centred = x - broadcast_rows(ragged.segment_mean(x), x)
    return ragged.segment_max(x), ragged.segment_log_softmax(centred), ragged.lengths(x)


def rows(x):
    joined = ragged.cat_rows([x, map_values(torch.sin, x)])
    return ragged.slice_rows(joined, 1, -ragged.lengths(x) // 2)


def attention(x):
    q = map_values(lambda v: v.unflatten(-1, (2, 2)), x)
    return ragged.segment_attention(q, q, q, causal=True)


def arithmetic(x):
    y = torch.where(x > 0, NETWORK(x), 1 - x.tanh() * WEIGHT) + 2 * x
    y = y.masked_fill((y < -1) & ~(x == 0), 0.5).double().float() / (WEIGHT * x).abs().clamp(min=1)
    return -y, TABLE((y >= x).long()), functional.relu(x, True).values(), (y @ WEIGHT).offsets()


def rearranging(x):
    y = torch.cat([x[1:], x.exp()[:1]])
    return y.flip(0).reshape(-1, 2), x.exp().nested(), torch.ones(len(x), y.size(0), y.dim())


FORMS = {
    "jagged": lambda x: x.nested(),
    "ragged": lambda x: x,
    "picked": lambda x: x.reshape(2, -1).T,
}
CASES = [
    *((f, form) for f in (pooling, reductions, rows, attention) for form in FORMS),
    (arithmetic, "ragged"),
    (arithmetic, "picked"),
    (rearranging, "ragged"),
]


def outcome(function, form, values, lengths):
    """The type, rows and gradient of each result."""
    values = values.clone().requires_grad_()
    results = function(FORMS[form](Ragged.from_list(values.split(lengths), dims=0)))
    results = results if isinstance(results, tuple) else (results,)
    parts = [rows_of(x) if isinstance(x, Ragged) or x.is_nested else [x] for x in results]
    loss = sum(row.sin().sum() for part in parts for row in part)
    return [type(x) for x in results], (parts, torch.autograd.grad(loss, values))


def graphs_needed(function, form, batches, backend, dynamic=None):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic)
    counts = []
    for lengths in batches:
        values = torch.randn(sum(lengths), 4)
        got, wanted = (outcome(f, form, values, lengths) for f in (compiled, function))
        assert got[0] == wanted[0]
        assert_close(got[1], wanted[1], rtol=1e-4, atol=1e-4)
        counts.append(counter.frame_count)
    # Count the calls that compiled: within one, torch may trace again to fix a float's value.
    return len(set(counts))


def test_pooling_of_jagged_samples():
    batches = [LENGTHS[0], LENGTHS[1], LENGTHS[4], (3, 30, 2, 11)]
    assert graphs_needed(pooling, "jagged", batches, "aot_eager") <= 2


@pytest.mark.parametrize("function", [reductions, rows, attention, arithmetic, rearranging])
def test_one_graph_serves_all_sizes(function):
    # Torch takes sizes that are equal in the first call to be equal for good, so none are.
    assert graphs_needed(function, "ragged", LENGTHS[::-1], "aot_eager", dynamic=True) == 1


def test_a_compiled_graph_still_checks_sizes():
    x = Ragged.from_list([torch.ones(2), torch.ones(3)])
    add = torch.compile(lambda a, b: a + b, fullgraph=True, backend="aot_eager")
    assert add(x, x.clone()).values().tolist() == [2] * 5
    with pytest.raises(RuntimeError, match="same varying sizes"):
        add(x, x.flip(0).clone())


@pytest.mark.slow
@pytest.mark.parametrize(("function", "form"), CASES)
def test_with_the_default_compiler(function, form):
    # The first sizes, any others, and another batch size. Torch itself compiles again for a jagged
    # tensor whose shortest row is 0 or 1.
    assert graphs_needed(function, form, LENGTHS, "inductor") <= (5 if form == "jagged" else 3)
