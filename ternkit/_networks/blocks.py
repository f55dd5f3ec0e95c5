"""A transformer's block and its parts. The mixer lets tokens see each other; the feed-forward takes each alone."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_LAYERS, MAX_WIDTH, Positive, Stored, Width
from ternkit._networks.layers import BitLinear, GateFunction, HeadNorm, Layer, Linear, Norm, activate
from ternkit._networks.positions import RopeSpec, alibi_slopes, rotate
from ternkit._program import Buffer, Builder, ops
from ternkit._tensors import Precision, ProfileField

Gate = Literal["separate", "fused", "none"]  # `fused` keeps the gate's rows and then `up`'s in one matrix
LayerNames = Annotated[tuple[str, ...], msgspec.Meta(max_length=8 * MAX_LAYERS)]


class NormSpec(Stored, frozen=True, kw_only=True, tag="norm"):
    kind: Literal["rms", "layer"] = "rms"
    epsilon: Positive = 1e-5

    def layer(self, name: str, width: int) -> Norm:
        return Norm(name, width, self.kind, self.epsilon)


class AttentionSpec(Stored, frozen=True, kw_only=True, tag="attention"):
    heads: Width
    kv_heads: Width
    head_dim: Width
    rope: RopeSpec | None = None
    alibi: bool = False
    bias: bool = False
    query_scale: Positive = 1.0  # on top of 1 / sqrt(head_dim)
    head_norm_epsilon: Positive | None = None  # of an RMSNorm on each head's query and key, before RoPE
    sub_norm: NormSpec | None = None  # before the last projection

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, f"{self.kv_heads} key-value heads do not divide {self.heads} heads")
        require(self.heads * self.head_dim <= MAX_WIDTH, f"all heads together may be {MAX_WIDTH} wide at most")
        require(not self.rope or self.rope.columns <= self.head_dim, "RoPE turns more columns than a head has")


class FeedForwardSpec(Stored, frozen=True, kw_only=True, tag="feed_forward"):
    width: Width
    activation: Literal[GateFunction, "gelu_erf"] = "silu"
    gate: Gate = "separate"
    bias: bool = False
    sub_norm: NormSpec | None = None  # before the last projection

    def __post_init__(self) -> None:
        require(self.gate == "none" or self.activation in get_args(GateFunction), f"{self.activation} takes no gate")


class BlockSpec(Stored, frozen=True, kw_only=True, tag="block"):
    mixer: AttentionSpec
    ffn: FeedForwardSpec
    mixer_norm: NormSpec = NormSpec()  # on the mixer's input
    ffn_norm: NormSpec = NormSpec()
    post_norm: NormSpec | None = None  # on each of the two results, before it joins the residual stream
    branch_scale: Positive = 1.0  # a factor on those results


class Int8Inputs(Stored, frozen=True, kw_only=True, tag="int8_inputs"):
    """For a model that was trained, as BitNet is, with the inputs of its linear layers rounded to int8 per token."""

    float_layers: LayerNames = ("head",)  # the exceptions
    norm_epsilon: Positive | None = None  # of an RMSNorm inside each layer that rounds


def projection(linear: Linear, inputs: Int8Inputs | None) -> Linear:
    """`linear`, or the BitLinear that `inputs` makes of it."""
    if inputs and linear.name not in inputs.float_layers:
        return BitLinear(linear, inputs.norm_epsilon)
    return linear


class Attention(Layer):
    supports: Mapping[ProfileField, Sequence[Precision]] = {"stable": [Precision.F32]}  # the softmax never leaves f32

    def __init__(self, name: str, spec: AttentionSpec, width: int, index: int, inputs: Int8Inputs | None) -> None:
        """`index` is its layer in the KV cache."""
        self.name = name
        self._spec = spec
        self._index = index
        queries = spec.heads * spec.head_dim
        keys = spec.kv_heads * spec.head_dim
        self.q = projection(Linear(f"{name}.q", queries, width, spec.bias), inputs)
        self.k = projection(Linear(f"{name}.k", keys, width, spec.bias), inputs)
        self.v = projection(Linear(f"{name}.v", keys, width, spec.bias), inputs)
        self.o = projection(Linear(f"{name}.o", width, queries, spec.bias), inputs)
        self.sub_norm = spec.sub_norm.layer(f"{name}.sub_norm", queries) if spec.sub_norm else None
        self.q_norm = self.k_norm = None
        if spec.head_norm_epsilon:
            self.q_norm = HeadNorm(f"{name}.q_norm", spec.head_dim, spec.head_norm_epsilon)
            self.k_norm = HeadNorm(f"{name}.k_norm", spec.head_dim, spec.head_norm_epsilon)
        self.parts = [self.q, self.k, self.v, self.o, self.sub_norm, self.q_norm, self.k_norm]

    def __call__(self, b: Builder, x: Buffer, rope_table: Buffer | None, select: bool = False) -> Buffer:
        spec = self._spec
        q = self.q(b, x)  # (tokens, heads * head_dim)
        k = self.k(b, x)  # (tokens, kv_heads * head_dim)
        v = self.v(b, x)
        if self.q_norm and self.k_norm:
            q = self.q_norm(b, q)
            k = self.k_norm(b, k)
        q = b.scaled(q, spec.query_scale)
        if rope_table:
            q = rotate(b, q, rope_table, spec.head_dim)
            k = rotate(b, k, rope_table, spec.head_dim)
        slopes = alibi_slopes(spec.heads) if spec.alibi else None
        layer = 0 if b.training else self._index  # training has whole sequences, so its layers share one of the cache
        y = b.emit(ops.Attention, q.width, q, k, v, layer, spec.head_dim, slopes)
        y = b.rounded(b.selected(y) if select else y, b.profile.compute)
        return self.o(b, self.sub_norm(b, y) if self.sub_norm else y)


class FeedForward(Layer):
    def __init__(self, name: str, spec: FeedForwardSpec, width: int, inputs: Int8Inputs | None) -> None:
        self.name = name
        self._spec = spec
        self.gate = None
        if spec.gate == "separate":
            self.gate = projection(Linear(f"{name}.gate", spec.width, width, spec.bias), inputs)
        up_rows = 2 * spec.width if spec.gate == "fused" else spec.width
        self.up = projection(Linear(f"{name}.up", up_rows, width, spec.bias), inputs)
        self.down = projection(Linear(f"{name}.down", width, spec.width, spec.bias), inputs)
        self.sub_norm = spec.sub_norm.layer(f"{name}.sub_norm", spec.width) if spec.sub_norm else None
        self.parts = [self.gate, self.up, self.down, self.sub_norm]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        spec = self._spec
        if self.gate:
            y = activate(b, self.gate(b, x), spec.activation, self.up(b, x))
        elif spec.gate == "fused":
            both = self.up(b, x)
            gate = b.emit(ops.Slice, spec.width, both, 0)
            y = activate(b, gate, spec.activation, b.emit(ops.Slice, spec.width, both, spec.width))
        else:
            y = activate(b, self.up(b, x), spec.activation)
        return self.down(b, self.sub_norm(b, y) if self.sub_norm else y)


class Block(Layer):
    """A mixer and then a feed-forward, each with its norms. A subclass can join them otherwise, in `combine`."""

    def __init__(self, spec: BlockSpec, width: int, index: int, inputs: Int8Inputs | None) -> None:
        self.name = name = f"blocks.{index}"
        self._spec = spec
        self._mixer = Attention(f"{name}.attention", spec.mixer, width, index, inputs)
        self._mixer_norm = spec.mixer_norm.layer(f"{name}.attention_norm", width)
        self._ffn = FeedForward(f"{name}.ffn", spec.ffn, width, inputs)
        self._ffn_norm = spec.ffn_norm.layer(f"{name}.ffn_norm", width)
        self._mixer_post_norm = self._ffn_post_norm = None
        if spec.post_norm:
            self._mixer_post_norm = spec.post_norm.layer(f"{name}.attention_post_norm", width)
            self._ffn_post_norm = spec.post_norm.layer(f"{name}.ffn_post_norm", width)
        post_norms = (self._mixer_post_norm, self._ffn_post_norm)
        self.parts = [self._mixer, self._mixer_norm, self._ffn, self._ffn_norm, *post_norms]

    def __call__(self, b: Builder, x: Buffer, rope_table: Buffer | None, select: bool = False) -> Buffer:
        """Emits the block. With `select`, only the rows that need a result go on once the mixer has seen them all."""
        mixed = self._mixer(b, self._mixer_norm(b, x), rope_table, select)
        x = b.selected(x) if select else x
        return self.combine(b, x, self._branch(b, mixed, self._mixer_post_norm))

    def combine(self, b: Builder, x: Buffer, mixed: Buffer) -> Buffer:
        """The block's result, from its input `x` and the mixer's result. All three are (rows, width)."""
        x = b.added(x, mixed)
        return b.added(x, self.feed_forward(b, x))

    def feed_forward(self, b: Builder, x: Buffer) -> Buffer:
        """The feed-forward's result for `x`, with its norms."""
        return self._branch(b, self._ffn(b, self._ffn_norm(b, x)), self._ffn_post_norm)

    def _branch(self, b: Builder, x: Buffer, post_norm: Norm | None) -> Buffer:
        return b.scaled(post_norm(b, x) if post_norm else x, self._spec.branch_scale)
