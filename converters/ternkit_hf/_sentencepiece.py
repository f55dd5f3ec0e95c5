"""A tokenizer.model, with the tokens that the folder adds to it, as a Hugging Face tokenizer."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from ternkit.plugin import TernkitError, about, frame_tokenizer, require, sentencepiece_tokenizer, validated
from ternkit_hf._folder import read_optional_json

MODEL = "tokenizer.model"
_ADDED = "added_tokens.json"
_UNIGRAM, _BPE = 1, 2


class _Added(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Settings(msgspec.Struct):
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    added_tokens_decoder: dict[str, _Added] = {}


def read_sentencepiece(folder: Path, fields: dict[str, Any], special: dict[str, str]) -> Tokenizer:
    """`fields` are those of tokenizer_config.json, and `special` has its bos_token and the like."""
    with about("tokenizer_config.json"):
        settings = validated(fields, _Settings)
    with about(MODEL):
        model = _parse(folder / MODEL)
        tokenizer = _tokenizer(model, settings)
    with about(_ADDED):
        listed = validated(read_optional_json(folder / _ADDED), dict[str, int])
    added = {str(number): _Added(text, text in special.values()) for text, number in listed.items()}
    added |= settings.added_tokens_decoder
    for number in sorted(added, key=lambda number: (len(number), number)):
        token = added[number]
        tokenizer.add_tokens([AddedToken(**msgspec.structs.asdict(token), normalized=False)])
        given = tokenizer.token_to_id(token.content)
        require(str(given) == number, f"the added token {token.content!r} has id {number}, but {MODEL} implies {given}")

    def id_of(name: str, default: int) -> int | None:
        return tokenizer.token_to_id(special[name]) if name in special else default if default >= 0 else None

    first = id_of("bos_token", model.trainer_spec.bos_id) if settings.add_bos_token in (True, None) else None
    frame_tokenizer(tokenizer, first, id_of("eos_token", model.trainer_spec.eos_id) if settings.add_eos_token else None)
    return tokenizer


def _parse(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    except DecodeError:
        raise TernkitError("it is truncated, or no SentencePiece model") from None
    require(model.HasField("normalizer_spec"), "it is truncated, or no SentencePiece model")
    require(all(isinstance(piece.piece, str) for piece in model.pieces), "a piece is not UTF-8")
    return model


def _tokenizer(model: Any, settings: _Settings) -> Tokenizer:
    trainer, rules = model.trainer_spec, model.normalizer_spec
    require(trainer.model_type in (_UNIGRAM, _BPE), "only BPE and unigram models are supported")
    require(rules.escape_whitespaces and not trainer.treat_whitespace_as_suffix, "it must mark spaces before words")
    prefix = rules.add_dummy_prefix and settings.add_prefix_space is not False
    pieces, scores, kinds = ([getattr(piece, part) for piece in model.pieces] for part in ("piece", "score", "type"))
    tokenizer = sentencepiece_tokenizer(
        pieces, scores, kinds, dummy_prefix=prefix, unigram=trainer.model_type == _UNIGRAM
    )

    steps: list[Any] = []
    if rules.precompiled_charsmap:
        try:
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        except Exception as error:  # the library raises nothing narrower
            raise TernkitError(f"its normalisation rules cannot be read: {error}") from None
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) "), ""))
    if prefix and settings.legacy is False:  # no space after a control token, only at the very start
        first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, *filter(None, [tokenizer.pre_tokenizer])])
    else:
        steps += list(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
