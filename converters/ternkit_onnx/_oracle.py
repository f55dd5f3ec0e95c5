"""onnxruntime, as a second opinion for `ternkit verify`."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ternkit.plugin import OwnRuntime, Trace, parameters_of
from ternkit_onnx._attention import IDS, MASK, PAST, POSITIONS, PRESENT
from ternkit_onnx._description import description_of
from ternkit_onnx._feed_forward import input_of, read_network
from ternkit_onnx._file import ModelFile, library_errors, make_external

_DECODED = 3  # the last tokens go one by one, through the cache


def _stop_rounding(graph: onnx.GraphProto, own: bool) -> None:
    """Turns off the rounding of inputs to int8, which moves results by percents and would hide small faults."""
    for node in graph.node:
        if own and node.op_type == "Round":
            node.op_type = "Identity"
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0


def _map_files(file: ModelFile) -> dict[str, np.ndarray]:
    """Makes the tensors that are on disk external, and maps their files. onnxruntime then looks for no path itself."""
    names: dict[Path, str] = {}
    for name, (path, offset, length) in file.extents.items():
        make_external(file.tensors[name], names.setdefault(path, f"file{len(names)}"), offset, length)
    return {location: np.memmap(path, np.uint8, "r") for path, location in names.items()}


class OnnxRuntime(OwnRuntime):
    def __init__(self, path: Path, threads: int) -> None:
        file = ModelFile(path)
        graph = file.model.graph
        own = description_of(file.model)
        if own:
            layers = [p.name.removesuffix(".weight") for p in parameters_of(own[0].spec) if p.role == "linear"]
            self._output = graph.output[0].name
            self._layers = {name: name for name in layers}
            self._exact = True
        else:
            network = read_network(file)
            self._output = network.output
            self._layers = network.results
            self._exact = input_of(file).type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        _stop_rounding(graph, own=bool(own))
        self._decodes = bool(own and own[0].spec.network().takes_tokens)

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        if not own:  # it would fuse DequantizeLinear and MatMul into a product that rounds its inputs
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        inner = {self._output, *self._layers.values()} - {value.name for value in graph.output}
        with library_errors("onnxruntime cannot load it"):
            graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(inner)))
            contents = _map_files(file)
            buffers = list(contents.values())
            options.add_external_initializers_from_files_in_memory(list(contents), buffers, list(map(len, buffers)))
            serialised = file.model.SerializeToString()
            self._session = onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])

    def run(self, inputs: np.ndarray) -> Trace:
        with library_errors("it cannot run the graph"):
            parts = self._decode(inputs) if self._decodes else self._predict(inputs)

        def joined(name: str) -> np.ndarray:
            flat = np.concatenate([part[name].ravel() for part in parts]).astype(np.float32)
            return flat.reshape(self._rows, -1)[: len(inputs)]

        return Trace(joined(self._output), {layer: joined(name) for layer, name in self._layers.items()}, self._exact)

    def _call(self, feeds: dict[str, np.ndarray]) -> dict[str, Any]:
        names = [value.name for value in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, feeds), strict=True))

    def _decode(self, ids: np.ndarray) -> list[dict[str, Any]]:
        pasts = [value for value in self._session.get_inputs() if value.name.startswith(PAST)]
        cache = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in pasts}
        parts = []
        self._rows = len(ids)
        for positions in np.split(np.arange(len(ids)), range(max(1, len(ids) - _DECODED), len(ids))):
            mask = np.ones((1, positions[-1] + 1), np.int64)
            feeds = {IDS: ids[None, positions].astype(np.int64), MASK: mask, POSITIONS: positions[None]}
            parts.append(self._call(feeds | cache))
            cache = {name: parts[-1][name.replace(PAST, PRESENT)] for name in cache}
        return parts

    def _predict(self, features: np.ndarray) -> list[dict[str, Any]]:
        """Runs the features in batches. A graph may fix its batch, and may take a row of features as an image."""
        (value,) = self._session.get_inputs()
        lengths = [length if isinstance(length, int) else 1 for length in value.shape[:-1]]
        shape = [*lengths, value.shape[-1] if isinstance(value.shape[-1], int) else features.shape[1]]
        rows = int(np.prod(shape)) // features.shape[1]
        self._rows = -(-len(features) // rows) * rows
        kind = np.float16 if value.type == "tensor(float16)" else np.float32
        batches = np.resize(features, (self._rows // rows, *shape)).astype(kind)
        return [self._call({value.name: batch}) for batch in batches]
