"""A read stage: each item gets "age", its "id" less that of the oldest item."""

import numpy as np

from rlstore.buffer.stages import Stage


class Age(Stage):
    adds = ("age",)

    def read(self, contents, chains, request):
        ids, oldest = contents.schema.positions["id",], contents.slots.at(np.arange(1))
        (own,), (first,) = (contents.read_parts(ids, slots) for slots in (request.slots, oldest))
        return {"ages": own - first}

    def finish(self, batch, found):
        return {"age": found.output.later(found.array("ages").reshape(found.draw.shape))}
