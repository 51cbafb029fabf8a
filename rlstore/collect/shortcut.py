"""Calls the network inside a plain TensorDictModule directly.

The wrapper takes about as long as a small network does. Any option, hook or subclass that could
make it do more than pass tensors in and out rules the short cut out.
"""

from collections.abc import Collection, Mapping
from typing import Any

from tensordict.nn import TensorDictModule, skip_existing
from torch import Tensor

from rlstore.returns.layers import is_plain
from rlstore.schema.keys import Key, as_key


class Shortcut:
    """Stands in for a TensorDictModule, and calls its network on tensors."""

    def __init__(self, policy: TensorDictModule) -> None:
        self.network = policy.module
        self.gave_one_tensor = False  # whether the network has returned that, and not a tuple
        self.in_keys = [as_key(key) for key in policy.in_keys]
        self._out_keys = [as_key(key) for key in policy.out_keys]

    def __call__(self, given: Mapping[Key, object]) -> dict[Key, object] | TensorDictModule:
        """The outputs by key or, unless they are tensors of one kind, a module that writes them."""
        result = self.network(*[given[key] for key in self.in_keys])
        keys = self._out_keys
        if type(result) is Tensor and len(keys) == 1:
            self.gave_one_tensor = True
            return {keys[0]: result}
        if type(result) is tuple and [*map(type, result)] == [Tensor] * len(keys):
            return dict(zip(keys, result, strict=True))
        values = result if type(result) is tuple else (result,)
        if len(values) == len(keys) and all(isinstance(x, Tensor) and x.is_nested for x in values):
            return dict(zip(keys, values, strict=True))
        return TensorDictModule(lambda: result, [], keys)


def shortcut_of(policy: Any, available: Collection[Key]) -> Shortcut | None:
    """A `Shortcut` for `policy`, if it is plain and reads only the keys `available`."""
    plain = (
        is_plain(policy)
        and policy.inplace is True
        and "_" not in policy.out_keys
        and all(as_key(key) in available for key in policy.in_keys)
        and not skip_existing()
    )
    return Shortcut(policy) if plain else None
