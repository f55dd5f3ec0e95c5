"""Random sizes and tensors that favour the edges of kernels."""

import math
from dataclasses import replace

import numpy as np

from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Scales, Tensor
from ternkit._weights.synthetic import random_matrix

EDGES = [4, 8, 10, 12, 16, 20, 24, 28, 32, 48, 64, 80, 128, 192, 256, 384, 512, 1792, 3456, 4096]  # of kernels' tiles
FLOATS = [Precision.F32, Precision.F16, Precision.BF16]


class Chooser(np.random.Generator):
    def pick(self, options):
        return options[self.integers(len(options))]

    def coin(self):
        return self.random() < 0.5

    def between(self, least, most):
        return int(self.integers(least, most + 1))

    def size(self, most):
        """Often 1, or next to a tile's edge."""
        near = [edge + off for edge in EDGES for off in (-1, 0, 1) if edge + off <= most]
        return self.pick([1, self.between(1, most), self.between(1, most), *[self.pick(near or [most])] * 4])

    def sizes(self, volume, *most):
        """Their product is at most `volume`, and any of them may be the large one."""
        chosen = [1] * len(most)
        for i in self.permutation(len(most)):
            chosen[i] = self.size(min(most[i], volume // math.prod(chosen)))
        return chosen

    def floats(self, *shape):
        return self.standard_normal(shape, np.float32)

    def vector(self, size):
        return Tensor.from_floats(self.uniform(0.5, 1.5, size).astype(self.pick(FLOATS).dtype))

    def misplaced(self, array):
        """Half of the time at an odd address, as in neuralnet.cpp's files."""
        moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        moved[:] = array
        return moved if self.coin() else array

    def matrix(self, shape, precision, group=None):
        """With any grid and type of scales."""
        tensor = random_matrix(self, shape, precision, group or self.pick([None, None, 16, 32, 48, 128, 256, 512]))
        if precision.is_float:
            return replace(tensor, data=self.misplaced(tensor.data))
        values = tensor.scales.factors(slice(self.pick([1, None])))
        divide = self.coin()
        values = (1 / values if divide else values).astype(self.pick(FLOATS).dtype)
        return replace(tensor, scales=Scales(self.misplaced(values), tensor.scales.group, divide))

    def weight(self, shape, precision, group=None):
        """Integers may also be the latents that round to them."""
        tensor = self.matrix(shape, precision, group)
        latents = self.pick([None, None, Precision.F32, Precision.BF16])
        if precision.is_float or not latents:
            return tensor
        return Tensor(latents, shape, tensor.floats().astype(latents.dtype), tensor.scales, rounds_to=precision)
