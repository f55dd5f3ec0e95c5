"""The metadata of an exported model: what a runner needs beside the graph, and ternkit to read it back."""

import hashlib
from typing import Any

import msgspec
import onnx

from ternkit.plugin import MlpSpec, Precision, Profile, Source, TernkitError, Text, require, spec_from

_KEY = "ternkit"
_JSON_TOKENIZER = "tokenizer.json"


class Description(msgspec.Struct, forbid_unknown_fields=True, tag=1, tag_field="version"):
    spec: Any  # a Spec; in the file, its fields
    profile: Profile
    integers: dict[str, Precision]  # the weights that are not floats
    graph: str  # a digest of its nodes
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    other_tokenizer: bytes  # neuralnet.cpp's


def _digest(graph: onnx.GraphProto) -> str:
    nodes = [[node.op_type, *node.input, *node.output] for node in graph.node]
    return hashlib.sha256(msgspec.json.encode(nodes)).hexdigest()


def describe(source: Source, graph: onnx.GraphProto, integers: dict[str, Precision]) -> dict[str, str]:
    text = source.text
    is_json = text.tokenizer.lstrip().startswith(b"{")
    described = Description(
        source.spec,
        source.profile,
        integers,
        _digest(graph),
        text.chat_template,
        text.special_tokens,
        text.stop_ids,
        b"" if is_json else text.tokenizer,
    )
    tokenizer = {_JSON_TOKENIZER: text.tokenizer.decode()} if is_json else {}
    return {_KEY: msgspec.json.encode(described).decode(), **tokenizer}


def description_of(model: onnx.ModelProto) -> tuple[Description, Text] | None:
    """A model's description and text parts. None unless it is ternkit's export, with the nodes that ternkit wrote."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if _KEY not in metadata:
        return None
    texts = (metadata.get(key, "") for key in (_KEY, _JSON_TOKENIZER))
    require(all(isinstance(text, str) for text in texts), "damaged: its description or its tokenizer is not UTF-8")
    try:
        described = msgspec.json.decode(metadata[_KEY], type=Description)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TernkitError(f"its description is invalid, or from a newer ternkit: {error}") from None
    described.spec = spec_from(described.spec)
    if described.graph != _digest(model.graph):
        require(type(described.spec) is MlpSpec, "its graph has been changed since ternkit wrote it")
        require(not described.spec.layout, "its graph has been changed, so the names of its columns may not hold")
        return None
    tokenizer = metadata.get(_JSON_TOKENIZER, "").encode() or described.other_tokenizer
    return described, Text(tokenizer, described.chat_template, described.special_tokens, described.stop_ids)
