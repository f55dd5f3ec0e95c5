"""A model as the routes see it: from texts to checked ids, and from a request's options to replies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ternkit._chat import template_of
from ternkit._errors import TernkitError
from ternkit._generation import Continuation
from ternkit._grammar import Grammar
from ternkit._model import Model
from ternkit._sampling import Bias, Sampler, Sampling
from ternkit._serve import tools
from ternkit._serve.requests import ApiError, GenerationRequest, check
from ternkit._text.template import ChatTemplate

CHARACTERS_A_TOKEN = 32  # no real text averages more, so a longer one is refused without being tokenized


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns the library's refusals into refusals of one parameter."""
    try:
        yield
    except ApiError:
        raise
    except TernkitError as error:
        raise ApiError(f"{param}: {error}", param, "invalid_value") from None


class Served:
    def __init__(self, model: Model, name: str, context: int, template: str | None) -> None:
        self.model, self.name, self.context = model, name, context
        self.runtime, self.tokenizer = model._runtime, model.tokenizer
        self._override = template

    @cached_property
    def template(self) -> ChatTemplate:
        return template_of(self.model, self._override)

    @cached_property
    def knows_tools(self) -> bool:
        return tools.is_native(self.template)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"model: this server has only {self.name!r}", "model", "model_not_found", 404)

    def short(self, text: str, param: str) -> str:
        message = f"{len(text)} characters do not fit the context of {self.context} tokens"
        check(len(text) <= CHARACTERS_A_TOKEN * self.context, param, message, "context_length_exceeded")
        return text

    def checked(self, ids: Sequence[int], param: str) -> np.ndarray:
        message = f"{len(ids)} tokens do not fit the context of {self.context}"
        check(len(ids) <= self.context, param, message, "context_length_exceeded")
        with blaming(param):
            return self.runtime.checked_ids(ids)

    def sequences(
        self, request: GenerationRequest, prompt: np.ndarray, limit: int, grammar: Grammar | None = None
    ) -> list[Continuation]:
        """`request.n` of them. With a seed, the first is what `generate` gives, and each next has the next seed."""
        check(request.stream or not request.stream_options, "stream_options", "it needs stream to be true")
        with blaming("model"):
            self.runtime.require_head()
        fixed = {int(token): bias for token, bias in request.logit_bias.items()}
        with blaming("logit_bias"):
            self.runtime.known_ids(np.array(list(fixed)))
        penalties, result = (request.frequency_penalty, request.presence_penalty), []
        for number in range(request.n):
            seed = None if request.seed is None else (request.seed + number) % 2**64
            top_p = max(request.top_p, 1e-9)  # OpenAI's 0 keeps the best token
            options = Sampling(
                request.repetition_penalty, request.temperature, request.top_k, top_p, request.min_p, seed
            )
            bias = Bias(fixed, *penalties) if fixed or any(penalties) else None
            sampler = Sampler(options, grammar and grammar.copy(), bias)
            result.append(Continuation(prompt, sampler, limit, self.context, self.model._stop_ids))
        return result

    def spellings(self) -> list[bytes]:
        with blaming("logprobs"):
            return self.model._vocabulary.tokens
