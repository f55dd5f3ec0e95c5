"""From logits to text. A `Continuation` does that for one sequence; `generate` and the engine feed it logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._base import notes, require
from ternkit._generate.language import Language
from ternkit._generate.sampling import Sampler, check_integer
from ternkit._runtime.cache import KVCache
from ternkit._runtime.runtime import Runtime
from ternkit._text.tokenizer import TextStream

MAX_DRAFT = 64


@dataclass(frozen=True)
class Ending:
    """Where a text ends, if no stop token comes first."""

    max_tokens: int
    stops: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_integer("the number of tokens", self.max_tokens)
        if not all(isinstance(stop, str) for stop in self.stops):
            raise TypeError("stop must be a string, or several")
        require(all(self.stops), "a stop string must not be empty")
        require(all(map(is_unicode, self.stops)), "a stop string is not valid Unicode")


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which is how Python reads a byte of an argument that is not UTF-8."""
    return text.encode(errors="ignore").decode() == text


def check_draft(speculate: int) -> None:
    check_integer("speculate", speculate)
    require(speculate <= MAX_DRAFT, f"speculate must be between 0 and {MAX_DRAFT}")


class StopStrings:
    """Passes text on up to the first stop string, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str) -> str:
        """Takes more text, and returns what can no longer be part of a stop string."""
        text = self.held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.held = ""
            self.found = True
            return text[: min(starts)]
        ready = 0
        while ready < len(text) and not any(stop.startswith(text[ready:]) for stop in self._stops):
            ready += 1
        self.held = text[ready:]
        return text[:ready]


class Continuation:
    """A checked prompt and what follows it, within `context` tokens. `finish` says why it has ended, once it has.

    A `new_turn` is a text of its own, so it has no leading space to join it to the prompt.
    """

    def __init__(
        self,
        language: Language,
        prompt: np.ndarray,
        sampler: Sampler,
        ending: Ending,
        context: int,
        new_turn: bool = False,
    ) -> None:
        self.prompt = prompt
        self.sampler = sampler
        self.ending = ending
        self._stop_ids = language.stop_ids
        self._text = TextStream(language.tokenizer, [] if new_turn else prompt.tolist())
        self._stops = StopStrings(ending.stops)
        end = min(len(prompt) + int(ending.max_tokens), context + 1)  # the last token is never fed
        self._ids = np.empty(end, np.int32)
        self._ids[: len(prompt)] = prompt
        self.generated = 0  # tokens
        self.finish: Literal["stop", "length"] | None = None if ending.max_tokens else "length"

    @property
    def ids(self) -> np.ndarray:
        return self._ids[: len(self.prompt) + self.generated]

    @property
    def room(self) -> int:
        """How many more tokens may be generated."""
        return len(self._ids) - len(self.prompt) - self.generated

    def advance(self, logits: np.ndarray) -> tuple[int | None, str]:
        """Samples a token. Returns it (None for a stop token) and the text that is now certain. Overwrites `logits`."""
        token = self.sampler(logits, self.ids)
        self.generated += 1
        self.ids[-1] = token
        is_text = token not in self._stop_ids
        if not is_text or self.sampler.complete:
            self.finish = "stop"
        elif not self.room:
            self.finish = "length"
        text = self._text.push(token) if is_text else ""
        if self.finish:
            text += self._text.rest()
        text = self._stops.push(text)
        if self.finish:
            text += self._stops.held  # it has not become a stop string
        if self._stops.found:
            self.finish = "stop"
        return token if is_text else None, text


def generate(runtime: Runtime, cache: KVCache, sequence: Continuation, speculate: int = 0) -> Iterator[str]:
    """Runs a sequence to its end. The cache holds nothing, or the start of its prompt.

    Each step also runs up to `speculate` guessed tokens. A guess only saves a step when the sampler
    picks it anyway, and logits do not depend on the batch, so the result is the same.
    """
    while not sequence.finish:
        new = sequence.ids[len(cache.ids()) :]
        # A recurrent state returns to where the last guesses began, and catches up before it guesses again.
        may_guess = len(new) == 1 or not cache.takes_snapshots
        draft = _guess(sequence.ids, min(int(speculate), sequence.room - 1)) if may_guess else []
        if draft:
            cache.before_guesses()
        fed = np.append(new, np.array(draft, np.int32))
        rows = [row for part in runtime.extend(cache, fed, 1 + len(draft), exact=False) for row in part]
        for row, guessed in zip(rows, [*draft, None], strict=True):
            token, text = sequence.advance(row)
            if text:
                yield text
            if sequence.finish or token != guessed:
                break
        cache.truncate(len(sequence.ids) - 1)  # without the wrong guesses
    if sequence.finish == "length":
        full = sequence.generated < sequence.ending.max_tokens
        cause = f"the context of {cache.shape.capacity} tokens is full" if full else "allow more tokens"
        require(not sequence.sampler.grammar, f"the JSON is unfinished after {sequence.generated} tokens: {cause}")
        if full:
            notes.info(f"Stopped: {cause}.")


def _guess(history: np.ndarray, count: int) -> list[int]:
    """Guesses `count` tokens by prompt lookup: what came after the last 2 to 4 tokens when they last occurred."""
    if not count:
        return []
    ends = np.flatnonzero(history[:-1] == history[-1])
    found = None
    for back in range(1, min(4, len(history))):  # the longest match wins
        ends = ends[ends >= back]
        ends = ends[history[ends - back] == history[-1 - back]]
        found = ends[-1] if len(ends) else found
    return [] if found is None else np.resize(history[found + 1 :], count).tolist()
