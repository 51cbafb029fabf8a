"""The last observation of an episode, from a simulator that has already begun the next one."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rlstore.collect.finals import (
    are_singles,
    finals_in,
    overlooked,
    warn_of_stand_in,
    watch_steps,
)
from rlstore.collect.interfaces import BatchedEnv, autoreset_of, layers
from rlstore.collect.tensors.alarms import Alarms
from rlstore.collect.tensors.leftovers import Leftovers, Stamp, differences
from rlstore.collect.tensors.observations import Observations, leaves_of
from rlstore.errors import UnsupportedError
from rlstore.schema.keys import Key


def by_row(mask: Tensor, bundle: Tensor) -> Tensor:
    """A mask with one value, or one for each environment, shaped to broadcast over `bundle`."""
    return mask.reshape(-1, *[1] * (bundle.ndim - 1))


class Finals:
    """Finds the final observations in each step's info. `info` is that of the first reset.

    Where the simulator has none for this step, the observation before the step stands in. Unlike
    the first of the next episode, that is close to the final one, so a time-out can bootstrap
    from it.
    """

    def __init__(
        self,
        env: BatchedEnv,
        info: object,
        observations: Observations,
        alarms: Alarms,
        cleanup: ExitStack,
    ) -> None:
        self._name, self._observations, self._alarms = str(env), observations, alarms
        self._undeclared = autoreset_of(env) is None
        self._leftovers = Leftovers()
        self._leftovers.renewed(finals_in(info)[0])
        self._beneath: tuple[Stamp, Stamp] | None = None
        if len(list(layers(env))) > 1:
            watch_steps(env, self._note, cleanup)

    def read(
        self,
        info: object,
        before: list[Tensor],
        seen: list[Tensor],
        done: Tensor,
        terminated: Tensor,
    ) -> list[Tensor]:
        """Bundles that hold the final observation in each row that is `done`."""
        finals, mask = finals_in(info)
        renewed = self._leftovers.renewed(finals)
        if renewed is False:
            self._expect_none(done, terminated)
            return before
        self._undeclared = False
        if are_singles(finals):
            bundles, mask = self._batched(finals, before), [x is not None for x in finals]
        else:
            # A key that the final observation lacks counts as overwritten, below.
            following = {e.key: x for e, x in zip(self._observations.specs, seen, strict=True)}
            leaves = self._wanted(leaves_of(finals))
            if leaves.keys() <= following.keys():
                leaves = following | leaves
            bundles = self._observations.read(leaves, "final observation")
            self._check_wrappers(finals, seen)
        # What shares its memory with the returned observation was overwritten by the reset.
        for i, (final, fresh) in enumerate(zip(bundles, seen, strict=True)):
            if final is fresh or final.data_ptr() == fresh.data_ptr() != 0:
                self._expect_none(done, terminated)
                bundles[i] = before[i]

        known = None if renewed is True else renewed
        if mask is not None:
            mask = torch.as_tensor(mask, dtype=torch.bool, device=done.device).reshape(-1)
            known = mask if known is None else mask & known
        if known is not None:
            self._expect_none(done & ~known, terminated)
            bundles = [x.where(by_row(known, x), y) for x, y in zip(bundles, before, strict=True)]
        return bundles

    def _wanted(self, leaves: dict[Key, Any]) -> dict[Key, Any]:
        """Without the keys that a wrapper has left out. If none remains, all, to be refused."""
        keys = [spec.key for spec in self._observations.specs]
        return {key: leaves[key] for key in keys if key in leaves} or leaves

    def _batched(self, singles: Iterable[object], before: list[Tensor]) -> list[Tensor]:
        """Gymnasium's own form, with an item or None for each environment, as whole bundles."""
        bundles = [bundle.clone() for bundle in before]
        for row, single in enumerate(singles):
            if single is not None:
                leaves = leaves_of(single)
                for spec, bundle in zip(self._observations.specs, bundles, strict=True):
                    bundle[row] = torch.as_tensor(leaves[spec.key])
        return bundles

    def _expect_none(self, unknown: Tensor, terminated: Tensor) -> None:
        """Speak up if an episode ended in a row whose final observation is unknown."""
        if self._undeclared:
            self._alarms.watch("mode", unknown, self._refuse_undeclared)
        elif "time-out" not in self._alarms.reported:
            self._alarms.watch("time-out", unknown > terminated, self._warn)

    def _refuse_undeclared(self) -> None:
        raise UnsupportedError(
            f"{self._name} ended an episode with no final observation in its info, and doesn't say "
            'when it resets.\nSet its metadata["autoreset_mode"] to the mode that it has.'
        )

    def _warn(self) -> None:
        warn_of_stand_in(self._name)

    def _note(self, seen: object, info: object) -> None:
        finals = finals_in(info)[0]
        self._beneath = None if finals is None else (Stamp(seen), Stamp(finals))

    def _check_wrappers(self, finals: object, seen: list[Tensor]) -> None:
        """Refuse final observations that the wrappers left alone, if they changed the others."""
        if self._beneath is None or self._beneath[1] != Stamp(finals):
            return
        stamp = self._beneath[0]
        if stamp != Stamp(stamp.leaves):  # they were edited in place
            self._refuse_wrappers()
        leaves = self._wanted(stamp.by_key)
        originals = self._observations.read(leaves, "observation beneath its wrappers")
        for ours, theirs in zip(seen, originals, strict=True):
            if ours is not theirs:
                self._alarms.watch("wrappers", differences(ours, theirs), self._refuse_wrappers)

    def _refuse_wrappers(self) -> None:
        raise overlooked(self._name)
