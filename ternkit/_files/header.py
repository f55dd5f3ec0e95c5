"""A model file's header: our own form, and the choice between it and the plain one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ternkit._base import Field, Record, about, from_json, require
from ternkit._files.plain import has_plain_record, plain_fields, read_plain
from ternkit._networks import Spec
from ternkit._tensors import Profile
from ternkit._text import nnvocab
from ternkit._weights import Text

MAGIC = b"NNNN"
MODEL = 0
CHECKPOINT = 1
SUFFIXES = {".nnmodel": MODEL, ".nnckpt": CHECKPOINT}
OUR_TYPE = "ternkit"
FORMAT_VERSION = 1

SpecReader = Callable[[Any], Spec]  # from a stored spec as plain data; it knows the installed architectures


@dataclass(frozen=True)
class Header:
    spec: Spec
    profile: Profile
    plain: bool  # in neuralnet.cpp's own form
    text: Text = field(default_factory=Text)  # its tokenizer is read later, from a section of its own
    derived: tuple[str, ...] = ()  # tensors that follow the parameters


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    spec: Any
    profile: Profile
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    derived: tuple[str, ...]


def read_header(record: Record, version: int, read_spec: SpecReader) -> Header:
    if record.string("type") != OUR_TYPE:
        return Header(*read_plain(record, version), plain=True)
    own = record.number("format_version")
    require(own == FORMAT_VERSION, f"its format version is {own}; this ternkit reads {FORMAT_VERSION}: upgrade it")
    with about("its configuration is invalid, or from a newer ternkit"):
        config = from_json(record.blob("config"), _Config)
    text = Text(b"", config.chat_template, config.special_tokens, config.stop_ids)
    return Header(read_spec(config.spec), config.profile, False, text, config.derived)


def header_fields(header: Header) -> dict[str, Field]:
    if header.plain:
        return plain_fields(header.spec, header.profile)
    text = header.text
    text_fields = (text.chat_template, text.special_tokens, text.stop_ids)
    config = _Config(header.spec, header.profile, *text_fields, header.derived)
    return {"type": OUR_TYPE, "format_version": FORMAT_VERSION, "config": msgspec.json.encode(config)}


def has_plain_form(header: Header) -> bool:
    """Whether neuralnet.cpp reads its tokenizer, and the plain record says all else that `header` does."""
    tokenizer = header.text.tokenizer
    if header.derived or header.text != Text(tokenizer) or (tokenizer and not nnvocab.is_image(tokenizer)):
        return False
    return has_plain_record(header.spec)
