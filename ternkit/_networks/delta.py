"""The gated delta-net, a mixer that keeps a recurrent state of one size, however long the sequence is."""

from typing import Annotated

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_WIDTH, Positive, Stored, Width
from ternkit._networks.layers import HeadNorm, Layer, Linear, Parameter, activate, float_linear
from ternkit._networks.parts import Int8Inputs, Kept, projection
from ternkit._program import Buffer, Builder, ops

_HeadSize = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class DeltaNetSpec(Stored, frozen=True, kw_only=True, tag="delta_net"):
    key_heads: Width
    value_heads: Width
    key_dim: _HeadSize
    value_dim: _HeadSize
    taps: Annotated[int, msgspec.Meta(ge=2, le=16)] = 4  # of the convolution along the sequence
    norm_epsilon: Positive = 1e-6  # of the RMSNorm on each head's result

    def __post_init__(self) -> None:
        heads = self.value_heads
        require(heads % self.key_heads == 0, f"{self.key_heads} key heads do not divide {heads} value heads")
        require(sum(self.heads.widths) <= MAX_WIDTH, f"all heads together may be {MAX_WIDTH} wide at most")

    @property
    def heads(self) -> ops.DeltaHeads:
        return ops.DeltaHeads(self.key_heads, self.value_heads, self.key_dim, self.value_dim)

    def describe(self) -> str:
        return f"delta-net, {self.value_heads} heads with a state of {self.key_dim} by {self.value_dim}"


class DeltaNet(Layer):
    def __init__(self, name: str, spec: DeltaNetSpec, width: int, inputs: Int8Inputs | None) -> None:
        self.name = name
        self._spec = spec
        self._conv_state = self._rule_state = 0  # their places in the recurrent state
        self._channels = sum(spec.heads.widths)
        values = spec.value_heads * spec.value_dim
        self.qkv = projection(Linear(f"{name}.qkv", self._channels, width, bias=False), inputs)
        self.gate = projection(Linear(f"{name}.gate", values, width, bias=False), inputs)
        self.decay = float_linear(f"{name}.decay", spec.value_heads, width, bias=True)
        self.beta = float_linear(f"{name}.beta", spec.value_heads, width, bias=False)
        self.conv = Parameter(f"{name}.conv.weight", (spec.taps, self._channels), "dense")
        self.log_rate = Parameter(f"{name}.log_rate", (spec.value_heads, 1), "bias")
        self.norm = HeadNorm(f"{name}.norm", spec.value_dim, spec.norm_epsilon)
        self.o = projection(Linear(f"{name}.o", width, values, bias=False), inputs)
        self.parts = [self.qkv, self.gate, self.decay, self.beta, self.conv, self.log_rate, self.norm, self.o]

    def declare(self, kept: Kept) -> None:
        """Adds its state to `kept`: the convolution's last inputs, and each head's matrix."""
        self._conv_state = kept.add_recurrent((self._spec.taps - 1) * self._channels)
        self._rule_state = kept.add_recurrent(self._spec.heads.state_size)

    def __call__(self, b: Builder, x: Buffer, rope_table: Buffer | None, select: bool = False) -> Buffer:
        spec = self._spec
        qkv = self.qkv(b, x)  # (tokens, 2 * key_heads * key_dim + value_heads * value_dim)
        gate = self.gate(b, x)  # (tokens, value_heads * value_dim)
        decay = self.decay(b, x)  # (tokens, value_heads)
        beta = self.beta(b, x)
        # Training has whole sequences, so no state outlives its op, and all can use the same memory.
        conv_state, rule_state = (0, 0) if b.training else (self._conv_state, self._rule_state)
        qkv = activate(b, b.emit(ops.CausalConv, qkv.width, qkv, self.conv.name, spec.taps, conv_state), "silu")
        y = b.emit(ops.DeltaRule, gate.width, qkv, decay, beta, self.log_rate.name, spec.heads, rule_state)
        y = activate(b, gate, "silu", up=self.norm(b, y))
        return self.o(b, b.selected(y) if select else y)
