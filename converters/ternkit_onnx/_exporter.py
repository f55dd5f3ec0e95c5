"""Translates each op of a model's program into nodes. Buffers stay (tokens, width), over the whole batch."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from ternkit.plugin import Precision, Source, TernkitError, notes, ops, program_of, require
from ternkit_onnx import _attention
from ternkit_onnx._blocks import code_table, to_blocks
from ternkit_onnx._description import describe
from ternkit_onnx._graph import MICROSOFT, Graph

_INT8_INPUTS = 4  # MatMulNBits' accuracy level
_WIDENED_VALUES = 1 << 27  # onnxruntime widens up to 1 GiB once at load, but more at every step
_CHANNELS_FIRST = (0, 3, 1, 2)
_CHANNELS_LAST = (0, 2, 3, 1)
_SMALLEST_PEAK = 1e-5  # BitNet's floor
_WITHOUT_FORM = {ops.DeltaRule: "delta-net layers", ops.ExpertMatMul: "mixtures of experts"}


def write_model(source: Source, path: Path, activations: str | None) -> None:
    network = source.spec.network()
    rounding = activations != "f32"
    side_file = path.with_name(f"{path.name}.data")
    program = program_of(source, rounding)
    for kind, layers in _WITHOUT_FORM.items():
        require(not any(isinstance(op, kind) for op in program.ops), f"{layers} cannot be written as ONNX")
    with side_file.open("w+b") as data:
        g = Graph(data)
        translator = _Translator(g, source, rounding)
        if network.takes_tokens:
            _attention.declare_inputs(g)
            name = "logits" if network.as_language_model().has_head else "last_hidden_state"
            output = g.output(name, "batch", "sequence", program.output.width)
        else:
            features = program.inputs[0]
            translator.names[features] = g.input("features", TensorProto.FLOAT, "batch", features.width)
            output = g.output("scores", "batch", program.output.width)
        for op in program.ops:
            translator.names[op.out] = translator.add_nodes(op)
        if network.takes_tokens:
            _attention.in_sequences(g, translator.names[program.output], program.output.width, out=output)
        else:
            g("Identity", translator.names[program.output], out=output)
        rounds = translator.integers or any(isinstance(op, ops.Round) for op in program.ops)
        require(rounds or activations != "int8", "float weights take no int8 activations")
        location = g.save(path, describe(source, g.proto, translator.integers))
    if location:
        side_file.rename(path.with_name(location))
        notes.info(f"ONNX files end at 2 GB, so the weights are in {location}; keep the two together.")
    else:
        side_file.unlink()
    if Precision.F16 in (source.profile.compute, source.profile.stable):
        notes.info("The graph computes in f32 where the model's profile rounds results to f16.")
    if network.takes_tokens and (model := network.as_language_model()).context < model.longest_context:
        notes.info(f"The graph has LongRoPE's short factors, so it is for up to {model.context} tokens.")


def _hadamard_matrix(size: int) -> np.ndarray:
    index = np.arange(size)
    return ((-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype(np.float32)


@dataclass(frozen=True)
class _Matrix:
    data: str
    scales: str | None = None  # this and the rest only for integer weights
    bits: int = 0
    block: int = 0
    blocks: int = 0


class _Translator:
    def __init__(self, g: Graph, source: Source, rounding: bool) -> None:
        self._g = g
        self._weights = source.weights
        self._rounding = rounding
        self._matrices: dict[str, _Matrix] = {}  # a tied table is stored once
        self._layers = itertools.count()  # of the cache; ternkit's own numbers windowed layers apart
        self.names: dict[ops.Buffer, str] = {}
        self.integers: dict[str, Precision] = {}

    def add_nodes(self, op: ops.Op) -> str:
        """Adds an op's nodes to the graph, and returns the name of its result."""
        g = self._g
        reads = [self.names[buffer] for buffer in op.reads]
        x = reads[0] if reads else ""
        match op:
            case ops.Gather():
                return self._gather(op)
            case ops.Waves():
                positions = g("Cast", g("Reshape", _attention.POSITIONS, [-1, 1]), to=TensorProto.FLOAT)
                angles = g("Mul", positions, op.frequencies)
                return g("Mul", g("Where", op.cosines, g("Cos", angles), g("Sin", angles)), op.amplitude)
            case ops.Select():
                return x  # every token gets a result
            case ops.Slice():
                return g("Slice", x, [op.start], [op.start + op.out.width], [1])
            case ops.Add():
                return g("Add", *reads)
            case ops.Multiply():
                return g("Mul", *reads)
            case ops.Clip():
                return g("Clip", x, op.low, op.high)
            case ops.Hadamard():
                return self._hadamard(op, x)
            case ops.Scale():
                return g("Mul", x, op.factor)
            case ops.Round(precision=Precision.I8, block=0):
                factors = g("Div", 127.0, g("Max", g("ReduceMax", g("Abs", x), [1]), _SMALLEST_PEAK))
                return g("Mul", g("Round", g("Mul", x, factors)), g("Reciprocal", factors))
            case ops.Norm(shift=str(shift)):
                return g("LayerNormalization", x, self._vector(op.gain), self._vector(shift), epsilon=op.epsilon)
            case ops.Norm():
                return self._rms_norm(x, op.gain, op.epsilon)
            case ops.HeadNorm():
                heads = self._rms_norm(g("Reshape", x, [-1, op.head_dim]), op.gain, op.epsilon)
                return g("Reshape", heads, [-1, op.out.width])
            case ops.RunningNorm():
                vectors = map(self._vector, (op.gain, op.shift, op.mean, op.variance))
                return g("BatchNormalization", x, *vectors, epsilon=op.epsilon)
            case ops.Activate() | ops.TanhGelu():
                y = self._activate(x, op.function) if isinstance(op, ops.Activate) else g("Gelu", x, approximate="tanh")
                return g("Mul", y, reads[1]) if op.up else y
            case ops.Elementwise(function="relu" | "elu", alpha=alpha) if alpha:
                return g("LeakyRelu" if op.function == "relu" else "Elu", x, alpha=float(alpha))
            case ops.Elementwise():
                return g({"tanh": "Tanh", "sigmoid": "Sigmoid", "gelu_erf": "Gelu"}.get(op.function, "Relu"), x)
            case ops.Rope(backwards=False):
                return self._rope(x, reads[1], op.x.width, op.waves.width)
            case ops.PartialRope(backwards=False):
                return self._partial_rope(op, *reads)
            case ops.Attention() | ops.WindowAttention():
                return _attention.attend(g, op, next(self._layers), *reads)
            case ops.MatMul():
                return self._matmul(op, x)
            case ops.Conv():
                return self._convolve(op, x)
            case ops.Pool():
                return self._window_op("MaxPool" if op.largest else "AveragePool", op, x)
        raise TernkitError(f"the op {type(op).__name__} has no ONNX form")

    def _vector(self, name: str) -> str:
        return self._g.weight(name, self._weights[name].floats().ravel())

    def _matrix(self, name: str) -> _Matrix:
        if name not in self._matrices:
            tensor = self._weights[name]
            if tensor.precision.is_float:
                self._matrices[name] = _Matrix(self._g.weight(name, tensor.data))
            else:
                packed, scales = to_blocks(tensor)
                bits = tensor.precision.code_bits
                stored = self._g.weight(name, packed), self._g.weight(f"{name}.scales", scales)
                self._matrices[name] = _Matrix(*stored, bits, packed.shape[2] * 8 // bits, packed.shape[1])
                self.integers[name] = tensor.precision
        return self._matrices[name]

    def _gather(self, op: ops.Gather) -> str:
        g = self._g
        table = self._matrix(op.table)
        indices = g("Reshape", _attention.POSITIONS if op.by_position else _attention.IDS, [-1])
        rows = g("Gather", table.data, indices)
        return self._widen(table, rows, table.scales and g("Gather", table.scales, indices), op.out.width)

    def _widen(self, matrix: _Matrix, rows: str, scales: str | None, cols: int) -> str:
        """Some rows of a matrix, with their scales, as f32."""
        g = self._g
        if not scales:
            return g("Cast", rows, to=TensorProto.FLOAT)
        codes = g("Gather", code_table(matrix.bits).astype(np.float32), g("Cast", rows, to=TensorProto.INT32))
        scales = g("Reshape", scales, [-1, matrix.blocks, 1, 1])
        padded = g("Reshape", g("Mul", codes, scales), [-1, matrix.blocks * matrix.block])
        return g("Slice", padded, [0], [cols], [1])

    def _convolve(self, op: ops.Conv, x: str) -> str:
        """A Conv on f32, since ONNX has none on packed weights. A runtime widens them once, as it folds constants."""
        g = self._g
        w = op.window
        weight = self._matrix(op.weight)
        rows = g("Reshape", self._widen(weight, weight.data, weight.scales, w.patch), [-1, *w.kernel, w.image[2]])
        operands = [g("Transpose", rows, perm=_CHANNELS_FIRST), *([self._vector(op.bias)] if op.bias else [])]
        return self._window_op("Conv", op, x, *operands, out=op.weight.rpartition(".")[0])

    def _window_op(self, kind: str, op: ops.Conv | ops.Pool, x: str, *operands: str, out: str | None = None) -> str:
        g = self._g
        w = op.window
        images = g("Transpose", g("Reshape", x, [-1, *w.image]), perm=_CHANNELS_FIRST)
        y = g(kind, images, *operands, kernel_shape=w.kernel, strides=w.stride, pads=w.padding * 2)
        return g("Reshape", g("Transpose", y, perm=_CHANNELS_LAST), [-1, op.out.width], out=out)

    def _matmul(self, op: ops.MatMul, x: str) -> str:
        """A matrix product, whose result has the layer's name."""
        g = self._g
        weight = self._matrix(op.weight)
        layer = op.weight.rpartition(".")[0] or "head"
        out = None if op.bias else layer
        rows = max(1, _WIDENED_VALUES // op.x.width)
        if weight.scales:
            sizes = {"K": op.x.width, "N": op.out.width, "bits": weight.bits, "block_size": weight.block}
            settings: dict[str, Any] = sizes | {"accuracy_level": _INT8_INPUTS if self._rounding else 0}
            y = g("MatMulNBits", x, weight.data, weight.scales, domain=MICROSOFT, out=out, **settings)
        elif op.out.width <= rows:
            y = g("Gemm", x, g("Cast", weight.data, to=TensorProto.FLOAT), transB=1, out=out)
        else:
            parts = (g("Slice", weight.data, [row], [row + rows], [0]) for row in range(0, op.out.width, rows))
            products = (g("Gemm", x, g("Cast", part, to=TensorProto.FLOAT), transB=1) for part in parts)
            y = g("Concat", *products, axis=1, out=out)
        return g("Add", y, self._vector(op.bias), out=layer) if op.bias else y

    def _rms_norm(self, x: str, gain: str, epsilon: float) -> str:
        g = self._g
        size = g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, 2.0), [-1]), epsilon))
        return g("Mul", g("Div", x, size), self._vector(gain))

    def _activate(self, x: str, function: ops.Function) -> str:
        g = self._g
        if function == "relu2":
            return g("Mul", g("Relu", x), g("Relu", x))
        return g("Mul", x, g("Sigmoid", g("Mul", x, 1.702) if function == "gelu" else x))

    def _hadamard(self, op: ops.Hadamard, x: str) -> str:
        """H is the Kronecker product of two small ones, so a block laid out as a matrix is multiplied on both sides."""
        g = self._g
        cols = 1 << op.block.bit_length() // 2
        rows = op.block // cols
        blocks = g("Reshape", x if op.inverse else g("Mul", x, op.signs), [-1, rows, cols])
        y = g("MatMul", _hadamard_matrix(rows), g("MatMul", blocks, _hadamard_matrix(cols)))
        y = g("Reshape", y, [-1, op.out.width])
        return g("Mul", y, op.signs) if op.inverse else y

    def _rope(self, x: str, table: str, width: int, head_dim: int) -> str:
        g = self._g
        pairs = g("Reshape", x, [-1, width // head_dim, 2, head_dim // 2])  # (tokens, heads, a or b, head_dim / 2)
        table = g("Reshape", table, [-1, 1, 2, head_dim // 2])
        cos, sin = (g("Gather", table, [index], axis=2) for index in (0, 1))
        signed = g("Mul", sin, np.array([[-1], [1]], np.float32))
        rotated = g("Add", g("Mul", pairs, cos), g("Mul", g("Gather", pairs, [1, 0], axis=2), signed))
        return g("Reshape", rotated, [-1, width])

    def _partial_rope(self, op: ops.PartialRope, x: str, table: str) -> str:
        g = self._g
        count = op.x.width // op.head_dim
        columns = op.table.width
        heads = g("Reshape", x, [-1, count, op.head_dim])
        rotated = self._rope(g("Slice", heads, [0], [columns], [2]), table, count * columns, columns)
        parts = g("Reshape", rotated, [-1, count, columns]), g("Slice", heads, [columns], [op.head_dim], [2])
        return g("Reshape", g("Concat", *parts, axis=2), [-1, op.x.width])
