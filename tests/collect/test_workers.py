"""Worker processes. Each takes seconds to start, so a test checks several things."""

import os
import sys
import time
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv
from tensordict.nn import TensorDictModule

from rlstore import Collector, errors
from tests.collect.support import (
    Counting,
    Sampling,
    assert_as_by_hand,
    contents,
    counting_pair,
    joined,
)


def test_lockstep_workers_give_what_one_process_gives():
    space = spaces.Dict(
        graph=spaces.Graph(spaces.Box(-1, 1, (3,)), spaces.Discrete(3)),
        rows=spaces.Sequence(spaces.Discrete(5)),
        text=spaces.Text(5),
        large=spaces.Box(0, 255, (2**14,), "uint8"),
    )
    step = torch.ones(1)

    def policy(data):
        return {"action": data["observation"], ("next", "count"): data["count"] + step}

    def run(workers):
        options = {"frames_per_batch": 12, "total_frames": 48, "num_envs": 3, "first_stream": 4}
        state, batches = {"count": torch.zeros(1)}, []
        step.fill_(1)
        collector = Collector(
            lambda: Sampling(space), policy, workers=workers, seed=1, initial_state=state, **options
        )
        for batch in collector:
            batches.append(batch)
            step.add_(1)
            collector.update_policy_weights_()
        return list(map(contents, batches))

    assert run(2) == run(0)


def test_asynchronous_workers_go_on_by_a_bounded_amount(tmp_path):
    class Logging(Counting):
        def step(self, action):
            with open(tmp_path / str(os.getpid()), "a") as log:
                log.write(".")
            return super().step(action)

    def taken():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    version = torch.zeros(1)

    def act(seen):
        threads = torch.full([1], torch.get_num_threads())
        return seen[:, 1].long() % 3, threads, version.clone(), torch.rand(1)

    policy = TensorDictModule(act, ["observation"], ["action", "threads", "version", "noise"])
    options = {"frames_per_batch": 5, "total_frames": 60, "num_envs": 2, "workers": 2}
    with Collector(Logging, policy, sync=False, **options) as collector:
        batches, deadline = [next(collector)], time.monotonic() + 30
        while taken() < 15 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.3)
        assert taken() == 15  # the batch that was taken, and one waiting in each worker
        version += 1
        batches += [next(collector) for _ in range(3)]
        collector.update_policy_weights_()
        batches += collector
    assert (len(batches), taken()) == (12, 60)
    assert not joined(batches[:4])["version"].any()
    assert (joined(batches)["threads"] == 1).all()
    assert len(joined(batches)["noise"].unique()) > 55
    for stream in (0, 1):
        own = [batch for batch in batches if batch["stream"][0] == stream]
        assert_as_by_hand(joined(own), [Counting()])
        late = [batch for batch in batches[4:] if batch in own][1:]
        assert all(batch["version"].all() for batch in late)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "ALE/Pong-v5"])
def test_real_environments_in_workers_equal_a_hand_written_loop_and_repeat(name):
    pytest.importorskip({"C": "gymnasium", "H": "mujoco", "A": "ale_py"}[name[0]])
    options = {"frames_per_batch": 40, "total_frames": 160, "num_envs": 2, "max_steps": 25}
    first, second = (joined(Collector(name, workers=2, seed=3, **options)) for _ in range(2))
    assert_as_by_hand(first, [gymnasium.make(name) for _ in range(2)], 3, 25)
    assert (first == second).all()
    assert not torch.equal(first["action"][:, 0], first["action"][:, 1])


@pytest.mark.slow
def test_each_worker_may_make_a_vector_environment_with_processes_of_its_own():
    make = partial(counting_pair, kind=AsyncVectorEnv)
    data = joined(Collector(make, frames_per_batch=8, total_frames=24, workers=2))
    assert data["stream"][0].tolist() == [0, 1, 2, 3]
    assert_as_by_hand(data, [Counting(length) for length in (3, 2, 3, 2)])
    with pytest.raises(errors.ArgumentError, match="Pass num_envs=2"):
        Collector(Counting, frames_per_batch=2, workers=2)


@pytest.mark.slow
def test_lambdas_and_classes_of_a_notebook_reach_the_workers(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    cell = f"""
import sys
sys.path[:] = {sys.path!r}
import gymnasium, torch, rlstore

class Paying(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 7.0

net = torch.nn.Linear(3, 1)
policy = lambda data: {{"action": net(data["observation"])}}
make = lambda: Paying(gymnasium.make("Pendulum-v1"))
with rlstore.Collector(make, policy, frames_per_batch=2, workers=1) as collector:
    steps = next(collector)
print(steps["next", "reward"].sum().item(), steps["action"].allclose(net(steps["observation"])))
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    assert (
        "".join(o.text for o in notebook.cells[0].outputs if o.get("name") == "stdout")
        == "14.0 True\n"
    )
