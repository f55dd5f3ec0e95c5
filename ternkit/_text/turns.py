"""Finds the tokens that end the assistant's turns, by rendering short conversations with the chat template."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ternkit._base import TernkitError, notes

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ternkit._text.template import ChatTemplate, Message

_QUESTION = {"role": "user", "content": "Which is the longest river?"}
_THOUGHT = "It may be in Africa"
_ANSWER = "Some say that it is the Nile"
_REPLY = {"role": "assistant", "content": _ANSWER} | dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking"), _THOUGHT
)
_THANKS = {"role": "user", "content": "Thank you for that"}
_RIVER = "Amazon"
_FUNCTION = {"name": "measure", "arguments": {"river": _RIVER}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call12345", "type": "function", "function": _FUNCTION}],
}
_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")  # as <|im_end|> or [EOT]
_SEARCHED = 256  # characters after a reply


def turn_end_ids(tokenizer: "Tokenizer", template: str | None, special_tokens: Mapping[str, str]) -> list[int]:
    """The ids with which `template` ends a reply and, if it has another for that, a tool call.

    There is none if it ends turns with plain text. A template that fails gives a warning and none.
    """
    if not template:
        return []
    from ternkit._text.template import ChatTemplate  # psutil would slow every start

    try:
        # Llama 3.1's template shows its end of a tool call only where `builtin_tools` is defined.
        return _turn_ends(tokenizer, ChatTemplate(template, {**special_tokens, "builtin_tools": ""}))
    except TernkitError as error:
        notes.warning(f"Warning: the token that ends a turn is unknown, because {error}.")
        return []


def _turn_ends(tokenizer: "Tokenizer", template: "ChatTemplate") -> list[int]:
    added = tokenizer.get_added_tokens_decoder().items()
    special = {token.content: number for number, token in added if token.special and token.content.strip()}
    before_reply, _, after_reply = _ending_with(_REPLY, template).partition(_ANSWER)
    after_thought = before_reply.partition(_THOUGHT)[2][:_SEARCHED]

    def first_marker(text: str) -> list[int]:
        """The first special token, apart from one that also ends a thought, after which the turn goes on."""
        text = text[:_SEARCHED]
        candidates = dict(special)
        marker = _MARKER.match(text)  # some files do not say that theirs is special
        if marker and (number := tokenizer.token_to_id(marker[1])) is not None:
            candidates[marker[1]] = number
        found = [token for token in candidates if token in text and token not in after_thought]
        return [candidates[min(found, key=lambda token: (text.index(token), -len(token)))]] if found else []

    def last_marker(text: str) -> list[int]:
        text = text.rstrip()
        return [number for token, number in special.items() if text.endswith(token) and token not in after_thought][:1]

    ends = first_marker(after_reply)
    if not ends:  # the last turn is left open, or each one ends only where the next begins
        rest = template.render([_QUESTION, _REPLY, _THANKS]).partition(_ANSWER)[2]
        return first_marker(rest.partition(_THANKS["content"])[0])
    call_end = last_marker(_ending_with(_CALL, template).partition(_RIVER)[2])
    return ends if call_end in (ends, last_marker(after_reply)) else ends + call_end


def _ending_with(turn: "Message", template: "ChatTemplate") -> str:
    """The text of a question and `turn`. It is empty if the template refuses them, as one without tools may."""
    from ternkit._base.isolated import LimitError

    try:
        return template.render([_QUESTION, turn], reply=False)
    except LimitError:
        raise
    except TernkitError:
        return ""
