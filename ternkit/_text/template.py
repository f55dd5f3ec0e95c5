"""Chat templates. Each is a stranger's program, so it is compiled and rendered in a process that has limits."""

from collections.abc import Mapping, Sequence
from typing import Any

from ternkit._base import TernkitError
from ternkit._base.isolated import LimitError, ask

MAX_SOURCE = 1 << 18  # characters
MAX_OUTPUT = 1 << 23  # characters

Message = Mapping[str, Any]  # role and content, and any tool calls; all as JSON could hold it


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_SOURCE:
            raise LimitError(f"the chat template has more than {MAX_SOURCE:,} characters")
        self.source = source
        self._special_tokens = special_tokens
        self._run(None, "is invalid")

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
        conversation = {"messages": messages, "add_generation_prompt": reply, "tools": tools}
        return self._run({**self._special_tokens, "documents": None, **(variables or {}), **conversation}, "failed")

    def _run(self, variables: Mapping[str, object] | None, failure: str) -> str:
        answer = ask("render", "the chat template", source=self.source, variables=variables, characters=MAX_OUTPUT)
        if "error" in answer:  # the template's own words, which may hold line breaks and a terminal's escapes
            cause = "".join(character if character.isprintable() else " " for character in answer["error"])
            raise TernkitError(f"the chat template {failure}: {cause}")
        return answer["text"]
