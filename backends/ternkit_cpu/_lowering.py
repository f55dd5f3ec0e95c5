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
_FUNCTIONS = {"gelu": lib.TK_GELU, "silu": lib.TK_SILU, "relu2": lib.TK_RELU2}
_MAX_TARGETS = 3
_LONGEST_RUN = 256  # inputs whose ternary products fit a 16-bit sum


@dataclass
class Instruction:
    """A `tk_op` whose buffers have no numbers yet."""

    kind: int
    outs: list[ops.Buffer]
    ins: list[ops.Buffer]
    fields: dict[str, Any]
    targets: list[dict[str, Any]] = field(default_factory=list)  # one for each of `outs`

    def as_fields(self, numbers: dict[ops.Buffer, int]) -> dict[str, Any]:
        out = self.outs[0]
        return self.fields | {
            "kind": self.kind,
            "selected": any(buffer.selected for buffer in [out, *self.ins]),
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
        products = (self._weights[name] for op in program.ops if (name := _multiplied(op)))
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

    def _lower(self, op: ops.Op) -> None:
        match op:
            case ops.Gather():
                self._emit(lib.TK_GATHER, op, mode=op.by_position, matrix=self._matrix(op.table))
            case ops.Waves():
                vectors = [self._floats(op.frequencies), self._floats(op.cosines)]
                self._emit(lib.TK_WAVES, op, vectors=vectors, number=op.amplitude)
            case ops.Select():
                self._emit(lib.TK_SELECT, op)
            case ops.Slice():
                self._emit(lib.TK_SLICE, op, mode=op.start)
            case ops.Add():
                self._emit(lib.TK_ADD, op)
            case ops.Scale():
                self._emit(lib.TK_SCALE, op, number=op.factor)
            case ops.Round():
                self._emit(lib.TK_ROUND, op, mode=FORMATS[op.precision], block=op.block or op.x.width)
            case ops.Norm():
                vectors = [self._floats(op.gain), self._floats(op.shift)]
                self._emit(lib.TK_NORM, op, vectors=vectors, number=op.epsilon, mode=bool(op.shift))
            case ops.HeadNorm():
                self._by_head(lib.TK_HEAD_NORM, op)
            case ops.RunningNorm():
                vectors = [self._floats(name) for name in (op.gain, op.shift, op.mean, op.variance)]
                self._emit(lib.TK_RUNNING_NORM, op, vectors=vectors, number=op.epsilon)
            case ops.Activate():
                self._emit(lib.TK_ACTIVATE, op, mode=_FUNCTIONS[op.function])
            case ops.TanhGelu():
                self._emit(lib.TK_ACTIVATE, op, mode=lib.TK_TANH_GELU)
            case ops.Elementwise() | ops.ElementwiseGradient():
                kind = lib.TK_ELEMENTWISE if isinstance(op, ops.Elementwise) else lib.TK_ELEMENTWISE_GRADIENT
                self._emit(kind, op, mode=getattr(lib, f"TK_{op.function.upper()}"), number=op.alpha)
            case ops.Rope():
                self._emit(lib.TK_ROPE, op, mode=op.backwards)
            case ops.Attention():
                self._attend(lib.TK_ATTEND, op, op.layer)
            case ops.MatMul():
                self._product(op, op.weight, op.bias, op.block)
            case ops.MatMulTransposed() if self._weights[op.weight].effective.is_float:
                self._emit(lib.TK_MATMUL_TRANSPOSED, op, mode=op.coarse, matrix=self._matrix(op.weight))
            case ops.MatMulTransposed():
                self._emit(lib.TK_MATMUL_TRANSPOSED, op, mode=op.coarse).targets.append(self._target(op.weight, None))
            case ops.Conv():
                self._convolve(lib.TK_CONV, op, op.bias)
            case ops.Pool():
                self._emit(lib.TK_POOL, op, window=self._window(op.window), mode=op.largest)
            case ops.Rescore():
                require(
                    self._weights[op.weight].precision.is_float, f"{op.weight} must hold floats to rescore a shortlist"
                )
                self._emit(lib.TK_RESCORE, op, mode=op.keep, matrix=self._matrix(op.weight))
            case _:
                self._lower_training(op)

    def _lower_training(self, op: ops.Op) -> None:
        match op:
            case ops.Unselect():
                self._emit(lib.TK_UNSELECT, op)
            case ops.Pad():
                self._emit(lib.TK_PAD, op, mode=op.start)
            case ops.RoundToWidth():
                self._emit(lib.TK_ROUND_TO_WIDTH, op, vectors=[self._floats(self._weights[op.widths].data[op.index])])
            case ops.CrossEntropy():
                self._emit(lib.TK_CROSS_ENTROPY, op)
            case ops.CrossEntropyGradient():
                self._emit(lib.TK_CROSS_ENTROPY_GRADIENT, op)
            case ops.NormGradient():
                self._emit(
                    lib.TK_NORM_GRADIENT, op, vectors=[self._floats(op.gain)], number=op.epsilon, mode=op.centred
                )
            case ops.HeadNormGradient():
                self._by_head(lib.TK_HEAD_NORM_GRADIENT, op)
            case ops.ActivateGradient():
                self._emit(lib.TK_ACTIVATE_GRADIENT, op, mode=_FUNCTIONS[op.function])
            case ops.TanhGeluGradient():
                self._emit(lib.TK_ACTIVATE_GRADIENT, op, mode=lib.TK_TANH_GELU)
            case ops.AttentionGradient():
                self._attend(lib.TK_ATTEND_GRADIENT, op, 0)
            case ops.MatMulGradient():
                self._emit(lib.TK_MATMUL_GRADIENT, op, mode=op.coarse, state=self._floats(op.gradient))
            case ops.ConvTransposed():
                self._convolve(lib.TK_CONV_TRANSPOSED, op, None)
            case ops.ConvGradient():
                self._emit(lib.TK_CONV_GRADIENT, op, window=self._window(op.window), state=self._floats(op.gradient))
            case ops.PoolGradient():
                self._emit(lib.TK_POOL_GRADIENT, op, window=self._window(op.window), mode=op.largest)
            case ops.SumRows():
                self._emit(lib.TK_SUM_ROWS, op, state=self._floats(op.gradient))
            case ops.GatherGradient():
                self._emit(lib.TK_GATHER_GRADIENT, op, state=self._floats(op.gradient), mode=op.by_position)
            case ops.ScaleGradient():
                self._emit(lib.TK_SCALE_GRADIENT, op, matrix=self._matrix(op.weight), state=self._floats(op.gradient))
            case ops.SumSquares():
                self._emit(lib.TK_SUM_SQUARES, op, matrix=self._matrix(op.weight), state=self._floats(op.total))
            case ops.Update() | ops.StochasticUpdate():
                self._emit(lib.TK_UPDATE, op, update=self._update(op))
            case ops.Requantize():
                instruction = self._emit(
                    lib.TK_REQUANTIZE, op, matrix=self._matrix(op.weight), state=self._floats(op.changes)
                )
                instruction.targets.append(self._target(op.weight, None))
            case _:
                raise NotImplementedError(type(op).__name__)

    def _window(self, w: ops.Window) -> Any:
        return self._hold(native_window(w))

    def _convolve(self, kind: int, op: ops.Conv | ops.ConvTransposed, bias: str | None) -> None:
        instruction = self._emit(kind, op, window=self._window(op.window), vectors=[self._floats(bias)])
        if self._weights[op.weight].effective.is_float:
            instruction.fields["matrix"] = self._matrix(op.weight)
        else:
            instruction.targets.append(self._target(op.weight, None))

    def _by_head(self, kind: int, op: ops.HeadNorm | ops.HeadNormGradient) -> None:
        self._emit(kind, op, vectors=[self._floats(op.gain)], number=op.epsilon, head_dim=op.head_dim)

    def _attend(self, kind: int, op: ops.Attention | ops.AttentionGradient, layer: int) -> None:
        size = op.head_dim
        shape = {"heads": op.queries.width // size, "kv_heads": op.keys.width // size, "head_dim": size}
        self._emit(kind, op, mode=layer, number=size**-0.5, vectors=[self._floats(op.slopes)], **shape)

    def _update(self, op: ops.Update | ops.StochasticUpdate) -> Any:
        weight = self._weights[op.weight]
        moments, update = [self._weights[name] for name in op.moments], ffi.new("tk_update *")
        update.optimizer, (update.rows, update.cols) = getattr(lib, f"TK_{op.optimizer.upper()}"), weight.shape
        update.moments = [address(moment.data) for moment in moments]
        update.moment_format = FORMATS[moments[0].precision if moments else Precision.F32]
        update.weight, update.weight_format = address(weight.data), FORMATS[weight.precision]
        update.gradient, update.schedule = self._floats(op.gradient), self._floats(op.schedule)
        update.seed = op.seed if isinstance(op, ops.StochasticUpdate) else 0
        update.rate, update.decay, (update.beta1, update.beta2), update.epsilon = (
            op.rate,
            op.decay,
            op.betas,
            op.epsilon,
        )
        return self._hold(Held(update, (weight, *moments)))

    def _target(self, weight: str, bias: str | None) -> dict[str, Any]:
        return {"panels": self._hold(self._store[self._weights[weight]]), "bias": self._floats(bias)}

    def _product(self, op: ops.Op, name: str, bias: str | None, block: int) -> None:
        weight = self._weights[name]
        if weight.effective.is_float:
            require(not block, f"float weight {name} takes no int8 inputs")
            self._emit(lib.TK_MATMUL_DENSE, op, matrix=self._matrix(name), vectors=[self._floats(bias)])
            return
        target = self._target(name, bias)
        if not block:
            self._emit(lib.TK_MATMUL_FLOAT, op).targets.append(target)
            return
        fields = {
            "mode": target["panels"].format,
            "block": min(block, weight.shape[1]),
            "segment": _segment(weight, block),
        }
        last = self.instructions[-1] if self.instructions else None
        fuses = last and (last.kind, last.ins, last.fields) == (lib.TK_MATMUL_INT8, op.reads, fields)
        if last and fuses and len(last.targets) < _MAX_TARGETS:
            last.outs.append(op.out)
        else:
            last = self._emit(lib.TK_MATMUL_INT8, op, **fields)
        last.targets.append(target)


def _multiplied(op: ops.Op) -> str | None:
    products = (ops.MatMul, ops.MatMulTransposed, ops.Conv, ops.ConvTransposed, ops.Requantize)
    return op.weight if isinstance(op, products) else None


def _segment(weight: Tensor, block: int) -> int:
    """Inputs over which neither the weights' scale nor the inputs' changes."""
    assert weight.scales
    cols = weight.shape[1]
    cuts = [size for size in (weight.scales.group, block) if size < cols]
    return math.gcd(_LONGEST_RUN, *cuts) if cuts else round_up(cols, PANEL)
