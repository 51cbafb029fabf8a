"""Notices final observations that an earlier step left in a simulator's info."""

import torch
from torch import Tensor

from rlstore.collect.finals import are_singles
from rlstore.collect.tensors.observations import is_numeric, leaves_of
from rlstore.schema.arrays import from_user_array

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stamp:
    """The identities and versions of the tensors in a value.

    Two stamps are equal if they are of the same objects, and torch wrote to none in between.
    """

    def __init__(self, value: object) -> None:
        self.by_key = leaves_of(value)
        self.leaves = tuple(self.by_key.values())  # alive, so that their ids aren't reused
        self._marks = [
            (id(x), x._version if isinstance(x, Tensor) and not x.is_inference() else None)
            for x in self.leaves
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stamp) and self._marks == other._marks


class Leftovers:
    """Tells new final observations from those that an earlier step left in the info.

    New ones are other tensors, or ones that torch has written to since. A simulator that has shown
    neither sign may be writing with kernels of its own, so its values are compared.
    """

    def __init__(self) -> None:
        self._stamp: Stamp | None = None
        self._copies: list[Tensor] = []
        self._shows_signs = False

    def renewed(self, finals: object) -> bool | Tensor:
        """Whether this step gave `finals`. If only the device knows, the answer is a tensor."""
        finals = tuple(finals) if are_singles(finals) else finals
        earlier, self._stamp = self._stamp, None if finals is None else Stamp(finals)
        if self._stamp is None:
            return False
        renewed = self._stamp != earlier
        self._shows_signs |= renewed and earlier is not None
        leaves = [from_user_array(x) if is_numeric(x) else x for x in self._stamp.leaves]
        if not (tensors := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
            return True  # each environment has None, or the reader refuses them
        copies = self._copies
        self._copies = [] if self._shows_signs else [tensor.clone() for tensor in tensors]
        if renewed or self._shows_signs:
            return renewed
        changes = [differences(*pair).any() for pair in zip(tensors, copies, strict=True)]
        return torch.stack([change.to(changes[0].device) for change in changes]).any()


def differences(ours: Tensor, theirs: Tensor) -> Tensor:
    """Where the bits differ, so that NaN equals NaN."""
    bits = _BITS.get(ours.itemsize, ours.dtype)
    return ours.view(bits) != theirs.view(bits)
