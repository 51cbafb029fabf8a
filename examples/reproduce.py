"""Train every example on three seeds, and print the table of returns.

Finished runs are kept, so the same command goes on after an interruption. Delete a run's folder
to repeat it. The exit status is 1 if a median misses its goal.
"""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

Result = dict[str, Any]

# A run's command, and its goal. Later ones may read what earlier ones of their seed wrote.
RUNS: dict[str, tuple[str, float | None]] = {
    "dqn": ("dqn.py", 475),
    "ppo": ("on_policy.py --algorithm ppo", 475),
    "a2c": ("on_policy.py --algorithm a2c", 475),
    "reinforce": ("on_policy.py --algorithm reinforce", 475),
    "sac": ("off_policy.py --algorithm sac --steps 10000 --random-steps 5000 --stop-at None", -200),
    "td3": ("off_policy.py --algorithm td3", -200),
    "ddpg": ("off_policy.py --algorithm ddpg", -200),
    "redq": ("off_policy.py --algorithm redq", -200),
    "many_envs": ("many_envs.py", -200),
    "cql": ("offline.py --algorithm cql", -300),
    "iql": ("offline.py --algorithm iql", -300),
    "vertex_cover": ("vertex_cover.py", None),
    "memoryless": ("recurrent.py --no-memory", None),
    "recurrent": ("recurrent.py", None),
    "hindsight": ("hindsight.py", 0.8),
    "no_hindsight": ("hindsight.py --no-hindsight", None),
    "mappo": ("mappo.py", -60),
    "self_play": ("self_play.py", 0.9),
}
NEEDS = {"cql": "sac", "iql": "sac", "recurrent": "memoryless"}


@dataclass
class Flags:
    only: tuple[str, ...] = tuple(RUNS)  # these runs, and those that they need
    seeds: tuple[int, ...] = (0, 1, 2)
    jobs: int = 2  # runs at a time, each on one core
    out: Path = Path("runs/table")


def result_of(name: str, seed: int, out: Path) -> Result:
    """Read the run's result, after training if it has none."""
    folder = out / f"{name}-{seed}"
    if not (folder / "result.json").exists():
        script, *arguments = RUNS[name][0].split()
        if script == "offline.py":
            arguments += ["--buffer", str(out / f"sac-{seed}" / "buffer")]
        arguments += ["--seed", str(seed), "--out", str(folder)]
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Training {folder}", file=sys.stderr, flush=True)
        with (folder / "log.txt").open("w") as log:
            command = [sys.executable, Path(__file__).with_name(script), *arguments]
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                raise SystemExit(f"{name} failed on seed {seed}: see {log.name}.")
    return json.loads((folder / "result.json").read_text())


def table(results: dict[str, list[Result]]) -> tuple[str, bool]:
    """The Markdown, and whether every goal is met."""

    def median(name: str, key: str = "return") -> float:
        return statistics.median(result[key] for result in results[name])

    lines = [
        "| Run | Return of each seed | Median | Goal | Steps of each seed | CPU seconds |",
        "|---|---|--:|---|---|--:|",
    ]
    all_met = True
    for name, runs in results.items():
        goal, why = RUNS[name][1], ""
        if name == "vertex_cover":
            goal, why = 1.05 * median(name, "greedy_return"), " (greedy's, less 5%)"
        elif name == "recurrent":
            goal, why = 3 * median("memoryless"), " (3 × memoryless)"
        met = goal is None or median(name) >= goal
        all_met &= met
        cells = [
            name,
            ", ".join(f"{run['return']:.1f}" for run in runs),
            f"{median(name):.1f}",
            "" if goal is None else f"≥ {round(goal, 1):g}{why}: {'met' if met else '**missed**'}",
            "; ".join(f"{run['steps']:,}" for run in runs),
            f"{median(name, 'cpu_seconds'):.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines), all_met


def main(flags: Flags) -> int:
    if unknown := [name for name in flags.only if name not in RUNS]:
        raise SystemExit(f"--only takes {', '.join(RUNS)}, but got {', '.join(unknown)}.")
    if flags.jobs < 1 or not flags.seeds:
        raise SystemExit("--jobs must be at least 1, and --seeds must name a seed.")
    wanted = {*flags.only, *(NEEDS.get(name) for name in flags.only)}
    names, seeds = [name for name in RUNS if name in wanted], sorted(set(flags.seeds))
    futures = {}

    def run(name: str, seed: int) -> Result:
        if name in NEEDS:
            futures[NEEDS[name], seed].result()
        return result_of(name, seed, flags.out)

    pool = ThreadPoolExecutor(flags.jobs)
    try:
        for name in names:
            for seed in seeds:
                futures[name, seed] = pool.submit(run, name, seed)
        results = {name: [futures[name, seed].result() for seed in seeds] for name in names}
    finally:
        pool.shutdown(cancel_futures=True)
    text, all_met = table(results)
    print(text)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Flags, description=__doc__)))
