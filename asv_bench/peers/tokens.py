"""`split_by_budget` against its limits, and `token_log_probs` beside torch's own functions."""

import math
import statistics
import timeit
from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import cross_entropy

from asv_bench.rows import Faster, Limit, Race, Row
from asv_bench.workloads import Operation, segments, tokens


def split_time() -> float:
    split = tokens.split()
    split()
    return 1e3 * statistics.median(timeit.repeat(split, number=1, repeat=21))


def split_excess() -> float:
    """The micro-batches beyond those that the tokens would fill if rows could be cut."""
    fewest = math.ceil(int(tokens.lengths().sum()) / tokens.BUDGET / tokens.RANKS)
    return 100 * (len(tokens.split()()[0]) / fewest - 1)


def by_torch(fused: bool, passes: str) -> Operation:
    """Each place's log-probability of the next id, with no care for the rows' boundaries."""
    logits, ids = tokens.logits_and_ids(passes, "cpu")

    def call() -> Tensor:
        if fused:
            return -cross_entropy(logits.squeeze(0), ids.roll(-1), reduction="none")
        return logits.squeeze(0).log_softmax(1).gather(1, ids.roll(-1)[:, None])

    return segments.timed(call, logits, passes)


def rows(device: str) -> Iterator[Row]:
    yield Limit("split 8,192 rows among 8 ranks", split_time, 20, "ms")
    yield Limit("its micro-batches beyond the fewest possible", split_excess, 3, "%")
    for passes in segments.PASSES:
        contenders = {
            "rlstore": partial(tokens.log_probs, passes),
            "plain torch": [partial(by_torch, fused, passes) for fused in (False, True)],
        }
        yield Race(
            f"log-probabilities of 512 tokens, {passes}", contenders, [Faster(1, "plain torch")]
        )
