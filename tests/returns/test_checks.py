"""What the estimators refuse."""

import math

import pytest
import torch

from rlstore import returns
from rlstore.errors import ArgumentError, DtypeError, ShapeError, UnsupportedError
from tests.returns.reference import NAMES, SCANS, assert_close, call, expected, random_steps

GAE = "generalized_advantage_estimate"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(3, 5), (5, 3, 1), (1, 5, 1), (3, 4, 1)])
def test_shapes_that_disagree_are_all_given(name, shape):
    steps = random_steps(3, 5, 1) | {"done": torch.zeros(shape, dtype=torch.bool)}
    with pytest.raises(ShapeError) as error:
        call(name, steps, 1)
    assert f"done {shape}" in str(error.value)
    assert "reward (3, 5, 1)" in str(error.value)
    assert ("terminated (3, 5, 1)" in str(error.value)) == (name != "reward2go")


@pytest.mark.parametrize("name", SCANS)
def test_time_is_never_guessed_among_three_dimensions(name):
    with pytest.raises(ArgumentError, match=r"\(3, 5, 1\), so time_dim must say"):
        call(name, random_steps(3, 5, 1))


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_time_is_first_in_one_or_two_dimensions(shape):
    steps = random_steps(*shape)
    assert_close(call(GAE, steps), expected(GAE, steps, 0))


@pytest.mark.parametrize("time_dim", [3, -4, 1.0, True, "time"])
def test_a_time_dim_that_is_no_dimension(time_dim):
    with pytest.raises(ArgumentError, match="time_dim must be a dimension.*from -3 to 2"):
        call(GAE, random_steps(3, 5, 1), time_dim)


def test_a_single_number_has_no_time():
    steps = random_steps()
    with pytest.raises(ShapeError, match="no time dimension"):
        call(GAE, steps, 0)
    assert call("td0_return_estimate", steps)[0].shape == ()


@pytest.mark.parametrize("name", [GAE, "td_lambda_return_estimate"])
@pytest.mark.parametrize("key", ["gamma", "lmbda"])
@pytest.mark.parametrize("bad", [-0.5, 1.5, math.nan, math.inf])
def test_rates_out_of_range(backend, name, key, bad):
    steps = random_steps(3, 5, 1)
    per_step = torch.rand(3, 5, 1)
    per_step[2, 4] = bad
    for rate in (bad, torch.tensor(bad), per_step, per_step.clone().requires_grad_()):
        error, found = (ArgumentError, f".* {bad}")
        if backend == "kernel" and rate is per_step:  # a kernel's assertion can't name the value
            error, found = RuntimeError, ""
        with pytest.raises(error, match=f"{key} must be a number from 0 to 1{found}"):
            call(name, steps | {key: rate}, 1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [1 + 1e-12, 2, None, "0.9", True, [0.9]])
def test_a_gamma_that_is_no_rate(name, bad):
    with pytest.raises(ArgumentError, match="gamma must be a number from 0 to 1"):
        call(name, random_steps(5, 1) | {"gamma": bad}, 0)


@pytest.mark.parametrize("key", ["rho_thresh", "c_thresh"])
@pytest.mark.parametrize("bad", [-1.0, math.nan])
def test_thresholds_out_of_range(key, bad):
    with pytest.raises(ArgumentError, match=f"{key} must be a number of at least 0"):
        call("vtrace_advantage_estimate", random_steps(5, 1) | {key: bad})


@pytest.mark.parametrize("shape", [(4, 1), (4, 4), (4, 4, 2), (0,)])
def test_a_gamma_tensor_is_not_aligned_by_guesswork(shape):
    with pytest.raises(ShapeError, match=r"gamma has shape .* have \(4, 4, 1\)"):
        call(GAE, random_steps(4, 4, 1) | {"gamma": torch.rand(shape)}, 0)


@pytest.mark.parametrize("key", ["done", "terminated"])
@pytest.mark.parametrize("bad", [0.5, 2, -1, math.nan])
def test_flags_that_are_not_zero_or_one(key, bad):
    with pytest.raises(ArgumentError, match=f"{key} must hold booleans.* holds {bad}"):
        call(GAE, random_steps(3) | {key: torch.tensor([0, bad, 1])}, 0)


@pytest.mark.parametrize("key", ["state_value", "reward", "done"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.Tensor.numpy, "must be a tensor, but is a ndarray"),
        (lambda x: None, "must be a tensor, but is a NoneType"),
        (lambda x: 0.0, "must be a tensor, but is a float"),
        (torch.Tensor.to_sparse, "must be dense"),
        (torch.Tensor.to_sparse_csr, "must be dense"),
        (lambda x: x.to("meta"), "meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_inputs_of_the_wrong_kind(key, spoil, message):
    steps = random_steps(5, 1)
    with pytest.raises(DtypeError, match=f"{key} {message}"):
        call("td_lambda_advantage_estimate", steps | {key: spoil(steps[key])}, 0)


def test_complex_and_boolean_numbers():
    steps = random_steps(5, 1)
    with pytest.raises(DtypeError, match="reward torch.complex64"):
        call(GAE, steps | {"reward": steps["reward"] * 1j}, 0)
    with pytest.raises(DtypeError, match="gamma must be a dense tensor of real numbers"):
        call(GAE, steps | {"gamma": steps["done"]}, 0)


def test_rolling_gamma():
    name, steps = "td1_return_estimate", random_steps(5, 1)
    for rolling in (True, False):
        assert_close(call(name, steps | {"rolling_gamma": rolling}), expected(name, steps, 0))
    with pytest.raises(UnsupportedError, match="rolling_gamma=False"):
        call(name, steps | {"rolling_gamma": False, "gamma": torch.rand(5, 1)})
    with pytest.raises(ArgumentError, match="rolling_gamma must be True or False, but is -2"):
        call(name, steps | {"rolling_gamma": -2})


def test_an_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'gae_estimate'"):
        _ = returns.gae_estimate
