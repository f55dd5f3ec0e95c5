"""Chat templates. Each is a stranger's program, so it is compiled and rendered in a process that has limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ternkit._base import TernkitError
from ternkit._base.isolated import LimitError, ask

MAX_SOURCE = 1 << 18  # characters
MAX_OUTPUT = 1 << 23  # characters

Message = Mapping[str, Any]  # role and content, and any tool calls; all as JSON could hold it


class Rendering(NamedTuple):
    """The arguments of one `render`."""

    messages: Sequence[Message]
    reply: bool
    tools: Sequence[object] | None
    variables: Mapping[str, object] | None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_SOURCE:
            raise LimitError(f"the chat template has more than {MAX_SOURCE:,} characters")
        self.source = source
        self._special_tokens = special_tokens
        self._run([], "is invalid")

    def render(
        self,
        messages: Sequence[Message],
        reply: bool = True,
        tools: Sequence[object] | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """The conversation as text. With `reply`, it ends where the assistant's next turn begins.

        `variables` are further ones for the template, such as `enable_thinking`.
        """
        return next(self.render_many([Rendering(messages, reply, tools, variables)]))

    def render_many(self, renderings: Sequence[Rendering]) -> Iterator[str]:
        """Yields each one's text, or raises its error. Many travel to the process at once."""
        series = [
            {**self._special_tokens, "documents": None, **(variables or {})}
            | {"messages": messages, "add_generation_prompt": reply, "tools": tools}
            for messages, reply, tools, variables in renderings
        ]
        while series:
            texts = self._run(series, "failed")
            yield from texts
            del series[: len(texts)]

    def _run(self, series: Sequence[Mapping[str, object]], failure: str) -> Sequence[str]:
        answer = ask("render", "the chat template", source=self.source, series=series, characters=MAX_OUTPUT)
        if "error" in answer:  # the template's own words, which may hold line breaks and a terminal's escapes
            cause = "".join(character if character.isprintable() else " " for character in answer["error"])
            raise TernkitError(f"the chat template {failure}: {cause}")
        return answer["texts"]
