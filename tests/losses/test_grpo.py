"""`GRPOLoss`, against its equations written out for one row at a time."""

import math
import re

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rlstore import Ragged, errors
from rlstore.losses import GRPOLoss
from rlstore.ragged import broadcast_rows, cat_rows, map_values, slice_rows
from rlstore.tokens import split_by_budget

LENGTHS = [5, 1, 9, 3, 0, 12, 7, 4]
OPTIONS = {"clip_low": 0.1, "clip_high": 0.3, "kl_coeff": 0.5}
MEANS = pytest.mark.parametrize("mean", ["token", "sequence"])


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def rollouts(form=Ragged.from_list, lengths=LENGTHS):
    """A weight for each token, which stands for the model, and a batch. Row 1 is all masked."""
    weights = (-torch.rand(sum(lengths))).requires_grad_()
    mask = torch.rand(len(weights)) < 0.7
    mask[lengths[0] : lengths[0] + lengths[1]] = False
    flat = {
        "mask": mask,
        "place": torch.arange(len(weights)),
        "log_prob": (weights.detach() + 0.3 * torch.randn(len(mask))).masked_fill(~mask, math.nan),
        "ref_log_prob": (-torch.rand(len(mask))).masked_fill(~mask, -math.inf),
    }
    entries = {key: form(values.split(lengths)) for key, values in flat.items()}
    return weights, TensorDict(entries | {"advantage": torch.randn(len(lengths))}, [len(lengths)])


def model(weights, data):
    return map_values(lambda places: weights[places], data["place"])


def with_gradient(terms, weights):
    total = terms["loss_objective"] + terms["loss_kl"]
    return dict(terms) | {"gradient": torch.autograd.grad(total, weights)[0]}


def by_row(weights, data, mean):
    rows = []
    for i, advantage in enumerate(data["advantage"]):
        row = {key: data[key].rows()[i] for key in ("mask", "place", "log_prob", "ref_log_prob")}
        mask = row["mask"]
        new, old, ref = (
            weights[row["place"][mask]],
            row["log_prob"][mask],
            row["ref_log_prob"][mask],
        )
        ratio = (new - old).exp()
        objective = -torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.3) * advantage)
        kl = (ref - new).exp() - (ref - new) - 1
        rows.append(torch.stack([objective, kl / 2, kl, (ratio < 0.9) | (ratio > 1.3), old - new]))
    means = [row.mean(1, keepdim=True) for row in rows if row.numel()]
    found = torch.cat(rows if mean == "token" else means, 1).mean(1)
    names = ("loss_objective", "loss_kl", "kl_to_ref", "clip_fraction", "kl_approx")
    return with_gradient(dict(zip(names, found, strict=True)), weights)


@MEANS
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.reshape(2, 4),
        lambda data: data.apply(lambda x: x.nested() if isinstance(x, Ragged) else x[:, None]),
        lambda data: data.copy().set("advantage", broadcast_rows(data["advantage"], data["mask"])),
        lambda data: data.copy().set("mask", data["mask"].long()),
    ],
    ids=["Ragged", "groups", "jagged", "advantages of tokens", "integer mask"],
)
def test_the_terms_and_the_gradient(mean, change):
    weights, data = rollouts()
    terms = GRPOLoss(mean=mean, **OPTIONS)(model(weights, change(data)), change(data))
    assert [key for key, x in terms.items() if x.requires_grad] == ["loss_objective", "loss_kl"]
    assert_close(with_gradient(terms, weights), by_row(weights, data, mean))


@MEANS
def test_dense_rows(mean):
    weights, data = rollouts(lengths=[6] * 4)
    dense = data.apply(lambda x: x.padded()[0] if isinstance(x, Ragged) else x)
    terms = GRPOLoss(mean=mean, **OPTIONS)(weights.view(4, 6), dense)
    assert_close(with_gradient(terms, weights), by_row(weights, data, mean))


@MEANS
@pytest.mark.parametrize("form", [Ragged.from_list, jagged])
@pytest.mark.parametrize(("budget", "ranks"), [(12, 1), (25, 1), (12, 2), (12, 8)])
def test_parts_add_up_to_the_whole(mean, form, budget, ranks):
    (weights, data), loss = rollouts(form), GRPOLoss(mean=mean, **OPTIONS)
    whole = with_gradient(loss(model(weights, data), data), weights)
    total = loss.count(data) / ranks  # since ranks average their gradients
    parts = [
        with_gradient(loss(model(weights, data[rows]), data[rows], total=total), weights)
        for own in split_by_budget(LENGTHS, budget, ranks=ranks)
        for rows in own
    ]
    assert_close({key: sum(part[key] for part in parts) / ranks for key in whole}, whole)


