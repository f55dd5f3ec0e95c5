"""What the answers of all routes share: a request's jobs, and their pieces as chunks or as one object."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ternkit._serve.jobs import Job, Piece
from ternkit._serve.served import Served

Json = dict[str, Any]


class Answer(ABC):
    jobs: Sequence[Job]

    def __init__(self, served: Served) -> None:
        self.served = served

    @abstractmethod
    def usage(self) -> Json: ...

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """From one piece for each job, which holds all that it said."""


class Generation(Answer):
    """`jobs` are `n` replies to each prompt."""

    def __init__(self, served: Served, n: int, prefix: str, kind: str, chunk_kind: str) -> None:
        super().__init__(served)
        self._n, self._chunk_kind = n, chunk_kind
        identifier = f"{prefix}-{secrets.token_hex(12)}"
        self._heading = {"id": identifier, "object": kind, "created": int(time.time()), "model": served.name}

    @abstractmethod
    def choice(self, number: int, piece: Piece, streamed: bool) -> Json: ...

    def chunk(self, choices: list[Json]) -> Json:
        return self._heading | {"object": self._chunk_kind, "choices": choices}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self.choice(number, piece, streamed=False) for number, piece in enumerate(pieces)]
        return self._heading | {"choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        firsts = self.jobs[:: self._n]
        prompt, made = sum(len(job.prompt) for job in firsts), sum(len(job.ids) - len(job.prompt) for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
        }


def token_text(spelling: bytes) -> str:
    """A token that is only part of a character is shown as OpenAI shows it, so that no two look alike."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
