"""A language model's examples, from plain text or from conversations."""

import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from ternkit._base import about, notes, require, shared_length
from ternkit._generate.language import Language
from ternkit._model import Model, language_of
from ternkit._text import corpus
from ternkit._text.input import BLOCK, Input
from ternkit._training.data.examples import Conversations, Windows

# A piece ends with its first line beyond this many characters. The ids depend on it, and checkpoints on them.
_PIECE = 1 << 16
_LINE_END = re.compile(r"\n(?=[^\n])")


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
    """Tokenises the documents into one run of ids, each between the model's opening and its stop token."""
    language = language_of(model)
    ids = array("i")

    def append(more: list[int]) -> None:
        with about(data):
            ids.frombytes(language.runtime.known_ids(np.array(more, np.int64)).tobytes())

    for file in corpus.files(data):
        start = len(ids)
        is_blank = True
        append(language.opening)
        for piece in pieces(file.blocks()):
            is_blank &= piece.isspace()
            for part in corpus.encoded(language.tokenizer, _in_blocks(piece), file):
                append(part)
        append(language.stop_ids[:1])
        if is_blank:
            del ids[start:]
    with about(data):
        require(ids, "it holds no text")
        return Windows(np.frombuffer(ids, np.int32), context)


def _in_blocks(piece: str) -> Iterator[str]:
    """A piece in blocks. Only one with an enormous line has several."""
    return (piece[at : at + 2 * BLOCK] for at in range(0, len(piece), 2 * BLOCK))


def read_conversations(data: Input, model: Model, context: int) -> Conversations:
    language = language_of(model)
    marker = _ReplyMarker(language, context)
    parts = []
    cut = 0
    for place, messages in corpus.conversations(data):
        with about(place):
            ids, counted = marker.marked(messages)
            parts.append((language.runtime.known_ids(np.array(ids[: len(counted)])), counted))
        cut += len(ids) > len(counted)
    require(parts, f"{data} holds no conversation")
    if cut:
        notes.warning(f"{cut} of {len(parts)} conversations are cut to {context} tokens; --context sets that.")
    return Conversations(parts)


class _ReplyMarker:
    """Finds the assistant's tokens by rendering a conversation's beginnings, which works with any template."""

    def __init__(self, language: Language, context: int) -> None:
        self._language = language
        self._context = context
        self._template = language.template()
        self._stops = language.stop_ids

    def marked(self, messages: list[dict[str, str]]) -> tuple[list[int], np.ndarray]:
        """The ids up to the end of the last reply and, as far as the context reaches, which of them count."""
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        require(turns and turns[0], "it needs an assistant's message, after some other")
        ids = self._ids(messages[: turns[-1] + 1], reply=False)
        last_start = shared_length(ids, self._ids(messages[: turns[-1]], reply=True))
        if not set(ids[last_start:]) & set(self._stops):
            ids += self._stops[:1]  # or the model would never learn to stop

        counted = np.zeros(min(len(ids), self._context + 1), bool)
        for turn in turns:
            if turn == turns[-1]:
                start = last_start
                end = len(ids)
            else:
                start = shared_length(ids, self._ids(messages[:turn], reply=True))
                end = shared_length(ids, self._ids(messages[: turn + 1], reply=False))
            if start >= len(counted):
                break
            after_stop = next((i + 1 for i in range(start, end) if ids[i] in self._stops), end)
            counted[start:after_stop] = True
        require(counted[1:].any(), f"the assistant says nothing in its first {self._context} tokens; raise --context")
        return ids, counted

    def _ids(self, messages: list[dict[str, str]], reply: bool) -> list[int]:
        return self._language.chat_ids(self._template.render(messages, reply))
