"""A checkpoint's tokenizer, chat template and stop ids."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from ternkit.plugin import TernkitError, Text, about, notes, validated
from ternkit_hf._folder import read_json, read_text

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


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_text_parts(folder: Path, config: dict[str, Any]) -> Text:
    stops: list[int] = []
    for name, fields in (
        ("config.json", config),
        ("generation_config.json", _optional_json(folder / "generation_config.json")),
    ):
        with about(name):
            ids = validated(fields, _Stops).eos_token_id
        stops += [ids] if isinstance(ids, int) else ids or []

    fields = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
    with about("tokenizer_config.json"):
        settings = validated(fields, _Settings)
    tokens = {name: getattr(settings, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
    special = {name: token if isinstance(token, str) else token.content for name, token in tokens.items() if token}
    template = _template(folder, settings)

    data = ""
    if (folder / "tokenizer.json").exists():
        data = read_text(folder / "tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(data)
        except Exception as error:  # the library raises nothing narrower
            raise TernkitError(f"tokenizer.json cannot be read: {error}") from None
        ends = [special.get("eos_token", ""), *(end for end in _TURN_ENDS if end in (template or ""))]
        stops += [token for end in ends if (token := tokenizer.token_to_id(end)) is not None]
        data = tokenizer.to_str()  # compact, and the same however the file was saved
    elif (folder / "tokenizer.model").exists():
        notes.info("tokenizer.model is not read; to keep the tokenizer, save it with transformers as tokenizer.json.")
    return Text(data.encode(), template, special, tuple(dict.fromkeys(stops)))


def _template(folder: Path, settings: _Settings) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template
