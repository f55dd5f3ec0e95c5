"""A language model's examples from plain text."""

import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from ternkit._base import about, notes, require
from ternkit._generate.language import Language
from ternkit._model import Model, language_of
from ternkit._text import corpus
from ternkit._text.input import BLOCK, Input
from ternkit._training.data.documents import Text, contents, reading
from ternkit._training.data.examples import Windows
from ternkit._training.data.forms import Conversation

# A piece ends with its first line beyond this many characters. The ids depend on it, and checkpoints on them.
_PIECE = 1 << 16
_LINE_END = re.compile(r"\n(?=[^\n])")
_AT_ONCE = 1 << 19  # characters that are tokenised together, on all cores
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts a document, at line ends, into the pieces that are tokenised apart."""
    text = ""
    for block in blocks:
        start = max(len(text) - 1, _PIECE)
        text += block
        while end := _LINE_END.search(text, start):
            yield text[: end.end()]
            text = text[end.end() :]
            start = _PIECE
    if text:
        yield text


def read_windows(data: Input, model: Model, context: int) -> Windows:
    """Reads data that holds no conversation."""
    with reading(data) as (advance, unused):
        texts = ((place, text) for place, text in contents(data, advance, unused) if not isinstance(text, Conversation))
        ids = document_ids(language_of(model), texts, data)
    with about(data):
        require(len(ids), "it holds no text")
        return Windows(ids, context)


def document_ids(language: Language, texts: Iterable[tuple[str, Text]], data: Input) -> np.ndarray:
    """Tokenises texts, which come with their places, into one run of ids."""
    ids = array("i")
    waiting: list[str | list[int]] = []
    characters = 0

    def flush() -> None:
        with about(data):
            encoded = iter(language.tokenizer._encode_many([part for part in waiting if isinstance(part, str)]))
            more = array("q")
            for part in waiting:
                more.extend(next(encoded) if isinstance(part, str) else part)
            ids.frombytes(language.runtime.known_ids(np.frombuffer(more, np.int64)).tobytes())
        waiting.clear()

    for place, text in texts:
        for part in _framed(language, text, place, is_all=place == str(data)):
            waiting.append(part)
            characters += len(part)
            if characters >= _AT_ONCE:
                flush()
                characters = 0
    flush()
    return np.frombuffer(ids, np.int32)


def _framed(language: Language, text: Text, place: str, is_all: bool) -> Iterator[str | list[int]]:
    """A text as pieces or their ids, between the model's opening and its stop token. A blank one gives nothing."""
    held: list[str] = []  # until a piece is not blank
    has_begun = False
    for piece in pieces(text):
        held.append(piece)
        if not has_begun:
            if piece.isspace():
                continue
            if is_all and _JSON_START.match(piece):
                notes.warning(f"Warning: {place} is learnt as plain text; for records, name it .jsonl or .json.")
            has_begun = True
            yield language.opening
        for part in held:
            if len(part) <= 2 * BLOCK:
                yield part
            else:  # it has an enormous line
                blocks = (part[at : at + 2 * BLOCK] for at in range(0, len(part), 2 * BLOCK))
                yield from corpus.encoded(language.tokenizer, blocks, place)
        held.clear()
    if has_begun:
        yield language.stop_ids[:1]
