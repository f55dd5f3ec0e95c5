"""What `Model.chat` and its kin return."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ternkit._generate.jobs import Piece, Score, Writing


@dataclass(frozen=True)
class Usage:
    """Counts of tokens. The cached ones are among the prompt's, and the completion's include its reasoning."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Reply:
    """A model's reply. Iterating gives its `text` piece by piece, and reading an attribute runs it to its end."""

    def __init__(self, job: Writing, pieces: Iterable[Piece]) -> None:
        self._job = job
        self._coming = iter(pieces)
        self._pieces: list[Piece] = []
        self._error: Exception | None = None
        self._whole: Piece | None = None

    def __iter__(self) -> Iterator[str]:
        shown = 0
        while shown < len(self._pieces) or self._advance():
            if text := self._pieces[shown].text:
                yield text
            shown += 1

    def __repr__(self) -> str:
        state = self._pieces[-1].finish if self._pieces else None
        return f"<Reply {''.join(piece.text for piece in self._pieces)!r}, {state or 'unfinished'}>"

    def _advance(self) -> bool:
        """Adds a piece, unless the reply has ended. An error is raised again each time."""
        if self._error:
            raise self._error
        try:
            piece = next(self._coming, None)
        except Exception as error:
            self._error = error
            raise
        if piece:
            self._pieces.append(piece)
        return piece is not None

    def _finished(self) -> Piece:
        if not self._whole:
            while self._advance():
                pass
            self._whole = Piece.joined(self._pieces or [Piece()])
        return self._whole

    @property
    def text(self) -> str:
        """The answer, without reasoning or tool calls."""
        return self._finished().text

    @property
    def reasoning(self) -> str:
        """What a thinking model wrote before its answer. It is empty for other models."""
        return self._finished().reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The calls as OpenAI's API gives them: each has an `id`, and a `function` with `name` and JSON `arguments`."""
        return [call.as_json() for call in self._finished().calls]

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls", "interrupted"]:
        """Why it ended. It is `interrupted` after Ctrl-C."""
        return self._finished().finish or "interrupted"

    @property
    def logprobs(self) -> list[Score] | None:
        """A score for each token, if `logprobs` were asked for."""
        return self._finished().scores if self._job.output == "exact" else None

    @property
    def usage(self) -> Usage:
        self._finished()
        return Usage(len(self._job.prompt), self._job.cached, self._job.sequence.generated)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}
