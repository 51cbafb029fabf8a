"""On a real Ray of two nodes. It is all in one module, so that parallel runs start one cluster."""

import os
import runpy
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import rlstore
from rlstore import errors
from rlstore.distributed import LostShardError, RayCollector, RayReplayBuffer, init_local
from rlstore.distributed.local import LOOPBACK, on_loopback
from tests.buffer.support import RAGGED, assert_frequencies, assert_whole, buffer, item
from tests.buffer.test_reading import BOTH, assert_both, goal_steps
from tests.distributed.stand_ins import shards_of
from tests.support import ROOT

ray = pytest.importorskip("ray")
pytest.importorskip("gymnasium")
SMALL = {"num_cpus": 1, "object_store_memory": 100 << 20}


def add_node(**options):
    parameters = ray._private.parameter.RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address=LOOPBACK,
        include_log_monitor=False,
        dashboard_agent_listen_port=0,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **SMALL,
        **options,
    )
    with on_loopback():
        return ray._private.node.Node(parameters, head=False)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray writes one to ~/.ray
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        with init_local(**SMALL):
            second = add_node()
            yield second
        second.kill_all_processes(check_alive=False, wait=True)


pytestmark = pytest.mark.usefixtures("cluster")


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()))


def node_of(actor):
    return inside(actor, lambda: ray.get_runtime_context().get_node_id())


def kill(actor):
    os.kill(inside(actor, os.getpid), signal.SIGKILL)


def die_after_the_next_write(actor):
    def arm(shard):
        write = shard.write
        shard.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))

    ray.get(actor.__ray_call__.remote(arm))


@pytest.mark.slow
def test_a_reward_function_comes_from_the_shards_and_goes_to_tasks():
    def make():
        hindsight = rlstore.Hindsight(lambda achieved, goal: (goal - achieved).sum(-1), share=1)
        return buffer(size=20, **{**BOTH, "hindsight": hindsight})

    with RayReplayBuffer(make, 2) as rb:
        rb.extend(goal_steps())
        assert_both(rb.sample(12))
        ray.get(ray.remote(lambda rb: assert_both(rb.sample(12))).remote(rb))


def test_ray_stays_on_loopback_and_has_no_dashboard_process():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == [LOOPBACK] * 2
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    with pytest.raises(errors.StateError, match="connected to Ray already"):
        init_local()


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    """Shard 0 has a folder, and shard 1 has none. Starting an actor takes seconds."""
    folder = tmp_path_factory.mktemp("shard")

    def make(number):
        sampler = rlstore.PrioritizedSampler(alpha=1, beta=0.5, eps=0)
        if number:
            return buffer("tensor", sampler, 30, ragged=RAGGED)
        return buffer("memmap", sampler, 100, ragged=RAGGED, scratch_dir=folder, resume=True)

    with RayReplayBuffer(make, 2) as rb:
        yield rb


@pytest.fixture
def rb(shared):
    shared.empty()
    return shared


def items(numbers, shard):
    """The pixels take a batch past the size that Ray sends without its object store."""
    more = {"stream": shard, "pixels": np.zeros(20_000, np.uint8)}
    return [{**item(n), **more, "pixels": more["pixels"] + n} for n in numbers]


def test_draws_and_weights_are_right_across_nodes(rb):
    assert len(set(map(node_of, shards_of(rb)))) == 2
    priorities = torch.tensor([1.0] * 12 + [30.0, 0.25, 6.0])
    index = rb.extend(items(range(12), 0) + items(range(12, 15), 1))
    rb.update_priority(index, priorities)
    batches = [rb.sample(100) for _ in range(40)]
    assert_frequencies(torch.cat([each["id"] for each in batches]).bincount(), priorities)
    for batch in batches[:2]:  # the first comes through the object store, the second in chunks
        torch.testing.assert_close(batch["priority_weight"], (4 * priorities[batch["id"]]) ** -0.5)
        assert (batch["pixels"] == batch["id"][:, None]).all()
        assert_whole(batch.exclude("pixels", "stream"))


@pytest.mark.slow
def test_groups_from_two_nodes_reach_two_readers_once():
    def make():
        storage = rlstore.LazyTensorStorage(200, ragged=["tokens"], late=["reward"])
        sampler = rlstore.GroupSampler(size=2)
        return rlstore.ReplayBuffer(storage=storage, sampler=sampler, max_uses=1, eviction="wait")

    @ray.remote(num_cpus=0, max_retries=0)
    def generate(rb, member, groups):
        for group in groups:
            rollout = {
                "group": str(group),
                "id": 2 * group + member,
                "tokens": np.arange(group + 1),
            }
            index, generation = rb.add(rollout, return_generation=True)
            if group < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            rb.update(index, {"reward": group + member / 2}, generation)

    @ray.remote(num_cpus=0)
    def train(rb):
        batches = [rb.sample(4, timeout=200) for _ in range(5)]
        assert all(torch.equal(batch["reward"], batch["id"] / 2) for batch in batches)
        return [sorted(ids) for batch in batches for ids in batch["id"].tolist()]

    on = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    writers = [generate.options(scheduling_strategy=on(n["NodeID"], False)) for n in ray.nodes()]
    with RayReplayBuffer(make, 2) as rb:
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(writers[0].remote(rb, 0, [-1]))
        readers = [train.remote(rb) for _ in range(2)]
        ray.get([writer.remote(rb, i, range(40)) for i, writer in enumerate(writers[:2])])
        first, second = ray.get(readers)
        assert sorted(first + second) == [[2 * n, 2 * n + 1] for n in range(40)]
        with pytest.raises(errors.WaitError, match="group '-1' has 1 of its 2 members"):
            rb.sample(1, timeout=0)


