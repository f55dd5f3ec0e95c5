"""Long texts, tokenised a part at a time."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from ternkit._base import require
from ternkit._text import Tokenizer
from ternkit._text.input import BLOCK, MAX_LINE

TEXT_SUFFIXES = (".txt", ".md")  # of the plain texts in a folder
WORD_END = r"(?<=[^\W_])(?=\W)"
_REACH = 1024  # characters; no token depends on text that is further beyond the ends of its word
_CUTS_TRIED = 16  # in a block


def encoded(tokenizer: Tokenizer, blocks: Iterable[str], subject: object) -> Iterator[list[int]]:
    """Yields the whole text's ids, without special tokens, in parts. At once, it would take 100 bytes a character.

    Each part is tokenised behind the end of the last, whose ids are then dropped, so it never looks like a beginning.
    """
    text = ""
    given = 0  # the ids at the start of `text` that were yielded already
    for block in blocks:
        if cut := _clean_cut(tokenizer, text):
            yield tokenizer.encode(text[:cut], False)[given:]
            text = text[cut - _REACH :]
            given = len(tokenizer.encode(text[:_REACH], False))
        text += block
        require_word_end(len(text), subject)
    yield tokenizer.encode(text, False)[given:]


def require_word_end(characters: int, subject: object) -> None:
    require(characters <= MAX_LINE, f"{subject}: over {MAX_LINE:,} characters pass without the end of a word")


def _clean_cut(tokenizer: Tokenizer, text: str) -> int | None:
    """The end of a word in the last half block, where what follows changes none of the tokens before."""
    ends = re.compile(WORD_END).finditer(text, max(len(text) - BLOCK // 2, 2 * _REACH), len(text) - _REACH)
    for cut in (end.start() for end in islice(ends, _CUTS_TRIED)):
        before, across = (tokenizer.encode(text[cut - _REACH : stop], False) for stop in (cut, cut + _REACH))
        if across[: len(before)] == before:
            return cut
    return None
