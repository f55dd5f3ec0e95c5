"""Windows of a text, spread evenly over it. Only what they need is kept and tokenised."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ternkit._base import about, require
from ternkit._text import open_tokenizer
from ternkit._text.input import Input
from ternkit._text.template import ChatTemplate
from ternkit._training.data.documents import contents, files, first_form, words_of
from ternkit._training.data.forms import Conversation
from ternkit._weights import Source

_WINDOW = 256  # tokens
_CHARACTERS = 8  # read for each token wanted
_HELD_OUT = 2048  # tokens, from the text's last tenth
_CHUNK_LOGITS = 1 << 25
_CHUNK_TOKENS = 2048


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`, evenly spaced."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


def window_length(source: Source) -> int:
    return min(_WINDOW, source.spec.network().as_language_model().context)


def in_chunks(windows: np.ndarray, vocabulary: int) -> list[np.ndarray]:
    """Runs of `windows` that are short enough for their logits and activations to be held together."""
    count = max(1, min(_CHUNK_LOGITS // vocabulary, _CHUNK_TOKENS) // windows.shape[1])
    return np.split(windows, range(count, len(windows), count))


class Sample:
    """A calibration text as windows of token ids. Those from its last tenth are `held_out`."""

    def __init__(self, path: Path, source: Source) -> None:
        model = source.spec.network().as_language_model()
        self._data = Input(path).rereadable()
        files(self._data, report=True)
        self._vocabulary = model.vocabulary
        self._tokenizer = open_tokenizer(source.text.tokenizer)
        text = source.text
        template = text.chat_template or self._tokenizer._conventions(model.vocabulary).chat_template
        has_chats = template and first_form(self._data) != "text"
        self._template = ChatTemplate(template, text.special_tokens) if template and has_chats else None
        self.name = str(self._data)
        self.length = window_length(source)
        extent = self._extent()
        cut = len(extent) * 9 // 10
        self._usable = extent[:cut]
        self.held_out = self._windows(extent[cut:], _HELD_OUT)

    def windows(self, tokens: int) -> np.ndarray:
        """Ids (count, length) that come to `tokens`, or to all there are. None of them is held out."""
        return self._windows(self._usable, tokens)

    def _windows(self, extent: range, tokens: int) -> np.ndarray:
        opening = self._tokenizer._opening()
        count = -(-tokens // self.length)
        span = _CHARACTERS * self.length
        spans = [extent[at : at + span] for at in span * spread(-(-len(extent) // span), count)]
        ids = np.array(
            [token for piece in self._read(spans, extent.start) for token in self._tokenizer.encode(piece, False)]
        )
        fresh = max(self.length - len(opening), 1)  # tokens of a window that come from the text
        require(
            len(ids) >= fresh,
            f"{self._data} is too short to calibrate on: it needs about {10 * self.length:,} tokens or more",
        )
        require(
            ids.max() < self._vocabulary,
            f"{self._data}: token id {ids.max()} is outside the model's vocabulary of {self._vocabulary}",
        )
        rows = [[*opening, *ids[at : at + fresh]] for at in fresh * spread(len(ids) // fresh, count)]
        return np.array(rows, np.int32)[:, : self.length]

    def _blocks(self) -> Iterator[tuple[int, str, Conversation | None]]:
        """The text's blocks with their positions. Each document ends in a newline.

        A conversation that is to go through the template is one block, of its words. Most are never rendered.
        """
        at = 0
        for _, content in contents(self._data, lambda size: None, set()):
            if isinstance(content, Conversation):
                words = "".join(f"{message}\n" for message in words_of(content))
                yield at, words, content if self._template else None
                at += len(words)
                continue
            block = "\n"
            for block in content:
                yield at, block, None
                at += len(block)
            if not block.endswith("\n"):
                yield at, "\n", None
                at += 1

    def _extent(self) -> range:
        """The positions of the text, without the blanks around it."""
        start = end = 0
        for at, block, conversation in self._blocks():
            if block.strip():
                start = start if end else at + (0 if conversation else len(block) - len(block.lstrip()))
                end = at + len(block.rstrip())
        return range(start, end)

    def _read(self, spans: list[range], first: int) -> Iterator[str]:
        """The text at each of the rising `spans`, with the whole of any conversation from position `first` on."""
        blocks = self._blocks()
        at, block, conversation = 0, "", None
        for span in spans:
            text = ""
            while True:
                if not conversation:
                    text += block[max(span.start - at, 0) : span.stop - at]
                elif at >= first and at + len(block) > span.start:
                    text += self._rendered(conversation)
                    first = at + 1  # only once
                if at + len(block) >= span.stop:
                    break
                at, block, conversation = next(blocks, (-1, "", None))
                require(at >= 0, f"{self._data} has changed while it was being read")
            yield text

    def _rendered(self, conversation: Conversation) -> str:
        assert self._template
        with about(self._data):
            return self._template.render(
                conversation.messages, False, conversation.tools or None, conversation.variables
            )
