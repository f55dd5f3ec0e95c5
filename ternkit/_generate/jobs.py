"""The sequences that the engine runs: replies and embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ternkit._generate.continuation import Continuation
from ternkit._generate.reading import CallPart, ReplyReader, joined_calls
from ternkit._runtime.runtime import unit_length
from ternkit._tensors import check_result, log_softmax

Output = Literal["sampling", "exact", "states"]  # logits by the fast head or by the exact one, or the last norm's rows
Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Score:
    """A token's log-probability under the model itself: before temperature, penalties and grammar."""

    token: int
    logprob: float
    best: dict[int, float]  # the likeliest tokens, in falling order

    @classmethod
    def of(cls, token: int, logprobs: np.ndarray, count: int) -> "Score":
        count = min(count, len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist()
        ranked = sorted(best, key=lambda other: (-logprobs[other], other))
        return cls(token, float(logprobs[token]), {other: float(logprobs[other]) for other in ranked})


@dataclass(frozen=True)
class Piece:
    """What a job has to say after a step."""

    text: str = ""
    scores: list[Score] = field(default_factory=list)
    finish: Finish | None = None
    reasoning: str = ""
    calls: Sequence[CallPart] = ()

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        return cls(
            "".join(piece.text for piece in pieces),
            [score for piece in pieces for score in piece.scores],
            pieces[-1].finish,
            "".join(piece.reasoning for piece in pieces),
            joined_calls([part for piece in pieces for part in piece.calls]),
        )


class Job(ABC):
    """One sequence for the engine to run, and what becomes of its rows of results."""

    speculate = 0  # tokens a step that may be guessed from its text

    def __init__(self, prompt: np.ndarray, output: Output, wanted: int) -> None:
        self.prompt = prompt
        self.output = output
        self.wanted = wanted  # the first position whose row it needs; those before may come from the cache
        self.cached = 0  # tokens that came from the cache

    @property
    def ids(self) -> np.ndarray:
        """The prompt, and what has been generated."""
        return self.prompt

    @property
    def room(self) -> int:
        """How many more tokens may be generated."""
        return 0

    @abstractmethod
    def take(self, position: int, row: np.ndarray) -> Piece | None:
        """The engine calls this with each row from `wanted` on, in order, until a piece says `finish`."""


class Embedding(Job):
    """Pools the states from the position `first` on."""

    vector: np.ndarray

    def __init__(self, prompt: np.ndarray, first: int) -> None:
        super().__init__(prompt, "states", first)
        self._sum = np.zeros(1)

    def take(self, position: int, row: np.ndarray) -> Piece | None:
        self._sum = self._sum + row
        if position < len(self.prompt) - 1:
            return None
        (self.vector,) = unit_length(self._sum[None])
        return Piece(finish="stop")


class Writing(Job):
    """Generates text. With `alternatives`, even 0, pieces have scores; with `echo` too, the prompt's come first.

    A `reader` takes the reasoning and the tool calls out of a chat's reply.
    """

    def __init__(
        self,
        sequence: Continuation,
        *,
        alternatives: int | None = None,
        echo: bool = False,
        reader: ReplyReader | None = None,
        speculate: int = 0,
    ) -> None:
        prompt = sequence.prompt
        scored = alternatives is not None
        super().__init__(prompt, "exact" if scored else "sampling", 0 if scored and echo else len(prompt) - 1)
        self.sequence = sequence
        self.speculate = speculate
        self.reasoning_tokens = 0
        self._reader = reader
        self._alternatives = alternatives
        tokens = len(prompt) - 1 - self.wanted + sequence.room
        self.most_logprobs = 0 if alternatives is None else tokens * (1 + alternatives)
        self._scores: list[Score] = []  # of tokens whose text has not gone out yet

    @property
    def ids(self) -> np.ndarray:
        return self.sequence.ids

    @property
    def room(self) -> int:
        return self.sequence.room

    def take(self, position: int, row: np.ndarray) -> Piece | None:
        sequence = self.sequence
        text = ""
        logprobs = None
        if self._alternatives is not None:
            check_result(row)
            logprobs = log_softmax(row)  # now, since the sampler overwrites `row`
        if position < len(self.prompt) - 1:
            self._score(int(self.prompt[position + 1]), logprobs)
            return None
        if not sequence.finish:  # as it has if no tokens are asked for
            token, text = sequence.advance(row)
            self._score(token, logprobs)
        finish: Finish | None = sequence.finish
        reasoning = ""
        calls: Sequence[CallPart] = ()
        if reader := self._reader:
            was_thinking = reader.thought.thinking
            reasoning, text, calls = reader.push(text, last=finish is not None)
            if was_thinking or reader.thought.thinking:
                self.reasoning_tokens = sequence.generated
            if finish == "stop" and reader.calls and reader.calls.whole:
                finish = "tool_calls"
        if not (text or reasoning or calls or finish):
            return None
        scores = self._scores
        self._scores = []
        return Piece(text, scores, finish, reasoning, calls)

    def _score(self, token: int | None, logprobs: np.ndarray | None) -> None:
        if token is not None and logprobs is not None:
            self._scores.append(Score.of(token, logprobs, self._alternatives or 0))
