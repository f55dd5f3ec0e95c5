"""Opening a model in any format."""

import os
from pathlib import Path

from ternkit._base import TernkitError, about, require, thread_count
from ternkit._files.header import SUFFIXES
from ternkit._files.hub import listing_once
from ternkit._files.reader import ModelFile, is_model_file, read_container
from ternkit._plugins.registry import registry, spec_from
from ternkit._weights import Source
from ternkit._weights.adapters import merged

PathLike = str | os.PathLike[str]

DEFAULT_MODEL = "default"  # the name of the built-in model, unless a file or folder has it
BUILT_IN = Path(__file__).parents[1] / "_files" / "default.nnmodel"


def read_file(path: Path, threads: int = 1) -> ModelFile:
    """Opens a `.nnmodel` or a `.nnckpt` of any installed architecture."""
    return read_container(path, spec_from, threads)


def open_source(location: PathLike, threads: int | None = None) -> Source:
    """Opens a model from a file, a folder, or a name that an importer knows, such as a hub id."""
    name = os.fspath(location)
    found = registry()
    require(name, "the model's name is empty")  # as a path it would be the working folder
    with about(name):
        path = BUILT_IN if name == DEFAULT_MODEL and not Path(name).exists() else Path(name)
        require(path.is_file() or path.is_dir() or not path.exists(), "a pipe or device is no model; save it as a file")
        is_ours = is_model_file(path) or (path.suffix.lower() in SUFFIXES and not path.is_dir())
    if is_ours:
        return merged(read_file(path, thread_count(threads)).source)
    with listing_once():
        for importer in found.importers:
            if importer.accepts(name):
                return importer.read(name)
    require(path.exists(), f"{name}: no such file or folder{found.failure_note()}")
    formats = ", ".join([*SUFFIXES, *(importer.description for importer in found.importers)])
    raise TernkitError(f"{name}: not a format that ternkit reads: {formats}{found.failure_note()}")
