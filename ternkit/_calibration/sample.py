"""Windows of a text, spread evenly over it. Only what they need is tokenised."""

from pathlib import Path

import numpy as np

from ternkit._errors import require
from ternkit._networks.specs import DecoderSpec
from ternkit._source import Source
from ternkit._text import open_tokenizer
from ternkit._training.texts import plain_pieces

_WINDOW = 256  # tokens
_CHARACTERS = 8  # read for each token wanted
_HELD_OUT = 2048  # tokens, from the text's last tenth


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`, evenly apart."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


class Sample:
    def __init__(self, path: Path, source: Source) -> None:
        assert isinstance(source.spec, DecoderSpec)
        self._path, self._vocabulary = path, source.spec.vocabulary
        self._tokenizer, self.length = open_tokenizer(source.text.tokenizer), min(_WINDOW, source.spec.context)
        text = "\n".join(piece.removesuffix("\n") for piece in plain_pieces(path)).strip()
        cut = len(text) * 9 // 10
        self._text, self.held_out = text[:cut], self._windows(text[cut:], _HELD_OUT)

    def windows(self, tokens: int) -> np.ndarray:
        """Ids (count, length) that come to `tokens`, or to all there are. None of them is held out."""
        return self._windows(self._text, tokens)

    def _windows(self, text: str, tokens: int) -> np.ndarray:
        opening, most, span = self._tokenizer._opening(), -(-tokens // self.length), _CHARACTERS * self.length
        pieces = (text[at : at + span] for at in span * spread(-(-len(text) // span), most))
        ids = np.array([token for piece in pieces for token in self._tokenizer.encode(piece, False)], np.int32)
        fresh = max(self.length - len(opening), 1)
        require(
            len(ids) >= fresh,
            f"{self._path} is too short to calibrate on: it needs about {10 * self.length:,} tokens or more",
        )
        require(
            ids.max() < self._vocabulary,
            f"{self._path}: token id {ids.max()} is outside the model's vocabulary of {self._vocabulary}",
        )
        rows = [[*opening, *ids[at : at + fresh]] for at in fresh * spread(len(ids) // fresh, most)]
        return np.array(rows, np.int32)[:, : self.length]
