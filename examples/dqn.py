"""Double DQN with prioritized n-step replay, on CartPole.

If the run is killed, the same command goes on from its last checkpoint.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
import tyro
from common import Run, mlp
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlstore
from rlstore.losses import DQNLoss, HardUpdate


@dataclass
class Flags:
    env: str = "CartPole-v1"  # with vector observations and discrete actions
    seed: int = 0
    out: Path | None = None  # by default runs/dqn-SEED
    steps: int = 100_000
    stop_at: float | None = 495.0  # end once the curve reaches this return
    evaluate_every: int = 2_000
    episodes: int = 20  # for each point of the curve
    final_episodes: int = 100
    checkpoint_every: int = 2_000
    num_envs: int = 4
    steps_per_batch: int = 100
    updates_per_batch: int = 25
    random_steps: int = 1_000  # before the first update
    exploration_steps: int = 10_000  # over which epsilon falls from 1 to its last value
    epsilon: float = 0.05
    capacity: int = 100_000
    batch_size: int = 128
    n_step: int = 10
    gamma: float = 0.99
    learning_rate: float = 2e-3
    target_interval: int = 25  # updates
    width: int = 64


def save_checkpoint(path: Path, run: Run, parts: dict[str, Any]) -> None:
    """One file, swapped in whole, so that the buffer and the networks are always of one moment."""
    state = {name: part.state_dict() for name, part in parts.items()}
    state |= {"steps": run.steps, "curve": run.curve, "rng": torch.get_rng_state()}
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(state | {"flags": asdict(run.flags) | {"out": None}}, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def load_checkpoint(path: Path, run: Run, parts: dict[str, Any]) -> None:
    state, flags = torch.load(path), asdict(run.flags) | {"out": None}
    if changed := {name: old for name, old in state["flags"].items() if flags[name] != old}:
        raise SystemExit(f"{path} is of a run with {changed}. Pass those flags, or another --out.")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    run.steps, run.curve = state["steps"], state["curve"]
    torch.set_rng_state(state["rng"])
    print(f"Resuming from step {run.steps:,}")


def main(flags: Flags) -> dict[str, Any]:
    run = Run("dqn", flags)
    with gym.make(flags.env) as env:
        inputs, actions = env.observation_space.shape[0], env.action_space
    network = mlp(inputs, flags.width, flags.width, int(actions.n))

    def greedy(step: TensorDict) -> TensorDict:
        return step.set("action", network(step["observation"]).argmax(-1))

    def exploring(step: TensorDict) -> TensorDict:
        epsilon = max(flags.epsilon, 1 - run.steps / flags.exploration_steps)
        best = greedy(step)["action"]
        explore = torch.rand(best.shape) < epsilon
        return step.set("action", torch.where(explore, torch.randint_like(best, actions.n), best))

    loss = DQNLoss(
        TensorDictModule(network, ["observation"], ["action_value"]),
        gamma=flags.gamma,
        double_dqn=True,
        action_space=actions,
    )
    targets = HardUpdate(loss, value_network_update_interval=flags.target_interval)
    optimizer = torch.optim.Adam(network.parameters(), flags.learning_rate, fused=True)
    buffer = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(flags.capacity),
        sampler=rlstore.PrioritizedSampler(alpha=0.6, beta=0.4),
        batch_size=flags.batch_size,
        n_step=flags.n_step,
        gamma=flags.gamma,
    )

    checkpoint = run.out / "checkpoint.pt"
    parts = {"loss": loss, "targets": targets, "optimizer": optimizer, "buffer": buffer}
    if checkpoint.exists():
        load_checkpoint(checkpoint, run, parts)
    saved_at = run.steps

    run.watch(flags.env, greedy)
    # Environments aren't saved. New stream numbers give a resumed run new seeds, and keep its
    # first steps out of the n-step sums of the episodes that were cut off.
    with rlstore.Collector(
        flags.env,
        exploring,
        frames_per_batch=flags.steps_per_batch,
        num_envs=flags.num_envs,
        first_stream=run.steps,
        seed=run.seed,
    ) as collector:
        for steps in collector:
            buffer.extend(steps)
            buffer.sampler.beta = 0.4 + 0.6 * run.steps / flags.steps
            for _ in range(flags.updates_per_batch if run.steps >= flags.random_steps else 0):
                batch = buffer.sample()
                optimizer.zero_grad()
                loss(batch)["loss"].backward()  # the call also writes batch["td_error"]
                optimizer.step()
                targets.step()
                buffer.update_tensordict_priority(batch)
            if not run.advance(flags.steps_per_batch):
                break
            if run.steps - saved_at >= flags.checkpoint_every:
                save_checkpoint(checkpoint, run, parts)
                saved_at = run.steps

    torch.save(network.state_dict(), run.out / "policy.pt")
    result = run.finish()
    checkpoint.unlink(missing_ok=True)
    return result


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
