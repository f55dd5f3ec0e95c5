"""Reads Hugging Face checkpoints. This package has no public names: reach it through `ternkit.convert`."""

import re
from pathlib import Path

from ternkit.plugin import Importer, Source, hookimpl

INTERFACE_VERSION = 1

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".onnx", ".bin", ".pt")


def _accepts(location: str) -> bool:
    path = Path(location)
    if path.exists():
        return path.is_dir() or path.suffix.lower() == ".safetensors"
    # A mistyped path is no hub id: it should not cause a request.
    return bool(_HUB_ID.fullmatch(location)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()


def _read(location: str) -> Source:
    from ternkit_hf._importer import read_checkpoint

    return read_checkpoint(location)


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("Hugging Face folders, safetensors files and hub ids", _accepts, _read)]
