"""Reads and writes Hugging Face checkpoints. This package has no public names: reach it through `ternkit.convert`."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ternkit.plugin import Exporter, Importer, Oracle, OwnRuntime, Source, Tensor, about, hookimpl, require_extra

INTERFACE_VERSION = 3

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)  # owner/name, and a revision
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".onnx", ".bin", ".pt", ".pth")


def _accepts(location: str) -> bool:
    path = Path(location)
    if path.exists():
        return path.is_dir() or path.suffix.lower() == ".safetensors"
    # A mistyped path is no hub id: it should not cause a request.
    return bool(_HUB_ID.fullmatch(location)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()


def _read(location: str) -> Source:
    from ternkit_hf._importer import read_checkpoint

    return read_checkpoint(location)


def _write_folder(packed: bool, source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    from ternkit_hf._exporter import write_checkpoint

    return write_checkpoint(source, path, packed)


def _oracle_accepts(location: str) -> bool:
    from ternkit_hf._folder import CONFIG, Folder, is_ternkit_file

    with about(location):
        if not _accepts(location) or is_ternkit_file(Path(location)):
            return False
    return not Path(location).exists() or CONFIG in Folder(location)


def _open_transformers(location: str, threads: int) -> OwnRuntime:
    require_extra("transformers", "this check", "torch", "transformers", "accelerate")
    from ternkit_hf._oracle import Transformers

    return Transformers(location, threads)


@hookimpl
def ternkit_oracles() -> list[Oracle]:
    return [Oracle("transformers", _oracle_accepts, _open_transformers)]


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("Hugging Face folders, safetensors files and hub ids", _accepts, _read)]


@hookimpl
def ternkit_exporters() -> list[Exporter]:
    return [Exporter("hf", partial(_write_folder, False)), Exporter("hf-packed", partial(_write_folder, True))]
