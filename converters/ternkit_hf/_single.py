"""Any model as one .safetensors file, with its spec in the metadata. docs/file-format.md has the layout."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from ternkit.plugin import (
    CnnSpec,
    DecoderSpec,
    LazyWeights,
    MlpSpec,
    Precision,
    Profile,
    Scales,
    Shards,
    Source,
    Tensor,
    TernkitError,
    Text,
    about,
    parameters_of,
    require,
)
from ternkit_hf._writer import Writer

_KEY, _VERSION = "ternkit", 1
_TOKENIZER = "tokenizer"
_HEADER_ROOM = 448  # bytes for each parameter, with its scales and its entry in `packed`


class _Packed(msgspec.Struct, forbid_unknown_fields=True):
    precision: Precision
    group: Annotated[int, msgspec.Meta(gt=0)]
    divide: bool


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    spec: MlpSpec | CnnSpec | DecoderSpec
    profile: Profile
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    packed: dict[str, _Packed]  # the tensors that are not floats


def write_single(source: Source, path: Path) -> None:
    text = source.text
    described = _Description(
        _VERSION, source.spec, source.profile, text.chat_template, text.special_tokens, text.stop_ids, {}
    )
    escaped = 3 * len(msgspec.json.encode(described))  # as a string inside the header's own JSON
    with path.open("wb") as stream:
        out = Writer(stream, escaped + _HEADER_ROOM * len(source.weights))
        for name in source.weights:
            tensor = source.weights[name]
            out.add(name, tensor.data)
            if scales := tensor.scales:
                out.add(f"{name}.scales", scales.values)
                described.packed[name] = _Packed(tensor.precision, scales.group, scales.divide)
        if text.tokenizer:
            out.add(_TOKENIZER, np.frombuffer(text.tokenizer, np.uint8))
        out.finish({_KEY: msgspec.json.encode(described).decode()})


def is_single(location: str) -> bool:
    with about(location):
        return Path(location).is_file() and _KEY in Shards([Path(location)]).metadata


def read_single(location: str) -> Source:
    with about(location):
        shards = Shards([Path(location)])
        described = _description(shards.metadata[_KEY])
        present, own = set(shards.names), parameters_of(described.spec)
        every = parameters_of(described.spec, derived=True)
        parameters = {p.name: p for p in (every if every[-1].name in present else own)}
        expected = {*parameters, *(f"{name}.scales" for name in described.packed), *({_TOKENIZER} & present)}
        if odd := expected ^ present:
            raise TernkitError(f"tensor {min(odd)} is {'missing' if min(odd) in expected else 'not in its spec'}")
        tokenizer = shards.read(_TOKENIZER).tobytes() if _TOKENIZER in present else b""

    def tensor(name: str) -> Tensor:
        with about(f"{location}: tensor {name}"):
            data, shape, packed = shards.read(name), parameters[name].shape, described.packed.get(name)
            require(data.ndim == 2 and len(data) == shape[0], f"its shape is {data.shape}, but the model needs {shape}")
            if not packed:
                found = Tensor(Precision.of(data), shape, data)
                found.check_finite()
                return found
            require(data.dtype == np.uint8 and not packed.precision.is_float, "it must hold packed codes")
            scales = Scales(shards.read(f"{name}.scales"), packed.group, packed.divide)
            Precision.of(scales.values)
            found = Tensor(packed.precision, shape, data, scales)
            with np.errstate(all="ignore"):
                require(np.isfinite(scales.factors()).all(), "a scale is NaN or infinite")
            return found

    text = Text(tokenizer, described.chat_template, described.special_tokens, described.stop_ids)
    origin = {"format": "safetensors", "form": "ternkit", "version": described.version}
    return Source(described.spec, LazyWeights(parameters, tensor), described.profile, text, origin, converted=True)


def _description(data: str) -> _Description:
    try:
        described = msgspec.json.decode(data, type=_Description)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TernkitError(f"its description is invalid, or from a newer ternkit: {error}") from None
    require(described.version == _VERSION, f"its version is {described.version}; this ternkit reads 1: upgrade it")
    return described
