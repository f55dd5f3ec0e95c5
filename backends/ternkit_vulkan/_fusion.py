"""Joins ops, so that one dispatch does the work of several. A decoded token's time goes to the barriers between them.

Fusing changes no bit of a result. Each class below stands for the ops in its fields, and reads only the buffers there.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any

from ternkit.plugin import Program, ops
from ternkit_vulkan._context import Context
from ternkit_vulkan._shapes import MOST_GEMV_TOKENS, own_rounding

Activation = ops.Activate | ops.TanhGelu
Rope = ops.Rope | ops.PartialRope
AnyAttention = ops.Attention | ops.WindowAttention


@dataclass(frozen=True, eq=False)
class Product(ops.Op):
    """activation(product(norm(x))) * up(norm(x)) + residual."""

    x: ops.Buffer
    product: ops.MatMul
    norm: ops.Norm | None = None
    up: ops.MatMul | None = None
    activation: Activation | None = None
    residual: ops.Buffer | None = None


@dataclass(frozen=True, eq=False)
class Row(ops.Op):
    """norm(activation(x) * up), and its rounding for a product that has `block` inputs per int8 scale."""

    x: ops.Buffer
    up: ops.Buffer | None
    activation: Activation | None
    norm: ops.Norm
    block: int


@dataclass(frozen=True, eq=False)
class Rotation(ops.Op):
    """hadamard(norm(x)), and its rounding as in a Row."""

    x: ops.Buffer
    norm: ops.Norm | None
    hadamard: ops.Hadamard
    block: int


@dataclass(frozen=True, eq=False)
class Attending(ops.Op):
    """attention(rope(query_norm(queries) * query_scale), rope(key_norm(keys)), values)."""

    queries: ops.Buffer
    keys: ops.Buffer
    values: ops.Buffer
    table: ops.Buffer | None  # of RoPE
    query_scale: float
    query_norm: ops.HeadNorm | None
    key_norm: ops.HeadNorm | None
    attention: AnyAttention


# The ops that each fused op stands for even when they take nothing in, and so have no rule of their own.
FUSED: dict[type[ops.Op], list[type[ops.Op]]] = {
    Product: [ops.MatMul],
    Row: [ops.Norm],
    Rotation: [ops.Hadamard],
    Attending: [ops.Attention, ops.WindowAttention],
}


def members(op: ops.Op) -> tuple[ops.Op, ...]:
    """The program's ops that a fused one names, or else the op itself."""
    return tuple(value for value in vars(op).values() if isinstance(value, ops.Op)) or (op,)


def rope_head_dim(op: Rope) -> int:
    return op.head_dim if isinstance(op, ops.PartialRope) else op.waves.width


