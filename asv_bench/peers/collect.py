"""A frame of Pendulum beside a bare loop and TorchRL, and two workers beside one on Pong."""

import importlib
from collections.abc import Iterator
from functools import partial

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row, Within
from asv_bench.workloads import Operation, collect

PONG_FRAMES = 200


def torchrl(num_envs: int, frames: int) -> Operation:
    _torchrl.data()
    envs, collectors = (importlib.import_module(f"torchrl.{n}") for n in ("envs", "collectors"))
    make = partial(envs.GymEnv, collect.IDS["pendulum"])
    env = make() if num_envs == 1 else envs.SerialEnv(num_envs, make)
    policy = collect.policy(collect.make("pendulum"))
    options = {"frames_per_batch": frames, "auto_register_policy_transforms": False}
    return iter(collectors.Collector(env, policy, **options)).__next__


def rows(device: str) -> Iterator[Row]:
    for num_envs, limit in ((1, 1.5), (8, 1.3)):
        frames = collect.PENDULUM_STEPS * num_envs
        contenders = {
            "rlstore": partial(collect.batches, "pendulum", frames, num_envs),
            "bare": partial(collect.bare_pendulum, num_envs),
            "TorchRL": partial(torchrl, num_envs, frames // 4),
        }
        per = {"rlstore": frames, "bare": frames, "TorchRL": frames // 4}
        yield Race(
            f"Pendulum, {num_envs} env(s), a frame", contenders, [Within(limit, "bare")], per
        )
    contenders = {"rlstore": collect.function_pendulum, "bare": partial(collect.bare_pendulum, 1)}
    name = "Pendulum, 1 env, the policy a function, a frame"
    yield Race(name, contenders, [Within(1.5, "bare")], collect.PENDULUM_STEPS)
    # One worker with both environments calls the policy half as often as two workers together do.
    pong = partial(collect.batches, "pong", PONG_FRAMES)
    for name, num_envs in (("one env in each", 1), ("the same two envs", 2)):
        contenders = {
            "rlstore": partial(pong, 2, workers=2),
            "one worker": partial(pong, num_envs, workers=1),
        }
        name = f"Pong, two workers, {name}, a frame"
        yield Race(name, contenders, [Faster(1.6, "one worker")], PONG_FRAMES)
