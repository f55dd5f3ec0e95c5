"""Opens an ONNX file, and reads its tensors one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ternkit.plugin import TernkitError, require


@contextmanager
def asking(complaint: str) -> Iterator[None]:
    """Gives one line to an error of protobuf, onnx or onnxruntime, which share no class of them."""
    try:
        yield
    except (TernkitError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TernkitError(f"{complaint}: {reason}") from None


class ModelFile:
    def __init__(self, path: Path) -> None:
        with asking("truncated, damaged or not ONNX"):
            self.model = onnx.load(path, "protobuf", load_external_data=False)
        require(self.model.graph.node, "truncated, damaged or not ONNX: it holds no graph")
        self.path, self.tensors = path, {tensor.name: tensor for tensor in self.model.graph.initializer}

    def array(self, name: str) -> np.ndarray:
        """onnx itself keeps a side file's name inside the model's folder."""
        require(name in self.tensors, f"tensor {name} is missing")
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self.tensors[name])  # reading a side file fills the message
        with asking(f"tensor {name} cannot be read"):
            return numpy_helper.to_array(tensor, str(self.path.absolute().parent))
