"""Reads and writes GGUF files. This package has no public names: reach it through `ternkit.convert`."""

from collections.abc import Mapping
from pathlib import Path

from ternkit.plugin import (
    AdapterFormat,
    Exporter,
    Factors,
    Importer,
    Oracle,
    OwnRuntime,
    Precision,
    Source,
    Spec,
    Tensor,
    hookimpl,
)
from ternkit_gguf._location import accepts

INTERFACE_VERSION = 3

_VARIANTS = ("TQ1_0", "TQ2_0", "Q2_0", "PQ2_0", "PTQ1_0", "I2_S", "Q4_0", "Q8_0", "F16", "F32")


def _read(location: str) -> Source:
    from ternkit_gguf._importer import read_model

    return read_model(location)


def _write(source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    from ternkit_gguf._exporter import write_model

    return write_model(source, path, variant)


def _runtime_tokenizer(path: Path) -> bytes:
    from ternkit_gguf._text import llama_cpp_tokenizer

    return llama_cpp_tokenizer(path)


def _open_runtime(location: str, threads: int) -> OwnRuntime:
    from ternkit_gguf._oracle import LlamaCpp

    return LlamaCpp(location, threads)


@hookimpl
def ternkit_importers() -> list[Importer]:
    return [Importer("GGUF files", accepts, _read)]


@hookimpl
def ternkit_exporters() -> list[Exporter]:
    return [
        Exporter(
            "gguf", _write, ".gguf", _VARIANTS, runtime_tokenizer=_runtime_tokenizer, precisions=frozenset(Precision)
        )
    ]


@hookimpl
def ternkit_oracles() -> list[Oracle]:
    return [Oracle("llama.cpp", accepts, _open_runtime)]


def _is_file(location: str) -> bool:
    return Path(location).is_file() and accepts(location)


def _read_adapter(location: str, base: Spec) -> Mapping[str, Factors]:
    from ternkit_gguf._adapter import read_adapter

    return read_adapter(location, base)


def _write_adapter(adapter: Mapping[str, Factors], base: Spec, path: Path) -> None:
    from ternkit_gguf._adapter import write_adapter

    write_adapter(adapter, base, path)


@hookimpl
def ternkit_adapter_formats() -> list[AdapterFormat]:
    return [AdapterFormat(name="gguf:lora", suffix=".gguf", accepts=_is_file, read=_read_adapter, write=_write_adapter)]
