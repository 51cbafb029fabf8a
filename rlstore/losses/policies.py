"""A stochastic actor as the losses use it: draws, the stored action's probability, the entropy.

An action may have several numbers, and several parts with a distribution each. Its log-probability
and its entropy are the sums over all of them.
"""

from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
)
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution

from rlstore.errors import ArgumentError, DtypeError, EntryError, ShapeError
from rlstore.losses import networks
from rlstore.losses.batch import States, path_of, widened
from rlstore.ragged.operations import is_dense
from rlstore.returns import calling
from rlstore.returns.checks import holds
from rlstore.schema.keys import Key, is_under, listed, show

Distributions = dict[Key, Distribution]

_NAME, _ACTION = "actor_network", ("action",)
_OVERFLOW = (
    "actor_network's log-probabilities overflow float16. Call .float() on what it gives its "
    "distribution, or use bfloat16."
)


def check_policy(network: TensorDictModuleBase, draws: bool = False) -> TensorDictModuleBase:
    """Return `network`, if it gives a distribution over "action" or over the parts of an action.

    A loss that `draws` actions gives them to a critic, so they must be under "action".
    """
    if not (hasattr(network, "get_dist") and hasattr(network, "in_keys")):
        raise ArgumentError(
            f"actor_network must have get_dist(), but is a {type(network).__name__}. Use a "
            "ProbabilisticTensorDictSequential that ends in a ProbabilisticTensorDictModule."
        )
    drawn = [path_of(key) for key in getattr(network, "dist_sample_keys", ["action"])]
    if not drawn or ((draws or len(drawn) == 1) and any(key[0] != "action" for key in drawn)):
        raise EntryError(
            f'actor_network must draw "action", or keys under it, but draws {listed(drawn)}. '
            "Change the out_keys of its ProbabilisticTensorDictModule."
        )
    if _is_sequence(network):
        earlier: list[Key] = []
        for layer in _layers_of(network):
            if _is_head(layer):
                earlier += map(path_of, layer.dist_sample_keys)
            elif changed := [key for key in map(path_of, layer.out_keys) if key in earlier]:
                raise EntryError(
                    f"actor_network changes {listed(changed)} after drawing it, so the stored "
                    "action isn't the one drawn. Make that change in a wrapper of the environment."
                )
        if draws and _conditions_of(network):
            raise ArgumentError(
                f"This loss draws the parts of an action at once, but actor_network reads "
                f"{listed(_conditions_of(network))} to draw another. Make them independent."
            )
    return network


class Policy:
    """π(·|s) for each of the `states`, from `network`."""

    def __init__(self, network: TensorDictModuleBase, states: States) -> None:
        self.states, self.shape = states, states.shape
        self._is_flat = False  # whether the distributions are over the flattened steps
        inputs = networks.inputs_of(_NAME, network, states)
        try:
            self.parts = self._distributions(network, inputs)
        except Exception as error:
            networks.explain(error, _NAME, inputs, states)
            raise
        self.unsummed: list[torch.Size] = []  # the shapes of `stored_log_prob`'s terms

    def draw(self, count: int | None = None) -> tuple[Tensor | TensorDictBase, Tensor]:
        """A reparameterised action for each step, or `count` of them, and log π of it."""
        draws = torch.Size(() if count is None else (count,))
        actions, log_probs = {}, []
        for key, part in self.parts.items():
            if not part.has_rsample:
                raise ArgumentError(
                    f"This loss differentiates through actions, but a {type(part).__name__} has no "
                    "rsample(). Use a continuous distribution, such as TanhNormal."
                )
            action, log_prob = _draw(part, draws)
            actions[key] = self._in_shape(action, draws)
            log_probs.append(self._summed(log_prob, draws))
        log_prob = sum(log_probs[1:], log_probs[0])
        if _ACTION in actions:
            return actions[_ACTION], log_prob
        return TensorDict(actions, draws + self.shape).get("action"), log_prob

    def stored_log_prob(self) -> Tensor:
        """log π(a|s) of the batch's actions."""
        log_probs = []
        for key, part in self.parts.items():
            try:
                log_prob = part.log_prob(self._stored(key, part))
            except (ValueError, IndexError, RuntimeError) as error:
                if isinstance(error, ShapeError) or (
                    isinstance(error, RuntimeError) and "out of bounds" not in str(error)
                ):
                    raise
                raise ArgumentError(f"{show(key)} doesn't fit {_NAME}: {error!s:.400}") from error
            self.unsummed.append(self._in_shape(log_prob).shape)
            log_probs.append(self._summed(log_prob))
        return sum(log_probs[1:], log_probs[0])

    def entropy(self, samples: int) -> Tensor:
        """H[π(·|s)]: exact where a distribution knows it, and else the mean of `samples` draws."""
        entropies, draws = [], torch.Size([samples])
        for part in self.parts.values():
            try:
                entropies.append(self._summed(part.entropy()))
            except NotImplementedError:
                if part.has_rsample:
                    log_prob = self._summed(_draw(part, draws)[1], draws)
                else:  # the same value, with the score function's gradient
                    log_prob = self._summed(part.log_prob(part.sample(draws)), draws)
                    log_prob = log_prob.detach() * (1 + log_prob - log_prob.detach())
                entropies.append(-log_prob.mean(0))
        return sum(entropies[1:], entropies[0])

    def _distributions(
        self, network: TensorDictModuleBase, inputs: networks.Inputs
    ) -> Distributions:
        if len(self.shape) == 1 and (plain := networks.plain_distribution(network, inputs)):
            return _parts_of(*plain)
        data = networks.as_tensordict(inputs, self.states)
        if not _is_sequence(network):
            distribution, self._is_flat = calling.over_steps(network, _getter(network), data)
            return _parts_of(distribution, getattr(network, "dist_sample_keys", ["action"])[0])
        for key in _conditions_of(network):  # a later part is rated given the stored earlier ones
            data.set(key, self.states.stored(key))
        parts: Distributions = {}
        for layer in _layers_of(network, to_last_head=True):
            if _is_head(layer):
                parts |= _parts_of(layer.get_dist(data), layer.dist_sample_keys[0])
            else:
                data = calling.forward(layer, data)
        return parts

    def _stored(self, key: Key, part: Distribution) -> Tensor:
        """The stored part of each action, in the shape of its distribution."""
        action, mask = self.states.stored(key), self.states.mask
        if not is_dense(action):
            return action.reshape(-1) if self._is_flat else action
        own = part.batch_shape + part.event_shape
        shape = self.shape + own[1:] if self._is_flat else own
        if action.shape not in (shape, (*shape, 1)) and (*action.shape, 1) != shape:
            raise ShapeError(
                f"{show(key)} has shape {tuple(action.shape)}, but actor_network's actions have "
                f"shape {tuple(shape)}."
            )
        if action.shape != own:
            action = action.reshape(own)
        if isinstance(base := getattr(part, "base_dist", part), Bernoulli):
            action = action.to(base.logits.dtype)  # a MultiBinary space has integers
        if mask is None:
            return action
        real = mask.reshape(-1) if self._is_flat else mask
        real = real.reshape((*real.shape, *[1] * (action.ndim - real.ndim)))
        return torch.where(real, action, part.sample())  # padding needn't be a possible action

    def _in_shape(self, value: Tensor, draws: tuple[int, ...] = ()) -> Tensor:
        if not self._is_flat:
            return value
        return value.reshape((*draws, *self.shape, *value.shape[len(draws) + 1 :]))

    def _summed(self, log_prob: Tensor, draws: tuple[int, ...] = ()) -> Tensor:
        """One number for each step and draw, from one for each number of an action."""
        if log_prob.dtype is torch.float16 and not holds(log_prob.abs() != torch.inf, _OVERFLOW):
            raise DtypeError(_OVERFLOW)
        log_prob, shape = widened(self._in_shape(log_prob, draws)), (*draws, *self.shape)
        if log_prob.shape[: len(shape)] != shape:
            raise ShapeError(
                f"actor_network's log-probabilities must begin with the shape {shape}, to have "
                f"some for each step, but have {tuple(log_prob.shape)}. Its distribution must not "
                "count a batch dimension as part of an action."
            )
        return log_prob if log_prob.ndim == len(shape) else log_prob.flatten(len(shape)).sum(-1)


