"""Specs: every number and choice that fixes a network's arithmetic. Model files store them as JSON."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ternkit._errors import TernkitError, require
from ternkit._ops import Function

# Exact int8 sums fit 32 bits up to this many inputs.
MAX_WIDTH = 131072
MAX_LAYERS = 1024
MAX_COUNT = 1 << 24

Width = Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)]
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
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


class MlpSpec(_Fields, frozen=True, tag="mlp"):
    widths: Annotated[tuple[Width, ...], msgspec.Meta(min_length=2, max_length=MAX_LAYERS)]  # input first
    norm: Literal["layer", "rms", "batch"] = "layer"


class DecoderSpec(_Fields, frozen=True, tag="decoder"):
    """A causal transformer: GPT, Llama or BitNet. The defaults are Llama's."""

    vocabulary: Count
    context: Count
    width: Width
    ffn_width: Width
    layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    heads: Width
    kv_heads: Width
    head_dim: Width
    positions: Literal["rope", "learned", "sinusoidal", "alibi"] = "rope"
    rope_base: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    rope_scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    activation: Function = "silu"
    # `fused` keeps the gate's and the up projection's rows in one matrix, gate first.
    gate: Literal["separate", "fused", "none"] = "separate"
    norm: Literal["rms", "layer"] = "rms"
    epsilon: Positive = 1e-5
    sub_norms: bool = False  # before the attention's and the feed-forward's last projection
    attention_bias: bool = False
    ffn_bias: bool = False
    # A `table` is stored like the embedding. A `linear` head has a bias and the projections' precision.
    head: Literal["tied", "table", "linear"] = "table"
    # Trained with inputs rounded to int8 per token, in all linear layers but those named.
    int8_inputs: bool = False
    float_inputs: tuple[str, ...] = ("head",)
    input_norm_epsilon: Positive | None = None  # of an RMSNorm in each layer that rounds its inputs

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, f"{self.kv_heads} key-value heads do not divide {self.heads} heads")
        require(self.heads * self.head_dim <= MAX_WIDTH, f"all heads together may be {MAX_WIDTH} wide at most")
        require(
            self.positions != "rope" or self.head_dim % 2 == 0, f"RoPE needs an even head size, not {self.head_dim}"
        )


Spec = MlpSpec | DecoderSpec


def validated(fields: Any, kind: type[_T]) -> _T:
    """Plain data as a checked `kind`."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None


def from_json(data: bytes | str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None
