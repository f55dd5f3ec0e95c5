"""Turns a program's ops into the C library's, fusing products that share their input."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Program, Tensor, ops, require
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, lib, round_up
from ternkit_cpu._weights import Held, PanelStore, stored_matrix

_WeightOp = ops.MatMul | ops.MatMulTransposed | ops.Conv | ops.ConvTransposed | ops.Requantize
SERIAL_BELOW = 1 << 15  # values of patches, under which col2im stays on one thread
_LONGEST_RUN = 256  # inputs whose ternary products fit a 16-bit sum


@dataclass
class Instruction:
    """A `tk_op` whose buffers have no numbers yet."""

    kind: int
    outs: list[ops.Buffer]
    ins: list[ops.Buffer]
    fields: dict[str, Any]
    targets: list[dict[str, Any]] = field(default_factory=list)  # one for each of `outs`

    @property
    def selected(self) -> bool:
        """Whether it runs on the output rows, and not on every token."""
        return any(buffer.selected for buffer in self.outs + self.ins)

    def as_fields(self, numbers: dict[ops.Buffer, int]) -> dict[str, Any]:
        out = self.outs[0]
        return self.fields | {
            "kind": self.kind,
            "selected": self.selected,
            "out": numbers[out],
            "width": out.width,
            "in": [numbers[buffer] for buffer in self.ins] + [-1] * (4 - len(self.ins)),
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
        products = (self.weights[op.weight] for op in program.ops if isinstance(op, _WeightOp))
        store.add(tensor for tensor in products if not tensor.effective.is_float)
        for op in program.ops:
            RULES[type(op)](op, self)

    def emit(self, kind: int, op: ops.Op, **fields: Any) -> Instruction:
        self.instructions.append(Instruction(kind, [op.out], op.reads, fields))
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

    def attention_fields(self, op: ops.Attention | ops.AttentionGradient) -> dict[str, Any]:
        size = op.head_dim
        shape = {"heads": op.queries.width // size, "kv_heads": op.keys.width // size, "head_dim": size}
        return shape | {"factor": size**-0.5, "slopes": self.floats(op.slopes)}

    def update(self, op: ops.Update | ops.StochasticUpdate) -> Any:
        weight = self.weights[op.weight]
        moments = [self.weights[name] for name in op.moments]
        update = ffi.new("tk_update *")
        update.optimizer = _constant(op.optimizer)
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

    def multiply(self, op: ops.MatMul) -> None:
        weight = self.weights[op.weight]
        if weight.effective.is_float:
            require(not op.block, f"float weight {op.weight} takes no int8 inputs")
            self.by_weight(lib.TK_MATMUL_DENSE, op, bias=self.floats(op.bias))
        else:
            instruction = self._int8_product(op, weight) if op.block else self.emit(lib.TK_MATMUL_FLOAT, op)
            instruction.targets.append(self._target(op.weight, op.bias))

    def _int8_product(self, op: ops.MatMul, weight: Tensor) -> Instruction:
        """The last instruction, if that rounds the same input in the same way and has room; else a new one."""
        block = min(op.block, weight.shape[1])
        fields = {"format": FORMATS[weight.effective], "block": block, "segment": _segment(weight, op.block)}
        if self.instructions:
            last = self.instructions[-1]
            alike = (last.kind, last.ins, last.fields) == (lib.TK_MATMUL_INT8, op.reads, fields)
            if alike and len(last.targets) < lib.TK_MOST_TARGETS:
                last.outs.append(op.out)
                return last
        return self.emit(lib.TK_MATMUL_INT8, op, **fields)


def _constant(name: str) -> int:
    """An activation function's or an optimiser's number in tk.h."""
    return getattr(lib, f"TK_{name.upper()}")


def _segment(weight: Tensor, block: int) -> int:
    """The number of inputs over which neither the weights' scale nor the inputs' changes."""
    assert weight.scales
    cols = weight.shape[1]
    cuts = [size for size in (weight.scales.group, block) if size < cols]
    return math.gcd(_LONGEST_RUN, *cuts) if cuts else round_up(cols, PANEL)


def _rescore(op: ops.Rescore, c: Lowering) -> None:
    require(c.weights[op.weight].precision.is_float, f"{op.weight} must hold floats to rescore a shortlist")
    c.emit(lib.TK_RESCORE, op, keep=op.keep, matrix=c.matrix(op.weight))


# Every op that this backend runs, and how it becomes an instruction.
RULES: dict[type[ops.Op], Callable[[Any, Lowering], object]] = {
    ops.Gather: lambda op, c: c.emit(lib.TK_GATHER, op, by_position=op.by_position, matrix=c.matrix(op.table)),
    ops.Waves: lambda op, c: c.emit(
        lib.TK_SINUSOIDS, op, frequencies=c.floats(op.frequencies), cosines=c.floats(op.cosines), factor=op.amplitude
    ),
    ops.Select: lambda op, c: c.emit(lib.TK_SELECT, op),
    ops.Slice: lambda op, c: c.emit(lib.TK_SLICE, op, start=op.start),
    ops.Add: lambda op, c: c.emit(lib.TK_ADD, op),
    ops.Scale: lambda op, c: c.emit(lib.TK_SCALE, op, factor=op.factor),
    ops.Round: lambda op, c: c.emit(lib.TK_ROUND, op, format=FORMATS[op.precision], block=op.block or op.x.width),
    ops.Norm: lambda op, c: c.norm(lib.TK_NORM, op, shift=c.floats(op.shift), centred=bool(op.shift)),
    ops.HeadNorm: lambda op, c: c.norm(lib.TK_HEAD_NORM, op, head_dim=op.head_dim),
    ops.RunningNorm: lambda op, c: c.norm(
        lib.TK_RUNNING_NORM, op, shift=c.floats(op.shift), mean=c.floats(op.mean), variance=c.floats(op.variance)
    ),
    ops.Activate: lambda op, c: c.emit(lib.TK_ACTIVATE, op, function=_constant(op.function)),
    ops.TanhGelu: lambda op, c: c.emit(lib.TK_ACTIVATE, op, function=lib.TK_TANH_GELU),
    ops.Elementwise: lambda op, c: c.emit(lib.TK_ELEMENTWISE, op, function=_constant(op.function), alpha=op.alpha),
    ops.Rope: lambda op, c: c.emit(lib.TK_ROPE, op, head_dim=op.waves.width, backwards=op.backwards),
    ops.PartialRope: lambda op, c: c.emit(lib.TK_ROPE, op, head_dim=op.head_dim, backwards=op.backwards),
    ops.Attention: lambda op, c: c.emit(lib.TK_ATTEND, op, layer=op.layer, **c.attention_fields(op)),
    ops.MatMul: lambda op, c: c.multiply(op),
    ops.MatMulTransposed: lambda op, c: c.by_weight(lib.TK_MATMUL_TRANSPOSED, op, coarse=op.coarse),
    ops.Conv: lambda op, c: c.by_weight(lib.TK_CONV, op, window=c.window(op.window), bias=c.floats(op.bias)),
    ops.Pool: lambda op, c: c.emit(lib.TK_POOL, op, window=c.window(op.window), largest=op.largest),
    ops.Rescore: _rescore,
    # Training.
    ops.Unselect: lambda op, c: c.emit(lib.TK_UNSELECT, op),
    ops.Pad: lambda op, c: c.emit(lib.TK_PAD, op, start=op.start),
    ops.RoundToWidth: lambda op, c: c.emit(
        lib.TK_ROUND_TO_WIDTH, op, bits=c.floats(c.weights[op.widths].data[op.index])
    ),
    ops.CrossEntropy: lambda op, c: c.emit(lib.TK_CROSS_ENTROPY, op),
    ops.CrossEntropyGradient: lambda op, c: c.emit(lib.TK_CROSS_ENTROPY_GRADIENT, op),
    ops.NormGradient: lambda op, c: c.norm(lib.TK_NORM_GRADIENT, op, centred=op.centred),
    ops.HeadNormGradient: lambda op, c: c.norm(lib.TK_HEAD_NORM_GRADIENT, op, head_dim=op.head_dim),
    ops.ActivateGradient: lambda op, c: c.emit(lib.TK_ACTIVATE_GRADIENT, op, function=_constant(op.function)),
    ops.TanhGeluGradient: lambda op, c: c.emit(lib.TK_ACTIVATE_GRADIENT, op, function=lib.TK_TANH_GELU),
    ops.ElementwiseGradient: lambda op, c: c.emit(
        lib.TK_ELEMENTWISE_GRADIENT, op, function=_constant(op.function), alpha=op.alpha
    ),
    ops.AttentionGradient: lambda op, c: c.emit(lib.TK_ATTEND_GRADIENT, op, **c.attention_fields(op)),
    ops.MatMulGradient: lambda op, c: c.accumulate(lib.TK_MATMUL_GRADIENT, op, coarse=op.coarse),
    ops.ConvTransposed: lambda op, c: c.by_weight(lib.TK_CONV_TRANSPOSED, op, window=c.window(op.window)),
    ops.ConvGradient: lambda op, c: c.accumulate(lib.TK_CONV_GRADIENT, op, window=c.window(op.window)),
    ops.PoolGradient: lambda op, c: c.emit(lib.TK_POOL_GRADIENT, op, window=c.window(op.window), largest=op.largest),
    ops.SumRows: lambda op, c: c.accumulate(lib.TK_SUM_ROWS, op),
    ops.GatherGradient: lambda op, c: c.accumulate(lib.TK_GATHER_GRADIENT, op, by_position=op.by_position),
    ops.ScaleGradient: lambda op, c: c.accumulate(lib.TK_SCALE_GRADIENT, op, matrix=c.matrix(op.weight)),
    ops.SumSquares: lambda op, c: c.emit(lib.TK_SUM_SQUARES, op, matrix=c.matrix(op.weight), scalar=c.floats(op.total)),
    ops.Update: lambda op, c: c.emit(lib.TK_UPDATE, op, update=c.update(op)),
    ops.StochasticUpdate: lambda op, c: c.emit(lib.TK_UPDATE, op, update=c.update(op)),
    ops.Requantize: lambda op, c: c.by_weight(
        lib.TK_REQUANTIZE, op, matrix=c.matrix(op.weight), scalar=c.floats(op.changes)
    ),
}
