"""The causal transformer behind every language and embedding model."""

from collections.abc import Mapping, Sequence

from ternkit._networks import positions, shortlist
from ternkit._networks.layers import BitLinear, HeadNorm, Layer, Linear, Norm, Parameter
from ternkit._networks.specs import DecoderSpec
from ternkit._program import ops
from ternkit._program.ops import Buffer
from ternkit._program.program import Builder
from ternkit._tensors.precision import Precision, ProfileField


def _linear(
    spec: DecoderSpec, name: str, outputs: int, inputs: int, bias: bool, weight: Parameter | None = None
) -> Linear:
    linear = Linear(name, outputs, inputs, bias, weight)
    return BitLinear(linear, spec.input_norm_epsilon) if spec.int8_inputs and name not in spec.float_inputs else linear


def _norm(spec: DecoderSpec, name: str, width: int) -> Norm:
    return Norm(name, width, spec.norm, spec.epsilon)


class Attention(Layer):
    supports: Mapping[ProfileField, Sequence[Precision]] = {"stable": [Precision.F32]}  # the softmax never leaves f32

    def __init__(self, spec: DecoderSpec, name: str, index: int) -> None:
        self.name, self.spec, self.index = name, spec, index
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q = _linear(spec, f"{name}.q", queries, spec.width, spec.attention_bias)
        self.k = _linear(spec, f"{name}.k", keys, spec.width, spec.attention_bias)
        self.v = _linear(spec, f"{name}.v", keys, spec.width, spec.attention_bias)
        self.o = _linear(spec, f"{name}.o", spec.width, queries, spec.attention_bias)
        self.sub_norm = _norm(spec, f"{name}.sub_norm", queries) if spec.sub_norms else None
        self.q_norm, self.k_norm = (
            HeadNorm(f"{name}.{part}_norm", spec.head_dim, spec.epsilon) if spec.head_norms else None for part in "qk"
        )
        self.parts = [self.q, self.k, self.v, self.o, self.sub_norm, self.q_norm, self.k_norm]

    def __call__(self, b: Builder, x: Buffer, waves: Buffer | None, select: bool = False) -> Buffer:
        q, k, v = self.q(b, x), self.k(b, x), self.v(b, x)  # (tokens, heads or kv_heads * head_dim)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(b, q), self.k_norm(b, k)
        q = b.scaled(q, self.spec.query_scale)
        if waves:
            q, k = b.emit(ops.Rope, q.width, q, waves), b.emit(ops.Rope, k.width, k, waves)
        slopes = positions.alibi_slopes(self.spec.heads) if self.spec.positions == "alibi" else None
        layer = 0 if b.training else self.index  # whole sequences need no keys from an earlier step
        y = b.emit(ops.Attention, q.width, q, k, v, layer, self.spec.head_dim, slopes)
        y = b.rounded(b.emit(ops.Select, y.width, y) if select else y, b.profile.compute)
        return self.o(b, self.sub_norm(b, y) if self.sub_norm else y)


class FeedForward(Layer):
    def __init__(self, spec: DecoderSpec, name: str) -> None:
        self.name, self.spec = name, spec
        inner, bias = spec.ffn_width, spec.ffn_bias
        self.gate = _linear(spec, f"{name}.gate", inner, spec.width, bias) if spec.gate == "separate" else None
        self.up = _linear(spec, f"{name}.up", 2 * inner if spec.gate == "fused" else inner, spec.width, bias)
        self.down = _linear(spec, f"{name}.down", spec.width, inner, bias)
        self.sub_norm = _norm(spec, f"{name}.sub_norm", inner) if spec.sub_norms else None
        self.parts = [self.gate, self.up, self.down, self.sub_norm]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        inner = self.spec.ffn_width
        up: Buffer | None
        if self.gate:
            gate, up = self.gate(b, x), self.up(b, x)
        elif self.spec.gate == "fused":
            both = self.up(b, x)
            gate, up = b.emit(ops.Slice, inner, both, 0), b.emit(ops.Slice, inner, both, inner)
        else:
            gate, up = self.up(b, x), None
        if self.spec.activation == "gelu_tanh":
            y = b.emit(ops.TanhGelu, inner, gate, up)
        else:
            y = b.emit(ops.Activate, inner, gate, up, self.spec.activation)
        y = b.rounded(y, b.profile.compute)
        return self.down(b, self.sub_norm(b, y) if self.sub_norm else y)


