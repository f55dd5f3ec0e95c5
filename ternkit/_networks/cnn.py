"""Convolutional networks: convolutions, activations and pools on an image, and then an MLP."""

import math
from itertools import count

from ternkit._networks.layers import Layer, Parameter
from ternkit._networks.mlp import Mlp, activate
from ternkit._networks.specs import Activation, CnnSpec, Pooling
from ternkit._program import ops
from ternkit._program.program import Builder


class Conv2d(Layer):
    """For a weight in any precision, which has a row (kernel height, kernel width, channels) for each new channel."""

    def __init__(self, name: str, channels: int, window: ops.Window) -> None:
        self.name, self.window = name, window
        self.weight = Parameter(f"{name}.weight", (channels, window.patch), "linear")
        self.bias = Parameter(f"{name}.bias", (channels, 1), "bias")
        self.parts = [self.weight, self.bias]

    def __call__(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        width = math.prod(self.window.positions) * self.weight.shape[0]
        return b.rounded(b.emit(ops.Conv, width, x, self.weight.name, self.bias.name, self.window), b.profile.compute)


class Pool2d(Layer):
    def __init__(self, window: ops.Window, largest: bool) -> None:
        self.name, self.window, self._largest = "pool", window, largest

    def __call__(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        width = math.prod(self.window.positions) * self.window.image[2]
        return b.rounded(b.emit(ops.Pool, width, x, self.window, self._largest), b.profile.compute)


class Cnn(Layer):
    def __init__(self, spec: CnnSpec) -> None:
        self.name, self.spec = "cnn", spec
        images, numbers = spec.images(), count()
        self.chain: list[Conv2d | Pool2d | Activation] = []
        for stage, image in zip(spec.stages, images, strict=False):
            if isinstance(stage, Activation):
                self.chain.append(stage)
            elif isinstance(stage, Pooling):
                self.chain.append(Pool2d(stage.window(image), stage.kind == "max"))
            else:
                self.chain.append(Conv2d(f"convolutions.{next(numbers)}", stage.channels, stage.window(image)))
        self.mlp = Mlp(spec, inputs=math.prod(images[-1]))
        self.parts = [*(link for link in self.chain if isinstance(link, Layer)), self.mlp]

    def __call__(self, b: Builder) -> ops.Buffer:
        x = b.scaled(b.input(self.spec.widths[0]), self.spec.input_scale)  # (batch, height * width * channels)
        for link in self.chain:
            x = activate(b, x, link) if isinstance(link, Activation) else link(b, x)
        return self.mlp.follow(b, x)
