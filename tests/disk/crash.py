"""Kills writers at random moments, and checks every item that they left.

python -m tests.disk.crash --rounds 500
"""

import argparse
import mmap
import os
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch

import rlstore

SIZE, LARGEST_WRITE = 16, 5
STORAGE = {"ragged": ["rows"], "dedupe": ["observation"]}


def item(number, version=0):
    """Every byte follows from the number and the version, which assignment raises."""
    mark = number * 1000 + version % 1000
    length = mark * 7919 % (200 + 100 * min(number, 200))  # so that the pool keeps growing
    return {
        "number": number,
        "version": version,
        "dense": np.full(4000, mark),
        "rows": np.full((length, 2), mark),
        "text": str(mark) * (number % 3),
        "observation": np.full(2000, number),
        "next": {"observation": np.full(2000, number + 1), "done": number % 11 == 10},
    }


def check(batch):
    """Assert that each item is whole, and return their numbers."""
    for i in range(len(batch)):
        found = batch[i]
        right = item(int(found["number"]), int(found["version"]))
        assert found["text"] == right["text"]
        for key in ("dense", "rows", "observation"):
            assert np.array_equal(found[key], right[key]), key
        assert np.array_equal(found["next", "observation"], right["next"]["observation"])
    return batch["number"].tolist()


def stored(rb):
    return sorted(check(rb[:])) if len(rb) else []


class Writer:
    """A forked process that runs `job(acknowledge)` until it is killed."""

    def __init__(self, job, acknowledged=-1):
        self._shared = np.frombuffer(mmap.mmap(-1, 24), np.int64)
        self._shared[0] = acknowledged
        self._pid = os.fork()
        if not self._pid:
            try:
                job(self._acknowledge)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def _acknowledge(self, number):
        self._shared[0] = number
        self._shared[1] += 1

    def wait_for_progress(self):
        before, deadline = int(self._shared[1]), time.monotonic() + 60
        while self._shared[1] == before:
            assert time.monotonic() < deadline, "the writer is stuck"
            assert not os.waitpid(self._pid, os.WNOHANG)[0], "the writer failed"
            time.sleep(0.001)

    def kill(self, rng):
        """Kill it at a random moment, and return the last number that it acknowledged."""
        if rng.random() < 0.8:  # else in the middle of opening, or of its first write
            self.wait_for_progress()
        time.sleep(rng.random() * 0.02)
        os.kill(self._pid, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(self._pid, 0)[1]), "the writer failed"
        return int(self._shared[0])


def write_forever(rb, number, acknowledge, seed):
    """Add, extend and assign, from the item `number` on."""
    rng = random.Random(seed)
    while True:
        count = rng.randint(1, LARGEST_WRITE)
        items = [item(number + n) for n in range(count)]
        slot = rb.add(items[0]) if count == 1 else int(rb.extend(items)[-1])
        number += count
        acknowledge(number - 1)
        rb[slot] = item(number - 1, rng.randint(1, 999))
        rb.update_priority(slot, rng.random())


def assert_survivors(numbers, acknowledged):
    """No gap, every acknowledged write, and nothing evicted but by the write that was cut short."""
    if numbers:
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        assert acknowledged <= numbers[-1] <= acknowledged + LARGEST_WRITE
        assert numbers[0] <= max(acknowledged + LARGEST_WRITE - SIZE + 1, 0)
    else:
        assert acknowledged < 0


def live_folders(folder, rounds, rng):
    for turn in range(rounds):
        if turn % 5 == 0:
            path, last = folder / str(turn), -1

        def open_it(path=path):
            storage = rlstore.LazyMemmapStorage(SIZE, scratch_dir=path, resume=True, **STORAGE)
            return rlstore.ReplayBuffer(storage=storage)

        writer = Writer(lambda ack, n=last + 1, s=turn: write_forever(open_it(), n, ack, s), last)
        acknowledged = writer.kill(rng)
        with open_it() as rb:
            numbers = stored(rb)
        assert_survivors(numbers, acknowledged)
        last = max(numbers, default=-1)


def saves(folder, rounds, rng):
    for turn in range(rounds):
        if turn % 5 == 0:
            path, last = folder / str(turn), -1

        def job(acknowledge, path=path, number=last + 1):
            storage = rlstore.LazyTensorStorage(SIZE, **STORAGE)
            rb = rlstore.load(path) if number else rlstore.ReplayBuffer(storage=storage)
            while True:
                rb.add(item(number))
                rb.save(path)
                acknowledge(number)
                number += 1

        acknowledged = Writer(job, last).kill(rng)
        numbers = stored(rlstore.load(path)) if path.exists() else []
        last = max(numbers, default=-1)
        assert last in (acknowledged, acknowledged + 1)
        assert numbers == list(range(max(last - SIZE + 1, 0), last + 1))


def shared_buffers(folder, rounds, rng):
    for turn in range(rounds):
        if turn % 5 == 0:
            storage = [rlstore.LazyTensorStorage, rlstore.LazyMemmapStorage][turn % 2](
                SIZE, **STORAGE
            )
            sampler = rlstore.PrioritizedSampler()
            rb, last = rlstore.ReplayBuffer(storage=storage, sampler=sampler, shared=True), -1

        def read_forever(acknowledge, rb=rb):
            while True:
                check(rb.sample(2, timeout=60))
                acknowledge(0)

        reader = Writer(read_forever)
        writer = Writer(lambda ack, n=last + 1, s=turn, b=rb: write_forever(b, n, ack, s), last)
        acknowledged = writer.kill(rng)
        numbers = stored(rb)
        assert_survivors(numbers, acknowledged)
        last = max(numbers, default=-1) + 1
        rb.add(item(last))
        reader.wait_for_progress()
        reader.kill(rng)
        check(rb.sample(4))
        masses = rb.sampler.tree.leaves
        assert np.count_nonzero(masses) == len(rb) and np.isclose(
            masses.sum(), rb.sampler.tree.total
        )


SCENARIOS = {"saves": saves, "live folders": live_folders, "shared buffers": shared_buffers}


def run(name, folder, rounds, seed=0):
    warm = rlstore.ReplayBuffer(
        storage=rlstore.LazyTensorStorage(SIZE, **STORAGE), sampler=rlstore.PrioritizedSampler()
    )
    warm.add(item(1))
    warm.sample(1)  # the writers inherit the compiled loops
    warm.save(folder / "warm")
    rlstore.load(folder / "warm")
    SCENARIOS[name](folder, rounds, random.Random(seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as scratch:
            run(scenario, Path(scratch), flags.rounds, flags.seed)
        print(f"{scenario}: {flags.rounds} kills, and no item was torn or lost", flush=True)
