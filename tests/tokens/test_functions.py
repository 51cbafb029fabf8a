"""`pack`, `token_log_probs` and `group_advantage`, against a loop over the rows."""

import math
import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rlstore import Ragged, errors
from rlstore.tokens import group_advantage, pack, token_log_probs

V = 11
FORMS = {
    "Ragged": Ragged.from_list,
    "groups": lambda rows: Ragged.from_list(rows, (2, -(-len(rows) // 2))),
    "picked": lambda rows: Ragged.from_list(rows[::-1]).flip(0),
    "jagged": lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged),
    "uint16": lambda rows: Ragged.from_list([row.to(torch.uint16) for row in rows]),
    "tensors": list,
    "lists": lambda rows: [row.tolist() for row in rows],
    "arrays": lambda rows: tuple(row.int().numpy() for row in rows),
}


def rows_of(*lengths, vocabulary=V):
    return [torch.randint(vocabulary, (n,)) for n in lengths]


def by_row(logits, rows, temperature=1.0):
    found = []
    for own, row in zip(logits.split([len(row) for row in rows]), rows, strict=True):
        rated = (own[:-1] / temperature).log_softmax(1).gather(1, row[1:, None])[:, 0]
        found.append(torch.cat([rated.new_zeros(min(len(row), 1)), rated]))
    return torch.cat(found)


@pytest.mark.parametrize("form", FORMS)
def test_pack(form):
    rows = rows_of(3, 0, 1, 2)
    packed = pack(FORMS[form](rows))
    assert_close(packed.pop("input_ids"), torch.cat(rows)[None])
    assert_close(packed.pop("position_ids"), torch.tensor([[0, 1, 2, 0, 0, 1]]))
    for side in "qk":
        assert_close(packed.pop(f"cu_seq_lens_{side}"), torch.tensor([0, 3, 3, 4, 6]).int())
        assert type(packed[f"max_length_{side}"]) is int
    assert packed == {"max_length_q": 3, "max_length_k": 3, "use_cache": False}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_log_probs_and_their_gradient(form, temperature):
    rows = rows_of(0, 40, 1, 0, 2, 7)
    logits = torch.randn(1, 50, V, dtype=torch.float64, requires_grad=True)
    found = token_log_probs(logits, FORMS[form](rows), temperature=temperature)
    wanted, seed = by_row(logits[0], rows, temperature), torch.randn(50).double()
    assert found.is_nested == (form == "jagged")
    assert found.offsets().tolist() == [0, 0, 40, 41, 41, 43, 50]
    assert_close(found.values(), wanted)
    assert_close(*(torch.autograd.grad(x, logits, seed) for x in (found.values(), wanted)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_logits_are_computed_in_single_precision(dtype):
    rows, logits = rows_of(5, 4), (30 * torch.randn(V, 9)).to(dtype).T.requires_grad_()
    with torch.autocast("cpu", dtype):
        found = token_log_probs(logits, rows, temperature=0.001).values()
    wanted = by_row(logits.float(), rows, 0.001)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, wanted)))


def test_tokens_that_the_logits_forbid_leave_the_others_finite():
    logits = torch.tensor([[0, -math.inf, 0], [-math.inf, 0, 0]], requires_grad=True)
    found = token_log_probs(logits, [[0, 2]]).values()
    found.sum().backward()
    assert_close(found, torch.tensor([0, -math.log(2)]))
    assert logits.grad.tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]


