"""The instructions of the C library, and what builds them. Products that share their input become one."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Program, Tensor, ops, require
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, lib, round_up
from ternkit_cpu._weights import Held, PanelStore, stored_matrix

_ExpertOp = ops.ExpertMatMul | ops.ExpertMatMulTransposed
_CodesOp = ops.Requantize | ops.Merge
_WeightOp = ops.MatMul | ops.MatMulTransposed | ops.Conv | ops.ConvTransposed | _CodesOp | _ExpertOp
_WindowOp = ops.WindowAttention | ops.WindowAttentionGradient
SERIAL_BELOW = 1 << 15  # values of patches, under which col2im stays on one thread
STREAM_FROM = 128 << 20  # bytes of a frozen float matrix, from which training does not keep it in memory
SLAB_BYTES = 16 << 20  # of such a matrix at a time
_GEMM_DEPTH = 256  # as in kernels.h
_LONGEST_RUN = 256  # inputs whose ternary products fit a 16-bit sum


@dataclass
class Instruction:
    """A `tk_op` whose buffers have no numbers yet."""

    kind: int
    outs: list[ops.Buffer]
    ins: list[ops.Buffer]
    fields: dict[str, Any]
    sources: list[ops.Op]  # those of the program that it stands for
    targets: list[dict[str, Any]] = field(default_factory=list)  # one for each of `outs`

    @property
    def selected(self) -> bool:
        """Whether it runs on the output rows, and not on every token."""
        return any(buffer.selected for buffer in self.outs + self.ins)

    def as_fields(self, numbers: dict[ops.Buffer, int], fleeting: set[ops.Buffer]) -> dict[str, Any]:
        out = self.outs[0]
        return self.fields | {
            "kind": self.kind,
            "selected": self.selected,
            "out": numbers[out],
            "width": out.width,
            "in": [numbers[buffer] for buffer in self.ins] + [-1] * (4 - len(self.ins)),
            "out_fleeting": out in fleeting,
            "in_fleeting": [buffer in fleeting for buffer in self.ins[:2]],
            "in_width": self.ins[0].width if self.ins else 0,
            "other_width": self.ins[1].width if len(self.ins) > 1 else 0,
            "target_count": len(self.targets),
            "targets": [target | {"out": numbers[to]} for target, to in zip(self.targets, self.outs, strict=False)],
        }


class Lowering:
    """A program as `instructions`, which point into memory that this object keeps alive."""

    def __init__(self, program: Program, store: PanelStore) -> None:
        self.instructions: list[Instruction] = []
        self._owned: list[object] = []
        self.weights = dict(program.weights)
        self._store = store
        self._trains = bool(program.chunk)
        for op in program.ops:  # first, since packing holds a tensor twice, and these are the largest
            if isinstance(op, ops.ScreenedMatMul):
                store.add_halves(self.weights[op.weight])
        products = (self.weights[op.weight] for op in program.ops if isinstance(op, _WeightOp))
        store.add(tensor for tensor in products if not tensor.effective.is_float)

    def emit(self, kind: int, op: ops.Op, **fields: Any) -> Instruction:
        self.instructions.append(Instruction(kind, [op.out], op.reads, fields, [op]))
        return self.instructions[-1]

    def _hold(self, held: Held) -> Any:
        self._owned.append(held)
        return held.pointer

    def floats(self, values: np.ndarray | str | None) -> Any:
        """A `float *` to some values or to a named vector; NULL for None."""
        if values is None:
            return ffi.NULL
        data = self.weights[values].data if isinstance(values, str) else values
        array = np.require(data, np.float32, ["C", "A"])  # f32 is not copied, so that training's updates are seen
        self._owned.append(array)
        if isinstance(values, str):
            self.weights[values].release()
        return address(array)

    def matrix(self, name: str) -> Any:
        return self._hold(stored_matrix(self.weights[name]))

    def window(self, w: ops.Window) -> Any:
        window = ffi.new("tk_window *", [*w.image, w.kernel, w.stride, w.padding, *w.positions, SERIAL_BELOW])
        return self._hold(Held(window, ()))

    def _target(self, weight: str, bias: str | None = None) -> dict[str, Any]:
        return {"panels": self._hold(self._store[self.weights[weight]]), "bias": self.floats(bias)}

    def norm(self, kind: int, op: Any, **fields: Any) -> None:
        """Emits an op that has a gain and an epsilon."""
        self.emit(kind, op, gain=self.floats(op.gain), epsilon=op.epsilon, **fields)

    def accumulate(self, kind: int, op: Any, **fields: Any) -> None:
        """Emits an op that changes a gradient."""
        self.emit(kind, op, gradient=self.floats(op.gradient), **fields)

    def by_weight(self, kind: int, op: _WeightOp, **fields: Any) -> None:
        """Emits an op that reads a weight: floats where they are stored, and integers from their panels."""
        if self.weights[op.weight].effective.is_float:
            self.emit(kind, op, matrix=self.matrix(op.weight), **fields)
        else:
            self.emit(kind, op, **fields).targets.append(self._target(op.weight))

    def slab_rows(self, name: str) -> int:
        """The `block` of a product by a weight, as `tk_slab_rows` describes it. 0 for most weights."""
        weight = self.weights[name]
        if not (self._trains and weight.file and weight.effective.is_float and weight.nbytes >= STREAM_FROM):
            return 0
        return round_up(SLAB_BYTES * weight.shape[0] // weight.nbytes + 1, _GEMM_DEPTH)

    def attend(self, kind: int, op: ops.Attention | ops.AttentionGradient | _WindowOp, **fields: Any) -> None:
        size = op.head_dim
        shape = {"heads": op.queries.width // size, "kv_heads": op.keys.width // size, "head_dim": size}
        self.emit(kind, op, **shape, factor=size**-0.5, slopes=self.floats(op.slopes), **fields)

    def delta(self, kind: int, op: ops.DeltaRule | ops.DeltaRuleGradient, **fields: Any) -> None:
        heads = op.heads
        shape = {"heads": heads.value_heads, "kv_heads": heads.key_heads, "head_dim": heads.key_dim}
        self.emit(kind, op, **shape, value_dim=heads.value_dim, log_rate=self.floats(op.log_rate), **fields)

    def experts(self, weight: str, count: int, x: ops.Buffer) -> list[int]:
        """The `tk_experts` of a weight or its gradient, for the input `x` of its ExpertMatMul."""
        rows, cols = self.weights[weight].shape
        return [count, rows // count, cols, x.width == cols]

    def update(self, op: ops.Update | ops.StochasticUpdate) -> Any:
        weight = self.weights[op.weight]
        moments = [self.weights[name] for name in op.moments]
        update = ffi.new("tk_update *")
        update.optimizer = constant(op.optimizer)
        update.rows, update.cols = weight.shape
        update.moments = [address(moment.data) for moment in moments]
        update.moment_format = FORMATS[moments[0].precision if moments else Precision.F32]
        update.weight = address(weight.data)
        update.weight_format = FORMATS[weight.precision]
        update.gradient = self.floats(op.gradient)
        update.schedule = self.floats(op.schedule)
        update.seed = op.seed if isinstance(op, ops.StochasticUpdate) else 0
        update.rate = op.rate
        update.decay = op.decay
        update.epsilon = op.epsilon
        update.beta1, update.beta2 = op.betas
        return self._hold(Held(update, (weight, *moments)))

    def merge(self, op: ops.Merge) -> None:
        rows, rank = self.weights[op.b].shape
        count = self.weights[op.a].shape[0] // rank
        fields = {"a": self.floats(op.a), "b": self.floats(op.b), "rank": rank, "experts": [count, rows // count]}
        fields |= {"matrix": self.matrix(op.weight), "scalar": self.floats(op.changes)}
        self.by_weight(lib.TK_MERGE, op, factor=op.factor, seed=op.seed, **fields)

    def multiply(self, op: ops.MatMul) -> None:
        weight = self.weights[op.weight]
        if weight.effective.is_float:
            require(not op.block, f"float weight {op.weight} takes no int8 inputs")
            self.by_weight(lib.TK_MATMUL_DENSE, op, bias=self.floats(op.bias), block=self.slab_rows(op.weight))
        else:
            instruction = self._int8(lib.TK_MATMUL_INT8, op) if op.block else self.emit(lib.TK_MATMUL_FLOAT, op)
            instruction.targets.append(self._target(op.weight, op.bias))

    def multiply_screened(self, op: ops.ScreenedMatMul) -> None:
        weight = self.weights[op.weight]
        rounding = {"block": min(op.block, weight.shape[1]), "segment": _segment(weight, op.block)}
        halves = self._hold(self._store.halves[weight])
        self.emit(lib.TK_MATMUL_SCREENED, op, halves=halves, keep=op.keep, stride=op.stride, **rounding)

    def multiply_by_experts(self, op: ops.ExpertMatMul) -> None:
        experts = self.experts(op.weight, op.experts, op.x)
        if op.block:
            require(not self.weights[op.weight].effective.is_float, f"float weight {op.weight} takes no int8 inputs")
            self._int8(lib.TK_EXPERTS, op, experts=experts).targets.append(self._target(op.weight))
        else:
            self.by_weight(lib.TK_EXPERTS, op, experts=experts)

    def _int8(self, kind: int, op: ops.MatMul | ops.ExpertMatMul, **fields: Any) -> Instruction:
        """The last instruction, if that rounds the same input in the same way and has room; else a new one."""
        weight = self.weights[op.weight]
        block = min(op.block, weight.shape[1])
        fields |= {"format": FORMATS[weight.effective], "block": block, "segment": _segment(weight, op.block)}
        if self.instructions:
            last = self.instructions[-1]
            alike = (last.kind, last.ins, last.fields) == (kind, op.reads, fields)
            if alike and len(last.targets) < lib.TK_MOST_TARGETS:
                last.outs.append(op.out)
                last.sources.append(op)
                return last
        return self.emit(kind, op, **fields)


def constant(name: str) -> int:
    """An activation function's or an optimiser's number in tk.h."""
    return getattr(lib, f"TK_{name.upper()}")


def _segment(weight: Tensor, block: int) -> int:
    """The number of inputs over which neither the weights' scale nor the inputs' changes."""
    assert weight.scales
    cols = weight.shape[1]
    cuts = [size for size in (weight.scales.group, block) if size < cols]
    return math.gcd(_LONGEST_RUN, *cuts) if cuts else round_up(cols, PANEL)
