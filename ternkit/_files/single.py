"""Any model as one .safetensors file, with its spec in the metadata. docs/file-format.md has the layout."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ternkit._base import TernkitError, about, from_json, require
from ternkit._files.header import SpecReader
from ternkit._files.safetensors import Shards
from ternkit._files.safetensors_writer import ShardWriter
from ternkit._networks import parameters_of
from ternkit._tensors import LazyWeights, Precision, Profile, Scales, Tensor
from ternkit._weights import Source, Text

_KEY = "ternkit"
_VERSION = 1
_TOKENIZER = "tokenizer"
_HEADER_ROOM = 448  # bytes for each parameter, with its scales and its entry in `packed`


class _Packed(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision
    group: Annotated[int, msgspec.Meta(gt=0)]
    divide: bool


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    spec: Any
    profile: Profile
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    packed: dict[str, _Packed]  # the tensors that are not floats


def write_single(source: Source, path: Path, variant: str | None) -> dict[str, Tensor]:
    """Writes a model as one .safetensors file. As an exporter's `write`, it returns no tensor, since none changes."""
    text = source.text
    text_fields = (text.chat_template, text.special_tokens, text.stop_ids)
    described = _Description(_VERSION, source.spec, source.profile, *text_fields, packed={})
    escaped = 3 * len(msgspec.json.encode(described))  # as a string inside the header's own JSON
    with path.open("wb") as stream:
        out = ShardWriter(stream, room=escaped + _HEADER_ROOM * len(source.weights))
        for name in source.weights:
            tensor = source.weights[name]
            out.add(name, tensor.data)
            if scales := tensor.scales:
                out.add(f"{name}.scales", scales.values)
                described.packed[name] = _Packed(tensor.precision, scales.group, scales.divide)
        if text.tokenizer:
            out.add(_TOKENIZER, np.frombuffer(text.tokenizer, np.uint8))
        out.finish({_KEY: msgspec.json.encode(described).decode()})
    return {}


def is_single(location: str) -> bool:
    with about(location):
        path = Path(location)
        return path.suffix.lower() == ".safetensors" and path.is_file() and _KEY in Shards([path]).metadata


def read_single(location: str, read_spec: SpecReader) -> Source:
    with about(location):
        shards = Shards([Path(location)])
        with about("its description is invalid, or from a newer ternkit"):
            described = from_json(shards.metadata[_KEY], _Description)
        require(described.version == _VERSION, f"its version is {described.version}; this ternkit reads 1: upgrade it")
        spec = read_spec(described.spec)
        present = set(shards.names)
        has_derived = parameters_of(spec, derived=True)[-1].name in present
        parameters = {parameter.name: parameter for parameter in parameters_of(spec, has_derived)}
        expected = {*parameters, *(f"{name}.scales" for name in described.packed), *({_TOKENIZER} & present)}
        if odd := expected ^ present:
            raise TernkitError(f"tensor {min(odd)} is {'missing' if min(odd) in expected else 'not in its spec'}")
        tokenizer = shards.read(_TOKENIZER).tobytes() if _TOKENIZER in present else b""

    def tensor(name: str) -> Tensor:
        with about(f"{location}: tensor {name}"):
            data = shards.read(name)
            shape = parameters[name].shape
            packed = described.packed.get(name)
            require(data.ndim == 2 and len(data) == shape[0], f"its shape is {data.shape}, but the model needs {shape}")
            if packed:
                require(data.dtype == np.uint8 and not packed.precision.is_float, "it must hold packed codes")
                scales = Scales(shards.read(f"{name}.scales"), packed.group, packed.divide)
                Precision.of(scales.values)  # refuses scales that are no floats
                found = Tensor(packed.precision, shape, data, scales)
            else:
                found = Tensor(Precision.of(data), shape, data)
            found.check_finite()
            return found

    text = Text(tokenizer, described.chat_template, described.special_tokens, described.stop_ids)
    origin = {"format": "safetensors", "form": "ternkit", "version": described.version}
    return Source(spec, LazyWeights(parameters, tensor), described.profile, text, origin, converted=True)