class Allocations(TorchDispatchMode):
    """The size in bytes of each storage that an operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.sizes[result.untyped_storage().data_ptr()] = result.untyped_storage().nbytes()
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_gradient_is_as_large_as_the_logits(dtype):
    logits, rows = torch.randn(1, 64, 500).to(dtype).requires_grad_(), rows_of(60, 4)

    def large(seen):
        seen.sizes.pop(logits.data_ptr(), None)
        return [size for size in seen.sizes.values() if size > logits.nbytes / 4]

    with Allocations() as forward:
        total = token_log_probs(logits, rows, temperature=0.5).values().sum()
    with Allocations() as backward:
        torch.autograd.grad(total, logits)
    assert large(forward) == [] and large(backward) == [logits.nbytes]


def test_the_advice_for_padded_tokens_works():
    ids, mask = torch.tensor([[0, 5, 6], [7, 8, 9]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    with pytest.raises(errors.DtypeError, match=r"from_padded\(input_ids, mask=.*list\(input_ids"):
        pack(ids)
    assert pack(Ragged.from_padded(ids, mask=mask))["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    assert pack(list(ids))["cu_seq_lens_q"].tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack([[0.5]]), "integer ids"),
        (lambda: pack(["some text"]), "token ids"),
        (lambda: pack([torch.ones(2, 2).long()]), "vector of ids"),
        (lambda: token_log_probs(torch.zeros(4, V), rows_of(2, 3)), "[5, V]"),
        (lambda: token_log_probs(torch.zeros(2, 3, V), rows_of(3, 3)), "[1, 6, V]"),
        (lambda: token_log_probs({"logits": 0}, rows_of(1)), ".logits"),
        (lambda: token_log_probs(torch.zeros(3, V), [[1], [2, V]]), f"row 1 has {V}"),
        (lambda: token_log_probs(torch.zeros(3, V), [[1, -100], [2]]), "row 0 has -100"),
        (lambda: token_log_probs(torch.zeros(1, V), [[1]], temperature=0), "temperature"),
        (lambda: group_advantage(torch.ones(4, 1)), "at least 2"),
        (lambda: group_advantage(torch.ones(4, 1, 1)), "at least 2"),
        (lambda: group_advantage(torch.ones(4)), "reshape(-1, size)"),
        (lambda: group_advantage(torch.ones(4, 2, 2)), "(4, 2, 2)"),
        (lambda: group_advantage([[1, 2], [math.nan, 0]]), "member 0 of group 1"),
        (lambda: group_advantage([[1, None]]), "must be numbers"),
        (lambda: group_advantage(Ragged.from_list([torch.ones(2)] * 2, (1, 2))), "segment_sum"),
        (lambda: group_advantage(torch.ones(1, 2), method="ppo"), "dr_grpo"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(errors.Error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 1), (0, 4)])
def test_group_advantages(shape):
    reward = torch.randn(shape)
    centred = reward - reward.mean(1, keepdim=True)
    spread = (centred.square().sum(1, keepdim=True) / 3).sqrt()
    assert_close(group_advantage(reward), centred / (spread + 1e-6))
    assert_close(group_advantage(reward, method="dr_grpo"), centred)
    others = (reward.sum(1, keepdim=True) - reward) / 3
    assert_close(group_advantage(reward, method="rloo"), reward - others)


@pytest.mark.parametrize("method", ["grpo", "dr_grpo", "rloo"])
def test_equal_rewards_have_advantages_of_exactly_zero(method):
    assert not group_advantage(100 * torch.rand(200, 1).expand(-1, 7), method=method).any()


@pytest.mark.parametrize(
    "reward", [[[True, False]], np.array([[1, 0]], np.uint8), torch.tensor([[1.0, 0]]).half()]
)
def test_rewards_of_any_type(reward):
    assert_close(group_advantage(reward, method="dr_grpo"), torch.tensor([[0.5, -0.5]]))


def check_each_row_gets_what_it_gets_alone(model, rows):
    with torch.no_grad():
        alone = by_row(torch.cat([model(row[None]).logits[0] for row in rows]), rows)
        packed = pack(rows)
        assert_close(token_log_probs(model(**packed).logits, rows).values(), alone, **CLOSE)
        # Without the boundaries the model raises nothing, and the comparison above would fail.
        leaky = model(packed["input_ids"], position_ids=packed["position_ids"], use_cache=True)
        assert not torch.allclose(token_log_probs(leaky.logits, rows).values(), alone, **CLOSE)


CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.mark.slow  # importing a model takes ten seconds
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_hugging_face_architectures_keep_packed_rows_apart(family, attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=V,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    check_each_row_gets_what_it_gets_alone(model.eval(), rows_of(5, 1, 1, 9, 3))


@pytest.mark.slow
def test_distilgpt2_keeps_packed_rows_apart():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    texts = ["The cat sat on the mat.", "Hello", "One, two, three, four, five, six", "The cat sat"]
    rows = map(torch.tensor, transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    check_each_row_gets_what_it_gets_alone(model, list(rows))
