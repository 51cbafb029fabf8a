"""PettingZoo's tic-tac-toe and MPE's Simple Spread and Speaker Listener, with MLPs of 64 units."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlstore
from asv_bench.workloads import Operation
from asv_bench.workloads.collect import mlp

MODULES = {
    "spread": "mpe2.simple_spread.simple_spread",
    "speaker_listener": "mpe2.simple_speaker_listener.simple_speaker_listener",
    "tictactoe": "pettingzoo.classic.tictactoe.tictactoe",
}
FRAMES = 200


class Greedy(nn.Module):
    """The best action of an MLP, among the legal ones if there is a mask."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.net = mlp(inputs, actions)

    def forward(self, seen: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self.net(seen).argmax(-1)
        return self.net(seen.flatten(1).float()).masked_fill(mask == 0, -torch.inf).argmax(-1)


def maker(task: str) -> Callable[[], Any]:
    package = MODULES[task].partition(".")[0]
    if not (importlib.util.find_spec(package) and hasattr(rlstore, "per_agent")):
        raise NotImplementedError(f"it needs {package} and rlstore.per_agent")
    module = importlib.import_module(MODULES[task])
    return module.env if task == "tictactoe" else module.parallel_env


def networks(env: Any) -> dict[str, Greedy]:
    """One for each role of a parallel environment."""
    return {
        name.rpartition("_")[0]: Greedy(
            *env.observation_space(name).shape, env.action_space(name).n
        )
        for name in env.possible_agents
    }


def policy(task: str, kind: str) -> Any:
    """A dense policy for each role, one for the jagged rows of all agents, or none."""
    if kind == "random":
        return None
    if task == "tictactoe":
        keys = [("observation", "observation"), ("observation", "action_mask")]
        return TensorDictModule(Greedy(18, 9), keys, ["action"])
    nets = networks(maker(task)())
    if kind == "dense":
        return {role: TensorDictModule(x, ["observation"], ["action"]) for role, x in nets.items()}
    (net,) = nets.values()
    return lambda step: {"action": rlstore.ragged.map_values(net, step["observation"])}


def batches(task: str, num_envs: int, kind: str = "dense") -> Operation:
    options = {"frames_per_batch": FRAMES, "num_envs": num_envs, "seed": 0}
    return rlstore.Collector(maker(task), policy(task, kind), **options).__next__


def lives(frames: int) -> Operation:
    """`per_agent` on so many steps of Simple Spread, repeated from a short rollout."""
    steps = rlstore.rollout(maker("spread"), 50, num_envs=2, seed=0)
    steps = rlstore.Workspace.cat_batch([steps] * (frames // 100))
    return lambda: rlstore.per_agent(steps)


def _stacked(steps: list[tuple[Any, ...]]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*steps, strict=True)]


def bare(task: str, num_envs: int, kind: str = "dense") -> Operation:
    """PettingZoo's usual loop, with one call of each network for all the environments.

    It keeps each agent's transitions in a list, and stacks them at the end of a batch.
    """
    envs = [maker(task)() for _ in range(num_envs)]
    loop = _bare_turns if task == "tictactoe" else _bare_parallel
    return torch.no_grad()(loop(envs, kind == "random"))


def _bare_parallel(envs: list[Any], random: bool) -> Operation:
    nets, seen = networks(envs[0]), [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    roles = {name: name.rpartition("_")[0] for name in envs[0].possible_agents}

    def run() -> object:
        steps: dict[str, list[tuple[Any, ...]]] = {role: [] for role in nets}
        for _ in range(FRAMES // len(envs)):
            actions: list[dict[str, Any]] = [{} for _ in envs]
            for role, net in nets.items():
                who = [(i, x) for i, env in enumerate(envs) for x in env.agents if roles[x] == role]
                if random:
                    chosen = [envs[i].action_space(name).sample() for i, name in who]
                else:
                    chosen = net(torch.from_numpy(np.array([seen[i][x] for i, x in who]))).numpy()
                for (i, name), action in zip(who, chosen, strict=True):
                    actions[i][name] = action
            for i, env in enumerate(envs):
                after, rewards, ended, cut, _ = env.step(actions[i])
                for x, action in actions[i].items():
                    steps[roles[x]].append(
                        (seen[i][x], action, after[x], rewards[x], ended[x], cut[x])
                    )
                seen[i] = after if env.agents else env.reset()[0]
        return [_stacked(each) for each in steps.values()]

    return run


def _bare_turns(envs: list[Any], random: bool) -> Operation:
    net, moves = Greedy(18, 9), [{} for _ in envs]
    for i, env in enumerate(envs):
        env.reset(seed=i)

    def run() -> object:
        steps: list[tuple[Any, ...]] = []
        for _ in range(FRAMES // len(envs)):
            boards, masks = [], []
            for env, made in zip(envs, moves, strict=True):
                while True:
                    if not env.agents:
                        env.reset()
                    seen, reward, ended, cut, _ = env.last()
                    board, mask = seen["observation"], seen["action_mask"]
                    if move := made.pop(env.agent_selection, None):
                        steps.append((*move, board, mask, reward, ended, cut))
                    if not (ended or cut):
                        break
                    env.step(None)
                boards.append(board)
                masks.append(mask)
            if random:
                pairs = zip(envs, masks, strict=True)
                chosen = [env.action_space(env.agent_selection).sample(x) for env, x in pairs]
            else:
                chosen = net(*(torch.from_numpy(np.array(x)) for x in (boards, masks))).numpy()
            for env, made, *move in zip(envs, moves, boards, masks, chosen, strict=True):
                made[env.agent_selection] = move
                env.step(move[-1])
        return _stacked(steps)

    return run
