"""A checkpoint's tokenizer, chat template and stop ids."""

from dataclasses import replace
from typing import Annotated

import msgspec
from tokenizers import AddedToken, Tokenizer

from ternkit.plugin import TernkitError, Text, about, frame_tokenizer, open_tokenizer, require, validated
from ternkit_hf._folder import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION,
    SENTENCEPIECE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Fields,
    Folder,
)
from ternkit_hf._sentencepiece import read_sentencepiece

# Configs often leave these out although the template ends its turns with them.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_Id = Annotated[int, msgspec.Meta(lt=1 << 31)]  # a negative one stands for none


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None

    def added(self, normalized: bool) -> AddedToken:
        return AddedToken(**msgspec.structs.asdict(msgspec.structs.replace(self, normalized=normalized)))


class _SpecialTokens(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None


class _Template(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    chat_template: str | list[_Template] | None = None
    added_tokens_decoder: dict[str, _Token] | None = None  # by id
    # A tokenizer.json has these built in.
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None


class _Stops(msgspec.Struct):
    eos_token_id: _Id | list[_Id] | None = None


def read_text_parts(folder: Folder, config: Fields) -> Text:
    fields = folder.settings(TOKENIZER_CONFIG)
    with about(TOKENIZER_CONFIG):
        settings = validated(fields, _Settings)
    special = _special_tokens(folder, fields)
    template = _template(folder, settings)
    stops = [*_stops(CONFIG, config), *_stops(GENERATION, folder.settings(GENERATION))]
    if TOKENIZER in folder:
        tokenizer = _from_json(folder, settings, special)
    elif SENTENCEPIECE in folder:
        tokenizer = _from_sentencepiece(folder, settings, special)
    else:
        return Text(b"", template, special, tuple(dict.fromkeys(stops)))
    ends = [special.get("eos_token", ""), *(end for end in _TURN_ENDS if end in (template or ""))]
    stops += [token for end in ends if (token := tokenizer.token_to_id(end)) is not None]
    # Compact, and the same however the file was saved.
    return Text(tokenizer.to_str().encode(), template, special, tuple(dict.fromkeys(stops)))


def _stops(file: str, fields: Fields) -> list[int]:
    with about(file):
        ids = validated(fields, _Stops).eos_token_id
    if isinstance(ids, int):
        ids = [ids]
    return [token for token in ids or [] if token >= 0]


def _special_tokens(folder: Folder, settings: Fields) -> dict[str, str]:
    """The special tokens. As in transformers, special_tokens_map.json overrules a config that lists no added tokens."""
    mapped = folder.settings(SPECIAL_TOKENS)
    fields = mapped | settings if "added_tokens_decoder" in settings else settings | mapped
    with about(f"{TOKENIZER_CONFIG} or {SPECIAL_TOKENS}"):
        tokens = validated(fields, _SpecialTokens)
    named = msgspec.structs.asdict(tokens).items()
    return {name: token if isinstance(token, str) else token.content for name, token in named if token}


def _template(folder: Folder, settings: _Settings) -> str | None:
    if TEMPLATE in folder:
        return folder.text(TEMPLATE)
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template


def _added_tokens(folder: Folder, settings: _Settings, special: dict[str, str]) -> dict[str, _Token]:
    """The added tokens by id, in the order of the ids."""
    listed = folder.json(ADDED_TOKENS, dict[str, int]) if ADDED_TOKENS in folder else {}
    added = {str(number): _Token(text, text in special.values()) for text, number in listed.items()}
    added |= settings.added_tokens_decoder or {}
    return {number: added[number] for number in sorted(added, key=lambda number: (len(number), number))}


def _from_json(folder: Folder, settings: _Settings, special: dict[str, str]) -> Tokenizer:
    """tokenizer.json, with the tokens that only the files beside it list, which transformers adds too."""
    data = folder.text(TOKENIZER).encode()
    with about(TOKENIZER):
        tokenizer = parse_tokenizer(data)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = {token.content: token for token in _added_tokens(folder, settings, special).values()}
    for text in special.values():
        if tokenizer.token_to_id(text) is not None:
            tokens.setdefault(text, _Token(text, special=True))
    new = [token for token in tokens.values() if token.content not in known]
    added = [token.added(not token.special if token.normalized is None else token.normalized) for token in new]
    tokenizer.add_tokens(added)
    return tokenizer


def _from_sentencepiece(folder: Folder, settings: _Settings, special: dict[str, str]) -> Tokenizer:
    data = folder.bytes(SENTENCEPIECE)
    added = _added_tokens(folder, settings, special)
    with about(SENTENCEPIECE):
        tokenizer, ids = read_sentencepiece(data, settings.add_prefix_space is not False, settings.legacy is not False)
    tokenizer.add_tokens([token.added(normalized=False) for token in added.values()])
    for number, token in added.items():
        given = tokenizer.token_to_id(token.content)
        mismatch = f"the added token {token.content!r} has id {number}, but {SENTENCEPIECE} implies {given}"
        require(str(given) == number, mismatch)
    ids |= {name: tokenizer.token_to_id(text) for name, text in special.items()}
    first = None if settings.add_bos_token is False else ids["bos_token"]
    frame_tokenizer(tokenizer, first, ids["eos_token"] if settings.add_eos_token else None)
    return tokenizer


def parse_tokenizer(data: bytes) -> Tokenizer:
    open_tokenizer(data)  # which refuses what the library cannot read
    tokenizer = Tokenizer.from_buffer(data)
    # To save a vocabulary, the library walks every id up to the largest, and keeps one token of each.
    ids = tokenizer.get_vocab(with_added_tokens=False).values()
    require(max(ids, default=0) <= 2 * len(ids), "most ids below its largest one have no token")
    require(len(set(ids)) == len(ids), "two of its tokens have the same id")
    return tokenizer


def with_end_token(text: Text, wanted: str | None) -> Text:
    """Makes every text end with `wanted` if the tokenizer has it, else with the EOS: for last-token pooling."""
    if not text.tokenizer:
        return text
    tokenizer = parse_tokenizer(text.tokenizer)
    opened = open_tokenizer(text.tokenizer)
    plain = opened.encode("a", special_tokens=False)
    framed = opened.encode("a")
    first, last = (framed[at] if framed and framed[at] not in plain else None for at in (0, -1))
    choices = (tokenizer.token_to_id(wanted or ""), last, *text.stop_ids)
    end = next((token for token in choices if token is not None), None)
    if end is None:
        raise TernkitError("this embedding model pools an EOS token, but its config names none")
    if end != last:
        frame_tokenizer(tokenizer, first, end)
    return replace(text, tokenizer=tokenizer.to_str().encode())
