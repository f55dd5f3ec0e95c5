"""neuralnet.cpp's multilayer perceptron."""

from itertools import pairwise

from ternkit import _ops as ops
from ternkit._networks.layers import BatchNorm, Layer, Linear, Norm
from ternkit._networks.specs import MlpSpec
from ternkit._program import Builder

_EPSILON = 1e-5


class Mlp(Layer):
    def __init__(self, spec: MlpSpec) -> None:
        self.name, self.spec = "mlp", spec
        self.linears = [Linear(f"layers.{i}", o, k, bias=True) for i, (k, o) in enumerate(pairwise(spec.widths))]
        self.norms = [
            BatchNorm(f"norms.{i}", width, _EPSILON)
            if spec.norm == "batch"
            else Norm(f"norms.{i}", width, spec.norm, _EPSILON)
            for i, width in enumerate(spec.widths[1:-1])
        ]
        self.parts = [
            *(layer for pair in zip(self.linears, self.norms, strict=False) for layer in pair),
            self.linears[-1],
        ]

    def __call__(self, b: Builder) -> ops.Buffer:
        x = b.input(self.spec.widths[0])  # (batch, features)
        for linear, norm in zip(self.linears, self.norms, strict=False):
            x = norm(b, linear(b, x))
            x = b.rounded(b.emit(ops.Activate, x.width, x, None, "gelu"), b.profile.compute)
        return self.linears[-1](b, x)