def test_without_a_mask_or_old_log_probabilities_it_is_a_policy_gradient():
    weights, data = rollouts()
    loss = GRPOLoss(mask_key=None, log_prob_key=None)
    given = data.select("advantage").set("tokens", data["place"])
    terms = loss(model(weights, data), given, total=loss.count(given))
    terms["loss_objective"].backward()
    assert "loss_kl" not in terms
    assert_close(-weights.grad * 41, data["advantage"].repeat_interleave(torch.tensor(LENGTHS)))


@MEANS
def test_no_marked_token_and_a_ratio_that_overflows_are_finite(mean):
    (weights, data), loss = rollouts(), GRPOLoss(mean=mean, **OPTIONS)
    data.update({"log_prob": data["log_prob"] - 1000, "advantage": torch.ones(8)})
    found = with_gradient(loss(model(weights, data), data), weights)
    assert_close(found["loss_objective"], torch.tensor(-1.3))
    assert found["gradient"].isfinite().all()
    data["mask"] = data["mask"] & False
    found = with_gradient(loss(model(weights, data), data, total=loss.count(data)), weights)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("key", ["mask", "log_prob", "ref_log_prob"])
def test_a_value_of_another_length_names_its_row_and_the_advice_works(key):
    (weights, data), loss = rollouts(lengths=[3, 2, 4]), GRPOLoss(**OPTIONS)
    data["mask"] = Ragged.from_list([torch.arange(n) > 0 for n in (3, 2, 4)])
    for name in ("log_prob", "ref_log_prob"):
        data[name] = data[name].nan_to_num(0, 0, 0)
    wanted, rows = loss(model(weights, data), data), data[key].rows()
    data["index"] = torch.tensor([7, 8, 9])
    data[key] = Ragged.from_list([rows[0], rows[2], rows[1]])  # as many values in all
    with pytest.raises(errors.ShapeError, match=rf'"{key}".* 4 in row 1 \(slot 8\), which has 2'):
        loss(model(weights, data), data)
    data[key] = slice_rows(Ragged.from_list(rows), 1)
    with pytest.raises(errors.ShapeError, match="zeros before it"):
        loss(model(weights, data), data)
    data[key] = cat_rows([torch.zeros(3, 1, dtype=rows[0].dtype), data[key]])
    assert_close(loss(model(weights, data), data), wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda loss, new, data: loss(new, data.exclude("mask")), "mask_key=None"),
        (lambda loss, new, data: loss(new, data.exclude("log_prob")), "log_prob_key=None"),
        (lambda loss, new, data: loss(new, data.exclude("ref_log_prob")), '"ref_log_prob"'),
        (lambda loss, new, data: loss(new, data.exclude("advantage")), "group_advantage"),
        (lambda loss, new, data: loss(new, data.set("advantage", torch.ones(8, 8))), "row 0"),
        (lambda loss, new, data: loss(new, data.set("advantage", torch.ones(8) / 0)), "is inf"),
        (lambda loss, new, data: loss(new, data.set("mask", data["mask"] | True)), "nan in row"),
        (lambda loss, new, data: loss(new, data.set("mask", data["place"])), "only 0 and 1"),
        (lambda loss, new, data: loss(new, data.set("log_prob", torch.ones(8))), "is dense"),
        (lambda loss, new, data: loss(new[:3], data), "must have 8 rows"),
        (lambda loss, new, data: loss(data, new), "loss(log_prob, batch)"),
        (lambda loss, new, data: loss(new, data, total=0), "count(batch)"),
        (lambda loss, new, data: loss(new, data, total=data), "total"),
        (lambda *_: GRPOLoss(mean="batch"), "sequence"),
        (lambda *_: GRPOLoss(clip_low=1.0), "clip_low"),
    ],
)
def test_refusals(call, message):
    weights, data = rollouts()
    with pytest.raises(errors.Error, match=re.escape(message)):
        call(GRPOLoss(**OPTIONS), model(weights, data), data)
