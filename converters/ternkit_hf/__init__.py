"""Reads and writes Hugging Face checkpoints. This package has no public names: reach it through `ternkit.convert`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ternkit.plugin import (
    AdapterFormat,
    Exporter,
    Factors,
    Importer,
    Oracle,
    OwnRuntime,
    Source,
    Spec,
    Tensor,
    about,
    hookimpl,
    is_hub_id,
    require_extra,
)

INTERFACE_VERSION = 3


def _accepts(location: str) -> bool:
    path = Path(location)
    if path.exists():
        return path.is_dir() or path.suffix.lower() == ".safetensors"
    return is_hub_id(location)


def _read(location: str) -> Source:
    from ternkit_hf._importer import read_checkpoint

    return read_checkpoint(location)


def _write_folder(packed: bool, source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    from ternkit_hf._exporter import write_checkpoint

    return write_checkpoint(source, path, packed)


def _runtime_tokenizer(path: Path) -> bytes:
    from ternkit_hf._text import transformers_tokenizer

    return transformers_tokenizer(path)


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
    return [
        Exporter(name, partial(_write_folder, packed), runtime_tokenizer=_runtime_tokenizer)
        for name, packed in (("hf", False), ("hf-packed", True))
    ]


def _read_adapter(location: str, base: Spec) -> Mapping[str, Factors]:
    from ternkit_hf._peft import read_adapter

    return read_adapter(location, base)


def _write_adapter(adapter: Mapping[str, Factors], base: Spec, path: Path) -> None:
    from ternkit_hf._peft import write_adapter

    write_adapter(adapter, base, path)


@hookimpl
def ternkit_adapter_formats() -> list[AdapterFormat]:
    return [AdapterFormat(name="peft", suffix=None, accepts=_accepts, read=_read_adapter, write=_write_adapter)]
