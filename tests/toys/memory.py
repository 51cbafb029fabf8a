"""A kind of memory: arrays that start at multiples of 4,096 bytes."""

import math

import numpy as np

import rlstore
from rlstore.memory.base import Memory
from rlstore.schema.arrays import numpy_dtype


class Aligned(Memory):
    def _allocate(self, shape, dtype, on_host, zeros):
        data = np.zeros(math.prod(shape) * dtype.itemsize + 4096, np.uint8)
        return np.ndarray(shape, numpy_dtype(dtype), data, -data.ctypes.data % 4096)


class AlignedStorage(rlstore.LazyTensorStorage):
    def __init__(self, max_size, **options):
        super().__init__(max_size, **options)
        self.memory = Aligned()
