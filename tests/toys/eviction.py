"""An eviction rule: a full buffer takes nothing more."""

import numpy as np

from rlstore.storage.eviction import Eviction


class Refuse(Eviction):
    name = "refuse"

    def place(self, roster, contents, count, scores, salt):
        free = roster.free(count)
        return roster.placed(np.append(free, np.full(count - len(free), -1)))
