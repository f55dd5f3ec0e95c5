"""Builds a graph whose weights go to disk as they come, and saves it without loading them again."""

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ternkit_onnx._file import make_external
from ternkit_onnx._wire import MAX_FILE, field_head

Value = str | float | Sequence[int] | np.ndarray  # a name, or a constant: f32, a list of int64, or as it is
MICROSOFT = "com.microsoft"
_OPSETS = {"": 21, MICROSOFT: 1}
_IR_VERSION = 10
_ALIGNMENT = 1 << 16  # onnxruntime maps large weights at such offsets
_ALIGNED_FROM = 1 << 20  # bytes of a weight
_CHUNK = 1 << 24  # bytes copied at a time


class Graph:
    """An ONNX graph in the making. Calling it adds a node."""

    def __init__(self, data: BinaryIO) -> None:
        """`data` is the side file, open for reading and writing."""
        self.proto = onnx.GraphProto(name="ternkit")
        self._data = data
        self._known: dict[bytes, str] = {}
        self._weights: list[tuple[onnx.TensorProto, int, int]] = []  # with offset and length

    def __call__(self, op: str, *inputs: Value, out: str | None = None, **attributes: Any) -> str:
        """Adds a node, unless the same one is there already, and returns the name of its result."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        node = helper.make_node(op, names, [out or ""], **attributes)
        key = node.SerializeToString()
        if key not in self._known:
            node.name = node.output[0] = self._known[key] = out or f"{op}_{len(self.proto.node)}"
            self.proto.node.append(node)
        return self._known[key]

    def _constant(self, value: float | Sequence[int] | np.ndarray) -> str:
        if not isinstance(value, np.ndarray):
            value = np.asarray(value, np.int64 if isinstance(value, Sequence) else np.float32)
        tensor = numpy_helper.from_array(value)
        key = tensor.SerializeToString()
        if key not in self._known:
            tensor.name = self._known[key] = f"constant_{len(self.proto.initializer)}"
            self.proto.initializer.append(tensor)
        return self._known[key]

    def weight(self, name: str, values: np.ndarray) -> str:
        padding = -self._data.tell() % _ALIGNMENT if values.nbytes >= _ALIGNED_FROM else 0
        offset = self._data.seek(padding, os.SEEK_CUR)
        self._data.write(values.reshape(-1).view(np.uint8).data)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        self._weights.append((onnx.TensorProto(name=name, data_type=kind, dims=values.shape), offset, values.nbytes))
        return name

    def input(self, name: str, kind: int, *shape: str | int) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, *shape: str | int) -> str:
        self.proto.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name

    def save(self, path: Path, metadata: Mapping[str, str]) -> str | None:
        """Writes the model. If the weights do not fit into it, returns the name that the side file must get."""
        domains = {"", *(node.domain for node in self.proto.node)}
        model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="ternkit", producer_version=version("ternkit"))
        model.opset_import.extend(helper.make_opsetid(name, n) for name, n in _OPSETS.items() if name in domains)
        helper.set_model_props(model, dict(metadata))

        # A message's fields may come in any order, so each weight's bytes can follow all else that it holds.
        heads = []
        for tensor, _, length in self._weights:
            head = tensor.SerializeToString() + field_head(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, length)
            heads.append(field_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + length) + head)
        weights = sum(map(len, heads)) + sum(length for _, _, length in self._weights)
        graph = self.proto.SerializeToString()
        start = model.SerializeToString() + field_head(onnx.ModelProto.GRAPH_FIELD_NUMBER, len(graph) + weights) + graph
        if len(start) + weights > MAX_FILE:
            return self._save_beside(path, model)
        with path.open("wb") as stream:
            stream.write(start)
            for head, (_, offset, length) in zip(heads, self._weights, strict=True):
                stream.write(head)
                stream.writelines(self._chunks(offset, length))
        return None

    def _save_beside(self, path: Path, model: onnx.ModelProto) -> str:
        """Writes a model with a side file named by content, so an older one at `path` keeps its own until replaced."""
        checksum = 0
        for chunk in self._chunks(0, self._data.tell()):
            checksum = zlib.crc32(chunk, checksum)
        location = f"{path.name}.{checksum:08x}.data"
        model.graph.CopyFrom(self.proto)
        for tensor, offset, length in self._weights:
            make_external(tensor, location, offset, length)
            model.graph.initializer.append(tensor)
        path.write_bytes(model.SerializeToString())
        return location

    def _chunks(self, offset: int, length: int) -> Iterator[bytes]:
        self._data.seek(offset)
        return (self._data.read(min(_CHUNK, length - done)) for done in range(0, length, _CHUNK))
