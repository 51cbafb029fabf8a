"""Notices a key of `info=` that looks misspelt."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from tensordict import TensorDictBase

from rlstore.arguments import warn
from rlstore.schema.keys import Key, show

_LIKENESS = 0.8  # at which "sucess" and "is_success" are both like "success"


class Spelling:
    """Warns, once, of each of `keys` that no info has had while one has a name much like it.

    That a key is absent says little, since it may come only with a rare success.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        self._unseen = {key: set[object]() for key in keys}  # and the names it was compared with
        self._asked = {key[: end + 1] for key in self._unseen for end in range(len(key))}

    def check(self, info: object) -> None:
        """Look at a list of infos, or at one dict of batched values."""
        if not self._unseen:
            return
        infos = list(info) if isinstance(info, (list, tuple)) else [info]
        infos += [x["final_info"] for x in infos if isinstance(x, dict) and "final_info" in x]
        for key in list(self._unseen):
            found = [_deepest(single, key) for single in infos]
            depth = max((depth for depth, _ in found), default=0)
            names = {name for reached, own in found if reached == depth for name in own}
            if depth == len(key) or self._warn(key, depth, names):
                del self._unseen[key]

    def _warn(self, key: Key, depth: int, names: set[object]) -> bool:
        """Warn if one of `names`, which stand where `key[depth]` would, is much like that."""
        if not (new := names - self._unseen[key]):
            return False
        self._unseen[key] |= new
        others = [x for x in new if type(x) is str and (*key[:depth], x) not in self._asked]
        others = [x for x in others if not x.startswith("_")]  # Gymnasium's masks of rows
        for name in get_close_matches(key[depth], others, 1, _LIKENESS):
            warn(
                f"info= names {show(key)}, which no info has had so far, so its default is stored."
                f"\nDid you mean {show((*key[:depth], name, *key[depth + 1 :]))}?"
            )
            return True
        return False


def _deepest(info: object, key: Key) -> tuple[int, Iterable[object]]:
    """How many names of `key` lead into `info`, and the names that it has there."""
    for depth, name in enumerate(key):
        if not isinstance(info, (dict, Mapping, TensorDictBase)):
            return depth, ()
        if name not in (names := info.keys()):
            return depth, names
        info = info[name]
    return len(key), ()