class Block(Layer):
    def __init__(self, spec: DecoderSpec, index: int) -> None:
        self.name, self.spec = f"blocks.{index}", spec
        self.attention = Attention(spec, f"{self.name}.attention", index)
        self.attention_norm = _norm(spec, f"{self.name}.attention_norm", spec.width)
        self.ffn = FeedForward(spec, f"{self.name}.ffn")
        self.ffn_norm = _norm(spec, f"{self.name}.ffn_norm", spec.width)
        self.post_norms = [
            _norm(spec, f"{self.name}.{part}_post_norm", spec.width) if spec.post_norms else None
            for part in ("attention", "ffn")
        ]
        self.parts = [self.attention, self.attention_norm, self.ffn, self.ffn_norm, *self.post_norms]

    def __call__(self, b: Builder, x: Buffer, waves: Buffer | None, select: bool = False) -> Buffer:
        """With `select`, only the rows that need logits go on after attention."""
        attended = self.attention(b, self.attention_norm(b, x), waves, select)
        x = b.emit(ops.Select, x.width, x) if select else x
        x = self._add(b, x, attended, self.post_norms[0])
        return self._add(b, x, self.ffn(b, self.ffn_norm(b, x)), self.post_norms[1])

    def _add(self, b: Builder, x: Buffer, branch: Buffer, norm: Norm | None) -> Buffer:
        branch = b.scaled(norm(b, branch) if norm else branch, self.spec.branch_scale)
        return b.rounded(b.emit(ops.Add, x.width, x, branch), b.profile.compute)


class Decoder(Layer):
    def __init__(self, spec: DecoderSpec) -> None:
        self.name, self.spec = "decoder", spec
        table = (spec.vocabulary, spec.width)
        self.embedding = Parameter("embedding", table, "table")
        self.positions = (
            Parameter("positions", (spec.context, spec.width), "table") if spec.positions == "learned" else None
        )
        self.blocks = [Block(spec, index) for index in range(spec.layers)]
        self.norm = _norm(spec, "norm", spec.width)
        tied = spec.head in ("tied", "none")
        weight = (
            self.embedding if tied else Parameter("head.weight", table, "table" if spec.head == "table" else "linear")
        )
        self.head = _linear(spec, "head", *table, bias=spec.head == "linear", weight=weight)
        self.parts = [self.embedding, self.positions, *self.blocks, self.norm, None if tied else self.head]

    def __call__(self, b: Builder) -> Buffer:
        """Logits, or an embedding model's states. To train on plain text, that borrows its table as a head."""
        x = self.states(b)
        if self.spec.head == "none" and not b.training:
            return x
        x = b.scaled(x, self.spec.head_scale)
        return shortlist.emit(b, x, self.head.weight) if b.shortlist else self.head(b, x)

    def states(self, b: Builder) -> Buffer:
        spec = self.spec
        x = b.scaled(b.emit(ops.Gather, spec.width, self.embedding.name), spec.embedding_scale)  # (tokens, width)
        if self.positions:
            x = b.emit(ops.Add, x.width, x, b.emit(ops.Gather, x.width, self.positions.name, by_position=True))
        elif spec.positions == "sinusoidal":
            x = b.emit(ops.Add, x.width, x, positions.sinusoids(b, x.width))
        waves = positions.rope_waves(b, spec) if spec.positions == "rope" else None
        local = positions.rope_waves(b, spec, local=True) if spec.local_layers else None
        for index, block in enumerate(self.blocks):
            b.boundaries.add(x)
            select = block is self.blocks[-1] and not b.training
            x = block(b, x, local if index in spec.local_layers else waves, select)
        return self.norm(b, x if x.selected else b.emit(ops.Select, x.width, x))  # (rows that need a result, width)

    @property
    def suits_shortlist(self) -> bool:
        """Whether the head is a bare product, and so large that scoring the shortlist again costs little."""
        bare = self.spec.head != "none" and type(self.head) is Linear and not self.head.bias
        return bare and shortlist.suits(*self.head.weight.shape)
