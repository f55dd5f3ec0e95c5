"""Reads and writes ONNX files. This package has no public names: reach it through `ternkit.convert`."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path

from ternkit.plugin import Exporter, Importer, Oracle, OwnRuntime, Source, Tensor, hookimpl, require_extra

INTERFACE_VERSION = 3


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


def _side_files(path: Path) -> list[Path]:
    """The files `*.data` beside a model whose names stand in it. Searching its bytes needs no `onnx`."""
    beside = list(path.resolve().parent.glob("*.data"))
    if not (beside and path.stat().st_size):
        return []
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return [side for side in beside if data.find(os.fsencode(side.name)) >= 0]


def _open_runtime(location: str, threads: int) -> OwnRuntime:
    require_extra("onnx", "this check", "onnx", "onnxruntime")
    from ternkit_onnx._oracle import OnnxRuntime

    return OnnxRuntime(Path(location), threads)


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("ONNX files", _accepts, _read)]


@hookimpl
def ternkit_exporters() -> list[Exporter]:
    variants = ("int8", "f32")  # the activations, as in `--activations`
    return [Exporter("onnx", _write, ".onnx", variants, side_files=_side_files)]


@hookimpl
def ternkit_oracles() -> list[Oracle]:
    return [Oracle("onnxruntime", _accepts, _open_runtime)]
