"""Follows a graph from its one input, and turns each node on the way into a part of an MLP."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from ternkit.plugin import TernkitError, about, require
from ternkit_onnx._blocks import unpack
from ternkit_onnx._constants import Constants, attributes_of, evaluate, shape_only
from ternkit_onnx._file import FLOATS, MAX_RANK, ModelFile, library_errors, size_of
from ternkit_onnx._network import Network
from ternkit_onnx._patterns import SMOOTH, activation, norm, recognise

MAX_NODES = 1 << 15
MAX_FEATURES = 1 << 17  # as many as the widest layer takes
MAX_INPUT_VALUES = 1 << 28  # of a batch whose length the graph fixes
_DOMAINS = {"Scaler": "ai.onnx.ml", "MatMulNBits": "com.microsoft"}
_ACTIVATIONS = {"Relu": "relu", "LeakyRelu": "relu", "Elu": "elu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_ALPHAS = {"LeakyRelu": 0.01, "Elu": 1.0}
_GELUS = {b"none": "gelu_erf", b"tanh": "gelu_tanh"}
_PICKS_A_CLASS = {"Identity", "Cast", "Reshape", "Squeeze", "Log", "ArgMax", "ArrayFeatureExtractor", "ZipMap"}
_LONGEST_PATTERN = 16  # nodes of one activation or norm
_LONGEST_ENDING = 32  # nodes that pick a class
_OPEN_LENGTHS = (7, 11)  # either stands for a length that the graph leaves open


def read_network(file: ModelFile) -> Network:
    nodes = file.model.graph.node
    require(len(nodes) <= MAX_NODES, f"it has more than {MAX_NODES:,} nodes")
    _check(file)
    with np.errstate(all="ignore"):  # what overflows is refused at the end, as not finite
        network = _Reader(file, _OPEN_LENGTHS[0]).read()
        if any(node.op_type == "Shape" for node in nodes):
            again = _Reader(file, _OPEN_LENGTHS[1]).read()
            require(network.equals(again), "what it computes depends on the batch's size")
    return network


def input_of(file: ModelFile) -> onnx.ValueInfoProto:
    """The graph's one input. Those that are also initialisers are constants, and do not count."""
    inputs = [value for value in file.model.graph.input if value.name not in file.tensors]
    require(
        len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in FLOATS,
        "only feed-forward networks on one f32, f16 or bf16 input are read, and ternkit's own exports;"
        " convert a language model from its Hugging Face checkpoint",
    )
    return inputs[0]


def _check(file: ModelFile) -> None:
    """Checks that nodes fit their schemas, in order and without cycles. Declared as inputs, tensors need no data."""
    model = file.model
    graph = model.graph
    with library_errors("it is not valid ONNX"):
        names = [input_of(file).name, *file.tensors]
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ()) for name in names]
        outputs = [helper.make_tensor_value_info(value.name, TensorProto.FLOAT, ()) for value in graph.output]
        bare = helper.make_graph(graph.node, "bare", inputs, outputs, sparse_initializer=graph.sparse_initializer)
        onnx.checker.check_model(helper.make_model(bare, ir_version=model.ir_version, opset_imports=model.opset_import))


