"""A checkpoint's tokenizer, chat template and stop ids, read and written."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from ternkit.plugin import DecoderSpec, TernkitError, Text, about, frame_tokenizer, notes, require, validated
from ternkit_hf import _sentencepiece
from ternkit_hf._folder import read_optional_json, read_text, write_json

_TOKENIZER = "tokenizer.json"
# Configs often leave these out although the template ends its turns with them.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")


class _Token(msgspec.Struct):
    content: str


class _Template(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    chat_template: str | list[_Template] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None


class _Stops(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def read_text_parts(folder: Path, config: dict[str, Any], pooled: bool, end_token: str | None) -> Text:
    """If the model is `pooled`, its tokenizer ends each text: with `end_token` where it has that, else with the EOS."""
    stops: list[int] = []
    for name, fields in (
        ("config.json", config),
        ("generation_config.json", read_optional_json(folder / "generation_config.json")),
    ):
        with about(name):
            ids = validated(fields, _Stops).eos_token_id
        stops += [ids] if isinstance(ids, int) else ids or []

    fields = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
        folder / "tokenizer_config.json"
    )
    with about("tokenizer_config.json"):
        settings = validated(fields, _Settings)
    tokens = {name: getattr(settings, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
    special = {name: token if isinstance(token, str) else token.content for name, token in tokens.items() if token}
    template = _template(folder, settings)

    if (folder / _TOKENIZER).exists():
        tokenizer = _parsed(read_text(folder / _TOKENIZER))
    elif (folder / _sentencepiece.MODEL).exists():
        tokenizer = _sentencepiece.read_sentencepiece(folder, fields, special)
    else:
        return Text(b"", template, special, tuple(dict.fromkeys(stops)))
    ends = [special.get("eos_token", ""), *(end for end in _TURN_ENDS if end in (template or ""))]
    stops += [token for end in ends if (token := tokenizer.token_to_id(end)) is not None]
    if pooled:
        _end_texts(tokenizer, tokenizer.token_to_id(end_token or ""), stops)
    # Compact, and the same however the file was saved.
    return Text(tokenizer.to_str().encode(), template, special, tuple(dict.fromkeys(stops)))


def _parsed(data: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(data)
    except Exception as error:  # the library raises nothing narrower
        raise TernkitError(f"{_TOKENIZER} cannot be read: {error}") from None


def _frame(tokenizer: tokenizers.Tokenizer) -> tuple[int | None, int | None]:
    """The tokens that it puts before and after a text."""
    tokenizer = _parsed(tokenizer.to_str()) if tokenizer.padding else tokenizer
    tokenizer.no_padding()
    framed = tokenizer.encode("a")
    first, last = (framed.ids[at] if framed.ids and framed.special_tokens_mask[at] else None for at in (0, -1))
    return first, last


def _end_texts(tokenizer: tokenizers.Tokenizer, wanted: int | None, stops: list[int]) -> None:
    first, last = _frame(tokenizer)
    end = next((token for token in (wanted, last, *stops) if token is not None), None)
    require(end is not None, "this embedding model pools an EOS token, but its config names none")
    if end != last:
        frame_tokenizer(tokenizer, first, end)


def _template(folder: Path, settings: _Settings) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template


def write_text_parts(folder: Path, text: Text, spec: DecoderSpec) -> dict[str, Any]:
    """Returns the keys that config.json repeats."""
    stops = list(text.stop_ids)
    ids = {"bos_token_id": None, "eos_token_id": stops[0] if len(stops) == 1 else stops or None, "pad_token_id": None}
    if text.tokenizer.lstrip().startswith(b"{"):
        tokenizer = _parsed(text.tokenizer.decode())
        for name in ("bos_token", "pad_token"):
            token = tokenizer.token_to_id(text.special_tokens.get(name, ""))
            ids[f"{name}_id"] = token if token is not None and token < spec.vocabulary else None
        (folder / _TOKENIZER).write_bytes(text.tokenizer)
        # This class takes tokenizer.json as it is. Those of single models rebuild parts of it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_json(
            folder / "tokenizer_config.json", {**settings, "model_max_length": spec.context, **text.special_tokens}
        )
    elif text.tokenizer:
        notes.info("transformers cannot read neuralnet.cpp's tokenizers, so the folder has none.")
    if text.chat_template is not None:
        (folder / "chat_template.jinja").write_bytes(text.chat_template.encode())
    if spec.head != "none":
        write_json(folder / "generation_config.json", ids)
    return ids
