"""Adapters in files of their own: choosing a format, and applying one to a model."""

import os
from pathlib import Path

from ternkit._base import TernkitError, about, as_path, require
from ternkit._files.reader import is_model_file
from ternkit._networks.adapted import has_adapter
from ternkit._plugins.formats import AdapterFormat
from ternkit._plugins.importing import PathLike, open_source
from ternkit._plugins.registry import registry
from ternkit._weights import Source
from ternkit._weights.adapters import Adapter, adapter_of, with_adapter


def adapter_format(to: str | None) -> AdapterFormat | None:
    """The format that `--to` names, if that is one for an adapter alone."""
    return next((found for found in registry().adapter_formats if found.name == str(to).lower()), None)


def open_adapted(location: PathLike, adapter: PathLike | None, threads: int | None = None) -> Source:
    """Opens a model, and applies the adapter at `adapter` if one is given."""
    source = open_source(location, threads)
    if adapter is None:
        return source
    require(not has_adapter(source.spec), f"{location} has an adapter already; give --adapter to its base")
    name = os.fspath(adapter)
    require(name, "the adapter's name is empty")
    path = as_path(name)
    with about(name):
        is_ours = is_model_file(path)
    own = adapter_of(open_source(path, threads)) if is_ours else {}
    with about(name):
        require(own or not is_ours, "this model has no adapter")
        return with_adapter(source, own or _read(name, source))


def _read(location: str, base: Source) -> Adapter:
    formats = registry().adapter_formats
    for found in formats:
        if found.accepts(location):
            return found.read(location, base.spec)
    require(Path(location).exists(), "no such file or folder")
    raise TernkitError(f"not an adapter that ternkit reads: .nnmodel, {', '.join(found.name for found in formats)}")
