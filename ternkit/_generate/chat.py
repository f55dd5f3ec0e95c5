"""A conversation that keeps its cache between turns."""

from bisect import bisect_left
from collections.abc import Generator

import numpy as np

from ternkit._base import notes, require
from ternkit._generate.continuation import Continuation, Ending, generate, is_unicode
from ternkit._generate.language import MAX_PROMPT, ContextError, Language
from ternkit._generate.sampling import Sampler, Sampling

DEFAULT_CONTEXT = 8192  # or the model's, if that is less


class Chat:
    """One conversation with a model. `template` replaces the model's own chat template."""

    def __init__(
        self,
        language: Language,
        sampling: Sampling,
        ending: Ending,
        system: str | None = None,
        template: str | None = None,
        context: int | None = None,
        speculate: int = 0,
    ) -> None:
        longest = language.runtime.language_model.context
        language.runtime.require_head()
        require(context is None or 1 <= context <= longest, f"the context must be between 1 and the model's {longest}")
        require(is_unicode(system or ""), "the system message is not UTF-8")
        self._language = language.for_chat(template)
        self._template = language.template(template)
        self._sampler = Sampler(sampling)
        self._ending = ending
        self._speculate = speculate
        self._context = min(context or DEFAULT_CONTEXT, longest)
        self._cache = language.runtime.new_cache(self._context)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def reply(self, message: str) -> Generator[str, None, None]:
        """Yields the reply to a user's message. If it is interrupted, what was said stays in the conversation."""
        require(len(message) <= MAX_PROMPT, f"the message has more than {MAX_PROMPT:,} characters; shorten it")
        require(is_unicode(message), "the message is not UTF-8")
        prompt = self._add({"role": "user", "content": message})
        said = []
        sequence = Continuation(self._language, prompt, self._sampler, self._ending, self._context, new_turn=True)
        try:
            self._cache.keep_prefix(prompt[:-1])
            for piece in generate(self._language.runtime, self._cache, sequence, self._speculate):
                said.append(piece)
                yield piece
        finally:
            self.turns.append({"role": "assistant", "content": "".join(said)})

    def _add(self, message: dict[str, str]) -> np.ndarray:
        """Adds a message and returns the prompt. If no reply would fit, it forgets down to half the context."""
        turns = [*self.turns, message]
        exchanges = len(self.turns) // 2
        forgotten = 0
        prompt = self._within(turns, self._context - min(self._ending.max_tokens, self._context // 4))
        if prompt is None:

            def enough(count: int) -> bool:
                return self._within(turns[2 * count :], self._context // 2) is not None

            forgotten = bisect_left(range(exchanges), True, key=enough)
            prompt = self._prompt(turns[2 * forgotten :])
        if forgotten:
            notes.info(f"The context is full: forgetting the oldest {forgotten} of {exchanges} exchanges.")
        self.turns = turns[2 * forgotten :]
        return prompt

    def _prompt(self, turns: list[dict[str, str]]) -> np.ndarray:
        rendered = self._template.render(self._system + turns)
        return self._language.checked(rendered, self._language.chat_ids, self._context)

    def _within(self, turns: list[dict[str, str]], tokens: int) -> np.ndarray | None:
        """The prompt of these turns, or None if it has more than `tokens`."""
        try:
            prompt = self._prompt(turns)
        except ContextError:
            return None
        return prompt if len(prompt) <= tokens else None
