"""Windows of a text, spread evenly over it. Only what they need is kept and tokenised."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ternkit._base import TernkitError, require
from ternkit._text import open_tokenizer
from ternkit._text.input import Input
from ternkit._training.data.documents import documents, files
from ternkit._weights import Source

_WINDOW = 256  # tokens
_CHARACTERS = 8  # read for each token wanted
_HELD_OUT = 2048  # tokens, from the text's last tenth


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`, evenly spaced."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


class Sample:
    """A calibration text as windows of token ids. Those from its last tenth are `held_out`."""

    def __init__(self, path: Path, source: Source) -> None:
        model = source.spec.network().as_language_model()
        self._data = Input(path).rereadable()
        files(self._data, report=True)
        self._vocabulary = model.vocabulary
        self._tokenizer = open_tokenizer(source.text.tokenizer)
        self.length = min(_WINDOW, model.context)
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
        ids = np.array([token for piece in self._read(spans) for token in self._tokenizer.encode(piece, False)])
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

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """The text's blocks with their positions. Each document ends in a newline."""
        at = 0
        for document in documents(self._data):
            block = "\n"
            for block in document:
                yield at, block
                at += len(block)
            if not block.endswith("\n"):
                yield at, "\n"
                at += 1

    def _extent(self) -> range:
        """The positions of the text, without the blanks around it."""
        start = end = 0
        for at, block in self._blocks():
            if block.strip():
                start = start if end else at + len(block) - len(block.lstrip())
                end = at + len(block.rstrip())
        return range(start, end)

    def _read(self, spans: list[range]) -> Iterator[str]:
        """The text at each of the rising `spans`."""
        blocks = self._blocks()
        text = ""
        at = 0  # where `text` begins
        for span in spans:
            while at + len(text) < span.stop:
                passed = min(span.start - at, len(text))
                _, block = next(blocks, (0, None))
                if block is None:
                    raise TernkitError(f"{self._data} has changed while it was being read")
                at += passed
                text = text[passed:] + block
            yield text[span.start - at : span.stop - at]