class Fuser:
    """Goes through some ops of a program from the last, and lets each take in those that make its inputs."""

    def __init__(self, program: Program, run: Sequence[ops.Op], c: Context) -> None:
        self._run = run
        self._c = c
        self._readers = Counter([program.output, *(buffer for op in program.ops for buffer in op.reads)])
        inside = Counter(buffer for op in run for buffer in op.reads)
        # The results that must be in memory. One that nothing reads is made all the same, as a benchmark needs.
        self._wanted = {op.out for op in run if not inside[op.out] or inside[op.out] < self._readers[op.out]}
        written = {name for op in program.ops for name in op.weights_written}
        # An op that is taken in runs later, so it must read no weight that the program changes.
        self._makers = {op.out: op for op in run if written.isdisjoint(op.weights_read)}
        self._places = {op.out: place for place, op in enumerate(run)}
        self._blocks: dict[ops.Buffer, int] = {}  # the int8 block of the first product that reads each buffer

    def fused(self) -> list[ops.Op]:
        result = []
        for op in reversed(self._run):
            if op.out in self._wanted:
                result.append(fused := self._fuse(op))
                self._wanted.update(fused.reads)
                if isinstance(fused, Product):
                    self._blocks[fused.x] = min(fused.product.block, fused.x.width)
        return result[::-1]

    def _fuse(self, op: ops.Op) -> ops.Op:
        if isinstance(op, ops.MatMul):
            return self._product(op)
        if isinstance(op, ops.Add):
            return self._sum(op) or op
        if isinstance(op, Activation):
            return self._activation(op) or op
        if isinstance(op, ops.Norm):
            return self._row(op)
        if isinstance(op, ops.Hadamard):
            norm = self._norm_of_one_token(op.x)
            return Rotation(op.out, norm.x if norm else op.x, norm, op, self._blocks.get(op.out, 0))
        if isinstance(op, AnyAttention):
            return self._attending(op)
        return op

    def _only_for_this(self, buffer: ops.Buffer, kind: type | UnionType) -> Any:
        """The op that makes `buffer`, if it is of that kind and nothing else needs its result."""
        op = self._makers.get(buffer)
        return op if isinstance(op, kind) and self._readers[buffer] == 1 and buffer not in self._wanted else None

    def _norm_of_one_token(self, buffer: ops.Buffer) -> ops.Norm | None:
        """The norm that makes `buffer`. For one token, it is cheaper for each reader to repeat it than to wait."""
        op = self._makers.get(buffer)
        return op if isinstance(op, ops.Norm) and self._c.rows == 1 else None

    def _product(self, op: ops.MatMul) -> Product:
        reads_floats = not op.block or own_rounding(self._c, op.x.width, op.block)
        norm = self._norm_of_one_token(op.x) if reads_floats else None
        return Product(op.out, norm.x if norm else op.x, op, norm)

    def _sum(self, op: ops.Add) -> Product | None:
        earlier, later = sorted((op.x, op.y), key=lambda buffer: self._places.get(buffer, -1))
        for own, other in ((later, earlier), (earlier, later)):
            if product := self._only_for_this(own, ops.MatMul):
                return replace(self._product(product), out=op.out, residual=other)
        return None

    def _activation(self, op: Activation) -> Product | None:
        gate = self._only_for_this(op.x, ops.MatMul)
        up = self._only_for_this(op.up, ops.MatMul) if op.up else None
        if not gate or (op.up and not (up and self._can_pair(gate, up))):
            return None
        return replace(self._product(gate), out=op.out, up=up, activation=op)

    def _can_pair(self, gate: ops.MatMul, up: ops.MatMul) -> bool:
        """Whether gemv_int8 can run both at once."""
        first, second = (self._c.matrix(op.weight) for op in (gate, up))
        alike = (gate.x, gate.block, first.precision, first.group) == (up.x, up.block, second.precision, second.group)
        return alike and gate.block > 0 and not (gate.bias or up.bias) and self._c.rows <= MOST_GEMV_TOKENS

    def _row(self, op: ops.Norm) -> Row:
        block = self._blocks.get(op.out, 0)
        activation = self._only_for_this(op.x, Activation)
        if activation and not self._activation(activation):
            return Row(op.out, activation.x, activation.up, activation, op, block)
        return Row(op.out, op.x, None, None, op, block)

    def _attending(self, op: AnyAttention) -> Attending:
        fused = Attending(op.out, op.queries, op.keys, op.values, None, 1, None, None, op)
        q, k = (self._only_for_this(buffer, Rope) for buffer in (fused.queries, fused.keys))
        usual = all(rope and rope_head_dim(rope) == op.head_dim and not rope.backwards for rope in (q, k))
        if usual and q.reads[1] is k.reads[1]:
            fused = replace(fused, queries=q.x, keys=k.x, table=q.reads[1])
        if scale := self._only_for_this(fused.queries, ops.Scale):
            fused = replace(fused, queries=scale.x, query_scale=scale.factor)
        q, k = (self._only_for_this(buffer, ops.HeadNorm) for buffer in (fused.queries, fused.keys))
        if q and k and q.head_dim == k.head_dim == op.head_dim and q.epsilon == k.epsilon:
            fused = replace(fused, queries=q.x, keys=k.x, query_norm=q, key_norm=k)
        return fused
