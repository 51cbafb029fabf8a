"""rlstore's own share of a `RayReplayBuffer`'s calls. The table of peers times them on Ray."""

from asv_bench.timed import Timed
from asv_bench.workloads import ray_shards


class WithoutRay(Timed):
    params, param_names = (list(ray_shards.ITEMS), [2, 16]), ("job", "shards")
    calls = 2
    operation = staticmethod(ray_shards.without_ray)
