"""The chat side of a model: from a conversation to the prompt, the grammar and the reader of a reply."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from ternkit._base import lazy, require
from ternkit._generate import calls
from ternkit._generate.calls import HERMES, Form, Offer
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.jobs import Writing
from ternkit._generate.language import ContextError, Language
from ternkit._generate.messages import Message
from ternkit._generate.reading import END_OF_THOUGHT, THOUGHT, CallReader, ReplyReader, Thinking
from ternkit._generate.sampling import Sampler, check_flag

if TYPE_CHECKING:
    from ternkit._generate.grammar import Grammar, Vocabulary

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_GIVEN_TO_TEMPLATES = {"messages", "add_generation_prompt", "tools"}


def template_variables(given: Mapping[str, Any] | None, effort: Effort | None) -> dict[str, Any]:
    """What a template is told beside the conversation. An effort also sets `enable_thinking`, unless that is given."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError("chat_template_kwargs must be a dict")
    variables = dict(given or {})
    taken = ", ".join(sorted(variables.keys() & _GIVEN_TO_TEMPLATES))
    require(not taken, f"{taken} cannot be set for the template in this way")
    if effort is None:
        return variables
    known = isinstance(effort, str) and effort in get_args(Effort)
    require(known, f"the reasoning effort must be one of {', '.join(get_args(Effort))}")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables


@dataclass(frozen=True)
class Terms:
    """What is asked of a reply, apart from its sampling and its end."""

    offer: Offer = field(default_factory=Offer)
    schema: Mapping[str, Any] | None = None  # of the answer
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    inline_reasoning: bool = False

    def __post_init__(self) -> None:
        check_flag("inline_reasoning", self.inline_reasoning)


@dataclass(frozen=True)
class ChatPrompt:
    ids: np.ndarray
    thinking: Thinking
    context: int
    dropped: int = 0  # messages after the leading system ones, which it leaves out


class Chat:
    """A model with its chat template, or with `template` instead. It keeps no conversation."""

    def __init__(self, language: Language, template: str | None = None) -> None:
        self.template = language.template(template)
        self.language = language.for_chat(template)

    @lazy
    def _own_form(self) -> Form | None:
        return calls.form_of(self.template) if "tools" in self.template.source else None

    def _form(self, terms: Terms) -> Form | None:
        """The template's form of a call, or None where tools must be given as plain text."""
        form = self._own_form
        # A call that begins with no marker could not be told from an answer in JSON.
        return form if form and (form.marked or terms.schema is None or not terms.offer.functions) else None

    @lazy
    def _markers(self) -> dict[int, str]:
        """The special tokens that a reply's reader must see, which decoding would leave out."""
        tokenizer = self.language.tokenizer
        literals = "\0".join([THOUGHT, END_OF_THOUGHT, *(self._own_form or HERMES).literals, *HERMES.literals])
        used = {token: text for token, text in tokenizer._added_tokens().items() if text in literals}
        stops = self.language.stop_ids
        return {
            token: text for token, text in used.items() if token not in stops and not tokenizer.decode([token], False)
        }

    @lazy
    def vocabulary(self) -> "Vocabulary":
        return self.language.spelling(self._markers) if self._markers else self.language.vocabulary

    def prompt(self, messages: Sequence[Message], terms: Terms, context: int) -> ChatPrompt:
        tools = terms.offer.tools
        if calls.uses_tools(messages, tools) and not self._form(terms):
            messages = calls.as_plain_text(messages, tools)
            tools = ()
        text = self.template.render(messages, tools=tools or None, variables=terms.variables)
        ids = self.language.checked(text, self.language.chat_ids, context)
        end = text.rstrip()
        if end.endswith(THOUGHT):
            return ChatPrompt(ids, "begun", context)
        thinks = END_OF_THOUGHT in self.template.source and not end.endswith(END_OF_THOUGHT)
        return ChatPrompt(ids, "maybe" if thinks else "never", context)

    def fitted_prompt(self, messages: Sequence[Message], terms: Terms, context: int, max_tokens: int) -> ChatPrompt:
        """Like `prompt`, but with little room to reply, the oldest exchanges go until half the context is free."""
        start = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        cuts = [start, *(at for at in range(start + 1, len(messages)) if messages[at]["role"] == "user")]

        def from_cut(cut: int) -> ChatPrompt:
            prompt = self.prompt([*messages[:start], *messages[cut:]], terms, context)
            return ChatPrompt(prompt.ids, prompt.thinking, context, cut - start)

        def within(cut: int, tokens: int) -> ChatPrompt | None:
            try:
                prompt = from_cut(cut)
            except ContextError:
                return None
            return prompt if len(prompt.ids) <= tokens else None

        if whole := within(start, context - min(max_tokens, context // 4)):
            return whole
        return from_cut(cuts[bisect_left(cuts[:-1], True, key=lambda cut: within(cut, context // 2) is not None)])

    def grammar(self, thinking: Thinking, terms: Terms) -> "Grammar | None":
        """What a reply must follow once it has reasoned, if anything."""
        if not terms.offer.functions and terms.schema is None:
            return None
        vocabulary = self.vocabulary  # which says so if llguidance is missing
        from ternkit._generate.reply_grammar import reply_grammar

        return reply_grammar(vocabulary, thinking, self._form(terms) or HERMES, terms.offer, terms.schema)

    def job(
        self,
        prompt: ChatPrompt,
        terms: Terms,
        sampler: Sampler,
        ending: Ending,
        alternatives: int | None = None,
        speculate: int = 0,
    ) -> Writing:
        sequence = Continuation(self.language, prompt.ids, sampler, ending, prompt.context, True, self._markers)
        functions = terms.offer.functions
        in_calls = CallReader(self._form(terms) or HERMES, functions, terms.schema is None) if functions else None
        reader = ReplyReader(prompt.thinking, in_calls, terms.inline_reasoning)
        return Writing(sequence, alternatives=alternatives, reader=reader, speculate=speculate)
