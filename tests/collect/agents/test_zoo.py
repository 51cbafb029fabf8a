"""PettingZoo's own environments, collected, stored, saved and loaded, against a bare loop."""

from collections import defaultdict
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

import rlstore
from rlstore import Collector, per_agent
from rlstore.collect.agents.groups import role_of
from tests.collect.agents.support import pettingzoo

slow = partial(pytest.param, marks=pytest.mark.slow)
KAZ = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
DEADLY = {"spawn_delay": 2, "max_cycles": 40}
CASES = [
    ("mpe2.simple_spread_v4", "parallel_env", {"max_cycles": 7}),
    ("mpe2.simple_speaker_listener_v4", "parallel_env", {"continuous_actions": True}),
    ("mpe2.simple_speaker_listener_v4", "env", {"max_cycles": 7}),
    ("pettingzoo.classic.tictactoe.tictactoe", "env", {}),
    ("pettingzoo.classic.rps.rps", "env", {}),
    slow("mpe2.simple_world_comm_v3", "parallel_env", {}),
    slow("mpe2.simple_tag_v4", "env", {"max_cycles": 4}),
    slow("pettingzoo.classic.connect_four.connect_four", "env", {}),
    slow("pettingzoo.classic.go.go", "env", {"board_size": 5}),
    slow("pettingzoo.classic.chess.chess", "env", {}),
    slow("pettingzoo.classic.rlcard_envs.leduc_holdem", "env", {}),
    slow("pettingzoo.classic.rlcard_envs.texas_holdem", "env", {"num_players": 3}),
    slow("pettingzoo.sisl.pursuit.pursuit", "parallel_env", {"max_cycles": 20}),
    slow("pettingzoo.sisl.multiwalker.multiwalker", "parallel_env", {"max_cycles": 20}),
    slow("pettingzoo.butterfly.pistonball.pistonball", "parallel_env", {"n_pistons": 3}),
    slow("pettingzoo.butterfly.cooperative_pong.cooperative_pong", "env", {"max_cycles": 10}),
    slow(KAZ, "parallel_env", DEADLY),
    slow(KAZ, "env", DEADLY),
    slow(KAZ, "env", DEADLY | {"obs_method": "vector-sequence"}),
]


def plain(value):
    """An observation or an action as bytes, with floats as they are stored."""
    if hasattr(value, "keys"):
        return {name: plain(value[name]) for name in value.keys()}  # noqa: SIM118
    return np.asarray(value).astype(np.float32).tobytes()


def replayed(env, seed, actions):
    """Each agent's steps in a bare loop that takes its `actions`, until one has none left."""
    steps, waiting = defaultdict(list), {name: iter(x) for name, x in actions.items()}

    def note(name, move, seen, reward, ended, cut):
        steps[name].append((*move, plain(seen), np.float32(reward), bool(ended), bool(cut)))

    first = env.reset(seed=seed)
    try:
        if isinstance(env, pettingzoo.ParallelEnv):
            seen = first[0]
            while True:
                chosen = {name: next(waiting[name]) for name in env.agents}
                moves = {name: (plain(seen[name]), plain(x)) for name, x in chosen.items()}
                seen, rewards, ended, cut, _ = env.step(chosen)
                for name, move in moves.items():
                    note(name, move, seen[name], rewards[name], ended[name], cut[name])
                seen = seen if env.agents else env.reset()[0]
        moves = {}
        while True:
            for name in env.agent_iter():
                seen, reward, ended, cut, _ = env.last()
                if name in moves:
                    note(name, moves.pop(name), seen, reward, ended, cut)
                action = None if ended or cut else next(waiting[name])
                if action is not None:
                    moves[name] = plain(seen), plain(action)
                    assert not isinstance(seen, dict) or seen["action_mask"][action]
                env.step(action)
            env.reset()
    except StopIteration:
        return steps


def rows(entry):
    if hasattr(entry, "keys"):
        columns = {name: rows(entry[name]) for name in entry.keys()}  # noqa: SIM118
        return [dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True)]
    return [row.numpy()[()] for row in entry.unbind()]


@pytest.mark.parametrize(("module", "interface", "options"), CASES)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_agents_steps_are_those_of_a_bare_loop(module, interface, options, tmp_path):
    make = partial(getattr(pytest.importorskip(module, exc_type=ImportError), interface), **options)
    try:
        names = make().possible_agents
    except ImportError as error:
        pytest.skip(str(error))
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(2000, dedupe=["observation"]))
    with Collector(make, frames_per_batch=22, num_envs=2, seed=3) as collector:
        for number, steps in enumerate(islice(collector, 4)):
            steps.save(tmp_path / f"steps-{number}")
            rb.extend(per_agent(rlstore.load(tmp_path / f"steps-{number}")))
    rb.save(tmp_path / "buffer")
    flat = rlstore.load(tmp_path / "buffer")[:]

    outcome = [("next", name) for name in ("observation", "reward", "terminated", "truncated")]
    keys = ("stream", "agent_id", "observation", "action", *outcome)
    found, actions = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for stream, number, seen, action, after, *signals in zip(
        *(rows(flat[key]) for key in keys), strict=True
    ):
        env, name = stream % 2**32, names[number]
        found[env, name].append(
            (plain(seen), plain(action), plain(after), *(x[0] for x in signals))
        )
        actions[env][name].append(action)
    assert len(found) == 2 * len(names)
    for env in (0, 1):
        expected = replayed(make(), 3 + env, actions[env])
        for name in names:
            # The bare loop stops at the first move that was held back.
            assert len(expected[name]) >= len(found[env, name]) - 2
            assert found[env, name][: len(expected[name])] == expected[name]


def test_the_loser_of_tic_tac_toe_gets_its_loss():
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")

    def first_free(step):
        return {"action": step["observation", "action_mask"].argmax(1)}

    steps = rlstore.rollout(tictactoe.env, 7, first_free)
    assert steps["action"].flatten().tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert steps["agent_id"].flatten().tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert steps["next", "reward"].flatten().tolist() == [0, 0, 0, 0, 0, -1, 1]
    assert steps["next", "terminated"].flatten().tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert steps["is_init"].flatten().tolist() == [1, 1, 0, 0, 0, 0, 0]
    assert steps["next", "observation", "action_mask"][0, 0].tolist() == [0, 0, *[1] * 7]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_speaker_and_a_listener_each_have_a_network_and_a_loss():
    from tensordict.nn import TensorDictModule

    make = pytest.importorskip("mpe2.simple_speaker_listener_v4").parallel_env
    nets = {"speaker": torch.nn.Linear(3, 3), "listener": torch.nn.Linear(11, 5)}
    assert list(nets) == list(map(role_of, make().possible_agents))
    team = {
        role: TensorDictModule(lambda x, net=net: net(x).argmax(-1), ["observation"], ["action"])
        for role, net in nets.items()
    }
    steps = rlstore.rollout(make, 6, team, num_envs=2, state=True)
    for role, net in nets.items():
        flat = per_agent(steps, role)
        assert flat["state"].shape == (12, 14)
        assert torch.equal(flat["action"], net(flat["observation"]).argmax(-1))
        values = TensorDictModule(net, ["observation"], ["action_value"])
        loss = rlstore.losses.DQNLoss(values, gamma=0.0, action_space="categorical")
        errors = net(flat["observation"]).amax(-1) - flat["next", "reward"][:, 0]
        torch.testing.assert_close(loss(flat)["loss"], errors.square().mean())
