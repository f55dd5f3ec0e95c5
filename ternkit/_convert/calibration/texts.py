"""All the text of a conversion, as windows of token ids: the user's, the model's own, and what is held out."""

import itertools
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

from ternkit._base import lazy, progress_bar
from ternkit._convert.calibration.own_text import TOGETHER, Author
from ternkit._convert.calibration.sample import Sample, spread, window_length
from ternkit._convert.calibration.saved import Saved
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._program import Backend
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, ProfileField
from ternkit._text import open_tokenizer
from ternkit._weights import Conversion, Source

_HELD_OUT = 4  # windows of each kind
_MOST_TOKENS = 1 << 21  # that distilling reads of a user's text; a longer run goes through them again


class Texts:
    """The `samples` and, if `own`, the model's own text have equal shares. Its own is always among the held out."""

    def __init__(self, source: Source, samples: list[Sample], own: bool, saved: Saved, backend: Backend) -> None:
        self._source = source
        self._samples = samples
        self._own = own
        self._saved = saved
        self._backend = backend
        self.length = window_length(source)

    @lazy
    def runtime(self) -> Runtime:
        """The source, ready to write and to teach. A float one is rounded to i8, and mapped from a file."""
        path = self._saved.path("source.nnmodel")
        if not path.exists():
            is_float = self._source.profile.param.is_float
            changes: dict[ProfileField, Precision] = {"param": Precision.I8} if is_float else {}
            write_file(path, Conversion(self._source, changes).after())
        return Runtime(Conversion(open_source(path)).in_memory(), self._backend)

    @lazy
    def _author(self) -> Author:
        return Author(self.runtime, self.length)

    def unload(self) -> None:
        """Frees the memory of `runtime`, until it is needed again."""
        for name in ("runtime", "_author"):
            vars(self).pop(name, None)

    def windows(self, tokens: int) -> np.ndarray:
        """Ids (count, length) that come to `tokens`, unless a user's text is too short for its share."""
        share = -(-tokens // (len(self._samples) + self._own))
        parts = [sample.windows(share) for sample in self._samples]
        count = -(-share // self.length) if self._own else 0
        with progress_bar("Writing", count) as advance:
            for start in range(0, count, TOGETHER):
                parts.append(self._own_run(start // TOGETHER, min(TOGETHER, count - start)))
                advance(len(parts[-1]))
        return np.concatenate(parts)

    def endless(self, tokens: float) -> Iterator[np.ndarray]:
        """Windows to distil on, from each text in turn. About `tokens` of them will be used."""
        streams = [_shuffled(sample.windows(int(min(tokens, _MOST_TOKENS)))) for sample in self._samples]
        if self._own:
            streams.append(ids for number in itertools.count() for ids in self._own_run(number, TOGETHER))
        return (next(stream) for stream in itertools.cycle(streams))

    def _own_run(self, number: int, count: int) -> np.ndarray:
        return self._saved.once(f"text {number} {count}", lambda: {"ids": self._author.windows(number, count)})["ids"]

    def held_out(self) -> dict[str, np.ndarray]:
        """Windows that nothing is fitted on, by their kind. The user's texts come first."""
        own = self._saved.once("held out", lambda: self._author.held_out(_HELD_OUT))
        kinds = {f"{sample.name}, last tenth": sample.held_out for sample in self._samples}
        return kinds | {f"its own {kind}": ids for kind, ids in own.items()} | self._manual()

    def _manual(self) -> dict[str, np.ndarray]:
        """Text that people wrote, and that every Python has. Nothing if the model lacks tokens for it."""
        tokenizer = open_tokenizer(self._source.text.tokenizer)
        long = [text for _, text in sorted(topics.items()) if len(text) > 16 * self.length]
        rows = [tokenizer._prompt(long[number])[: self.length] for number in spread(len(long), _HELD_OUT)]
        vocabulary = self._source.spec.network().as_language_model().vocabulary
        usable = [ids for ids in rows if len(ids) == self.length and max(ids) < vocabulary]
        return {"Python's manual": np.array(usable, np.int32)} if usable else {}


def _shuffled(windows: np.ndarray) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    while True:
        yield from random.permutation(windows)
