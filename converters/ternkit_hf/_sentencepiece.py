"""A tokenizer.model as a Hugging Face tokenizer."""

from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from ternkit.plugin import TernkitError, require, sentencepiece_tokenizer

_UNIGRAM = 1
_BPE = 2
_DAMAGED = "it is truncated, or no SentencePiece model"


def read_sentencepiece(data: bytes, prefix_space: bool, legacy: bool) -> tuple[Tokenizer, dict[str, int | None]]:
    """The tokenizer, and the ids of `bos_token` and `eos_token`. With `legacy`, a space follows each control token."""
    model = _parse(data)
    trainer = model.trainer_spec
    rules = model.normalizer_spec
    require(trainer.model_type in (_UNIGRAM, _BPE), "only BPE and unigram models are supported")
    require(rules.escape_whitespaces and not trainer.treat_whitespace_as_suffix, "it must mark spaces before words")
    prefix = rules.add_dummy_prefix and prefix_space
    pieces, scores, kinds = ([getattr(piece, part) for piece in model.pieces] for part in ("piece", "score", "type"))
    unigram = trainer.model_type == _UNIGRAM
    tokenizer = sentencepiece_tokenizer(pieces, scores, kinds, dummy_prefix=prefix, unigram=unigram)

    steps: list[Any] = []
    if rules.precompiled_charsmap:
        try:
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        except Exception as error:  # the library raises nothing narrower
            raise TernkitError(f"its normalisation rules cannot be read: {error}") from None
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) "), ""))
    if prefix and not legacy:
        first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, *filter(None, [tokenizer.pre_tokenizer])])
    else:
        steps += list(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    return tokenizer, {name: number if number >= 0 else None for name, number in ids.items()}


def _parse(data: bytes) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
        require(model.HasField("normalizer_spec"), _DAMAGED)
        require(all(isinstance(piece.piece, str) for piece in model.pieces), "a piece is not UTF-8")
        SentencePieceProcessor(model_proto=data)  # which checks the pieces and the table of normalisation rules
    except DecodeError:
        raise TernkitError(_DAMAGED) from None
    except (RuntimeError, ValueError) as error:
        raise TernkitError(f"SentencePiece refuses it: {error}") from None
    return model
