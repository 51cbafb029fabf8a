"""On a card, each operation gives the values and gradients that it gives on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from rlstore import ragged
from rlstore.ragged import Ragged, RaggedCategorical, attention
from tests.ragged.support import nested, rows_of

pytestmark = pytest.mark.cuda
LENGTHS = (3, 0, 700, 1, 5)
ACTIONS = [2, 40, 0, 4]


def categorical(x):
    distribution = RaggedCategorical(x)
    actions = torch.tensor(ACTIONS, device=x.device)
    return torch.stack([distribution.log_prob(actions), distribution.entropy(), distribution.mode])


def heads(values):
    return values.unflatten(1, (2, 2))


OPERATIONS = {
    **{name: getattr(ragged, name) for name in ragged.__all__ if name.startswith("segment_")},
    "segment_attention": lambda x: ragged.segment_attention(*[ragged.map_values(heads, x)] * 3),
    "map_values": lambda x: ragged.map_values(torch.tanh, x),
    "categorical": categorical,
}


@pytest.mark.parametrize("build", [nested, Ragged.from_list])
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_gradients(name, build):
    shapes = [(n,) for n in LENGTHS if n] if name == "categorical" else [(n, 4) for n in LENGTHS]
    rows, outcomes = [torch.randn(shape) for shape in shapes], []
    for device in ("cpu", "cuda"):
        leaves = [row.to(device, copy=True).requires_grad_() for row in rows]
        result = OPERATIONS[name](build(leaves))
        assert result.device.type == device
        if isinstance(result, Ragged) or result.is_nested:
            result = torch.cat(rows_of(result))
        outcomes.append((result, torch.autograd.grad(result.sin().sum(), leaves)))
    assert_close(*outcomes, check_device=False, rtol=1e-4, atol=1e-4)


def test_draws_stay_in_their_rows():
    logits = Ragged.from_list([torch.zeros(n, device="cuda") for n in (3, 1, 5)])
    draws = RaggedCategorical(logits).sample((500,))
    assert draws.is_cuda
    assert [sorted(set(row)) for row in draws.T.tolist()] == [[0, 1, 2], [0], [0, 1, 2, 3, 4]]


def test_graphs_and_padding():
    nodes = Ragged.from_list([torch.randn(n, 2) for n in (3, 0, 4)])
    edges = Ragged.from_list([torch.randint(3, (2, n)) for n in (5, 0, 2)])
    got = ragged.batch_graphs(nodes.cuda(), edges.cuda())
    assert all(part.is_cuda for part in got)
    assert_close(got, ragged.batch_graphs(nodes, edges), check_device=False)
    padded, mask = nodes.cuda().padded()
    assert_close((padded, mask), nodes.padded(), check_device=False)
    assert_close(Ragged.from_padded(padded, mask.sum(1)).cpu().rows(), nodes.rows())
    assert_close(nodes.cuda()[torch.tensor([2, 0])].cpu().rows(), nodes[[2, 0]].rows())


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_matches_the_host(causal):
    sizes = [5, 0, 130, 1, 7]
    others = sizes if causal else [9, 3, 70, 0, 1]
    rows = [[torch.randn(n, 2, 16).half() for n in each] for each in (sizes, others, others)]
    assert attention._has_kernel(*(torch.cat(each).cuda() for each in rows))
    outcomes = []
    for place in ({"dtype": torch.float32}, {"device": "cuda"}):
        leaves = [[row.to(**place).requires_grad_() for row in each] for each in rows]
        found = ragged.segment_attention(*map(Ragged.from_list, leaves), causal=causal)
        found = torch.cat(rows_of(found))
        inputs = [row for each in leaves for row in each]
        outcomes.append((found, torch.autograd.grad(found.sin().sum(), inputs)))
    assert_close(*outcomes, check_device=False, check_dtype=False, rtol=1e-2, atol=1e-2)
