"""A conversation that keeps its cache between turns."""

from collections.abc import Generator, Sequence

import numpy as np

from ternkit._errors import TernkitError, notes, require
from ternkit._model import Model, check_limits
from ternkit._sampling import Sampler, Sampling
from ternkit._text import Tokenizer
from ternkit._text.template import ChatTemplate, Message
from ternkit._text.tokenizer import TextStream

DEFAULT_CONTEXT = 8192  # or the model's, if that is less


def template_of(model: Model, override: str | None = None) -> ChatTemplate:
    runtime = model._runtime
    text, vocabulary = runtime.source.text, runtime.spec.vocabulary
    source = override or text.chat_template or model.tokenizer._conventions(vocabulary).chat_template
    if not source:
        raise TernkitError(
            "this model has no chat template; name a chat model, give a --template, or use `ternkit generate`"
        )
    return ChatTemplate(source, text.special_tokens)


def chat_ids(tokenizer: Tokenizer, rendered: str) -> list[int]:
    """The tokenizer's BOS goes first, unless the template has put it there."""
    ids, opening = tokenizer.encode(rendered, False), tokenizer._opening()
    return ids if ids[: len(opening)] == opening else opening + ids


class Chat:
    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        max_tokens: int,
        system: str | None = None,
        template: str | None = None,
        context: int | None = None,
        stops: Sequence[str] = (),
        speculate: int = 0,
    ) -> None:
        check_limits(max_tokens, stops, speculate)
        longest = model._runtime.spec.context
        require(context is None or 1 <= context <= longest, f"the context must be between 1 and the model's {longest}")
        self._model, self._template, self._sampler = model, template_of(model, template), Sampler(sampling)
        self._limits = (max_tokens, list(stops), speculate)
        self._cache = model._runtime.new_cache(context or DEFAULT_CONTEXT)
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []

    def reply(self, message: str) -> Generator[str, None, None]:
        """What was said before an interruption stays in the conversation."""
        prompt, said = self._fit({"role": "user", "content": message}), ""
        try:
            for piece in self._model._continue(
                self._cache, prompt, TextStream(self._model.tokenizer), self._sampler, *self._limits
            ):
                said += piece
                yield piece
        finally:
            self.turns.append({"role": "assistant", "content": said})

    def _ids(self, turns: list[Message]) -> list[int]:
        return chat_ids(self._model.tokenizer, self._template.render(self._system + turns))

    def _fit(self, message: Message) -> np.ndarray:
        """Adds the message. If no room is left for a reply, forgets the oldest turns, down to half the context."""
        capacity, turns = self._cache.shape.capacity, [*self.turns, message]
        ids = self._ids(turns)
        if len(ids) + min(self._limits[0], capacity // 4) > capacity:
            while len(turns) > 1 and len(ids) > capacity // 2:
                turns = turns[2:]
                ids = self._ids(turns)
            require(
                len(ids) <= capacity,
                f"this message takes {len(ids)} tokens, but the context holds {capacity}; shorten it",
            )
            if forgotten := (len(self.turns) + 1 - len(turns)) // 2:
                notes.info(
                    f"The context is full: forgetting the oldest {forgotten} of {len(self.turns) // 2} exchanges."
                )
        checked = self._model._runtime.checked_ids(ids)
        self.turns = turns
        return checked
