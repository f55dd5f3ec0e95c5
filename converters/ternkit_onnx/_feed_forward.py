"""Follows a graph from its one input, and turns each node on the way into a link of an MLP."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from ternkit.plugin import TernkitError, about, require
from ternkit_onnx._blocks import unpack
from ternkit_onnx._file import ModelFile, asking
from ternkit_onnx._network import Network
from ternkit_onnx._patterns import SMOOTH, activation, evaluate, norm, recognise

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DOMAINS = {"Scaler": "ai.onnx.ml", "MatMulNBits": "com.microsoft"}
_CURVES = {"Relu": "relu", "LeakyRelu": "relu", "Elu": "elu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_ALPHAS = {"LeakyRelu": 0.01, "Elu": 1.0}
# Weights may pass through these on their way to a layer.
_FOLDED = SMOOTH | {
    *("Constant", "Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Concat", "Gather"),
    *("Slice", "QuantizeLinear", "DequantizeLinear", "Abs", "Sign", "Round", "Clip", "Max", "Min", "ReduceMax"),
}
_PICKS_A_CLASS = {"Identity", "Cast", "Reshape", "Squeeze", "Log", "ArgMax", "ArrayFeatureExtractor", "ZipMap"}
_LONGEST_PATTERN = 16  # nodes
_BATCH = 7  # stands for a length that the graph leaves open


def read_network(file: ModelFile) -> Network:
    with asking("it is not valid ONNX"):
        onnx.checker.check_model(file.path)
    return _Reader(file).network


def input_of(file: ModelFile) -> onnx.ValueInfoProto:
    inputs = [value for value in file.model.graph.input if value.name not in file.tensors]
    require(
        len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in _FLOATS,
        "only feed-forward networks on one f32, f16 or bf16 input are read, and ternkit's own exports;"
        " convert a language model from its Hugging Face checkpoint",
    )
    return inputs[0]


class _Reader:
    def __init__(self, file: ModelFile) -> None:
        graph, start = file.model.graph, input_of(file)
        self._file, self.network = file, Network()
        self._opset = next((entry.version for entry in file.model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        self._makers = {name: node for node in graph.node for name in node.output}
        self._shape = [dimension.dim_value or _BATCH for dimension in start.type.tensor_type.shape.dim]
        require(len(self._shape) >= 2, f"its input {start.name} must have a batch and features")
        if not start.type.tensor_type.shape.dim[-1].dim_value:
            self._shape[-1] = 0  # until the first layer tells
        self._value, self._shapes = start.name, {start.name: self._shape}
        self._constants: dict[str, np.ndarray] = {}

        self._varying, nodes = {start.name}, []
        for node in graph.node:
            if self._varying.intersection(node.input) and node.op_type != "Shape":
                self._varying.update(node.output)
                nodes.append(node)
        outputs = [value.name for value in graph.output]
        self._last_use = {name: i for i, node in enumerate(nodes) for name in node.input}
        self._last_use |= dict.fromkeys(outputs, len(nodes))

        done = 0
        while done < len(nodes) and not self._ends(nodes[done:]):
            with about(f"{nodes[done].op_type} {nodes[done].name or nodes[done].output[0]}"):
                done += self._take(nodes, done)
            self._value = nodes[done - 1].output[0]
            self._shapes[self._value] = self._shape
            self.network.reached(self._value)
        require(self.network.left_out or outputs == [self._value], "it must have one output, at the end of its layers")

    def _ends(self, rest: Sequence[NodeProto]) -> bool:
        """Whether `rest` only turns scores into probabilities and a class."""
        first, others = rest[0], {node.op_type for node in rest[1:]}
        if first.op_type in ("Softmax", "LogSoftmax"):
            axis = _attributes(first).get("axis", -1 if self._opset >= 13 else 1)
            ends = others <= _PICKS_A_CLASS and axis in (-1, len(self._shape) - 1)
        else:  # scikit-learn's two classes: 1 - p beside p
            ends = self.network.last_step == activation("sigmoid") and first.op_type == "Sub"
            ends = ends and others - _PICKS_A_CLASS == {"Concat"} and "ArgMax" in others
        self.network.left_out = first.op_type if ends else None
        return ends

    def _take(self, nodes: Sequence[NodeProto], start: int) -> int:
        """Adds the link that begins at node `start`, and counts its nodes."""
        live, lengths = {self._value}, []  # the runs after which one value alone goes on
        for i, node in enumerate(nodes[start : start + _LONGEST_PATTERN], start):
            if node.domain or node.op_type not in SMOOTH:
                break
            live = {name for name in (*live, node.output[0]) if self._last_use.get(name, -1) > i}
            lengths += [i + 1 - start] if live == {node.output[0]} and i > start else []
        for length in reversed(lengths):
            run = nodes[start : start + length]
            constants = {n: self._constant(n) for node in run for n in node.input if n and n not in self._varying}
            if step := recognise(run, self._opset, self._value, self._shape, constants):
                self.network.add(step, self._width() if step["type"] == "norm" else 0)
                return length
        node = nodes[start]
        require(
            self._last_use[self._value] == start
            and self._varying.intersection(node.input) == {self._value}
            and not any(name in self._last_use for name in node.output[1:]),
            "the graph branches here, into a skip connection, a gate or an activation that ternkit does not know",
        )
        self._link(node, _attributes(node))
        return 1

    def _link(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        network, kind = self.network, node.op_type
        require(node.domain in (_DOMAINS.get(kind, ""), "ai.onnx"), f"ops of {node.domain} are not supported")
        others = [self._constant(name) if name else None for name in node.input if name != self._value]
        first, second, *_ = [*others, None, None]
        require(node.input[0] == self._value or kind in ("Add", "Sub", "Mul"), "the data must be its first input")
        match kind:
            case "Identity" | "Dropout" if second is None or not second.any():  # Dropout's second says `training`
                pass
            case "Cast" if attributes["to"] in _FLOATS:
                pass
            case "Flatten" | "Reshape" | "Squeeze":
                self._reshape(node)
            case "Gemm" | "MatMul" if first is not None and first.ndim == 2 and not attributes.get("transA"):
                self._linear(first if attributes.get("transB") else first.T)
                network.multiply(self._row(np.array(attributes.get("alpha", 1))))
                network.shift(self._row(second) * np.float32(attributes.get("beta", 1)))
            case "MatMulNBits":
                codes, scales, zero_points, order, bias = [*others, None, None, None][:5]
                require(order is None and codes is not None and scales is not None, "g_idx is not supported")
                with asking("its tensors do not fit its attributes"):
                    self._linear(_dequantized(attributes, codes, scales, zero_points))
                network.shift(self._row(bias))
            case "Mul" | "Pow" if (first is None or (kind == "Pow" and (first == 2).all())) and network.square():
                pass
            case "Add" | "Sub" if first is not None:
                reverse = kind == "Sub" and node.input[0] != self._value
                network.multiply(self._row(np.array(-1 if reverse else 1)))
                network.shift(self._row(first) * (-1 if kind == "Sub" and not reverse else 1))
            case "Mul" | "Div" if first is not None:
                with np.errstate(divide="ignore"):
                    network.multiply(self._row(first) if kind == "Mul" else 1 / self._row(first))
            case "Scaler":
                network.shift(-self._row(np.array(attributes.get("offset", 0))))
                network.multiply(self._row(np.array(attributes.get("scale", 1))))
            case _ if kind in _CURVES:
                network.add(activation(_CURVES[kind], attributes.get("alpha", _ALPHAS.get(kind, 0.0))), 0)
            case "PRelu" if first is not None and first.size == 1:
                network.add(activation("relu", float(first.item())), 0)
            case "Gelu":
                network.add(activation("gelu_tanh" if attributes.get("approximate") == b"tanh" else "gelu_erf"), 0)
            case "Swish" if attributes.get("alpha", 1) == 1:
                network.add(activation("silu"), 0)
            case "LayerNormalization" | "RMSNormalization":
                require(attributes.get("axis", -1) in (-1, len(self._shape) - 1), "it must act on the last axis")
                step = norm("layer" if kind == "LayerNormalization" else "rms", attributes.get("epsilon", 1e-5))
                network.add(step, self._width(), gain=self._row(first), shift=self._row(second))
            case "BatchNormalization" if len(self._shape) == 2 and not attributes.get("training_mode"):
                vectors = dict(zip(("gain", "shift", "mean", "variance"), map(self._row, others), strict=True))
                network.add(norm("batch", attributes.get("epsilon", 1e-5)), self._width(), **vectors)
            case _:
                raise TernkitError("it is not supported here: only Gemm and MatMul, with activations and norms between")

    def _linear(self, weight: np.ndarray) -> None:
        rows, cols = weight.shape
        require(self._shape[-1] in (0, cols), f"its weight takes {cols} inputs, but gets {self._shape[-1]}")
        self.network.linear(weight)
        self._shape = [*self._shape[:-1], rows]

    def _reshape(self, node: NodeProto) -> None:
        """Images become rows of features, and a single column may lose its axis."""
        old, inputs = self._shape, {name: self._constant(name) for name in node.input[1:] if name}
        if node.op_type == "Flatten" and len(old) == 2 and _attributes(node).get("axis", 1) in (1, -1):
            return
        self._width()
        new = list(evaluate([node], self._opset, inputs | {self._value: np.broadcast_to(False, old)}).shape)
        flattens = new == [old[0], math.prod(old[1:])] and self.network.flatten(math.prod(old[1:-1]))
        require(flattens or new[-1:] == old[-1:] or old[-1] == 1, f"it mixes the features of shape {old[1:]}")
        self._shape = new if flattens else [*(new[:-1] if new[-1:] == old[-1:] and len(new) > 1 else new), old[-1]]

    def _width(self) -> int:
        require(self._shape[-1], "the graph's input must state its number of features")
        return self._shape[-1]

    def _row(self, values: np.ndarray | None) -> np.ndarray:
        """f32 (width,) from one number, or from one for each feature; zeros from None."""
        found = np.zeros(1) if values is None else values
        fits = found.size == 1 or found.size == found.shape[-1] == self._width()
        require(fits and found.ndim <= len(self._shape), f"its constant of shape {found.shape} is no row of features")
        return np.broadcast_to(found.astype(np.float32).ravel(), self._width())

    def _constant(self, name: str) -> np.ndarray:
        if name in self._file.tensors:
            return self._file.array(name)
        if name not in self._constants:
            node = self._makers.get(name)
            if not node or node.domain or node.op_type not in {*_FOLDED, "Shape"}:
                raise TernkitError(f"its input {name} comes from {node.op_type if node else 'a sparse tensor'}")
            inputs = {
                source: np.broadcast_to(False, self._shapes[source])
                if source in self._shapes
                else self._constant(source)
                for source in node.input
                if source
            }
            self._constants[name] = evaluate([node], self._opset, inputs)
        return self._constants[name]


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _dequantized(attributes: dict[str, Any], codes: Any, scales: Any, zero_points: np.ndarray | None) -> np.ndarray:
    """MatMulNBits' weight as f32 (out, in). Zero points are packed like the codes."""
    rows, bits = attributes["N"], attributes.get("bits", 4)
    require(bits in (2, 4, 8), f"codes of {bits} bits are not supported")
    grid = scales.reshape(rows, -1, 1).astype(np.float32)
    values = unpack(codes.reshape(rows, -1), bits).reshape(rows, grid.shape[1], -1).astype(np.float32)
    if zero_points is not None:
        require(zero_points.dtype == np.uint8, "its zero points must be packed integers")
        values -= unpack(zero_points.reshape(rows, -1), bits)[:, : grid.shape[1], None]
    return (values * grid).reshape(rows, -1)[:, : attributes["K"]]
