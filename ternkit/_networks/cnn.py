"""The architecture `cnn`: convolutions, activations and pools on an image, and then an MLP."""

import math
from itertools import count
from typing import Annotated, Literal

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_LAYERS, MAX_WIDTH, Classifier, Positive, Stored, Width
from ternkit._networks.layers import Layer, Parameter
from ternkit._networks.mlp import Activate, Activation, Mlp, MlpSpec
from ternkit._program import Builder, ops

MAX_IMAGE_VALUES = 8_000_000  # of one image inside a CNN, or of its patches: a Vulkan grid has a thread for each
_MAX_SIDE = 4096
_STEP_VALUES = 1 << 23  # of the widest buffer of a step

Side = Annotated[int, msgspec.Meta(ge=1, le=_MAX_SIDE)]
Kernel = Annotated[int, msgspec.Meta(ge=1, le=15)]
Image = tuple[Side, Side, Width]  # height, width, channels


class Convolution(Stored, frozen=True, tag="convolution"):
    channels: Width
    kernel: Kernel = 3
    stride: Kernel = 1
    padding: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        require(self.padding < self.kernel, f"a padding of {self.padding} must be less than the kernel, {self.kernel}")

    def window(self, image: Image) -> ops.Window:
        return ops.Window(image, (self.kernel,) * 2, (self.stride,) * 2, (self.padding,) * 2)


class Pooling(Stored, frozen=True, tag="pooling"):
    kind: Literal["max", "mean"]
    kernel: Kernel = 2
    stride: Kernel = 2

    def window(self, image: Image) -> ops.Window:
        return ops.Window(image, (self.kernel,) * 2, (self.stride,) * 2)


class CnnSpec(MlpSpec, frozen=True, tag="cnn", kw_only=True):
    """A classifier whose `widths[0]` features are an image. Its first steps and linear layer follow the `stages`."""

    image: Image
    stages: Annotated[tuple[Convolution | Pooling | Activation, ...], msgspec.Meta(max_length=MAX_LAYERS)]
    input_scale: Positive = 1.0

    def __post_init__(self) -> None:
        require(len(self.steps) == len(self.widths), "a CNN needs a list of steps for each of its widths")
        self._check_layout()
        size = math.prod(self.image)
        features = self.widths[0]
        require(size == features, f"an image of {describe_image(self.image)} has {size} values, not {features}")
        last = self.images()[-1]
        limit = f"the {MAX_WIDTH} values that a linear layer takes"
        require(math.prod(last) <= MAX_WIDTH, f"the last image, {describe_image(last)}, has more than {limit}")

    def images(self) -> list[Image]:
        """The shape of each stage's input, and then of the last one's result."""
        images = [self.image]
        for stage in self.stages:
            images.append(images[-1] if isinstance(stage, Activation) else image_after(stage, images[-1]))
        return images

    def network(self) -> Classifier:
        return Cnn(self)


def describe_image(image: tuple[int, ...]) -> str:
    return "x".join(map(str, image))


def image_after(stage: Convolution | Pooling, image: Image) -> Image:
    window = stage.window(image)
    channels = stage.channels if isinstance(stage, Convolution) else image[2]
    what = f"a {describe_image(window.kernel)} {stage.__struct_config__.tag} of a {describe_image(image)} image"
    require(min(window.positions) > 0, f"{what} leaves no pixels")
    values = math.prod(window.positions) * max(window.patch, channels)
    fits = max(window.positions) <= _MAX_SIDE and window.patch <= MAX_WIDTH and values <= MAX_IMAGE_VALUES
    limits = f"sides go up to {_MAX_SIDE}, a patch up to {MAX_WIDTH} values"
    require(fits, f"{what} is too large: {limits}, and an image's patches or results up to {MAX_IMAGE_VALUES:,}")
    return *window.positions, channels


class Conv2d(Layer):
    """A convolution in any precision. Its weight has a row (kernel height, kernel width, channels) per new channel."""

    def __init__(self, name: str, channels: int, window: ops.Window) -> None:
        self.name = name
        self.window = window
        self.weight = Parameter(f"{name}.weight", (channels, window.patch), "linear")
        self.bias = Parameter(f"{name}.bias", (channels, 1), "bias")
        self.parts = [self.weight, self.bias]

    def __call__(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        width = math.prod(self.window.positions) * self.weight.shape[0]
        return b.rounded(b.emit(ops.Conv, width, x, self.weight.name, self.bias.name, self.window), b.profile.compute)


class Pool2d(Layer):
    def __init__(self, window: ops.Window, largest: bool) -> None:
        self.name = "pool"
        self.window = window
        self._largest = largest

    def __call__(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        width = math.prod(self.window.positions) * self.window.image[2]
        return b.rounded(b.emit(ops.Pool, width, x, self.window, self._largest), b.profile.compute)


class Cnn(Classifier):
    def __init__(self, spec: CnnSpec) -> None:
        self.name = "cnn"
        self.features = spec.widths[0]
        self.classes = spec.widths[-1]
        self.layout = spec.layout
        self.image = spec.image
        self._input_scale = spec.input_scale
        images = spec.images()
        numbers = count()
        sizes = [math.prod(image) for image in images]  # of all that one image becomes, its patches too
        self._stages: list[Conv2d | Pool2d | Activate] = []
        for stage, image in zip(spec.stages, images, strict=False):
            if isinstance(stage, Activation):
                self._stages.append(Activate(stage))
                continue
            window = stage.window(image)
            sizes.append(math.prod(window.positions) * window.patch)
            if isinstance(stage, Pooling):
                self._stages.append(Pool2d(window, stage.kind == "max"))
            else:
                self._stages.append(Conv2d(f"convolutions.{next(numbers)}", stage.channels, window))
        self.largest_batch = _STEP_VALUES // max(sizes)
        self._mlp = Mlp(spec, inputs=math.prod(images[-1]))
        self.parts = [*self._stages, self._mlp]

    def __call__(self, b: Builder) -> ops.Buffer:
        x = b.scaled(b.input(self.features), self._input_scale)  # (batch, height * width * channels)
        for stage in self._stages:
            x = stage(b, x)
        return self._mlp.scores(b, x)

    def outline(self) -> dict[str, list[str]]:
        assert self.image
        stages = f"{len(self._stages)} stages on an image of {describe_image(self.image)}"
        return {"layers": [stages, *self._mlp.outline()["layers"]]}
