"""Text that a model writes for its own calibration: prose, code, other languages and chats."""

import itertools
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ternkit._base import TernkitError, lazy, notes
from ternkit._convert.calibration import openings
from ternkit._generate.language import Language
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import log_softmax

Openings = Sequence[list[int]]  # as token ids

TOGETHER = 32  # windows that are written at a time
# The kinds in their shares. Any run of windows has about these.
_TURNS = ("prose", "code", "prose", "chats", "prose", "code", "prose", "languages", "prose", "chats", "prose", "code")
_CHATS = 128  # different requests
_KNOWN = 2.0  # a model knows a language if its sentence surprises it at most so many times as much as the English one


class Author:
    """Continues openings of several kinds. It samples at temperature 1, so the text is as varied as the model is."""

    def __init__(self, runtime: Runtime, length: int) -> None:
        self._runtime = runtime
        self._language = Language(runtime)
        self._length = length

    @lazy
    def _openings(self) -> dict[str, Openings]:
        """By kind. A model may lack some kinds: it has no chat template, or it knows one language."""
        kinds = {
            "prose": self._encoded(_with_topics(openings.PROSE)),
            "code": self._encoded(_with_topics(openings.CODE)),
            "languages": self._known_languages(),
            "chats": self._chats(),
        }
        return {kind: found for kind, found in kinds.items() if found} or {"prose": [self._language.opening or [0]]}

    @lazy
    def _stops(self) -> list[int]:
        return self._language.for_chat(None).stop_ids

    def windows(self, number: int, count: int) -> np.ndarray:
        """Ids (count, length) of mixed kinds: the first `count` of the numbered run of `TOGETHER` windows."""
        kinds = itertools.cycle([kind for kind in _TURNS if kind in self._openings])
        return self._written(list(itertools.islice(kinds, number * TOGETHER, number * TOGETHER + count)), 1 + number)

    def held_out(self, count: int) -> dict[str, np.ndarray]:
        """`count` windows of each kind, from a seed that `windows` never uses."""
        written = self._written([kind for kind in self._openings for _ in range(count)], seed=0)
        return dict(zip(self._openings, np.split(written, len(self._openings)), strict=True))

    def _written(self, kinds: list[str], seed: int) -> np.ndarray:
        """A window of each of `kinds`. Where the model ends a text, it is given another opening."""
        random = np.random.default_rng(seed)
        sampler = Sampler(Sampling(temperature=1.0, seed=seed))
        cache = self._runtime.new_cache(self._length, len(kinds))
        slots = np.arange(len(kinds), dtype=np.int32)
        given = [deque[int]() for _ in kinds]  # what is left of each window's opening
        ids = np.zeros((len(kinds), self._length), np.int32)
        logits = np.empty((len(kinds), 0))
        for position in range(self._length):
            if position:
                step = Step(ids[:, position - 1].copy(), slots, np.full_like(slots, position - 1), slots)
                logits = self._runtime.step(step, cache, exact=False)
            for row, kind, waiting, scores in zip(ids, kinds, given, logits, strict=True):
                if not waiting and (not position or row[position - 1] in self._stops):
                    choices = self._openings[kind]
                    waiting.extend(choices[int(random.integers(len(choices)))])
                row[position] = waiting.popleft() if waiting else sampler(scores, row[:position])
        return ids

    def _encoded(self, texts: Sequence[str]) -> Openings:
        """Those of `texts` that the model has tokens for. A small vocabulary may lack some letters."""
        found = []
        for text in texts:
            with suppress(TernkitError):
                found.append(self._runtime.known_ids(np.array(self._language.chat_ids(text))).tolist())
        return [ids for ids in found if ids]

    def _known_languages(self) -> Openings:
        tokenizer = self._language.tokenizer
        spelt = [ids for text in openings.LANGUAGES for ids in self._encoded([text]) if text in tokenizer.decode(ids)]
        usable = [ids for ids in spelt if 1 < len(ids) <= self._length]
        surprises = [self._surprise(np.array(ids)) for ids in usable]
        return [ids for ids, nats in zip(usable[1:], surprises[1:], strict=True) if nats <= _KNOWN * surprises[0]]

    def _surprise(self, ids: np.ndarray) -> float:
        """The loss of a whole text, in nats."""
        logits = self._runtime.extend(self._runtime.new_cache(len(ids)), ids[:-1], len(ids) - 1)
        return -float(np.take_along_axis(log_softmax(np.concatenate(list(logits))), ids[1:, None], axis=1).sum())

    def _chats(self) -> Openings:
        if not self._language.has_template:
            return []
        try:
            template = self._language.template()
            requests = _with_topics(openings.REQUESTS)[:_CHATS]
            return self._encoded([template.render([{"role": "user", "content": text}]) for text in requests])
        except TernkitError as error:
            notes.warning(f"Warning: the model's own text has no chats, because {error}.")
            return []


def _with_topics(templates: Sequence[str]) -> list[str]:
    """As many texts from each of `templates` as there are topics. Neighbours differ in both."""
    topics = [topic.strip() for topic in openings.TOPICS.split(";")]
    return [
        template.replace("TOPIC", topics[(turn + 7 * number) % len(topics)])
        for turn in range(len(topics))
        for number, template in enumerate(templates)
    ]