def test_errors_come_back_as_themselves(rb, tmp_path):
    rb.extend(items([1], 0))
    with pytest.raises(errors.ShapeError, match='"dense" has shape') as caught:
        rb.add(items([1], 1)[0] | {"dense": torch.zeros(1)})
    assert type(caught.value) is errors.ShapeError
    rb.save(tmp_path)
    rb.extend(items([2], 1))
    rb.loads(tmp_path)
    max(tmp_path.glob("*/1/*.npy")).unlink()
    with pytest.raises(errors.DiskError) as caught:
        rb.loads(tmp_path)
    assert type(caught.value) is errors.DiskError
    assert rb[:]["id"].tolist() == [1]


def test_threads_write_to_the_same_shards(rb):
    def write(numbers):
        for number in numbers:
            rb.extend(items([number], number % 2))

    threads = [threading.Thread(target=write, args=[range(n, n + 10)]) for n in (0, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(rb[:]["id"].tolist()) == list(range(20))


@pytest.mark.slow
def test_a_killed_shard_keeps_its_writes_or_reports_their_loss(rb):
    durable, volatile = shards_of(rb)
    node = node_of(durable)
    rb.extend(items(range(4), 0) + items([50, 51], 1))
    die_after_the_next_write(durable)
    before = inside(durable, os.getpid)
    kill(volatile)
    index = rb.extend(items(range(4, 7), 0))
    assert inside(durable, os.getpid) != before
    assert node_of(durable) == node
    with pytest.raises(LostShardError, match="Shard 1 restarted without its items: it had 2"):
        rb.sample(4)
    assert index.tolist() == [4, 5, 6]
    rb.extend(items([52], 1))
    assert rb[:]["id"].tolist() == [*range(7), 52]


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("action", torch.tensor(0))

    def forward(self, step):
        if self.action < 0:
            return step.set("action", step["stream"] * 0).set("surprise", step["stream"])
        return step.set("action", self.action.expand(step.batch_size))


@pytest.mark.slow
def test_collectors_take_new_weights_and_outlive_a_kill():
    policy, options = Constant(), {"frames_per_batch": 40, "num_envs": 2, "seed": 0}
    with (
        RayReplayBuffer(lambda: buffer(draws="slices", size=1000)) as rb,
        RayCollector("CartPole-v1", policy, buffer=rb, num_collectors=2, **options) as collector,
    ):
        with pytest.raises(errors.ArgumentError, match="wait forever"):
            collector.wait(1)
        collector.start(70)
        assert collector.wait() == len(rb) == 80
        first = rb[:]
        assert not first["action"].any()
        assert set(first["stream"].tolist()) == {0, 1, 2, 3}
        ended = first["next", "episode_reward"][first["next", "done"]].tolist()
        assert sorted(collector.episode_returns()) == sorted(ended) != collector.episode_returns()

        policy.action += 1
        collector.update_policy_weights_()
        kill(collector._actors[1])
        collector.start(160)
        assert collector.wait(timeout=240) == len(rb) == 160
        later = rb[80:]
        assert later["action"].all()
        assert set(later["stream"].tolist()) == {0, 1, 2, 3}
        starts = rb[:]["observation"][rb[:]["is_init"][:, 0]]
        assert len(starts.unique(dim=0)) == len(starts)  # the restart repeats no episode
        slices = rb.sample(200)
        assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])

        policy.action -= 2
        collector.update_policy_weights_()
        collector.start()
        with pytest.raises(errors.EntryError, match='"surprise"'):
            collector.wait(1000, timeout=240)
        assert len(rb) == 160
    with pytest.raises(errors.StateError, match="closed"):
        len(rb)


def apex(tmp_path, monkeypatch, **flags):
    pytest.importorskip("tyro")
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "apex.py"))
    return example["main"](example["Flags"](out=tmp_path, **flags))


@pytest.mark.slow
def test_the_example_trains(tmp_path, monkeypatch):
    few = {"collectors": 1, "shards": 1, "episodes": 2, "final_episodes": 2}
    result = apex(tmp_path, monkeypatch, steps=400, random_steps=200, **few)
    assert 400 <= result["stored"] <= 500
    assert len(Path(tmp_path, "curve.csv").read_text().split()) == 3


