"""A full buffer of a million small steps."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from asv_bench.peers import _torchrl
from asv_bench.rows import Faster, Race, Row
from asv_bench.workloads import Operation, control
from asv_bench.workloads.buffers import BATCH


def flat(step: dict[str, Any]) -> dict[str, np.ndarray]:
    following = {f"next_{key}": value for key, value in step["next"].items()}
    return {"observation": step["observation"], "action": step["action"], **following}


def cpprb_full(sampler: str) -> Any:
    import cpprb

    chunk = flat(control.arrays())
    layout = {key: {"shape": v.shape[1:], "dtype": v.dtype} for key, v in chunk.items()}
    if sampler == "prioritized":
        buffer = cpprb.PrioritizedReplayBuffer(control.SIZE, layout, alpha=control.ALPHA)
    else:
        buffer = cpprb.ReplayBuffer(control.SIZE, layout)
    for _ in range(control.SIZE // control.CHUNK):
        buffer.add(**chunk)
    return buffer


def cpprb_sample() -> Operation:
    return partial(cpprb_full("random").sample, BATCH)


def cpprb_sample_and_update() -> Operation:
    buffer, new = cpprb_full("prioritized"), cycle([p.numpy() for p in control.priorities()])
    return lambda: buffer.update_priorities(
        buffer.sample(BATCH, control.BETA)["indexes"], next(new)
    )


def cpprb_add(sampler: str) -> Operation:
    return partial(cpprb_full(sampler).add, **flat(control.step()))


def torchrl_sample_and_update(device: str = "cpu") -> Operation:
    buffer = control.full("prioritized", device, _torchrl.data())
    new = cycle(control.priorities(device))
    return lambda: buffer.update_priority(buffer.sample(return_info=True)[1]["index"], next(new))


def torchrl_add(sampler: str, device: str = "cpu") -> Operation:
    """TorchRL is handed a ready TensorDict, and not charged for making it."""
    buffer = control.full(sampler, device, _torchrl.data())
    return partial(buffer.add, TensorDict(control.step(), []))


def flashbax_extend(on_device: bool) -> Operation:
    """Jitted, with its state donated. It is also tried with rows that are JAX arrays already."""
    import flashbax
    import jax

    rows = control.few_rows()
    buffer = flashbax.make_item_buffer(control.SMALL_SIZE, 1, BATCH, add_batches=True)
    state = buffer.init({key: values[0] for key, values in rows.items()})
    add, rows = jax.jit(buffer.add, donate_argnums=0), jax.device_put(rows) if on_device else rows

    def run() -> None:
        nonlocal state
        state = add(state, rows)
        state.current_index.block_until_ready()

    for _ in range(control.SMALL_SIZE // 128):
        run()
    return run


def bare_columns() -> list[np.ndarray]:
    copies = control.SIZE // control.CHUNK
    return [np.concatenate([chunk] * copies) for chunk in flat(control.arrays()).values()]


def bare_sample() -> Operation:
    columns, rng = bare_columns(), np.random.default_rng(0)

    def run() -> list[torch.Tensor]:
        index = rng.integers(control.SIZE, size=BATCH)
        return [torch.from_numpy(column.take(index, 0)) for column in columns]

    return run


def bare_add() -> Operation:
    pairs = list(zip(bare_columns(), flat(control.step()).values(), strict=True))
    slots = cycle(range(control.SIZE))

    def run() -> None:
        slot = next(slots)
        for column, value in pairs:
            column[slot] = value

    return run


def rows(device: str) -> Iterator[Row]:
    contenders = {
        "rlstore": control.sample,
        "TorchRL": _torchrl.fronts(control.sample),
        "cpprb": cpprb_sample,
        "bare": bare_sample,
    }
    yield Race("uniform sample", contenders, [Faster(1.3, "cpprb")])
    contenders = {
        "rlstore": control.sample_and_update,
        "TorchRL": torchrl_sample_and_update,
        "cpprb": cpprb_sample_and_update,
    }
    yield Race("prioritized sample + update", contenders, [Faster(2, "cpprb")])
    for name, sampler, times in [("add", "random", 1.3), ("prioritized add", "prioritized", 1)]:
        contenders = {
            "rlstore": partial(control.add, sampler),
            "TorchRL": partial(torchrl_add, sampler),
            "cpprb": partial(cpprb_add, sampler),
            "bare": bare_add,
        }
        yield Race(name, contenders, [Faster(times, "cpprb")])
    flashbax = [partial(flashbax_extend, on_device) for on_device in (False, True)]
    contenders = {"rlstore": control.small_extend, "Flashbax": flashbax}
    yield Race("extend by 128 rows of NumPy", contenders, [Faster(1, "Flashbax")])
