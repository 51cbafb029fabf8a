"""Short runs of the training scripts. Only the test marked slow holds them to their goals."""

import importlib
import json
import math
import signal
import subprocess
import sys
import time

import pytest
import torch

import rlstore
from rlstore import errors
from tests.support import ROOT, python

gym = pytest.importorskip("gymnasium")
pytest.importorskip("matplotlib")
tyro = pytest.importorskip("tyro")

BRIEF = "--episodes 2 --final-episodes 2 --width 8"
DQN = "--evaluate-every 200 --checkpoint-every 200 --random-steps 100 --updates-per-batch 2"
OFF_POLICY = "--steps 30 --random-steps 10 --steps-per-batch 10 --batch-size 8"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def call(script, flags):
    module = importlib.import_module(script)
    return module.main(tyro.cli(module.Flags, args=flags.split()))


def train(script, out, flags):
    """Run the script in this process, and check what every run leaves behind."""
    result = call(script, f"--out {out} {BRIEF} {flags}")
    assert math.isfinite(result["return"])
    assert json.loads((out / "result.json").read_text())["return"] == result["return"]
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert curve(out)[0] == 0 and curve(out)[-1] == result["steps"]
    return result


def curve(out):
    return [int(line.split(",")[0]) for line in (out / "curve.csv").read_text().split()[1:]]


def same_weights(*outs):
    first, second = (torch.load(out / "policy.pt") for out in outs)
    return all(torch.equal(first[key], second[key]) for key in first)


def assert_trains(script, folder, flags):
    """The run ends with other weights than one whose learning rate is 0."""
    result = train(script, folder / "run", flags)
    train(script, folder / "still", f"{flags} --learning-rate 0")
    assert not same_weights(folder / "run", folder / "still")
    return result


def test_dqn_shows_progress_and_follows_its_seed(tmp_path, capsys):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        train("dqn", tmp_path / name, f"{DQN} --steps 400 --seed {seed}")
    assert "400/400" in capsys.readouterr().err
    assert curve(tmp_path / "first") == [0, 200, 400]
    assert same_weights(tmp_path / "first", tmp_path / "again")
    assert not same_weights(tmp_path / "first", tmp_path / "other")


def test_a_run_stops_at_its_goal(tmp_path):
    assert train("dqn", tmp_path, f"{DQN} --stop-at 5")["steps"] == 200


