"""Control steps in episodes of 100, drawn as slices with a burn-in or across episodes."""

import rlstore
from asv_bench.workloads import Operation, episodes

SIZE = 100_000
OPTIONS = {"plain": {}, "burn_in": {"burn_in": 8}, "cross_episodes": {"cross_episodes": True}}


def write_and_sample(option: str, device: str = "cpu") -> Operation:
    """Write 8 steps into a full ring, then draw 32 prioritized slices of 32."""
    sampler = rlstore.PrioritizedSliceSampler(slice_len=episodes.LENGTH, **OPTIONS[option])
    storage, data = rlstore.LazyTensorStorage(SIZE, device=device), episodes.steps(device, 100)
    buffer = rlstore.ReplayBuffer(storage=storage, sampler=sampler, batch_size=episodes.SLICES)
    return episodes.write_then_sample(episodes.filled(buffer, SIZE, data), data)
