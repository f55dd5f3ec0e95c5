"""Opens an ONNX file, and reads its tensors one at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ternkit.plugin import TernkitError, about, require
from ternkit_onnx._wire import DAMAGED, MAX_FILE, Field, Reader

MAX_RANK = 8
# Values that a file may stand for: shared weights and broadcasting let a few bytes describe any number.
MAX_VALUES_A_BYTE = 64
SPARE_VALUES = 1 << 24
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_LEFT_ON_DISK = 1024  # bytes of a tensor, from which on it is read only when it is needed


@contextmanager
def library_errors(complaint: str) -> Iterator[None]:
    """Turns any error of protobuf, onnx or onnxruntime, which share no base class, into a one-line TernkitError."""
    try:
        yield
    except (TernkitError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TernkitError(f"{complaint}: {reason}") from None


def size_of(shape: Sequence[int]) -> int:
    """The number of values. An empty axis counts as 1, since reducing it fills the others."""
    return math.prod(max(length, 1) for length in shape)


def make_external(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Points a tensor at bytes in a side file. onnx's own helper wants them in memory."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


class Allowance:
    """Keeps the work on a model in proportion to its bytes."""

    def __init__(self, stored: int) -> None:
        self._left = MAX_VALUES_A_BYTE * stored + SPARE_VALUES

    def spend(self, values: int) -> None:
        self._left -= values
        require(self._left >= 0, f"its tensors come to more than {MAX_VALUES_A_BYTE} values for each stored byte")


class Extent(NamedTuple):
    """Where a tensor's bytes lie: in the model's own file, or in a side file."""

    path: Path
    offset: int
    length: int


class ModelFile:
    """An open ONNX file. `model` lacks the bytes of the tensors in `extents`, and has initialisers for Constants."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = ModelProto()
        self.tensors: dict[str, TensorProto] = {}
        self.extents: dict[str, Extent] = {}
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            self._files = {path: status}  # as they were on opening
            require(stream.read(8) != b"version ", "it is a Git LFS pointer, not the model; run `git lfs pull`")
            require(status.st_size <= MAX_FILE, "it is larger than protobuf's 2 GB; its weights belong in a side file")
            self._read_model(Reader(stream), status.st_size)
        require(self.model.graph.node, f"{DAMAGED}: it holds no graph")

        for name, tensor in self.tensors.items():
            with about(f"tensor {name}"):
                require(len(tensor.dims) <= MAX_RANK, f"it has more than {MAX_RANK} dimensions")
                if tensor.data_location == TensorProto.EXTERNAL:
                    self.extents[name] = self._external(tensor)
        self.allowance().spend(sum(size_of(tensor.dims) for tensor in self.tensors.values()))

    def allowance(self) -> Allowance:
        return Allowance(sum(status.st_size for status in self._files.values()))

    def array(self, name: str) -> np.ndarray:
        require(name in self.tensors, f"tensor {name} is missing")
        tensor = self.tensors[name]
        with library_errors(f"tensor {name} cannot be read"):
            if name not in self.extents:
                return numpy_helper.to_array(tensor)
            data = self._bytes(self.extents[name])
            if tensor.data_type in (*FLOATS, TensorProto.UINT8):  # onnx would make three copies
                return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
            filled = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return numpy_helper.to_array(filled)

    def _bytes(self, extent: Extent) -> np.ndarray:
        with extent.path.open("rb") as stream:
            data = np.fromfile(stream, np.uint8, extent.length, offset=extent.offset)
            old = self._files[extent.path]
            new = os.fstat(stream.fileno())
        unchanged = (old.st_ino, old.st_size, old.st_mtime_ns) == (new.st_ino, new.st_size, new.st_mtime_ns)
        require(unchanged, f"{extent.path.name} changed while it was read")
        return data

    def _read_model(self, reader: Reader, size: int) -> None:
        for field in reader.fields(0, size):
            if field.number != ModelProto.GRAPH_FIELD_NUMBER:
                _merge(self.model, reader.read(field.start, field.end))
                continue
            for part in reader.fields(field.body, field.end):
                if part.number == GraphProto.NODE_FIELD_NUMBER:
                    self._read_node(reader, part)
                elif part.number == GraphProto.INITIALIZER_FIELD_NUMBER:
                    self._read_tensor(reader, part)
                else:
                    _merge(self.model.graph, reader.read(part.start, part.end))

    def _read_node(self, reader: Reader, field: Field) -> None:
        node = NodeProto()
        _merge(node, reader.read(field.body, field.end))
        require(node.output, f"{DAMAGED}: a node has no output")
        if node.domain == "ai.onnx":  # the default domain's other name
            node.domain = ""
        if (node.op_type, node.domain, [attribute.name for attribute in node.attribute]) == ("Constant", "", ["value"]):
            self._add_tensor(node.output[0], node.attribute[0].t)
        else:
            self.model.graph.node.append(node)

    def _read_tensor(self, reader: Reader, field: Field) -> None:
        tensor = TensorProto()
        extent = None
        if field.end - field.body < _LEFT_ON_DISK:
            _merge(tensor, reader.read(field.body, field.end))
        else:
            for part in reader.fields(field.body, field.end):
                if part.number == TensorProto.RAW_DATA_FIELD_NUMBER:
                    extent = Extent(self.path, part.body, part.end - part.body)
                else:
                    _merge(tensor, reader.read(part.start, part.end))
        self._add_tensor(tensor.name, tensor)
        if extent:
            self.extents[tensor.name] = extent

    def _add_tensor(self, name: str, tensor: TensorProto) -> None:
        require(isinstance(name, str), f"{DAMAGED}: a tensor's name is no text")  # protobuf gives bad UTF-8 as bytes
        require(name not in self.tensors, f"damaged: it has the tensor {name} twice")
        tensor.name = name
        self.model.graph.initializer.append(tensor)
        self.tensors[name] = self.model.graph.initializer[-1]

    def _external(self, tensor: TensorProto) -> Extent:
        keys = {entry.key: str(entry.value) for entry in tensor.external_data}
        path = _side_file(self.path, keys.get("location", ""))
        size = self._files.setdefault(path, path.stat()).st_size
        with library_errors("its place in the side file is damaged"):
            offset = int(keys.get("offset", 0))
            length = int(keys.get("length", size - offset))
        require(0 <= offset <= offset + length <= size, f"truncated or damaged: {path.name} ends before it does")
        return Extent(path, offset, length)


def _merge(message: ModelProto | GraphProto | NodeProto | TensorProto, data: bytes) -> None:
    with library_errors(DAMAGED):
        message.MergeFromString(data)


def _side_file(model: Path, location: str) -> Path:
    """A side file's path, which must not lead to a user's other files. onnx refuses all links, even the hub's."""
    name = PurePosixPath(location)
    outside = f"its side file {location!r} is outside the model's folder"
    require(not name.is_absolute() and ".." not in name.parts, outside)
    path = model.parent / name
    require(os.path.isfile(path), f"its side file {location!r} is missing; keep the two together")  # noqa: PTH113
    linked_alike = model.is_symlink() and path.is_symlink() and _link_folder(path) == _link_folder(model)
    require(linked_alike or path.resolve().is_relative_to(model.parent.resolve()), outside)
    return path


def _link_folder(link: Path) -> Path:
    return (link.parent / link.readlink()).parent.resolve()
