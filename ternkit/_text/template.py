"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ternkit._errors import TernkitError

Message = Mapping[str, Any]  # role and content, and any tool calls


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **names})
        except (jinja2.TemplateError, RecursionError) as error:
            raise TernkitError(f"the chat template is invalid: {error}") from None

    def render(self, messages: Sequence[Message], reply: bool = True, tools: Sequence[object] | None = None) -> str:
        """With `reply`, the text ends where the assistant's next turn begins."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=reply, tools=tools, documents=None)
        except Exception as error:  # a template can provoke any
            raise TernkitError(f"the chat template failed: {error}") from None