@pytest.mark.slow
def test_the_example_learns(tmp_path, monkeypatch):
    assert apex(tmp_path, monkeypatch)["return"] >= 400


@pytest.mark.slow
def test_no_acknowledged_write_is_lost_or_doubled_by_kills_at_any_time(tmp_path):
    def make(number):
        return buffer("memmap", size=10**6, scratch_dir=tmp_path / str(number), resume=True)

    def write(rb, first):
        count = 0
        while not (tmp_path / "stop").exists():
            rb.extend({"id": torch.arange(6) + first + count, "x": torch.zeros(6, 8)})
            count += 6
        return list(range(first, first + count))

    with RayReplayBuffer(make, 2) as rb:
        writers = [ray.remote(write).remote(rb, first) for first in (0, 10**9)]
        for turn in range(4):
            size = len(rb)
            while len(rb) < size + 600:
                time.sleep(0.05)
            kill(shards_of(rb)[turn % 2])
        (tmp_path / "stop").touch()
        written = [number for numbers in ray.get(writers) for number in numbers]
        assert sorted(rb[:]["id"].tolist()) == written


@pytest.mark.slow
def test_a_shard_on_shared_storage_outlives_its_node(tmp_path):
    needs = {"resources": {"disk": 1}}
    doomed = add_node(**needs)
    with RayReplayBuffer(
        lambda: buffer("memmap", scratch_dir=tmp_path, resume=True), options=needs
    ) as rb:
        rb.extend(torch.arange(3))
        assert node_of(shards_of(rb)[0]) == doomed.node_id
        shard, spare = inside(shards_of(rb)[0], os.getpid), add_node(**needs)
        doomed.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        with suppress(ProcessLookupError):  # it would outlive the node's processes for a moment
            os.kill(shard, signal.SIGKILL)
        rb.extend(torch.arange(3, 5))
        assert node_of(shards_of(rb)[0]) == spare.node_id
        assert rb[:].tolist() == [0, 1, 2, 3, 4]
    spare.kill_all_processes(check_alive=False, wait=True)


@pytest.mark.slow
def test_what_cannot_start_or_go_on_ends_in_an_error():
    with pytest.raises(errors.WaitError, match="Shard 0 gave no answer in 1 s"):
        RayReplayBuffer(buffer_of_ten, options={"num_cpus": 1000}, timeout=1)
    with pytest.raises(errors.ArgumentError, match="Ray refuses"):
        RayReplayBuffer(buffer_of_ten, options={"num_cpu": 1})
    with pytest.raises(errors.ArgumentError, match="max_size") as caught:
        RayReplayBuffer(lambda: buffer(size=0))
    assert type(caught.value) is errors.ArgumentError
    with RayReplayBuffer(buffer_of_ten) as rb:
        with pytest.raises(errors.ArgumentError, match="can't be divided"):
            RayCollector("CartPole-v1", buffer=rb, frames_per_batch=3, num_envs=2)
        with RayCollector(
            "CartPole-v1", lambda step: os._exit(1), buffer=rb, frames_per_batch=3
        ) as collector:
            collector.start()
            with pytest.raises(errors.StateError, match="Collector 0 is gone"):
                collector.wait(3)
        rb.add({"other": 1})
        with RayCollector("CartPole-v1", buffer=rb, frames_per_batch=3) as collector:
            collector.start()
            with pytest.raises(errors.EntryError, match='lacks "other"'):
                collector.wait(3)


def buffer_of_ten():
    return buffer()


@pytest.mark.slow
def test_vector_environments_get_streams_of_their_own_and_collecting_survives_a_loss():
    def make():
        import gymnasium

        return gymnasium.make_vec("CartPole-v1", 3, "sync")

    options = {"num_collectors": 2, "frames_per_batch": 6, "total_frames": 24}
    with (
        RayReplayBuffer(lambda: buffer(size=100)) as rb,
        RayCollector(make, buffer=rb, **options) as collector,
    ):
        collector.start(12)
        collector.wait()
        assert set(rb[:]["stream"].tolist()) == set(range(6))
        kill(shards_of(rb)[0])
        collector.start()
        assert collector.wait() == 24
        with pytest.raises(LostShardError):
            len(rb)
        assert len(rb) == 12


@pytest.mark.slow
def test_a_script_that_closes_nothing_ends_cleanly_and_ray_is_never_started_unasked():
    script = """
import ray, rlstore
from rlstore.distributed import RayCollector, RayReplayBuffer, init_local
make = lambda: rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(100))
try:
    RayReplayBuffer(make)
except rlstore.errors.StateError:
    assert not ray.is_initialized()
init_local(num_cpus=1, object_store_memory=100 << 20)
rb = RayReplayBuffer(make, batch_size=2, prefetch=2)
collector = RayCollector("CartPole-v1", buffer=rb, frames_per_batch=5)
collector.start()
print(len(rb.sample(timeout=240)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "2"), done.stderr
    assert "Traceback" not in done.stderr
