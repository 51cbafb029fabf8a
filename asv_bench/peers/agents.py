"""A frame of each sort of PettingZoo environment, beside a bare loop."""

from collections.abc import Iterator
from functools import partial

from asv_bench.rows import Race, Row, Within
from asv_bench.workloads import agents

CASES = [
    ("spread", "dense"),
    ("spread", "jagged"),
    ("speaker_listener", "dense"),
    ("tictactoe", "dense"),
    ("tictactoe", "random"),
]


def rows(device: str) -> Iterator[Row]:
    for task, kind in CASES:
        for num_envs in (1, 8):
            contenders = {
                "rlstore": partial(agents.batches, task, num_envs, kind),
                "bare": partial(agents.bare, task, num_envs, kind),
            }
            name = f"{task}, {num_envs} env(s), {kind} policy, a frame"
            yield Race(name, contenders, [Within(1.3, "bare")], agents.FRAMES)