def test_dqn_resumes_after_being_killed(tmp_path, capsys, monkeypatch):
    flags, checkpoint = f"{DQN} --steps 3000 --stop-at None", tmp_path / "checkpoint.pt"
    command = [sys.executable, "examples/dqn.py", "--out", tmp_path, *f"{BRIEF} {flags}".split()]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    saved = torch.load(checkpoint)

    with pytest.raises(SystemExit, match="'gamma': 0.99"):
        train("dqn", tmp_path, f"{flags} --gamma 0.5")

    dqn, later = importlib.import_module("dqn"), []

    def watch(path, run, parts):
        updates = parts["optimizer"].state_dict()["state"][0]["step"]
        later.append((run.steps, len(parts["buffer"]), int(updates)))

    monkeypatch.setattr(dqn, "save_checkpoint", watch)
    train("dqn", tmp_path, flags)
    assert f"Resuming from step {saved['steps']:,}" in capsys.readouterr().out
    steps = saved["steps"] + 200
    assert later[0] == (steps, steps, 2 * (steps // 100 - 1))
    assert curve(tmp_path) == list(range(0, 3001, 200))
    assert not checkpoint.exists()


def test_locomotion_trains_through_either_buffer(tmp_path):
    pytest.importorskip("mujoco")
    pytest.importorskip("stable_baselines3")
    flags = "--env Pusher-v5 --steps 30 --random-steps 10 --batch-size 8"
    with pytest.raises(SystemExit, match="from -1 to 1"):
        train("locomotion", tmp_path, flags)
    flags = flags.replace("Pusher", "Reacher")
    ours = assert_trains("locomotion", tmp_path, flags)
    theirs = train("locomotion", tmp_path / "sb3", f"{flags} --buffer sb3")
    assert not same_weights(tmp_path / "sb3", tmp_path / "still")
    for result in (ours, theirs):
        assert result["updates"] == 20
        assert 0 < result["add_seconds"] + result["sample_seconds"] < result["seconds"]
    assert train("locomotion", tmp_path / "timed", f"{flags} --minutes 0")["steps"] == 1

    draw = importlib.import_module("curves").main
    lines = draw([tmp_path / "run", tmp_path / "sb3"], tmp_path / "both.png").axes[0].lines
    assert {line.get_label(): line.get_xdata()[-1] for line in lines} == {"run": 30, "sb3": 30}
    with pytest.raises(SystemExit, match="has no curve"):
        draw([tmp_path / "none"])


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce"])
def test_on_policy(tmp_path, algorithm):
    assert_trains("on_policy", tmp_path, f"--algorithm {algorithm} --steps 128 --horizon 8")


@pytest.mark.slow
def test_on_policy_with_a_worker_learns_what_it_does_without(tmp_path):
    for workers in (0, 1):
        train("on_policy", tmp_path / str(workers), f"--steps 256 --horizon 8 --workers {workers}")
    assert same_weights(tmp_path / "0", tmp_path / "1")


@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg", "redq"])
def test_off_policy(tmp_path, algorithm):
    assert_trains("off_policy", tmp_path, f"--algorithm {algorithm} {OFF_POLICY}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.filterwarnings("error:.*no final observation")
def test_many_envs(tmp_path, device):
    flags = f"--device {device} --steps 12288 --random-steps 4096 --updates-per-batch 2"
    assert assert_trains("many_envs", tmp_path, flags)["updates"] == 4


def test_the_batched_pendulums_are_gymnasiums():
    env = importlib.import_module("many_envs").Pendulums(1024, "cpu")
    single = gym.make("Pendulum-v1")

    def spinning(step):  # past the limits of the torque and the speed
        speed = step["observation"][:, 2:]
        return {"action": 2 * speed.sign() + torch.randn_like(speed)}

    steps = rlstore.rollout(env, 400, spinning, seed=0).to_tensordict()
    ends, limit = steps["next", "truncated"][..., 0], single.spec.max_episode_steps
    assert not steps["next", "terminated"].any() and (ends.sum(0) == 2).all()
    assert (steps["next", "step_count"][limit:][ends[limit:]] == limit).all()
    assert steps["observation"][..., 2].abs().max() == single.unwrapped.max_speed

    checked = torch.cat([steps[::40, ::16].reshape(-1), steps[ends][::16]])
    for step in checked:
        cos, sin, speed = step["observation"].tolist()
        single.unwrapped.state = math.atan2(sin, cos), speed
        observation, reward, *_ = single.unwrapped.step(step["action"].numpy())
        assert step["next", "observation"].numpy() == pytest.approx(observation, abs=1e-4)
        assert step["next", "reward"].item() == pytest.approx(reward, abs=1e-3)

    ours = steps["observation"][steps["is_init"][..., 0]]
    theirs = torch.stack([torch.from_numpy(single.reset(seed=i)[0]) for i in range(len(ours))])
    shares = torch.linspace(0, 1, 9)
    assert torch.allclose(ours.quantile(shares, 0), theirs.quantile(shares, 0), atol=0.1)


@pytest.mark.parametrize("algorithm", ["cql", "iql"])
def test_offline_from_the_buffer_that_sac_saved(tmp_path, algorithm):
    train("off_policy", tmp_path, OFF_POLICY)
    flags = f"--algorithm {algorithm} --steps 3 --buffer {tmp_path / 'buffer'}"
    assert assert_trains("offline", tmp_path, flags)["recorded_steps"] == 30


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like
def test_offline_from_a_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    with minari.DataCollector(gym.make("Pendulum-v1")) as env:
        env.reset(seed=0)
        for _ in range(200):
            env.step(env.action_space.sample())
        env.create_dataset("pendulum/random-v0")
    result = train("offline", tmp_path, "--steps 3 --capacity 200 --dataset pendulum/random-v0")
    assert result["recorded_steps"] == 200


def test_offline_needs_its_steps(tmp_path):
    with pytest.raises(SystemExit, match="one of --buffer and --dataset"):
        train("offline", tmp_path, "")
    with pytest.raises(errors.Error, match="absent"):
        train("offline", tmp_path, f"--buffer {tmp_path / 'absent'}")


def test_vertex_cover(tmp_path, capsys):
    flags = "--steps 160 --num-envs 2 --updates-per-batch 2"
    result = assert_trains("vertex_cover", tmp_path, flags)
    assert result["greedy_return"] > result["random_return"]
    assert result["buffer_bytes"] < result["padded_bytes"]
    assert "Padded, they would take" in capsys.readouterr().out


def test_an_episode_of_vertex_cover_covers_every_edge_and_no_sooner():
    env = importlib.import_module("vertex_cover").VertexCover(10, 100)
    for seed in range(10):
        graph, _ = env.reset(seed=seed)
        assert 10 <= len(graph.nodes) <= 100
        edges, done = {frozenset(link) for link in graph.edge_links.tolist()}, False
        while not done:
            names = sorted(set().union(*edges))
            assert graph.nodes[:, 0].tolist() == [sum(n in e for e in edges) for n in names]
            action = int(torch.randint(len(names), ()))
            graph, reward, done, *_ = env.step(action)
            edges = {edge for edge in edges if names[action] not in edge}
            assert (reward, done) == (-1, not edges)


@pytest.mark.parametrize("memory", ["--memory", "--no-memory"])
def test_recurrent(tmp_path, memory):
    assert_trains("recurrent", tmp_path, f"{memory} --steps 160 --random-steps 80 --slice-len 16")


@pytest.mark.parametrize("memory", [True, False])
def test_only_with_memory_do_values_depend_on_the_past(memory):
    network = importlib.import_module("recurrent").RecurrentQ(8, memory)
    observation, hidden = torch.randn(2, 5, 2), torch.zeros(2, 5, 8)
    observation[1, -1] = observation[0, -1]
    values, _ = network(observation, hidden)
    assert torch.allclose(values[0, -1], values[1, -1]) != memory


def test_hindsight(tmp_path):
    assert_trains("hindsight", tmp_path, "--steps 64 --steps-per-batch 32 --updates-per-batch 2")


def test_evaluation_takes_the_first_episode_of_each_environment():
    def left(step):
        return step.set("action", torch.zeros(step.shape, dtype=torch.int64))

    done = rlstore.rollout("CartPole-v1", 30, left, num_envs=6, seed=3)["next", "done"]
    lengths = done.int().argmax(0) + 1.0
    evaluate = importlib.import_module("common").evaluate
    assert len(lengths.unique()) > 1
    assert evaluate("CartPole-v1", left, 6, 3) == pytest.approx(lengths.mean().item())


def test_the_table_keeps_finished_runs_and_judges_their_median(tmp_path, capsys, monkeypatch):
    for seed, score in ((0, 500), (2, 400)):
        (tmp_path / f"ppo-{seed}").mkdir()
        result = {"return": score, "steps": 1000, "cpu_seconds": 1}
        (tmp_path / f"ppo-{seed}" / "result.json").write_text(json.dumps(result))
    trained = []

    def in_process(command, **_):
        trained.append(train(command[1].stem, tmp_path / "ppo-1", " ".join(command[2:]) + brief))
        return subprocess.CompletedProcess(command, 0)

    brief = " --steps 64 --horizon 8"
    monkeypatch.setattr(subprocess, "run", in_process)
    assert call("reproduce", f"--only ppo --out {tmp_path}") == 1
    assert "| 400.0 | ≥ 475: **missed** | 1,000; 64; 1,000 |" in capsys.readouterr().out
    assert call("reproduce", f"--only ppo --seeds 0 --out {tmp_path}") == 0
    assert [result["flags"]["seed"] for result in trained] == [1]


@pytest.mark.slow
def test_every_example_reaches_its_goal(tmp_path):
    assert python("examples/reproduce.py", "--out", tmp_path).count(": met") == 16
