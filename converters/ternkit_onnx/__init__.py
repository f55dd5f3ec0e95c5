"""Reads and writes ONNX files. This package has no public names: reach it through `ternkit.convert`."""

from collections.abc import Mapping
from pathlib import Path

from ternkit.plugin import Exporter, Importer, Oracle, OwnRuntime, Source, Tensor, hookimpl, require_extra

INTERFACE_VERSION = 2


def _accepts(location: str) -> bool:
    return Path(location).suffix.lower() == ".onnx" and Path(location).is_file()


def _read(location: str) -> Source:
    require_extra("onnx", "reading ONNX", "onnx")
    from ternkit_onnx._importer import read_model

    return read_model(Path(location))


def _write(source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    require_extra("onnx", "writing ONNX", "onnx")
    from ternkit_onnx._exporter import write_model

    write_model(source, path, variant)
    return {}


def _open_runtime(location: str, threads: int) -> OwnRuntime:
    require_extra("onnx", "this check", "onnx", "onnxruntime")
    from ternkit_onnx._oracle import OnnxRuntime

    return OnnxRuntime(Path(location), threads)


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("ONNX files", _accepts, _read)]


@hookimpl
def ternkit_exporters() -> list[Exporter]:
    return [Exporter("onnx", _write, ".onnx", ("int8", "f32"))]  # the activations, as in `--activations`


@hookimpl
def ternkit_oracles() -> list[Oracle]:
    return [Oracle("onnxruntime", _accepts, _open_runtime)]
