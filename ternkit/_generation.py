"""From a prompt's ids to tokens, and from tokens to text."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from ternkit._cache import KVCache
from ternkit._errors import notes
from ternkit._runtime import Runtime
from ternkit._sampling import Sampler
from ternkit._text.tokenizer import TextStream

MAX_DRAFT = 64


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
    end = min(len(prompt) + limit, cache.shape.capacity + 1)  # the last token is never fed
    history, length = np.resize(prompt, end + speculate), len(prompt)
    while length < end:
        draft = guess(history[:length], min(speculate, end - length - 1))
        history[length : length + len(draft)] = draft
        known = cache.keep_prefix(history[: length - 1])
        parts = runtime.extend(cache, history[known : length + len(draft)], 1 + len(draft), exact=False)
        for row, guessed in zip([row for part in parts for row in part], [*draft, None], strict=True):
            token = history[length] = sampler(row, history[:length])
            length += 1
            if token in stop_ids:
                return
            yield token
            if token != guessed:
                break
    if length < len(prompt) + limit:
        notes.info(f"Stopped: the context of {cache.shape.capacity} tokens is full.")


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


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Non-empty pieces before the first stop string. Text that may begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        ready = next(
            at for at in range(len(held) + 1) if at == len(held) or any(stop.startswith(held[at:]) for stop in stops)
        )
        if ready:
            yield held[:ready]
            held = held[ready:]
    if held:
        yield held
