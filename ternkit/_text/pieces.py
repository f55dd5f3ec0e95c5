"""Building Hugging Face tokenizers, for formats that store only the pieces of one."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ternkit._base import MAX_SECTION, require
from ternkit._text.tokenizer import from_library

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\u2581"
MAX_PIECE = 1024  # characters; finding a piece's merges takes the square of its length


def sentencepiece_tokenizer(
    pieces: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    *,
    dummy_prefix: bool = True,
    unigram: bool = False,
) -> "Tokenizer":
    """A tokenizer that splits as SentencePiece does, and adds no token around a text.

    `kinds` are its piece types. With `dummy_prefix`, a space goes before the text and after each control token.
    """
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    require(len(pieces) == len(scores) == len(kinds), "the tokenizer's pieces, scores and types differ in number")
    lengths_fit = all(0 < len(piece) <= MAX_PIECE for piece in pieces)
    require(pieces and lengths_fit, f"a piece is empty, or longer than the limit of {MAX_PIECE:,} characters")
    require(not any(map(math.isnan, scores)), "a piece's score is NaN")
    ids = {piece: number for number, piece in enumerate(pieces)}
    require(len(ids) == len(pieces), "the tokenizer lists a piece twice")

    def of_kind(*wanted: int) -> list[str]:
        return [piece for piece, kind in zip(pieces, kinds, strict=True) if kind in wanted]

    unknown = next(iter(of_kind(_UNKNOWN)), None)
    whole = of_kind(_USER)
    has_bytes = _BYTE in kinds
    if unigram:
        require(unknown, "the tokenizer has no piece for unknown text")
        require(all(map(math.isfinite, scores)), "a piece's score is infinite")  # which JSON cannot hold
        tokenizer = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), ids[str(unknown)], has_bytes))
    else:
        merges = list(_merges({piece: scores[ids[piece]] for piece in of_kind(_NORMAL)}))
        settings = {"fuse_unk": True, "byte_fallback": has_bytes, "ignore_merges": bool(whole)}
        tokenizer = Tokenizer(models.BPE(ids, merges, **settings, **({"unk_token": unknown} if unknown else {})))

    prefix = [normalizers.Prepend(_SPACE)] if dummy_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    if whole:  # as added tokens they would be followed by another dummy prefix
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        splitter = from_library("the tokenizer's own pieces make no pattern", lambda: Regex(pattern))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(splitter, "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if dummy_prefix:
        steps.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in of_kind(_UNKNOWN, _CONTROL)])
    return tokenizer


def _merges(scores: dict[str, float]) -> Iterator[tuple[str, str]]:
    """Yields BPE merges, best first: SentencePiece joins the neighbours that make the piece with the best score."""
    size = 0
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        halves = ((piece[:cut], piece[cut:]) for cut in range(len(piece) - 1, 0, -1))
        merges = [(left, right) for left, right in halves if left in scores and right in scores]
        size += len(piece) * len(merges)
        require(size <= MAX_SECTION, f"the tokenizer's merges pass the limit of {MAX_SECTION >> 20} MiB")
        yield from merges


def frame_tokenizer(tokenizer: "Tokenizer", first: int | None, last: int | None) -> None:
    """Makes `tokenizer` put the token `first` before each text and `last` after it, and no others."""
    from tokenizers.processors import TemplateProcessing

    frame = {name: number for name, number in (("first", first), ("last", last)) if number is not None}
    tokens = {name: tokenizer.id_to_token(number) if 0 <= number < 1 << 32 else None for name, number in frame.items()}
    require(all(tokens.values()), "the token that starts or ends a text is not in the tokenizer")
    special = [{"id": name, "ids": [number], "tokens": [tokens[name]]} for name, number in frame.items()]
    template = [part for part in ("first", "$A", "last") if part in frame or part == "$A"]
    tokenizer.post_processor = TemplateProcessing(template, special_tokens=special)
