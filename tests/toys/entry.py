"""A kind of entry: a row of bools under the key "mask", stored as bits."""

import numpy as np
import torch

from rlstore.schema.field import Field, Spec, flat_batch
from rlstore.schema.parts import Part, on_host


class Bits(Field):
    def __init__(self, spec, device):
        super().__init__(spec, device)
        self.parts = (Part((-(-spec.shape[0] // 8),), torch.uint8),)

    @classmethod
    def claims(cls, key, leaf):
        return key == ("mask",)

    @classmethod
    def infer(cls, key, leaf, dims):
        return Spec(key, "bits", torch.bool, leaf.shapes().pop())

    def encode(self, leaf, payload):
        self._check_shapes(leaf.shapes())
        payload.append(np.packbits(on_host(flat_batch(leaf.dense(), leaf.batch)), 1))

    def decode(self, parts, batch, output):
        bits = np.unpackbits(on_host(next(parts)), 1, self.spec.shape[0]).astype(bool)
        return output.tensor(bits.reshape(*batch, *self.spec.shape), torch.bool)
