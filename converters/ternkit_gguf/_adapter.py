"""Reads and writes LoRA adapters as llama.cpp's file."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from ternkit.plugin import DecoderSpec, Factors, Spec, Tensor, TernkitError, TransformerSpec, about, require
from ternkit_gguf._architectures import ARCHITECTURES, LLAMA, PHI3, Architecture, nearest_architecture
from ternkit_gguf._container import open_container, trimmed
from ternkit_gguf._exporter import CheckedArray
from ternkit_gguf._layout import Layout
from ternkit_gguf._spec import parts_of
from ternkit_gguf._tensors import Tensors

_ALPHA = "adapter.lora.alpha"
_SUFFIXES = (".lora_a", ".lora_b")


def _parts(base: Spec) -> TransformerSpec:
    if type(base) is DecoderSpec or type(base) is TransformerSpec:
        return parts_of(base)
    raise TernkitError(f"GGUF's adapters fit llama.cpp's models, not one of architecture {base.architecture}")


def _rows(layout: Layout, name: str) -> np.ndarray:
    """Where the file has each row of a weight, and so of its B."""
    rows = layout.rows(name)
    return np.arange(layout.parameters[name].shape[0]) if rows is None else rows


def _columns(layout: Layout, name: str) -> np.ndarray:
    """Which column of a weight, and so of its A, each of the file's is."""
    numbers = np.arange(layout.parameters[name].shape[1], dtype=np.float32)
    moved, _ = layout.for_file(name, Tensor.from_floats(numbers[None]))
    return moved.data[0].astype(int)


def write_adapter(adapter: Mapping[str, Factors], base: Spec, path: Path) -> None:
    spec = _parts(base)
    architecture = nearest_architecture(spec)
    layout = Layout(spec, architecture)
    alpha = next(iter(adapter.values())).alpha
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32(_ALPHA, alpha)
        for stored in dict.fromkeys(layout.stored_names[name] for name in adapter):
            names = [member.name for member in layout.members[stored] if member.name in adapter]
            *experts, outputs, inputs = layout.shape(stored)
            factors = Factors.joined([(_rows(layout, n), adapter[n]) for n in names], math.prod(experts) * outputs)
            a = factors.a[:, _columns(layout, names[0])].reshape(*experts, -1, inputs)
            b = (factors.b * np.float32(factors.alpha / alpha)).reshape(*experts, outputs, -1)  # a file has one alpha
            for suffix, values in zip(_SUFFIXES, (a, b), strict=True):
                writer.add_tensor(stored + suffix, np.ascontiguousarray(values).view(CheckedArray))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_adapter(location: str, base: Spec) -> dict[str, Factors]:
    container = open_container(Path(location))
    metadata = container.metadata
    require(metadata.get("general.type") == "adapter", "it is a model, not an adapter")
    require(metadata.get("adapter.type") == "lora", "its adapter.type is not supported, only lora")
    require(not metadata.get("adapter.alora.invocation_tokens"), "adapter.alora.invocation_tokens is not supported")
    alpha = metadata.get(_ALPHA, 0.0)
    require(isinstance(alpha, float), f"{_ALPHA} must be a float")
    for name in container.entries:
        require(name.endswith(_SUFFIXES), f"tensor {name} is not supported, only lora_a and lora_b")
    present = dict.fromkeys(name.rpartition(".")[0] for name in container.entries)
    spec = _parts(base)
    layout = Layout(spec, _architecture(spec, metadata.get("general.architecture")), present)
    tensors = Tensors(container.entries)

    adapter: dict[str, Factors] = {}
    for stored in present:
        with about(stored):
            members = layout.members.get(stored, [])
            is_linear = members and len(layout.shape(stored)) > 1 and members[0].name.endswith(".weight")
            require(is_linear, "the model has no such linear layer")
            require(all(stored + end in container.entries for end in _SUFFIXES), "it has only one of lora_a and lora_b")
            shapes = [container.entries[stored + suffix].shape for suffix in _SUFFIXES]
            rank = shapes[1][-1]
            *experts, outputs, inputs = layout.shape(stored)
            wanted = [trimmed((*experts, rank, inputs)), trimmed((*experts, outputs, rank))]
            require(shapes == wanted, f"its shapes are {shapes}, but the model needs {wanted}")
            a, b = (tensors.read(stored + suffix).floats() for suffix in _SUFFIXES)
        factors = Factors(a=a[:, np.argsort(_columns(layout, members[0].name))], b=b, alpha=alpha or rank)
        adapter |= {member.name: replace(factors, b=b[_rows(layout, member.name)]) for member in members}
    return adapter


def _architecture(spec: TransformerSpec, name: object) -> Architecture:
    """The adapter's architecture, which must be the model's. Phi-3 may read as Llama, and BitNet has three names."""
    own = nearest_architecture(spec)
    for other in ARCHITECTURES.values():
        if other.name == name and (
            other is own or (own, other) == (LLAMA, PHI3) or (own.sub_norms and other.sub_norms)
        ):
            return other
    raise TernkitError(f"it is for architecture {name!r:.80}, but the model's is {own.name!r}")
