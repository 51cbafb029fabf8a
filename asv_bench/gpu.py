"""Everything that needs a GPU, in under ten minutes, with no network and no git history.

Runs the CUDA tests, the comparison of two trees and the table of peers on the device, and writes
tests.txt, compare.md and peers.md. With --device cpu it runs the same steps without a card.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from asv_bench import options, trees

DEADLINES = {"tests": 150, "peers": 300, "compare": 570}  # seconds from the start


def cuda_test_files() -> list[str]:
    """Only these are collected, so that the other tests' packages needn't be installed."""
    files = sorted((trees.ROOT / "tests").rglob("test_*.py"))
    return [str(file) for file in files if "mark.cuda" in file.read_text("utf-8")]


def step(command: list[str], log: Path | None, seconds: float) -> str:
    """Run `python -m command`, and end it and its children after `seconds`. Say how it went."""
    with log.open("w") if log else contextlib.nullcontext() as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=trees.ROOT, stdout=file, start_new_session=True
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if log:
                print(log.read_text("utf-8"), flush=True)
    return f"failed with status {status}" if status else "passed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.gpu", description=__doc__)
    either = "a folder that holds rlstore/, or a git revision; this checkout by default"
    parser.add_argument("--base", default=str(trees.ROOT), help=either)
    parser.add_argument("--head", default=str(trees.ROOT), help="the same")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--filter", type=options.regex, default="", help="for the comparison")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--output", type=Path, default=trees.WORK / "gpu")
    given = parser.parse_args(arguments)
    start = time.monotonic()
    try:
        base, head = (trees.resolve(name).path for name in (given.base, given.head))
    except trees.UsageError as error:
        parser.error(str(error))
    if given.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no CUDA device. --device cpu runs the steps without one.")

    output = given.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    common = ["--device", given.device, *(["--quick"] if given.quick else [])]
    compare = ["asv_bench.compare", f"--base={base}", f"--head={head}", f"--filter={given.filter}"]
    steps = {
        "tests": (["pytest", "-q", "-m", "cuda", *cuda_test_files()], output / "tests.txt"),
        "peers": (["asv_bench.peers", "--device-rows", *common], output / "peers.md"),
        "compare": ([*compare, *common, f"--output={output / 'compare.md'}"], None),
    }
    outcomes = {
        name: step(command, log, start + DEADLINES[name] - time.monotonic())
        for name, (command, log) in steps.items()
    }
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    if given.device == "cpu":
        print("This was --device cpu: no benchmark ran on CUDA.")
    print(f"{time.monotonic() - start:.0f} s. The reports are in {output}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
