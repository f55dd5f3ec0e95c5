"""Speculation: guessing a reply's next tokens, which one step then runs beside its last.

A guess saves a step only when the sampler picks it anyway, and logits do not depend on the batch, so the text is the
same whatever is guessed.
"""

import numpy as np

from ternkit._base import require, shared_length
from ternkit._generate.language import Language
from ternkit._generate.sampling import check_integer
from ternkit._runtime.runtime import Runtime

MAX_GUESSES = 64
_DRAFT_GUESSES = 6  # the most by a draft model in one step
_WORTH_GOING_ON = 0.5  # a draft model guesses on while it gives its guesses so far this probability
_CATCHING_UP = 128  # the most tokens that a draft model reads in one step of the engine
_PATIENCE = 3  # more misses than hits, after which a draft model pauses, for twice as long after each further one
_LONGEST_PAUSE = 32  # steps
_LONGEST_MATCH = 4  # tokens that prompt lookup compares


def check_speculate(speculate: int) -> None:
    check_integer("speculate", speculate)
    require(speculate <= MAX_GUESSES, f"speculate must be between 0 and {MAX_GUESSES}")


def check_draft(draft: Language, model: Language) -> None:
    """Requires a language model whose ids mean the same as the model's. Either vocabulary may be padded."""
    draft.runtime.require_head()
    ours = model.tokenizer
    if draft.runtime.source.text.tokenizer == model.runtime.source.text.tokenizer:
        return
    theirs = draft.tokenizer
    for token in range(min(each.runtime.language_model.vocabulary for each in (draft, model))):
        text = theirs.decode([token])
        expected = ours.decode([token])
        same = text == expected or not text or not expected
        require(same, f"its tokenizer is not the model's: token {token} is {text!r} and not {expected!r}")


def look_up(history: np.ndarray, count: int, shortest: int) -> list[int]:
    """Guesses `count` tokens: what came after the last `shortest` to 4 tokens when they last occurred."""
    ends = np.flatnonzero(history[:-1] == history[-1])
    found = None
    for back in range(1, min(_LONGEST_MATCH, len(history))):  # the longest match wins
        ends = ends[ends >= back]
        ends = ends[history[ends - back] == history[-1 - back]]
        if len(ends) and back + 1 >= shortest:
            found = ends[-1]
    return [] if found is None else np.resize(history[found + 1 :], count).tolist()


class Draft:
    """A smaller model, and its cache of one sequence."""

    def __init__(self, runtime: Runtime, capacity: int, vocabulary: int) -> None:
        self._runtime = runtime
        self._cache = runtime.new_cache(capacity)
        self._vocabulary = vocabulary  # of the model that it guesses for

    def guess(self, history: np.ndarray, count: int) -> list[int]:
        """Up to `count` tokens that it finds likeliest after `history`, or none until it has read all of that."""
        cache = self._cache
        count = min(count, cache.shape.capacity - len(history))
        if count <= 0 or history.max() >= self._runtime.language_model.vocabulary:
            return []
        cache.truncate(shared_length(cache.ids(), history[:-1]))
        unread = history[len(cache.ids()) :]
        if len(unread) > _CATCHING_UP:
            self._logits(unread[:_CATCHING_UP])
            return []
        logits = self._logits(unread)
        cache.before_guesses()
        guesses = []
        probability = 1.0
        while True:
            guesses.append(int(logits.argmax()))
            peak = logits[guesses[-1]]
            if not np.isfinite(peak):
                return []
            probability /= np.exp(logits[logits > peak - 8] - peak).sum()  # the others add next to nothing
            if len(guesses) == count or probability < _WORTH_GOING_ON:
                return guesses
            logits = self._logits(np.array(guesses[-1:], np.int32))

    def _logits(self, ids: np.ndarray) -> np.ndarray:
        (rows,) = self._runtime.extend(self._cache, ids, 1, exact=False)
        return rows[0, : self._vocabulary]


class Guesser:
    """Guesses for one reply: up to `lookup` tokens from its own text, or else by a draft model."""

    def __init__(self, lookup: int, draft: Draft | None) -> None:
        self._lookup = int(lookup)
        self._draft = draft
        self._drafted = False  # whether the last guesses were the draft model's
        self._misses = 0
        self._pause = 0  # steps

    def guess(self, history: np.ndarray, most: int, sequences: int) -> list[int]:
        """Up to `most` tokens. When several `sequences` share a step, they share its guesses too."""
        self._drafted = False
        if count := min(most, self._lookup // sequences):
            # A draft model guesses better than a short match does.
            guesses = look_up(history, count, _LONGEST_MATCH if self._draft else 2)
            if guesses:
                return guesses
        if not self._draft or sequences > 2:  # a step of many sequences costs little more than their drafts would
            return []
        if self._pause:
            self._pause -= 1
            return []
        self._drafted = True
        return self._draft.guess(history, min(most, _DRAFT_GUESSES // sequences))

    def learn(self, hits: int) -> None:
        """Is told how many of the last guesses were right."""
        if self._drafted:
            self._misses = max(0, self._misses - hits) if hits else min(self._misses + 1, 3 * _PATIENCE)
            if not hits and self._misses >= _PATIENCE:
                self._pause = min(2 ** (self._misses - _PATIENCE), _LONGEST_PAUSE)
