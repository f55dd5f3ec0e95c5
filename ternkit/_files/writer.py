"""Writes models as v7 and checkpoints as v8, one tensor at a time."""

import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from ternkit._base import Field, as_path, require, section, write_record
from ternkit._files import entries
from ternkit._files.atomic import replacing
from ternkit._files.checksums import SectionWriter
from ternkit._files.header import CHECKPOINT, MAGIC, MODEL, SUFFIXES, Header, has_plain_form, header_fields
from ternkit._networks import parameters_of
from ternkit._tensors import Precision, Tensor
from ternkit._weights import Conversion, Source
from ternkit._weights.adapters import merged

_PIECE_BYTES = 16 << 20


def role_of(path: Path) -> int:
    require(path.suffix.lower() in SUFFIXES, f"{path}: the name must end in .nnmodel, or .nnckpt for a checkpoint")
    return SUFFIXES[path.suffix.lower()]


def write_file(
    path: Path,
    source: Source,
    state: Mapping[str, Field] | None = None,
    moments: Sequence[Tensor] = (),
    written: Callable[[str], None] = lambda name: None,
) -> None:
    """Writes a model or, with a training `state`, a checkpoint. `written` is called after each tensor."""
    parameters = {parameter.name: parameter for parameter in parameters_of(source.spec)}
    derived = tuple(name for name in source.weights if name not in parameters)
    header = Header(source.spec, source.profile, False, source.text, derived)
    weights = source.weights
    if has_plain_form(header):
        weights = dict(weights)  # every tensor decides the form; neuralnet.cpp's models are small
        ternary = source.profile.param is Precision.T1_58
        fits = (entries.fits_plain_entry(weights[p.name], ternary and p.role == "linear") for p in parameters.values())
        header = replace(header, plain=all(fits))

    version, role = (7, MODEL) if state is None else (8, CHECKPOINT)
    start = struct.pack("<4sIBB", MAGIC, version, 0, role) + section("spec", write_record(header_fields(header)))
    if state is not None:
        fields: dict[str, Field] = {"state_version": 1, "state_kind": "text", **state}
        fields |= {"optimizer_blob_count": len(moments), "ternkit_stored_as": msgspec.json.encode(source.stored_as)}
        start += section("training state", write_record(fields))
    tokenizer = section("tokenizer", source.text.tokenizer)

    with replacing(path) as stream:
        out = SectionWriter(stream, footer=state is not None)

        def write(name: str, tensor: Tensor, plain: bool) -> None:
            head = entries.plain_entry_head(tensor) if plain else entries.our_entry_head(tensor, name, out.position)
            out.section(chain([head], _pieces(tensor)))

        out.section([start])
        for moment in moments:
            write("", moment, plain=True)
        for name in [*parameters, *derived]:
            write(name, weights[name], header.plain)
            written(name)
        out.section([tokenizer])
        out.finish()


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """A tensor's bytes. Of one that is mapped from a file, only the latest piece stays in memory."""
    data = tensor.data.view(np.uint8).reshape(-1).data
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]
        tensor.release()


def write_trained(path: str | os.PathLike[str], source: Source) -> None:
    """Writes a trainable model as a packed `.nnmodel`, or as a `.nnckpt` of its latents."""
    target = as_path(path)
    if role_of(target) == MODEL:
        write_file(target, Conversion(merged(source)).after())
    else:
        write_file(target, source, state={})
