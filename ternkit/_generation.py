"""From a prompt's ids to tokens, and from tokens to text."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from ternkit._cache import KVCache
from ternkit._errors import notes, require
from ternkit._runtime import Runtime
from ternkit._sampling import Sampler
from ternkit._text.tokenizer import TextStream

MAX_DRAFT = 64


class Continuation:
    """A checked prompt and the tokens chosen after it. `finish` says why it has ended, once it has."""

    def __init__(
        self, prompt: np.ndarray, sampler: Sampler, limit: int, capacity: int, stop_ids: Collection[int] = ()
    ) -> None:
        self._sampler, self._stop_ids = sampler, stop_ids
        self.end = min(len(prompt) + limit, capacity + 1)  # the last token is never fed
        self.ids = prompt
        self.finish: Literal["stop", "length"] | None = None if limit else "length"

    def choose(self, logits: np.ndarray) -> int | None:
        """Appends a token, and returns it unless it is a stop token. Overwrites `logits`."""
        token = self._sampler(logits, self.ids)
        self.ids = np.append(self.ids, np.int32(token))
        if token in self._stop_ids or self._sampler.complete:
            self.finish = "stop"
        elif len(self.ids) == self.end:
            self.finish = "length"
        return None if token in self._stop_ids else token


def continue_ids(
    runtime: Runtime,
    cache: KVCache,
    prompt: np.ndarray,
    sampler: Sampler,
    limit: int,
    stop_ids: Collection[int] = (),
    speculate: int = 0,
) -> Iterator[int]:
    """Up to `limit` tokens after a checked prompt, reusing what the cache shares with it.

    Each step also runs up to `speculate` guessed tokens. A guess only saves a step when the sampler
    picks it anyway, and logits do not depend on the batch, so the result is the same.
    """
    sequence = Continuation(prompt, sampler, limit, cache.shape.capacity, stop_ids)
    while not sequence.finish:
        ids = sequence.ids
        draft = guess(ids, min(speculate, sequence.end - len(ids) - 1))
        fed = np.append(ids[cache.keep_prefix(ids[:-1]) :], np.array(draft, np.int32))
        parts = runtime.extend(cache, fed, 1 + len(draft), exact=False)
        for row, guessed in zip([row for part in parts for row in part], [*draft, None], strict=True):
            if (token := sequence.choose(row)) is not None:
                yield token
            if sequence.finish or token != guessed:
                break
    if sequence.finish == "length":
        made = len(sequence.ids) - len(prompt)
        cause = f"the context of {cache.shape.capacity} tokens is full" if made < limit else "allow more tokens"
        require(not sampler.grammar, f"the JSON is unfinished after {made} tokens: {cause}")
        if made < limit:
            notes.info(f"Stopped: {cause}.")


def guess(history: np.ndarray, count: int) -> list[int]:
    """Prompt lookup: what followed the latest earlier occurrence of the last 2 to 4 tokens, longest match first."""
    if not count:
        return []
    ends, found = np.flatnonzero(history[:-1] == history[-1]), None
    for back in range(1, min(4, len(history))):
        ends = ends[ends >= back]
        ends = ends[history[ends - back] == history[-1 - back]]
        found = ends[-1] if len(ends) else found
    return [] if found is None else np.resize(history[found + 1 :], count).tolist()


def as_text(tokens: Iterable[int], stream: TextStream) -> Iterator[str]:
    yield from map(stream.push, tokens)
    yield stream.rest()


class StopStrings:
    """Passes text on up to the first stop string, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.found = stops, "", False

    def push(self, piece: str) -> str:
        text, stops = self.held + piece, self._stops
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(found)]
        ready = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self.held = text[ready:]
        return text[:ready]


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Non-empty pieces before the first stop string."""
    strings = StopStrings(stops)
    for piece in pieces:
        if ready := strings.push(piece):
            yield ready
        if strings.found:
            return
    if strings.held:
        yield strings.held
