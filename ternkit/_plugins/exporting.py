"""Choosing an exporter, and what it is given."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ternkit._base import TernkitError, require
from ternkit._files.header import CHECKPOINT, SUFFIXES
from ternkit._plugins.formats import Exporter
from ternkit._plugins.registry import registry
from ternkit._program import Builder, Program
from ternkit._tensors import LazyWeights, Precision, Tensor, quantize
from ternkit._weights import Source

_OWN = "nnmodel"


def choose_exporter(path: Path, to: str | None) -> tuple[Exporter | None, str | None]:
    """The exporter, which is None for a `.nnmodel`, and its variant. `to` is NAME or NAME:VARIANT."""
    found = registry()
    suffix = path.suffix.lower()
    require(SUFFIXES.get(suffix) != CHECKPOINT, f"{path}: only training writes checkpoints; end the name in .nnmodel")
    exporters: dict[str, Exporter | None] = {_OWN: None} | {exporter.name: exporter for exporter in found.exporters}
    suffixes = {name: exporter.suffix if exporter else f".{_OWN}" for name, exporter in exporters.items()}
    implied = next((name for name in suffixes if suffixes[name] == suffix), None)
    choices = f"{', '.join([*exporters, *(each.name for each in found.adapter_formats)])}{found.failure_note()}"
    if to is None and not implied:
        endings = ", ".join(ending for ending in suffixes.values() if ending)
        raise TernkitError(f"{path}: the name must end in {endings}, or --to must name one of {choices}")

    name, _, wanted = str(implied if to is None else to).partition(":")
    name = name.lower()
    require(name in exporters, f"unknown format {name!r}; choose from {choices}")
    if ending := suffixes[name]:
        require(suffix == ending, f"{path}: the name must end in {ending} for format {name}")
    require(ending or not implied, f"{path}: format {name} is a folder, so its name must not end in {suffix}")
    exporter = exporters[name]
    variants = {variant.lower(): variant for variant in (exporter.variants if exporter else ())}
    if wanted:
        require(variants, f"format {name} has no variants, so no {wanted!r}")
        require(wanted.lower() in variants, f"{name} has no variant {wanted!r}, only {', '.join(variants.values())}")
    return exporter, variants.get(wanted.lower())


def own_side_files(exporter: Exporter | None, path: Path) -> list[Path]:
    """The side files of `path` that are named after it. Any others may be another model's."""
    sides = exporter.side_files(path) if exporter and path.is_file() else []
    return [side for side in sides if side.name.startswith(path.name)]


def widened(source: Source, exporter: Exporter) -> Source:
    """A view in which the precisions that `exporter` does not take are i8, with the same values."""

    def taken(precision: Precision) -> Precision:
        return precision if precision in exporter.precisions else Precision.I8

    def tensor(name: str) -> Tensor:
        found = source.weights[name]
        return quantize(found, taken(found.precision))

    profile = replace(source.profile, param=taken(source.profile.param))
    return replace(source, profile=profile, weights=LazyWeights(source.weights, tensor))


def streamed(source: Source, reading: Callable[[str], None] = lambda name: None) -> Source:
    """A view in which asking for a tensor drops the mapped pages of the one before."""
    mapped: list[Tensor] = []

    def tensor(name: str) -> Tensor:
        if mapped:
            mapped.pop().release()
        reading(name)
        found = source.weights[name]
        if found.file:
            mapped.append(found)
        return found

    return replace(source, weights=LazyWeights(source.weights, tensor))


def float_builder(source: Source, rounding: bool = False, training: bool = False) -> Builder:
    """An empty program that computes in f32, and has only stand-ins for the weights."""
    # Layers choose further rounding by their weight's precision. A float in its place asks for none.
    floats = LazyWeights(source.weights, lambda name: Tensor.from_floats(np.zeros(1, np.float32)))
    return Builder(floats, rounding=rounding, training=training)


def program_of(source: Source, rounding: bool = False) -> Program:
    """The forward pass as a program in f32. With `rounding`, a Round op feeds layers trained on int8 inputs."""
    builder = float_builder(source, rounding)
    return replace(builder.finish(source.spec.network()(builder)), weights=source.weights)
