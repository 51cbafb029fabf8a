"""Refused arguments, and the life of a collector."""

import sys
import threading

import pytest
import torch

from rlstore import Collector, errors, rollout
from rlstore.extras import require
from tests.collect.support import Counting, counting_pair
from tests.support import in_fork, python

NETWORK = torch.nn.Linear(2, 3)


def with_a_global_network(data):
    return {"action": NETWORK(data["observation"]).argmax(1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPol-v1"}, "no environment 'CartPol-v1'.*CartPole"),
        ({"env": "CartPol-v1", "workers": 1}, "no environment 'CartPol-v1'"),
        ({"env": "absent_package:Thing-v0"}, "absent_package"),
        ({"env": 3}, "env must be"),
        ({"env": lambda: None}, "factory returned a NoneType"),
        ({"env": Counting(), "num_envs": 2}, "the same one each time"),
        ({"env": Counting(), "workers": 1}, "Each worker makes its own"),
        ({"env": counting_pair, "num_envs": 3}, "vector environment has 2"),
        ({"env": counting_pair, "frames_per_batch": 5}, "among the 2 environments"),
        ({"num_envs": 4}, "frames_per_batch=6 can't be divided among the 4 .*\n.*such as 8"),
        ({"num_envs": 8, "workers": 2, "sync": False}, "4 environments of a worker"),
        ({"num_envs": 2, "workers": 3}, "can't be split among 3 workers"),
        ({"env": "CartPole-v1", "workers": 2}, "Pass num_envs=2"),
        ({"sync": False}, "needs processes"),
        ({"policy": "greedy"}, "policy must be callable"),
        ({"policy": with_a_global_network, "workers": 1}, "global 'NETWORK'"),
        ({"policy": threading.Lock().acquire, "workers": 1}, "policy can't be sent"),
        ({"initial_state": {"h": torch.zeros(1)}}, "there is none"),
        ({"frames_per_batch": 0}, "frames_per_batch"),
        ({"frames_per_batch": 6.5}, "frames_per_batch"),
        ({"total_frames": -2}, "total_frames"),
        ({"num_envs": 0}, "num_envs"),
        ({"workers": -1}, "workers"),
        ({"max_steps": 0}, "max_steps"),
        ({"init_random_frames": -1}, "init_random_frames"),
        ({"first_stream": -1}, "first_stream"),
        ({"seed": "x"}, "seed"),
        ({"device": "abacus"}, "abacus"),
        ({"dtypes": torch.float32}, "dtypes must be a dict"),
        ({"progress": 1}, "progress"),
    ],
)
def test_nonsense_is_refused_at_construction(options, message):
    with pytest.raises(errors.ArgumentError, match=message):
        Collector(**{"env": Counting, "frames_per_batch": 6} | options)


def test_a_rollout_needs_steps_that_fit_in_memory():
    with pytest.raises(errors.ArgumentError, match="n_steps"):
        rollout(Counting, 0)
    with pytest.raises(errors.CapacityError, match="no memory for"):
        rollout(Counting, 10**17)


def test_a_rollout_counts_the_steps_of_each_environment():
    assert rollout(Counting, 5, num_envs=3)["action"].shape == (5, 3)
    assert rollout(counting_pair, 5)["action"].shape == (5, 2)


@pytest.mark.parametrize("end", ["close", "with", "exhausted", "forgotten", "raised"])
def test_environments_from_a_factory_are_closed_once(end):
    made = [Counting(), Counting()]
    policy = (lambda data: 1 / 0) if end == "raised" else None
    options = {"frames_per_batch": 2, "total_frames": 4, "num_envs": 2}
    collector = Collector(iter(made).__next__, policy, **options)
    assert [env.closed for env in made] == [0, 0]
    if end == "close":
        collector.close()
        collector.close()
    elif end == "with":
        with collector:
            next(collector)
    elif end == "exhausted":
        assert (len(list(collector)), list(collector)) == (2, [])
    elif end == "forgotten":
        del collector
    else:
        with pytest.raises(ZeroDivisionError):
            next(collector)
    assert [env.closed for env in made] == [1, 1]
    if end not in ("exhausted", "forgotten"):
        for call in (collector.__next__, collector.update_policy_weights_):
            with pytest.raises(errors.StateError, match="is closed"):
                call()


def test_an_environment_that_was_passed_stays_open():
    rollout(single := Counting(), 1)
    assert not (single.closed or "autoreset_mode" in single.metadata)
    rollout(vector := counting_pair(), 1)
    assert not vector.closed


def test_stop_iteration_from_a_policy_doesnt_end_the_loop_quietly():
    with pytest.raises(errors.StateError, match="StopIteration"):
        list(Collector(Counting, lambda data: next(iter(())), frames_per_batch=1))


def test_a_forked_child_cant_use_the_collector():
    collector = Collector(Counting, frames_per_batch=1)

    def child():
        with pytest.raises(errors.StateError, match="another process"):
            next(collector)

    in_fork(child)
    assert next(collector).time_size() == 1


def test_progress(capsys):
    list(Collector(Counting, frames_per_batch=4, total_frames=11, progress=True))
    assert "12/12" in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(errors.ExtraError, match=r'needs gymnasium.*\n.*pip install ".\[gym\]"'):
        rollout("CartPole-v1", 1)


def test_a_broken_extra_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        require("broken_extra", "gym", "Testing")


def test_collecting_loads_only_what_it_uses():
    code = "import rlstore, sys; rlstore.rollout('CartPole-v1', 2); print(*sys.modules)"
    loaded = set(python("-c", code).split())
    assert "gymnasium" in loaded
    assert not loaded & {"numba", "pettingzoo", "ale_py", "rlstore.collect.processes"}
