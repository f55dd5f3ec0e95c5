"""What the answers of all routes share: a request's jobs, and their pieces as chunks or as one object."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ternkit._generate.jobs import Job, Piece, Writing
from ternkit._serve.requests import GenerationRequest, check
from ternkit._serve.served import Served

Json = dict[str, Any]
MAX_LOGPROBS = 1 << 22  # in one answer; each takes some hundreds of bytes until that is sent


class Answer(ABC):
    jobs: Sequence[Job]

    def __init__(self, served: Served) -> None:
        self.served = served

    @abstractmethod
    def usage(self) -> Json: ...

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """The response as one object, from one piece for each job with all its output."""


class Streamable(Answer):
    """An answer that can also go out as events. A string among them is sent as it is, and the others as JSON."""

    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    def events(self, number: int, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> Sequence[Json | str]: ...

    def failure(self, body: Json) -> list[Json]:
        """The last events after an error. The status has gone out by then, so clients look for it here."""
        return [body]


class Generation(Streamable):
    """An answer whose `jobs` are `n` replies to each prompt."""

    jobs: Sequence[Writing]
    prefix: str  # of its id
    kind: str  # its `object` field
    chunk_kind: str

    def __init__(self, served: Served, jobs: Sequence[Writing], request: GenerationRequest) -> None:
        count = sum(job.most_logprobs for job in jobs)
        check(count <= MAX_LOGPROBS, "logprobs", f"there could be more than {MAX_LOGPROBS:,}; lower n or max_tokens")
        super().__init__(served)
        self.jobs = jobs
        self._n = request.n
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        identifier = f"{self.prefix}-{secrets.token_hex(12)}"
        self.heading = {"id": identifier, "object": self.kind, "created": int(time.time()), "model": served.name}

    @abstractmethod
    def choice(self, number: int, piece: Piece, streamed: bool) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        return self.heading | {"object": self.chunk_kind, "choices": choices}

    def events(self, number: int, piece: Piece) -> list[Json]:
        chunk = self._chunk([self.choice(number, piece, streamed=True)])
        return [chunk | {"usage": None} if self._with_usage else chunk]

    def closing(self) -> Sequence[Json | str]:
        return [self._chunk([]) | {"usage": self.usage()}, "[DONE]"] if self._with_usage else ["[DONE]"]

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self.choice(number, piece, streamed=False) for number, piece in enumerate(pieces)]
        return self.heading | {"choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        firsts = self.jobs[:: self._n]
        prompt = sum(len(job.prompt) for job in firsts)
        generated = sum(len(job.ids) - len(job.prompt) for job in self.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)},
        }


def token_text(data: bytes) -> str:
    """A token as text. Part of a character is shown as OpenAI shows it, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
