"""From the arguments of a call in Python to the engine's jobs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ternkit._base import lazy, require
from ternkit._generate.chat import Chat, Terms
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.guesses import check_speculate
from ternkit._generate.jobs import Writing
from ternkit._generate.language import Language, Prompt
from ternkit._generate.messages import Message
from ternkit._generate.reading import Thinking
from ternkit._generate.sampling import Sampler, Sampling, check_flag, check_integer

if TYPE_CHECKING:
    from ternkit._generate.grammar import Grammar


class Writer:
    """Checks the options that all jobs of a call share, and makes those jobs."""

    def __init__(
        self,
        language: Language,
        sampling: Sampling,
        max_tokens: int,
        stop: str | Sequence[str],
        speculate: int,
        schema: Mapping[str, Any] | None,
        logprobs: bool = False,
        top_logprobs: int = 0,
    ) -> None:
        self._ending = Ending(max_tokens, [stop] if isinstance(stop, str) else list(stop))
        check_speculate(speculate)
        check_integer("top_logprobs", top_logprobs)
        check_flag("logprobs", logprobs)
        require(logprobs or not top_logprobs, "top_logprobs needs logprobs to be true")
        require(schema is None or not self._ending.stops, "a stop string could cut the JSON short; give it or a schema")
        language.runtime.require_head()
        self._language = language
        self._sampling = sampling
        self._speculate = speculate
        self._schema = schema
        self._alternatives = int(top_logprobs) if logprobs else None
        self._context = language.runtime.language_model.context
        self._reply_grammars: dict[Thinking, Grammar | None] = {}

    @lazy
    def _grammar(self) -> "Grammar | None":
        return None if self._schema is None else self._language.vocabulary.grammar(self._schema)

    def _sampler(self, grammar: "Grammar | None") -> Sampler:
        return Sampler(self._sampling, grammar.copy() if grammar else None)

    def continuing(self, prompt: Prompt) -> Writing:
        ids = self._language.checked(prompt, self._language.prompt_ids)
        sequence = Continuation(self._language, ids, self._sampler(self._grammar), self._ending, self._context)
        return Writing(sequence, alternatives=self._alternatives, speculate=self._speculate)

    def replying(self, chat: Chat, messages: Sequence[Message], terms: Terms) -> Writing:
        prompt = chat.prompt(messages, terms, self._context)
        if prompt.thinking not in self._reply_grammars:
            self._reply_grammars[prompt.thinking] = chat.grammar(prompt.thinking, terms)
        sampler = self._sampler(self._reply_grammars[prompt.thinking])
        return chat.job(prompt, terms, sampler, self._ending, self._alternatives, self._speculate)
