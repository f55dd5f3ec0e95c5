"""From logits to text, for one sequence. The engine feeds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._base import require
from ternkit._generate.language import Language
from ternkit._generate.sampling import Sampler, check_integer
from ternkit._text.tokenizer import TextStream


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


class StopStrings:
    """Passes text on up to the first stop string, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False
        self.rest = ""  # what came after the stop string

    def push(self, piece: str) -> str:
        """Takes more text, and returns what can no longer be part of a stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        if found := [(text.index(stop), len(stop)) for stop in self._stops if stop in text]:
            start, length = min(found)
            self.held = ""
            self.found = True
            self.rest = text[start + length :]
            return text[:start]
        ready = 0
        while ready < len(text) and not any(stop.startswith(text[ready:]) for stop in self._stops):
            ready += 1
        self.held = text[ready:]
        return text[:ready]


class Continuation:
    """A checked prompt and what follows it, within `context` tokens. `finish` says why it has ended, once it has.

    A `new_turn` is a text of its own, so it has no leading space to join it to the prompt. `markers` are the special
    tokens that are spelled out in it; others leave no text.
    """

    def __init__(
        self,
        language: Language,
        prompt: np.ndarray,
        sampler: Sampler,
        ending: Ending,
        context: int,
        new_turn: bool = False,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        self.prompt = prompt
        self.sampler = sampler
        self.ending = ending
        self.context = context
        self._stop_ids = language.stop_ids
        self._markers = markers or {}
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

    @property
    def ended_at_once(self) -> bool:
        """Whether its first token was a stop token."""
        return self.generated == 1 and self.ids[-1] in self._stop_ids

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
        text = (self._markers.get(token) or self._text.push(token)) if is_text else ""
        if self.finish:
            text += self._text.rest()
        text = self._stops.push(text)
        if self.finish:
            text += self._stops.held  # it has not become a stop string
        if self._stops.found:
            self.finish = "stop"
        return token if is_text else None, text
