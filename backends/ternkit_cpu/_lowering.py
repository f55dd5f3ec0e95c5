"""Turns a program's ops into the C library's, fusing products that share their input."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Program, Tensor, ops, require
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, lib, round_up
from ternkit_cpu._weights import Held, PanelStore, stored_matrix
from ternkit_cpu._windows import native_window

OPS = frozenset(ops.Op.__subclasses__())
_WeightOp = ops.MatMul | ops.MatMulTransposed | ops.Conv | ops.ConvTransposed | ops.Requantize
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
    """`instructions` point into memory that this object keeps alive."""

    def __init__(self, program: Program, store: PanelStore) -> None:
        self.instructions: list[Instruction] = []
        self._owned: list[object] = []
        self._weights, self._store = dict(program.weights), store
        products = (self._weights[op.weight] for op in program.ops if isinstance(op, _WeightOp))
        store.add(tensor for tensor in products if not tensor.effective.is_float)
        for op in program.ops:
            self._lower(op)

    def _emit(self, kind: int, op: ops.Op, **fields: Any) -> Instruction:
        self.instructions.append(Instruction(kind, [op.out], op.reads, fields))
        return self.instructions[-1]

    def _hold(self, held: Held) -> Any:
        self._owned.append(held)
        return held.pointer

    def _floats(self, values: np.ndarray | str | None) -> Any:
        """A `float *` to some values or to a named vector; NULL for None."""
        if values is None:
            return ffi.NULL
        # An f32 weight is used in place, so that training shows.
        array = np.require(self._weights[values].data if isinstance(values, str) else values, np.float32, ["C", "A"])
        self._owned.append(array)
        return address(array)

    def _matrix(self, name: str) -> Any:
        return self._hold(stored_matrix(self._weights[name]))

    def _window(self, window: ops.Window) -> Any:
        return self._hold(native_window(window))

    def _target(self, weight: str, bias: str | None = None) -> dict[str, Any]:
        return {"panels": self._hold(self._store[self._weights[weight]]), "bias": self._floats(bias)}

    def _lower(self, op: ops.Op) -> None:
        emit, floats = self._emit, self._floats
        match op:
            case ops.Gather():
                emit(lib.TK_GATHER, op, by_position=op.by_position, matrix=self._matrix(op.table))
            case ops.Waves():
                frequencies, cosines = floats(op.frequencies), floats(op.cosines)
                emit(lib.TK_WAVES, op, frequencies=frequencies, cosines=cosines, factor=op.amplitude)
            case ops.Select():
                emit(lib.TK_SELECT, op)
            case ops.Slice():
                emit(lib.TK_SLICE, op, start=op.start)
            case ops.Add():
                emit(lib.TK_ADD, op)
            case ops.Scale():
                emit(lib.TK_SCALE, op, factor=op.factor)
            case ops.Round():
                emit(lib.TK_ROUND, op, format=FORMATS[op.precision], block=op.block or op.x.width)
            case ops.Norm():
                gain, shift = floats(op.gain), floats(op.shift)
                emit(lib.TK_NORM, op, gain=gain, shift=shift, epsilon=op.epsilon, centred=bool(op.shift))
            case ops.HeadNorm():
                emit(lib.TK_HEAD_NORM, op, gain=floats(op.gain), epsilon=op.epsilon, head_dim=op.head_dim)
            case ops.RunningNorm():
                vectors = {name: floats(getattr(op, name)) for name in ("gain", "shift", "mean", "variance")}
                emit(lib.TK_RUNNING_NORM, op, epsilon=op.epsilon, **vectors)
            case ops.Activate():
                emit(lib.TK_ACTIVATE, op, function=_named(op.function))
            case ops.TanhGelu():
                emit(lib.TK_ACTIVATE, op, function=lib.TK_TANH_GELU)
            case ops.Elementwise():
                emit(lib.TK_ELEMENTWISE, op, function=_named(op.function), alpha=op.alpha)
            case ops.Rope():
                emit(lib.TK_ROPE, op, backwards=op.backwards)
            case ops.Attention():
                emit(lib.TK_ATTEND, op, layer=op.layer, **self._heads(op))
            case ops.MatMul():
                self._multiply(op)
            case ops.MatMulTransposed():
                self._by_weight(lib.TK_MATMUL_TRANSPOSED, op, coarse=op.coarse)
            case ops.Conv():
                self._by_weight(lib.TK_CONV, op, window=self._window(op.window), bias=floats(op.bias))
            case ops.Pool():
                emit(lib.TK_POOL, op, window=self._window(op.window), largest=op.largest)
            case ops.Rescore():
                head = self._weights[op.weight]
                require(head.precision.is_float, f"{op.weight} must hold floats to rescore a shortlist")
                emit(lib.TK_RESCORE, op, keep=op.keep, matrix=self._matrix(op.weight))
            case _:
                self._lower_training(op)

    def _lower_training(self, op: ops.Op) -> None:
        emit, floats = self._emit, self._floats
        match op:
            case ops.Unselect():
                emit(lib.TK_UNSELECT, op)
            case ops.Pad():
                emit(lib.TK_PAD, op, start=op.start)
            case ops.RoundToWidth():
                emit(lib.TK_ROUND_TO_WIDTH, op, bits=floats(self._weights[op.widths].data[op.index]))
            case ops.CrossEntropy():
                emit(lib.TK_CROSS_ENTROPY, op)
            case ops.CrossEntropyGradient():
                emit(lib.TK_CROSS_ENTROPY_GRADIENT, op)
            case ops.NormGradient():
                emit(lib.TK_NORM_GRADIENT, op, gain=floats(op.gain), epsilon=op.epsilon, centred=op.centred)
            case ops.HeadNormGradient():
                emit(lib.TK_HEAD_NORM_GRADIENT, op, gain=floats(op.gain), epsilon=op.epsilon, head_dim=op.head_dim)
            case ops.ActivateGradient():
                emit(lib.TK_ACTIVATE_GRADIENT, op, function=_named(op.function))
            case ops.TanhGeluGradient():
                emit(lib.TK_ACTIVATE_GRADIENT, op, function=lib.TK_TANH_GELU)
            case ops.ElementwiseGradient():
                emit(lib.TK_ELEMENTWISE_GRADIENT, op, function=_named(op.function), alpha=op.alpha)
            case ops.AttentionGradient():
                emit(lib.TK_ATTEND_GRADIENT, op, **self._heads(op))
            case ops.MatMulGradient():
                emit(lib.TK_MATMUL_GRADIENT, op, coarse=op.coarse, gradient=floats(op.gradient))
            case ops.ConvTransposed():
                self._by_weight(lib.TK_CONV_TRANSPOSED, op, window=self._window(op.window))
            case ops.ConvGradient():
                emit(lib.TK_CONV_GRADIENT, op, window=self._window(op.window), gradient=floats(op.gradient))
            case ops.PoolGradient():
                emit(lib.TK_POOL_GRADIENT, op, window=self._window(op.window), largest=op.largest)
            case ops.SumRows():
                emit(lib.TK_SUM_ROWS, op, gradient=floats(op.gradient))
            case ops.GatherGradient():
                emit(lib.TK_GATHER_GRADIENT, op, gradient=floats(op.gradient), by_position=op.by_position)
            case ops.ScaleGradient():
                emit(lib.TK_SCALE_GRADIENT, op, matrix=self._matrix(op.weight), gradient=floats(op.gradient))
            case ops.SumSquares():
                emit(lib.TK_SUM_SQUARES, op, matrix=self._matrix(op.weight), figure=floats(op.total))
            case ops.Update() | ops.StochasticUpdate():
                emit(lib.TK_UPDATE, op, update=self._update(op))
            case ops.Requantize():
                self._by_weight(lib.TK_REQUANTIZE, op, matrix=self._matrix(op.weight), figure=floats(op.changes))
            case _:
                raise NotImplementedError(type(op).__name__)

    def _by_weight(self, kind: int, op: _WeightOp, **fields: Any) -> None:
        """Floats are read where they are stored, and integers from their panels."""
        if self._weights[op.weight].effective.is_float:
            self._emit(kind, op, matrix=self._matrix(op.weight), **fields)
        else:
            self._emit(kind, op, **fields).targets.append(self._target(op.weight))

    def _heads(self, op: ops.Attention | ops.AttentionGradient) -> dict[str, Any]:
        size = op.head_dim
        shape = {"heads": op.queries.width // size, "kv_heads": op.keys.width // size, "head_dim": size}
        return shape | {"factor": size**-0.5, "slopes": self._floats(op.slopes)}

    def _update(self, op: ops.Update | ops.StochasticUpdate) -> Any:
        weight, moments = self._weights[op.weight], [self._weights[name] for name in op.moments]
        update = ffi.new("tk_update *")
        update.optimizer, (update.rows, update.cols) = _named(op.optimizer), weight.shape
        update.moments = [address(moment.data) for moment in moments]
        update.moment_format = FORMATS[moments[0].precision if moments else Precision.F32]
        update.weight, update.weight_format = address(weight.data), FORMATS[weight.precision]
        update.gradient, update.schedule = self._floats(op.gradient), self._floats(op.schedule)
        update.seed = op.seed if isinstance(op, ops.StochasticUpdate) else 0
        update.rate, update.decay, update.epsilon = op.rate, op.decay, op.epsilon
        update.beta1, update.beta2 = op.betas
        return self._hold(Held(update, (weight, *moments)))

    def _multiply(self, op: ops.MatMul) -> None:
        weight = self._weights[op.weight]
        if weight.effective.is_float:
            require(not op.block, f"float weight {op.weight} takes no int8 inputs")
            self._by_weight(lib.TK_MATMUL_DENSE, op, bias=self._floats(op.bias))
        else:
            instruction = self._int8_product(op, weight) if op.block else self._emit(lib.TK_MATMUL_FLOAT, op)
            instruction.targets.append(self._target(op.weight, op.bias))

    def _int8_product(self, op: ops.MatMul, weight: Tensor) -> Instruction:
        """The last instruction, if that rounds the same input in the same way and has room; else a new one."""
        block, segment = min(op.block, weight.shape[1]), _segment(weight, op.block)
        fields = {"format": FORMATS[weight.effective], "block": block, "segment": segment}
        last = self.instructions[-1] if self.instructions else None
        alike = last and (last.kind, last.ins, last.fields) == (lib.TK_MATMUL_INT8, op.reads, fields)
        if last and alike and len(last.targets) < lib.TK_MOST_TARGETS:
            last.outs.append(op.out)
            return last
        return self._emit(lib.TK_MATMUL_INT8, op, **fields)


def _named(name: str) -> int:
    """A function's or an optimiser's number in tk.h."""
    return getattr(lib, f"TK_{name.upper()}")


def _segment(weight: Tensor, block: int) -> int:
    """Inputs over which neither the weights' scale nor the inputs' changes."""
    assert weight.scales
    cols = weight.shape[1]
    cuts = [size for size in (weight.scales.group, block) if size < cols]
    return math.gcd(_LONGEST_RUN, *cuts) if cuts else round_up(cols, PANEL)
