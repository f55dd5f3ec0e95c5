"""Attention, the mixer that keeps keys and values: all of them, or a window of the latest."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ternkit._base import require
from ternkit._networks.architecture import MAX_WIDTH, Count, Positive, Stored, Width
from ternkit._networks.layers import HeadNorm, Layer, Linear, activate
from ternkit._networks.parts import Int8Inputs, Kept, NormSpec, projection
from ternkit._networks.positions import RopeSpec, alibi_slopes, rotate
from ternkit._program import Buffer, Builder, ops
from ternkit._tensors import Precision, ProfileField


class AttentionSpec(Stored, frozen=True, kw_only=True, tag="attention"):
    heads: Width
    kv_heads: Width
    head_dim: Width
    rope: RopeSpec | None = None
    alibi: bool = False
    bias: bool | Literal["qkv"] = False  # on all projections, or only on those three
    query_scale: Positive = 1.0  # on top of 1 / sqrt(head_dim)
    head_norm_epsilon: Positive | None = None  # of an RMSNorm on each head's query and key, before RoPE
    sub_norm: NormSpec | None = None  # before the last projection
    window: Count | None = None  # the most keys that a token sees, its own among them
    gated: bool = False  # the result is multiplied by the sigmoid of one more projection

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, f"{self.kv_heads} key-value heads do not divide {self.heads} heads")
        require(self.heads * self.head_dim <= MAX_WIDTH, f"all heads together may be {MAX_WIDTH} wide at most")
        require(not self.rope or self.rope.columns <= self.head_dim, "RoPE turns more columns than a head has")

    def describe(self) -> str:
        words = ["gated attention" if self.gated else "attention", f"{self.heads} heads of {self.head_dim}"]
        if self.kv_heads < self.heads:
            words.append(f"{self.kv_heads} for keys and values")
        if self.window:
            words.append(f"window {self.window:,}")
        return ", ".join(words)


class Attention(Layer):
    supports: Mapping[ProfileField, Sequence[Precision]] = {"stable": [Precision.F32]}  # the softmax never leaves f32

    def __init__(self, name: str, spec: AttentionSpec, width: int, inputs: Int8Inputs | None) -> None:
        self.name = name
        self._spec = spec
        self._layer = 0  # in the cache
        self._window = spec.window
        queries = spec.heads * spec.head_dim
        keys = spec.kv_heads * spec.head_dim
        self.q = projection(Linear(f"{name}.q", queries, width, bool(spec.bias)), inputs)
        self.k = projection(Linear(f"{name}.k", keys, width, bool(spec.bias)), inputs)
        self.v = projection(Linear(f"{name}.v", keys, width, bool(spec.bias)), inputs)
        self.gate = projection(Linear(f"{name}.gate", queries, width, bool(spec.bias)), inputs) if spec.gated else None
        self.o = projection(Linear(f"{name}.o", width, queries, spec.bias is True), inputs)
        self.sub_norm = spec.sub_norm.layer(f"{name}.sub_norm", queries) if spec.sub_norm else None
        self.q_norm = self.k_norm = None
        if spec.head_norm_epsilon:
            self.q_norm = HeadNorm(f"{name}.q_norm", spec.head_dim, spec.head_norm_epsilon)
            self.k_norm = HeadNorm(f"{name}.k_norm", spec.head_dim, spec.head_norm_epsilon)
        self.parts = [self.q, self.k, self.v, self.gate, self.o, self.sub_norm, self.q_norm, self.k_norm]

    def declare(self, kept: Kept) -> None:
        """Adds its keys and values to `kept`. A window that holds the whole context is none."""
        window = self._spec.window
        self._window = window if window and window < kept.context else None
        self._layer = kept.add_window(self._window) if self._window else kept.add_layer()

    def __call__(self, b: Builder, x: Buffer, rope_table: Buffer | None, select: bool = False) -> Buffer:
        spec = self._spec
        q = self.q(b, x)  # (tokens, heads * head_dim)
        k = self.k(b, x)  # (tokens, kv_heads * head_dim)
        v = self.v(b, x)
        gate = self.gate(b, x) if self.gate else None
        if self.q_norm and self.k_norm:
            q = self.q_norm(b, q)
            k = self.k_norm(b, k)
        q = b.scaled(q, spec.query_scale)
        if rope_table:
            q = rotate(b, q, rope_table, spec.head_dim)
            k = rotate(b, k, rope_table, spec.head_dim)
        slopes = alibi_slopes(spec.heads) if spec.alibi else None
        layer = 0 if b.training else self._layer  # training has whole sequences, so its layers share one of the cache
        if self._window:
            y = b.emit(ops.WindowAttention, q.width, q, k, v, layer, spec.head_dim, slopes, self._window)
        else:
            y = b.emit(ops.Attention, q.width, q, k, v, layer, spec.head_dim, slopes)
        if gate:
            y = b.emit(ops.Multiply, y.width, y, activate(b, gate, "sigmoid"))
        y = b.rounded(b.selected(y) if select else y, b.profile.compute)
        return self.o(b, self.sub_norm(b, y) if self.sub_norm else y)
