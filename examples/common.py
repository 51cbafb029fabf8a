"""What the examples share: evaluation, the progress bar and the files of a run. No learning."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from tqdm.auto import tqdm

import rlstore

# Environment i of a Collector is seeded with seed + i, so these three ranges are kept far apart.
SEEDS_A_RUN, CURVE_SEED, FINAL_SEED = 1000, 10**12, 2 * 10**12


def mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [nn.Linear(sizes[0], sizes[1])]
    for inputs, outputs in pairwise(sizes[1:]):
        layers += [activation(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def total_loss(terms: Any) -> torch.Tensor:
    """Each `loss_*` term trains only its own network, so one optimizer can minimise their sum."""
    return sum(term for key, term in terms.items() if key.startswith("loss"))


def evaluate(env: Any, policy: Any, episodes: int, seed: int, **options: Any) -> float:
    """The mean return without exploration. `options` go to the Collector.

    Each episode is the first of its own environment: taking the first to finish among restarting
    environments would favour short ones.
    """
    returns = torch.zeros(episodes)
    running = torch.ones(episodes, dtype=torch.bool)
    collector = rlstore.Collector(
        env, policy, frames_per_batch=10 * episodes, num_envs=episodes, seed=seed, **options
    )
    with collector, set_interaction_type(InteractionType.DETERMINISTIC):
        while running.any():
            steps = next(collector)
            for reward, done in zip(steps["next", "reward"], steps["next", "done"], strict=True):
                returns += reward[:, 0] * running
                running &= ~done[:, 0]
    return returns.mean().item()


class Run:
    """Seeds torch, follows the training, and writes the results to `flags.out`.

    It reads these flags: seed, out, steps, evaluate_every, episodes, final_episodes and stop_at.
    """

    def __init__(
        self, name: str, flags: Any, unit: str = "step", minutes: float | None = None
    ) -> None:
        for flag in ("steps", "evaluate_every", "episodes", "final_episodes"):
            if getattr(flags, flag) < 1:
                raise SystemExit(f"--{flag.replace('_', '-')} must be at least 1.")
        torch.set_num_threads(1)  # networks this small are slower on more
        torch.manual_seed(flags.seed)
        self.name, self.flags, self.unit = name, flags, unit
        self.seed = flags.seed * SEEDS_A_RUN  # for the training environments
        self.out = Path(flags.out or f"runs/{name}-{flags.seed}")
        self.out.mkdir(parents=True, exist_ok=True)
        self.steps = 0
        self.curve: list[tuple[float, ...]] = []  # the steps, the return and the figures
        self.figures: dict[str, float] = {}  # the script's own, for the curve and the result
        self._deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
        self._start = time.process_time()

    def watch(self, env: Any, policy: Any, **options: Any) -> None:
        """Name the policy to evaluate, and start the curve and the bar."""
        self.judge_by(lambda episodes, seed: evaluate(env, policy, episodes, seed, **options))

    def judge_by(self, score: Callable[[int, int], float]) -> None:
        """`watch`, with any function that gives a score from a number of episodes and a seed."""
        self._evaluate = score
        self._bar = tqdm(desc=self.name, total=self.flags.steps, initial=self.steps, unit=self.unit)
        if not self.curve:
            self._add_point()

    def advance(self, steps: int) -> bool:
        """Count `steps` more, and evaluate if that is due. Return whether to go on training."""
        flags, before = self.flags, self.steps
        self.steps += steps
        self._bar.update(steps)
        spent = self.steps >= flags.steps or time.monotonic() >= self._deadline
        if spent or self.steps // flags.evaluate_every > before // flags.evaluate_every:
            score = self._add_point()
            return not spent and (flags.stop_at is None or score < flags.stop_at)
        return True

    def finish(self, **figures: float) -> dict[str, Any]:
        """Judge the policy on episodes that had no part in training it or in stopping."""
        self._bar.close()
        score = self._evaluate(self.flags.final_episodes, FINAL_SEED)
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        steps, returns, *_ = zip(*self.curve, strict=True)
        axes.plot(steps, returns, marker=".")
        axes.set(title=self.name, xlabel=f"{self.unit}s", ylabel="mean return")
        figure.savefig(self.out / "curve.png")
        result = {
            "return": score,
            "steps": self.steps,
            "cpu_seconds": time.process_time() - self._start,
            **self.figures,
            **figures,
            "flags": asdict(self.flags),
        }
        partial = self.out / "result.partial"
        partial.write_text(json.dumps(result, indent=2, default=str))
        partial.replace(self.out / "result.json")
        print(f"{self.name}: return {score:.1f} after {self.steps:,} {self.unit}s; see {self.out}")
        return result

    def _add_point(self) -> float:
        score = self._evaluate(self.flags.episodes, CURVE_SEED)
        self.curve.append((self.steps, score, *self.figures.values()))
        self._bar.set_postfix({"return": f"{score:.1f}"})
        rows = [(f"{self.unit}s", "return", *self.figures), *self.curve]
        (self.out / "curve.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return score
