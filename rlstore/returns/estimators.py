"""Returns and advantages, with TorchRL's names and argument order.

All tensors of a call have one shape. `terminated` (by default `done`) stops bootstrapping; `done`
ends the episode, as does the last step. Below, r is the reward, V and V' are the values of a step's
state and next state, and V' is zero where terminated.
"""

from torch import Tensor

from rlstore.kernels.scan_torch import Rate
from rlstore.returns.checks import check_rolling
from rlstore.returns.evaluate import Method, evaluate

_RATES = ("gamma", "lmbda")
_NUMBERS = ("reward", "next_state_value", "state_value")
GAE_METHOD = Method("gae", _RATES, _NUMBERS, results=2)
_TD0_RETURN = Method("td0", _RATES[:1], _NUMBERS[:2])
_TD0_ADVANTAGE = Method("td0", _RATES[:1], _NUMBERS)
_LAMBDA_RETURN = Method("td_lambda", _RATES, _NUMBERS[:2])
_LAMBDA_ADVANTAGE = Method("td_lambda", _RATES, _NUMBERS)
_REWARD_TO_GO = Method("td_lambda", _RATES, _NUMBERS[:1])
_VTRACE = Method(
    "vtrace", ("gamma", "rho_thresh", "c_thresh"), (*_NUMBERS, "log_pi", "log_mu"), results=2
)


def generalized_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalized advantages and their value targets, `(A, A + V)` (Schulman et al., 2016).

    A[t] = r + γ V' - V + γ λ A[t + 1], without the last term at an episode's end.

    Args:
        gamma, lmbda: γ and λ, in [0, 1]: numbers, or tensors with a value for each step.
        state_value, next_state_value, reward: V, V' and r, all of one shape. They may be
            ragged.
        done: the flags that end an episode, in that shape. The last step ends one too.
        terminated: the flags where V' counts as 0. By default they are `done`.
        time_dim: the dimension of time. It is required with more than two dimensions, and is
            otherwise the first.
    """
    terminated = done if terminated is None else terminated
    inputs = (gamma, lmbda, done, terminated, reward, next_state_value, state_value)
    advantage, target = evaluate(GAE_METHOD, inputs, time_dim)
    return advantage, target


def td0_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """The one-step return, r + γ V'.

    The arguments are as for `generalized_advantage_estimate`. The fourth is `terminated`, and
    `done` only stands in if that is missing.
    """
    terminated = done if terminated is None else terminated
    inputs = (gamma, terminated if done is None else done, terminated, reward, next_state_value)
    return evaluate(_TD0_RETURN, inputs)[0]


def td0_advantage_estimate(
    gamma: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
) -> Tensor:
    """The TD error, r + γ V' - V.

    The arguments are as for `generalized_advantage_estimate`.
    """
    terminated = done if terminated is None else terminated
    inputs = (gamma, done, terminated, reward, next_state_value, state_value)
    return evaluate(_TD0_ADVANTAGE, inputs)[0]


def td1_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int | None = None,
) -> Tensor:
    """The discounted return: G[t] = r + γ G[t + 1], or r + γ V' at an episode's end.

    The arguments are as for `td_lambda_return_estimate`.
    """
    return td_lambda_return_estimate(
        gamma, 1.0, next_state_value, reward, done, terminated, rolling_gamma, time_dim=time_dim
    )


def td1_advantage_estimate(
    gamma: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int | None = None,
) -> Tensor:
    """The advantage by the discounted return: `td1_return_estimate` less `state_value`.

    The arguments are as for `td_lambda_return_estimate`.
    """
    return td_lambda_advantage_estimate(
        gamma, 1.0, state_value, next_state_value, reward, done, terminated, rolling_gamma, time_dim
    )


def td_lambda_return_estimate(
    gamma: Rate,
    lmbda: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int | None = None,
) -> Tensor:
    """The λ-return (Sutton, 1988).

    G[t] = r + γ ((1 - λ) V' + λ G[t + 1]), or r + γ V' at an episode's end.

    Args:
        gamma, lmbda, next_state_value, reward, done, terminated, time_dim: as for
            `generalized_advantage_estimate`.
        rolling_gamma: TorchRL's switch. False is refused if a rate has several values.
    """
    check_rolling(rolling_gamma, gamma, lmbda)
    terminated = done if terminated is None else terminated
    inputs = (gamma, lmbda, done, terminated, reward, next_state_value)
    return evaluate(_LAMBDA_RETURN, inputs, time_dim)[0]


def td_lambda_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int | None = None,
) -> Tensor:
    """The advantage by the λ-return: that return less `state_value`.

    The arguments are as for `td_lambda_return_estimate`.
    """
    check_rolling(rolling_gamma, gamma, lmbda)
    terminated = done if terminated is None else terminated
    inputs = (gamma, lmbda, done, terminated, reward, next_state_value, state_value)
    return evaluate(_LAMBDA_ADVANTAGE, inputs, time_dim)[0]


def vtrace_advantage_estimate(
    gamma: Rate,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: Rate = 1.0,
    c_thresh: Rate = 1.0,
    time_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Policy-gradient advantages and V-trace targets, `(A, v)` (Espeholt et al., 2018).

    With ρ and c the ratio π / μ clipped at `rho_thresh` and `c_thresh`:

        v[t] = V + ρ (r + γ V' - V) + γ c (v[t + 1] - V[t + 1])
        A[t] = ρ (r + γ v[t + 1] - V)

    At an episode's end the first has no last term, and the second has V' for v[t + 1].

    `log_pi` and `log_mu` are the actions' log-probabilities under the learner and under the policy
    that acted. The other arguments are as for `generalized_advantage_estimate`.
    """
    rates, flags = (gamma, rho_thresh, c_thresh), (done, done if terminated is None else terminated)
    numbers = (reward, next_state_value, state_value, log_pi, log_mu)
    advantage, target = evaluate(_VTRACE, (*rates, *flags, *numbers), time_dim)
    return advantage, target


def reward2go(reward: Tensor, done: Tensor, gamma: Rate, *, time_dim: int | None = None) -> Tensor:
    """The discounted sum of the rewards to the episode's end, with nothing bootstrapped.

    The arguments are as for `generalized_advantage_estimate`.
    """
    return evaluate(_REWARD_TO_GO, (gamma, 1.0, done, done, reward), time_dim)[0]
