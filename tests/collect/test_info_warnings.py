"""Warnings about the values that `info=` keeps."""

import re
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from rlstore import Collector
from tests.collect.tensors.support import Skill
from tests.collect.test_infos import Telling

NOW = 1_700_000_001.5


def told(step=0, last=True):
    return {"time": NOW, "x_speed": 1.0, **({"episode": {"length": 3}} if last else {})}


class Simulator(Skill):
    def step(self, actions):
        *outcome, info = super().step(actions)
        info |= told()
        if "final_observation" in info:
            info["final_info"] = told()
        return *outcome, info


def agents():
    pytest.importorskip("pettingzoo")
    from tests.collect.agents.support import Crowd

    class Talking(Crowd):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, {name: told() for name in infos}

    return Talking()


ENVS = {
    "single": partial(Telling, told),
    "same step": lambda: SyncVectorEnv([partial(Telling, told)], autoreset_mode="SameStep"),
    "simulator": Simulator,
    "agents": agents,
}
envs = pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)


def collected(make, info, **options):
    """The last of two batches, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        *_, steps = Collector(make(), frames_per_batch=6, total_frames=12, info=info, **options)
    return steps, [str(each.message) for each in caught]


@envs
def test_a_timestamp_that_float32_spoils(make):
    steps, messages = collected(make, {"time": 0.0, "x_speed": 0.0})
    assert messages and all("time" in message and "float32" in message for message in messages)
    named = re.search(r"dtypes=\{(.*): torch.float64\}", messages[0])[1]
    dtypes = {tuple(re.findall(r"\w+", named)): torch.float64}
    steps, messages = collected(make, {"time": 0.0}, dtypes=dtypes)
    (key,) = [key for key in steps.keys() if key[-1] == "time"]  # noqa: SIM118
    values = steps[key]
    values = values if type(values) is torch.Tensor else values.values()
    assert not messages and NOW in np.unique(values)


@envs
def test_a_misspelt_key_is_named_once_and_a_rare_one_never(make):
    info = {"tme": 0.0, "episode": {"lenght": 0}, "won": False, "x_speed": 0.0, "y_speed": 0.0}
    _, messages = collected(make, info)
    meant = sorted(message.partition("Did you mean ")[2] for message in messages)
    assert meant == ['"time"?', '("episode", "length")?']