def _draw(part: Distribution, draws: torch.Size) -> tuple[Tensor, Tensor]:
    if hasattr(part, "rsample_and_log_prob"):
        return part.rsample_and_log_prob(draws)
    action = part.rsample(draws)
    return action, part.log_prob(action)


def _parts_of(distribution: Distribution, key: str | Key) -> Distributions:
    if isinstance(distribution, CompositeDistribution):
        return {path_of(name): part for name, part in distribution.dists.items()}
    return {path_of(key): distribution}


def _getter(network: TensorDictModuleBase) -> Callable[[TensorDictBase], Distribution]:
    """`network.get_dist`, which raises if the network has flattened the batch by itself."""

    def get_dist(data: TensorDictBase) -> Distribution:
        distribution = network.get_dist(data)
        found = getattr(distribution, "batch_shape", ())
        if found[:1] == (data.numel(),) and found[: data.batch_dims] != data.batch_size:
            raise ShapeError(f"actor_network's distribution has the batch shape {tuple(found)}.")
        return distribution

    return get_dist


def _is_sequence(network: TensorDictModuleBase) -> bool:
    """Whether `network.get_dist` only runs the network's parts, as tensordict wrote it."""
    kind: type[TensorDictModuleBase] = type(network)
    standard = ProbabilisticTensorDictSequential
    return (
        isinstance(network, standard)
        and kind.get_dist is standard.get_dist
        and kind.get_dist_params is standard.get_dist_params
        and kind.build_dist_from_params is standard.build_dist_from_params
    )


def _is_head(layer: nn.Module) -> bool:
    return isinstance(layer, (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential))


def _layers_of(
    network: TensorDictModuleBase, to_last_head: bool = False
) -> list[TensorDictModuleBase]:
    """The parts of a probabilistic sequence in order, with those of the ones nested in it."""

    def walk(sequence: TensorDictModuleBase) -> Iterator[nn.Module]:
        for part in calling.parts_of(sequence):
            yield from walk(part) if _is_sequence(part) else [part]

    layers = list(walk(network))
    while to_last_head and not _is_head(layers[-1]):
        layers.pop()
    return layers


def _conditions_of(network: TensorDictModuleBase) -> list[Key]:
    """The parts of an action that a probabilistic sequence reads in order to draw another."""
    drawn: list[Key] = []
    found = []
    for layer in _layers_of(network, to_last_head=True):
        for read in map(path_of, layer.in_keys):
            found += [key for key in drawn if is_under(key, read)]
        if _is_head(layer):
            drawn += map(path_of, layer.dist_sample_keys)
    return found