class _Reader:
    def __init__(self, file: ModelFile, open_length: int) -> None:
        start = input_of(file)
        self._allowance = file.allowance()
        stated = [dimension.dim_value for dimension in start.type.tensor_type.shape.dim]  # 0 or -1 if open
        require(2 <= len(stated) <= MAX_RANK, f"its input must have a batch and features, in 2 to {MAX_RANK} axes")
        require(size_of(stated) <= MAX_INPUT_VALUES, f"its input has more than {MAX_INPUT_VALUES:,} values")
        # The newest value, and its features. Their number is 0 until the input or the first layer tells it.
        self._value = start.name
        self._features = max(stated[-1], 0)
        self._shape = [*(length if length > 0 else open_length for length in stated[:-1]), self._features]
        self._shapes = {start.name: self._shape}
        self._network = Network(self._allowance)
        self._constants = Constants(file, self._shapes, self._allowance)

        self._varying = {start.name}  # the values that depend on the data
        self._nodes: list[NodeProto] = []  # and the nodes that make them
        for node in file.model.graph.node:
            if self._varying.intersection(node.input) and (node.op_type, node.domain) != ("Shape", ""):
                self._varying.update(name for name in node.output if name)
                self._nodes.append(node)
        self._outputs = [value.name for value in file.model.graph.output]
        self._last_use = {name: i for i, node in enumerate(self._nodes) for name in node.input if name}
        self._last_use |= dict.fromkeys(self._outputs, len(self._nodes))

    def read(self) -> Network:
        nodes = self._nodes
        done = 0
        while done < len(nodes):
            node = nodes[done]
            with about(f"{node.op_type} {node.name or node.output[0]}"):
                if len(nodes) - done <= _LONGEST_ENDING and self._picks_a_class(nodes[done:]):
                    self._network.left_out = node.op_type
                    return self._network
                done += self._take_pattern(done) or self._take_node(done)
            self._value = nodes[done - 1].output[0]
            self._shapes[self._value] = self._shape
            self._network.reached(self._value)
        require(self._outputs == [self._value], "it must have one output, at the end of its layers")
        return self._network

    def _picks_a_class(self, rest: Sequence[NodeProto]) -> bool:
        """Whether `rest` only turns scores into probabilities and a class."""
        first = rest[0]
        others = {node.op_type for node in rest[1:]}
        if first.op_type in ("Softmax", "LogSoftmax"):
            axis = attributes_of(first).get("axis", -1 if self._constants.opset >= 13 else 1)
            return others <= _PICKS_A_CLASS and self._holds_features(axis)
        two_classes = first.op_type == "Sub" and others - _PICKS_A_CLASS == {"Concat"}  # scikit-learn's 1 - p beside p
        return two_classes and "ArgMax" in others and self._network.last_step == activation("sigmoid")

    def _take_pattern(self, start: int) -> int:
        """Adds the activation or norm that is spelled out from node `start` on, if one is, and counts its nodes."""
        if self._last_use.get(self._value) == start:  # each of them reads its input again
            return 0
        live = {self._value}
        runs = []  # those after which only one value is live
        for end, node in enumerate(self._nodes[start : start + _LONGEST_PATTERN], start + 1):
            if node.domain or node.op_type not in SMOOTH:
                break
            live = {name for name in (*live, node.output[0]) if self._last_use.get(name, -1) >= end}
            if live == {node.output[0]}:
                runs.append(self._nodes[start:end])
        for run in reversed(runs):
            names = {name for node in run for name in node.input if name and name not in self._varying}
            constants = {name: self._constants.value(name) for name in sorted(names, key=str)}
            if step := recognise(run, self._constants.opset, self._value, len(self._shape), constants):
                self._network.add(step, self._last_width() if step["type"] == "norm" else 0)
                return len(run)
        return 0

    def _take_node(self, at: int) -> int:
        node = self._nodes[at]
        reads = [name for name in node.input if name in self._varying]
        require(
            reads in ([self._value], [self._value] * (2 if node.op_type == "Mul" else 1))
            and self._last_use[self._value] == at
            and not any(name in self._last_use for name in node.output[1:]),
            "the graph branches here, into a skip connection, a gate or an activation that ternkit does not know",
        )
        require(node.domain == _DOMAINS.get(node.op_type, ""), f"ops of {node.domain} are not supported")
        require(node.input[0] in reads or node.op_type in ("Add", "Sub", "Mul"), "the data must be its first input")
        operands = [self._constants.value(name) if name else None for name in node.input if name != self._value]
        self._translate(node, attributes_of(node), operands)
        return 1

    def _translate(self, node: NodeProto, attributes: dict[str, Any], operands: list[np.ndarray | None]) -> None:
        network = self._network
        kind = node.op_type
        first, second, *_ = [*operands, None, None]
        if kind in ("Add", "Sub", "Mul", "Div", "Pow") and "axis" in attributes:  # before opset 7
            require(self._holds_features(attributes["axis"]), "it must act on the last axis")
        inference = attributes.get("is_test", self._constants.opset >= 7) and not attributes.get("training_mode")
        match kind:
            case "Identity":
                pass
            case "Dropout" if inference and (second is None or not second.any()):  # `second` is its training_mode
                pass
            case "Cast" if attributes["to"] in FLOATS:
                pass
            case "Flatten" | "Reshape" | "Squeeze":
                self._reshape(node, attributes)
            case "Gemm" | "MatMul" if first is not None and first.ndim == 2 and not attributes.get("transA"):
                self._linear(first if attributes.get("transB") else first.T)
                network.multiply(self._row(attributes.get("alpha", 1)))
                network.shift(self._row(second) * np.float32(attributes.get("beta", 1)))
            case "MatMulNBits":
                codes, scales, zero_points, order, bias = [*operands, *[None] * 5][:5]
                require(order is None, "g_idx is not supported")
                with library_errors("its tensors do not fit its attributes"):
                    weight = _dequantized(attributes, codes, scales, zero_points)
                self._linear(weight)
                network.shift(self._row(bias))
            case "Mul" if not operands and network.square():
                pass
            case "Pow" if first is not None and first.size == 1 and first.item() == 2 and network.square():
                pass
            case "Sub" if node.input[0] != self._value:
                network.multiply(self._row(-1))
                network.shift(self._row(first))
            case "Add" | "Sub":
                network.shift(self._row(first) if kind == "Add" else -self._row(first))
            case "Mul" | "Div" if operands:
                network.multiply(self._row(first) if kind == "Mul" else 1 / self._row(first))
            case "Scaler":
                network.shift(-self._row(attributes.get("offset", 0)))
                network.multiply(self._row(attributes.get("scale", 1)))
            case _ if kind in _ACTIVATIONS:
                network.add(activation(_ACTIVATIONS[kind], attributes.get("alpha", _ALPHAS.get(kind, 0.0))))
            case "PRelu" if first is not None and first.size == 1:
                network.add(activation("relu", float(first.item())))
            case "Gelu" if function := _GELUS.get(attributes.get("approximate", b"none")):
                network.add(activation(function))
            case "Swish" if attributes.get("alpha", 1) == 1:
                network.add(activation("silu"))
            case "LayerNormalization" | "RMSNormalization":
                require(self._holds_features(attributes.get("axis", -1)), "it must act on the last axis")
                step = norm("layer" if kind == "LayerNormalization" else "rms", attributes.get("epsilon", 1e-5))
                network.add(step, self._width(), gain=self._row(first), shift=self._row(second))
            case "BatchNormalization" if inference and self._holds_features(1) and not any(node.output[1:]):
                vectors = dict(zip(("gain", "shift", "mean", "variance"), map(self._row, operands), strict=True))
                network.add(norm("batch", attributes.get("epsilon", 1e-5)), self._width(), **vectors)
            case _:
                raise TernkitError("it is not supported here: only Gemm and MatMul, with activations and norms between")

    def _linear(self, weight: np.ndarray) -> None:
        rows, cols = weight.shape
        require(weight.size, "its weight is empty")
        gets = self._last_width() if self._features else cols
        require(gets == cols, f"its weight takes {cols} inputs, but gets {gets}")
        self._network.linear(weight)
        self._shape = [*self._shape[:-1], rows]
        self._features = rows

    def _reshape(self, node: NodeProto, attributes: dict[str, Any]) -> None:
        """Follows a change of shape: images become rows of features, and a single column may lose its axis."""
        old = self._shape
        if node.op_type == "Flatten" and len(old) == 2 and attributes.get("axis", 1) in (1, -1):
            return
        width = self._width()
        inputs = {name: self._constants.value(name) for name in node.input[1:] if name}
        new = list(evaluate([node], self._constants.opset, inputs | {self._value: shape_only(old)}).shape)
        require(len(new) <= MAX_RANK, f"its result has more than {MAX_RANK} axes")
        flattens = len(old) > 2 and self._holds_features(-1) and new == [old[0], math.prod(old[1:])]
        if flattens and self._network.flatten(new[1] // width):
            self._features = new[1]
        else:
            require(new[-1:] == [width] or width == 1, f"it mixes the features of shape {old[1:]}")
        self._shape = new

    def _holds_features(self, axis: int) -> bool:
        return axis in (-1, len(self._shape) - 1) and self._shape[-1:] == [self._features]

    def _width(self) -> int:
        require(self._features, "the graph's input must state its number of features")
        require(self._features <= MAX_FEATURES, f"it has more than {MAX_FEATURES:,} features")
        return self._features

    def _last_width(self) -> int:
        require(self._holds_features(-1), "it would mix the rows of a batch")
        return self._width()

    def _row(self, values: np.ndarray | Sequence[float] | float | None) -> np.ndarray:
        """f32 (width,) from one number, or from one for each feature; zeros from None."""
        found = np.asarray(0 if values is None else values)
        width = self._width()
        fits = found.size == 1 or found.size == found.shape[-1] == width
        require(fits and found.ndim <= len(self._shape), f"its constant of shape {found.shape} is no row of features")
        self._allowance.spend(width)
        return np.broadcast_to(found.astype(np.float32).ravel(), width)


def _dequantized(attributes: dict[str, Any], codes: Any, scales: Any, zero_points: np.ndarray | None) -> np.ndarray:
    """MatMulNBits' weight as f32 (out, in). Zero points are packed like the codes."""
    rows = attributes["N"]
    cols = attributes["K"]
    bits = attributes.get("bits", 4)
    block = attributes["block_size"]
    require(bits in (2, 4, 8), f"codes of {bits} bits are not supported")
    require(min(rows, cols, block) > 0 and codes.dtype == np.uint8, "it needs sizes above 0, and codes in bytes")
    blocks = -(-cols // block)
    values = unpack(codes.reshape(rows, -1), bits).reshape(rows, blocks, block).astype(np.float32)
    if zero_points is not None:
        require(zero_points.dtype == np.uint8, "its zero points must be packed integers")
        values -= unpack(zero_points.reshape(rows, -(-blocks * bits // 8)), bits)[:, :blocks, None]
    return (values * scales.reshape(rows, blocks, 1).astype(np.float32)).reshape(rows, -1)[:, :cols]
