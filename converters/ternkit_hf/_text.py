"""A checkpoint's tokenizer, chat template and stop ids."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
from tokenizers import AddedToken, Tokenizer, models

from ternkit.plugin import (
    TernkitError,
    Text,
    about,
    frame_tokenizer,
    notes,
    open_tokenizer,
    require,
    turn_end_ids,
    validated,
)
from ternkit_hf._byte_level import CLASSES, END_OF_TEXT, IMPOSED_ON, TokenizerClass, byte_pairs, class_of
from ternkit_hf._folder import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION,
    MERGES,
    SENTENCEPIECE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_JSON,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARY,
    Fields,
    Folder,
)
from ternkit_hf._sentencepiece import read_sentencepiece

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
    tokenizer_class: str | None = None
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
    nested = config.get("text_config")  # of a model that also sees images
    stops = [*_stops(CONFIG, config), *_stops(CONFIG, nested if isinstance(nested, dict) else {})]
    stops += _stops(GENERATION, folder.settings(GENERATION))
    kind = class_of(settings.tokenizer_class, config.get("model_type"))
    defaults = {role: END_OF_TEXT for role in (kind.roles if kind else ()) if role not in fields}
    if TOKENIZER in folder:
        tokenizer = _from_json(folder)
        special = special if tokenizer.token_to_id(END_OF_TEXT) is None else defaults | special
        _add_listed_tokens(tokenizer, folder, settings, special)
    elif SENTENCEPIECE in folder:
        tokenizer = _from_sentencepiece(folder, settings, special)
    elif VOCABULARY in folder and kind:
        special = defaults | special
        tokenizer = _from_merges(folder, settings, special, kind)
    else:
        if VOCABULARY in folder:
            names = ", ".join(known.name for known in CLASSES)
            notes.warning(f"Warning: {VOCABULARY} is read only for {names}; add the model's {TOKENIZER}.")
        return Text(b"", template, special, tuple(dict.fromkeys(stops)))
    if (eos := tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
        stops.append(eos)
    stops += turn_end_ids(tokenizer, template, special)  # which configs often leave out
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
    if settings.chat_template is None and TEMPLATE_JSON in folder:  # of a model that also sees images
        settings = folder.json(TEMPLATE_JSON, _Settings)
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template


def _added_tokens(folder: Folder, settings: _Settings, special: dict[str, str]) -> dict[str, _Token]:
    """The added tokens by id, in the order of the ids."""
    listed = folder.json(ADDED_TOKENS, dict[str, int]) if ADDED_TOKENS in folder else {}
    added = {str(number): _Token(text, text in special.values()) for text, number in listed.items()}
    added |= settings.added_tokens_decoder or {}
    return {number: added[number] for number in sorted(added, key=lambda number: (len(number), number))}


def _from_json(folder: Folder) -> Tokenizer:
    data = folder.text(TOKENIZER).encode()
    with about(TOKENIZER):
        return parse_tokenizer(data)


def _from_merges(folder: Folder, settings: _Settings, special: dict[str, str], kind: TokenizerClass) -> Tokenizer:
    vocabulary = folder.json(VOCABULARY, dict[str, Annotated[int, msgspec.Meta(ge=0)]])
    with about(VOCABULARY):
        _check_vocabulary(vocabulary)
    merges = folder.text(MERGES)
    with about(MERGES):
        tokenizer = byte_pairs(vocabulary, merges)
    kind.apply_to(tokenizer, bool(settings.add_prefix_space))
    _add_listed_tokens(tokenizer, folder, settings, special)
    _check_ids(tokenizer, _added_tokens(folder, settings, special), VOCABULARY)
    first = tokenizer.token_to_id(special.get("bos_token", "")) if settings.add_bos_token else None
    last = tokenizer.token_to_id(special.get("eos_token", "")) if settings.add_eos_token else None
    frame_tokenizer(tokenizer, first, last)
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, folder: Folder, settings: _Settings, special: dict[str, str]) -> None:
    """Adds the tokens that only the files beside the tokenizer's own list, as transformers does."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokens = {token.content: token for token in _added_tokens(folder, settings, special).values()}
    for text in special.values():
        if tokenizer.token_to_id(text) is not None:
            tokens.setdefault(text, _Token(text, special=True))
    new = [token for token in tokens.values() if token.content not in known]
    added = [token.added(not token.special if token.normalized is None else token.normalized) for token in new]
    tokenizer.add_tokens(added)


def _from_sentencepiece(folder: Folder, settings: _Settings, special: dict[str, str]) -> Tokenizer:
    data = folder.bytes(SENTENCEPIECE)
    added = _added_tokens(folder, settings, special)
    with about(SENTENCEPIECE):
        tokenizer, ids = read_sentencepiece(data, settings.add_prefix_space is not False, settings.legacy is not False)
    tokenizer.add_tokens([token.added(normalized=False) for token in added.values()])
    _check_ids(tokenizer, added, SENTENCEPIECE)
    ids |= {name: tokenizer.token_to_id(text) for name, text in special.items()}
    first = None if settings.add_bos_token is False else ids["bos_token"]
    frame_tokenizer(tokenizer, first, ids["eos_token"] if settings.add_eos_token else None)
    return tokenizer


def _check_ids(tokenizer: Tokenizer, added: dict[str, _Token], file: str) -> None:
    for number, token in added.items():
        given = tokenizer.token_to_id(token.content)
        require(str(given) == number, f"the added token {token.content!r} has id {number}, but {file} implies {given}")


def parse_tokenizer(data: bytes) -> Tokenizer:
    open_tokenizer(data)  # which refuses what the library cannot read
    tokenizer = Tokenizer.from_buffer(data)
    _check_vocabulary(tokenizer.get_vocab(with_added_tokens=False))
    return tokenizer


def _check_vocabulary(vocabulary: dict[str, int]) -> None:
    # To save a vocabulary, the library walks every id up to the largest, and keeps one token of each.
    ids = vocabulary.values()
    require(max(ids, default=0) <= 2 * len(ids), "most ids below its largest one have no token")
    require(len(set(ids)) == len(ids), "two of its tokens have the same id")


def transformers_tokenizer(path: Path) -> bytes:
    """A tokenizer.json that splits text as AutoTokenizer does with a folder that ternkit wrote, or nothing."""
    folder = Folder(str(path))
    if TOKENIZER not in folder:
        return b""
    model_type = folder.settings(CONFIG).get("model_type")
    kind = class_of(None, model_type) if model_type in IMPOSED_ON else None
    if not kind:
        return folder.bytes(TOKENIZER)
    tokenizer = _from_json(folder)
    kind.apply_to(tokenizer, prefix_space=False)
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.ignore_merges = False
    return tokenizer.to_str().encode()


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
