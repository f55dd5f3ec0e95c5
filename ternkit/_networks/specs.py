"""Specs: every number and choice that fixes a network's arithmetic. Model files store them as JSON."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ternkit._base.errors import TernkitError, require
from ternkit._program.ops import ElementwiseFunction, Function, Window

# Exact int8 sums fit 32 bits up to this many inputs.
MAX_WIDTH = 131072
MAX_LAYERS = 1024
MAX_COUNT = 1 << 24
MAX_IMAGE_VALUES = 8_000_000  # of one image inside a CNN, or of its patches: a Vulkan grid has a thread for each
_MAX_SIDE = 4096

Width = Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
Side = Annotated[int, msgspec.Meta(ge=1, le=_MAX_SIDE)]
Kernel = Annotated[int, msgspec.Meta(ge=1, le=15)]
Image = tuple[Side, Side, Width]  # height, width, channels
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Base = Annotated[float, msgspec.Meta(gt=1, le=1e30)]
_T = TypeVar("_T")


class _Fields(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="type"):
    pass


class LinearScaling(_Fields, frozen=True, tag="linear"):
    factor: Positive


class Llama3Scaling(_Fields, frozen=True, tag="llama3"):
    factor: Positive
    original_context: Count
    low_frequency_factor: Positive
    high_frequency_factor: Positive


class YarnScaling(_Fields, frozen=True, tag="yarn"):
    factor: Positive
    original_context: Count
    amplitude: Positive
    beta_fast: Positive
    beta_slow: Positive
    truncate: bool


class DividedScaling(_Fields, frozen=True, tag="divided"):
    """LongRoPE: each frequency has a divisor of its own."""

    divisors: tuple[Positive, ...]
    amplitude: Positive = 1.0


class Activation(_Fields, frozen=True, tag="activation"):
    function: Literal[Function, "gelu_tanh", ElementwiseFunction]
    alpha: Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)] = 0.0  # of `relu` and `elu`


class Normalization(_Fields, frozen=True, tag="norm"):
    kind: Literal["layer", "rms", "batch"]
    epsilon: Positive = 1e-5


class MlpSpec(_Fields, frozen=True, tag="mlp"):
    widths: Annotated[tuple[Width, ...], msgspec.Meta(min_length=2, max_length=MAX_LAYERS)]  # input first
    norm: Literal["layer", "rms", "batch"] = "layer"
    # What comes before the first linear layer, and after each. Without them, a `norm` and `gelu` lie between layers.
    steps: tuple[Annotated[tuple[Activation | Normalization, ...], msgspec.Meta(max_length=8)], ...] = ()

    def __post_init__(self) -> None:
        require(len(self.steps) in (0, len(self.widths)), "an MLP needs a list of steps for each of its widths")


class Convolution(_Fields, frozen=True, tag="convolution"):
    channels: Width
    kernel: Kernel = 3
    stride: Kernel = 1
    padding: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        require(self.padding < self.kernel, f"a padding of {self.padding} must be less than the kernel, {self.kernel}")

    def window(self, image: Image) -> Window:
        return Window(image, (self.kernel,) * 2, (self.stride,) * 2, (self.padding,) * 2)


class Pooling(_Fields, frozen=True, tag="pooling"):
    kind: Literal["max", "mean"]
    kernel: Kernel = 2
    stride: Kernel = 2

    def window(self, image: Image) -> Window:
        return Window(image, (self.kernel,) * 2, (self.stride,) * 2)


class CnnSpec(MlpSpec, frozen=True, tag="cnn", kw_only=True):
    """A classifier whose `widths[0]` features are an image. Its first steps and linear layer follow the `stages`."""

    image: Image
    stages: Annotated[tuple[Convolution | Pooling | Activation, ...], msgspec.Meta(max_length=MAX_LAYERS)]
    input_scale: Positive = 1.0

    def __post_init__(self) -> None:
        require(len(self.steps) == len(self.widths), "a CNN needs a list of steps for each of its widths")
        require(
            math.prod(self.image) == self.widths[0],
            f"an image of {describe_image(self.image)} has {math.prod(self.image)} values, not {self.widths[0]}",
        )
        last = self.images()[-1]
        require(
            math.prod(last) <= MAX_WIDTH,
            f"the last image, {describe_image(last)}, has more than the {MAX_WIDTH} values that a linear layer takes",
        )

    def images(self) -> list[Image]:
        """Each stage's input, and then the last one's result."""
        images = [self.image]
        for stage in self.stages:
            images.append(images[-1] if isinstance(stage, Activation) else image_after(stage, images[-1]))
        return images


def describe_image(image: tuple[int, ...]) -> str:
    return "x".join(map(str, image))


def image_after(stage: Convolution | Pooling, image: Image) -> Image:
    window, channels = stage.window(image), stage.channels if isinstance(stage, Convolution) else image[2]
    what = f"a {describe_image(window.kernel)} {stage.__struct_config__.tag} of a {describe_image(image)} image"
    require(min(window.positions) > 0, f"{what} leaves no pixels")
    require(
        max(window.positions) <= _MAX_SIDE
        and window.patch <= MAX_WIDTH
        and math.prod(window.positions) * max(window.patch, channels) <= MAX_IMAGE_VALUES,
        f"{what} is too large: sides go up to {_MAX_SIDE}, a patch up to {MAX_WIDTH} values,"
        f" and an image's patches or results up to {MAX_IMAGE_VALUES:,}",
    )
    return *window.positions, channels


class DecoderSpec(_Fields, frozen=True, tag="decoder"):
    """A causal transformer: GPT, Llama, BitNet, Qwen3, MiniCPM or Gemma 3. The defaults are Llama's."""

    vocabulary: Count
    context: Count
    width: Width
    ffn_width: Width
    layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    heads: Width
    kv_heads: Width
    head_dim: Width
    positions: Literal["rope", "learned", "sinusoidal", "alibi"] = "rope"
    rope_base: _Base = 10000.0
    rope_scaling: LinearScaling | Llama3Scaling | YarnScaling | DividedScaling | None = None
    activation: Literal["gelu", "silu", "relu2", "gelu_tanh"] = "silu"  # `gelu` is x * sigmoid(1.702 x)
    # `fused` keeps the gate's and the up projection's rows in one matrix, gate first.
    gate: Literal["separate", "fused", "none"] = "separate"
    norm: Literal["rms", "layer"] = "rms"
    epsilon: Positive = 1e-5
    sub_norms: bool = False  # before the attention's and the feed-forward's last projection
    attention_bias: bool = False
    ffn_bias: bool = False
    # A `table` is stored like the embedding. A `linear` head has a bias and the projections' precision.
    # With `none` it is an embedding model: its result is the last norm's.
    head: Literal["tied", "table", "linear", "none"] = "table"
    # Trained with inputs rounded to int8 per token, in all linear layers but those named.
    int8_inputs: bool = False
    float_inputs: Annotated[tuple[str, ...], msgspec.Meta(max_length=8 * MAX_LAYERS)] = ("head",)
    input_norm_epsilon: Positive | None = None  # of an RMSNorm in each layer that rounds its inputs
    head_norms: bool = False  # an RMSNorm on each head's query and key, before RoPE
    post_norms: bool = False  # on what attention and the feed-forward add to the residual
    # Factors on the embedding, on the queries, on what is added to the residual, and on the head's input.
    embedding_scale: Positive = 1.0
    query_scale: Positive = 1.0
    branch_scale: Positive = 1.0
    head_scale: Positive = 1.0
    # Gemma's sliding-window layers, whose window is the whole context here. Their RoPE is never scaled.
    local_layers: Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_LAYERS)] = ()
    local_rope_base: _Base = 10000.0

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, f"{self.kv_heads} key-value heads do not divide {self.heads} heads")
        require(self.heads * self.head_dim <= MAX_WIDTH, f"all heads together may be {MAX_WIDTH} wide at most")
        require(
            self.positions != "rope" or self.head_dim % 2 == 0, f"RoPE needs an even head size, not {self.head_dim}"
        )
        require(not self.local_layers or self.positions == "rope", "local layers need RoPE")
        if self.int8_inputs and self.input_norm_epsilon and "head" not in self.float_inputs:
            require(self.head in ("table", "linear"), "a head that borrows the embedding has no norm of its own")
        if isinstance(self.rope_scaling, DividedScaling):
            count = len(self.rope_scaling.divisors)
            require(2 * count == self.head_dim, f"{count} RoPE factors do not fit a head size of {self.head_dim}")


Spec = MlpSpec | CnnSpec | DecoderSpec


def validated(fields: Any, kind: type[_T]) -> _T:
    """Plain data as a checked `kind`."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None


def from_json(data: bytes | str, kind: type[_T]) -> _T:
    """JSON as a checked `kind`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None
