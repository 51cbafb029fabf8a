"""The record of what a policy writes besides its action."""

from collections.abc import Mapping

from torch import Tensor

from rlstore.collect.tracks import check_width, dense_variable, workspace_of
from rlstore.schema.arrays import is_plain
from rlstore.schema.keys import Key
from rlstore.schema.tree import nest
from rlstore.workspace.core import Workspace


class Outputs:
    """Records what a policy writes besides its action, for `steps` steps in `count` environments.

    Tensors that keep their shape go into tracks of the batch's length, which never have to grow.
    At the first value of any other kind, all move to a Workspace, which takes or refuses it.
    """

    def __init__(self, steps: int, count: int) -> None:
        self._steps, self._count = steps, count
        self._tracks: dict[Key, Tensor] = {}
        self._general: Workspace | None = None

    def write(self, t: int, written: Mapping[Key, object]) -> None:
        if self._general is None:
            fitting = {k: x for k, x in written.items() if is_plain(x) and self._fits(k, x)}
            if len(fitting) == len(written):
                for key, value in fitting.items():
                    self._tracks[key][t] = value
                return
            self._general = Workspace()
            for earlier in range(t):
                self._general[earlier] = nest({k: x[earlier] for k, x in self._tracks.items()})
        self._general[t] = nest(written)
        check_width(self._general, self._count)

    def _fits(self, key: Key, value: Tensor) -> bool:
        if value.shape[:1] != (self._count,):
            return False
        if (track := self._tracks.get(key)) is None:
            track = self._tracks[key] = value.new_empty(self._steps, *value.shape)
        alike = track.shape[1:] == value.shape and track.dtype is value.dtype
        return alike and track.device == value.device

    def workspace(self) -> Workspace:
        if self._general is not None:
            return self._general
        return workspace_of({key: dense_variable(track) for key, track in self._tracks.items()})
