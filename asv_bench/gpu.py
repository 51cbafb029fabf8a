"""Everything that needs a GPU, in under ten minutes, with no network and no git history.

Runs the CUDA tests, the table of peers on the device and the comparison of two trees, and writes
tests.txt, peers.md and compare.md. `python -m asv_bench.dashboard --add FOLDER` puts the figures
on the dashboard, on any machine. With --device cpu it runs the same steps without a card.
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

DEADLINES = {"tests": 210, "peers": 300, "compare": 590}  # seconds from the start
LAST_ROUND = 530  # the comparison starts none later, which leaves it the time to report
FILTER = r"^(?!collect\.)"  # its samples take seconds each, most of them in the environment
SELECTIONS = {
    "cuda": ["-m", "cuda and not slow"],
    "cpu": ["-k", "cuda or device"],  # also their twins, which run the device's code on the CPU
}


def cuda_test_files() -> list[str]:
    """Only these are collected, so that the other tests' packages needn't be installed."""
    files = sorted((trees.ROOT / "tests").rglob("*.py"))
    marking = {file for file in files if "mark.cuda" in file.read_text("utf-8")}
    # A conftest's fixture or a helper's list can put the mark on any test of its folder.
    folders = {file.parent for file in marking if not file.name.startswith("test_")}
    return [
        str(file)
        for file in files
        if file.name.startswith("test_") and (file in marking or folders & set(file.parents))
    ]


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
    parser.add_argument(
        "--filter", type=options.regex, default=FILTER, help="for the comparison; %(default)s"
    )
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
    tests = ["pytest", "-q", "--continue-on-collection-errors", *SELECTIONS[given.device]]
    compare = ["asv_bench.compare", f"--base={base}", f"--head={head}", f"--filter={given.filter}"]
    compare += ["--device-cases", *common, f"--output={output / 'compare.md'}"]
    compare += [f"--record={output / 'compare.json'}"]
    peers = ["asv_bench.peers", "--device-rows", *common, f"--record={output / 'peers.json'}"]
    outcomes = {}

    def left(deadline: float) -> float:
        return start + deadline - time.monotonic()

    def run(name: str, command: list[str], log: Path | None = None) -> None:
        outcomes[name] = step(command, log, left(DEADLINES[name]))

    run("tests", [*tests, *cuda_test_files()], output / "tests.txt")
    run("peers", peers, output / "peers.md")
    run("compare", [*compare, f"--limit={max(1, int(left(LAST_ROUND)))}"])
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    if given.device == "cpu":
        print("This was --device cpu: no benchmark ran on CUDA.")
    print(f"{time.monotonic() - start:.0f} s. The reports are in {output}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
