"""/v1/responses. Nothing is stored, so each request holds its whole conversation."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ternkit._generate.jobs import Piece, Writing
from ternkit._generate.reading import CallPart
from ternkit._serve.answers import Json, Streamable
from ternkit._serve.chat import chat_jobs
from ternkit._serve.requests import ApiError
from ternkit._serve.responses_input import ResponsesRequest
from ternkit._serve.served import Served

_Kind = Literal["reasoning", "message", "function_call"]
# Of each kind of item: how its id begins, and the name of the events that carry its text.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "store", "temperature"}
_ECHOED |= {"text", "tool_choice", "tools", "top_p", "truncation", "user", "safety_identifier", "prompt_cache_key"}


@dataclass
class _Item:
    """One item of the output."""

    kind: _Kind
    index: int
    id: str
    call: CallPart | None
    texts: list[str] = field(default_factory=list)
    status: str = "in_progress"

    @property
    def place(self) -> Json:
        """The fields by which an event points at its text."""
        return {"item_id": self.id, "output_index": self.index} | ({} if self.call else {"content_index": 0})

    def part(self) -> Json:
        part: Json = {"type": _NAMES[self.kind][1], "text": "".join(self.texts)}
        return part | {"annotations": [], "logprobs": []} if self.kind == "message" else part

    def as_json(self) -> Json:
        item = {"type": self.kind, "id": self.id, "status": self.status}
        if self.call:
            return item | {"call_id": self.call.id, "name": self.call.name, "arguments": "".join(self.texts)}
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return item | own | {"content": [self.part()] if self.texts else []}


class ResponsesAnswer(Streamable):
    jobs: Sequence[Writing]

    def __init__(self, served: Served, request: ResponsesRequest) -> None:
        super().__init__(served)
        try:
            self.jobs, dropped = chat_jobs(served, request.as_chat())
        except ApiError as error:
            raise _renamed(error) from None
        self._heading = request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "error": None,
            "incomplete_details": None,
        }
        if request.service_tier:
            self._heading["service_tier"] = "default"
        if request.truncation == "auto":
            self._heading["dropped_messages"] = dropped
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._sent = 0  # events

    def usage(self) -> Json:
        (job,) = self.jobs
        return {"prompt_tokens": len(job.prompt), "completion_tokens": job.sequence.generated}

    def _response(self) -> Json:
        (job,) = self.jobs
        response = self._heading | {"status": self._status, "output": [item.as_json() for item in self._items]}
        if self._status == "in_progress":
            return response | {"usage": None}
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        read = len(job.prompt)
        response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": job.cached, "cache_write_tokens": read - job.cached},
            "output_tokens": job.sequence.generated,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": read + job.sequence.generated,
        }
        return response

    def whole(self, pieces: Sequence[Piece]) -> Json:
        self.events(0, pieces[0])
        return self._response()

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sent += 1
        return {"type": f"response.{name}", "sequence_number": self._sent - 1, **fields}

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def events(self, number: int, piece: Piece) -> list[Json]:
        events = []
        if piece.reasoning:
            events += self._add("reasoning", piece.reasoning)
        if piece.text or (piece.finish and not piece.calls and not self._items):
            events += self._add("message", piece.text)
        for call in piece.calls:
            events += self._add("function_call", call.arguments, call if call.id else None)
        if piece.finish:
            self._status = "incomplete" if piece.finish == "length" else "completed"
            events += self._end_item(self._status)
        return events

    def _add(self, kind: _Kind, text: str, new_call: CallPart | None = None) -> list[Json]:
        """Adds text to the last item, or to a new one."""
        events = []
        prefix, name = _NAMES[kind]
        if new_call or not self._items or self._items[-1].kind != kind:
            events += self._end_item("completed")
            item = _Item(kind, len(self._items), f"{prefix}_{secrets.token_hex(12)}", new_call)
            self._items.append(item)
            events.append(self._event("output_item.added", output_index=item.index, item=item.as_json()))
            if not new_call:
                events.append(self._event("content_part.added", **item.place, part=item.part()))
        item = self._items[-1]
        item.texts.append(text)
        scores: Json = {"logprobs": []} if kind == "message" else {}
        return [*events, self._event(f"{name}.delta", **item.place, delta=text, **scores)] if text else events

    def _end_item(self, status: str) -> list[Json]:
        if not self._items:
            return []
        item = self._items[-1]
        item.status = status
        done = f"{_NAMES[item.kind][1]}.done"
        text = "".join(item.texts)
        if item.call:
            events = [self._event(done, **item.place, name=item.call.name, arguments=text)]
        else:
            scores: Json = {"logprobs": []} if item.kind == "message" else {}
            events = [self._event(done, **item.place, text=text, **scores)]
            events.append(self._event("content_part.done", **item.place, part=item.part()))
        return [*events, self._event("output_item.done", output_index=item.index, item=item.as_json())]

    def closing(self) -> Sequence[Json | str]:
        return [self._event(self._status, response=self._response())]

    def failure(self, body: Json) -> list[Json]:
        self._status = "failed"
        code = "invalid_prompt" if body["error"]["type"] == "invalid_request_error" else "server_error"
        error = {"code": code, "message": body["error"]["message"]}
        # OpenAI's client raises an exception at an event that has the field `error`.
        return [self._event("failed", response=self._response() | {"error": error}, **body)]


def _renamed(error: ApiError) -> ApiError:
    """A refusal of a chat's parameter, as one of this route's."""
    old = error.param or ""
    new = re.sub(r"^messages.*", "input", old).replace("response_format", "text.format")
    return ApiError(new + str(error).removeprefix(old), new or None, error.code, error.status)
