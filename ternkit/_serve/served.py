"""A model as the routes see it: from texts to checked ids, and from a request's options to replies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ternkit._base import TernkitError, lazy
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.grammar import Grammar
from ternkit._generate.language import ContextError, Language, Prompt
from ternkit._generate.sampling import Bias, Sampler, Sampling
from ternkit._serve import tools
from ternkit._serve.requests import ApiError, GenerationRequest, check
from ternkit._text.template import ChatTemplate


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns the library's refusals into refusals of one parameter."""
    try:
        yield
    except ApiError:
        raise
    except TernkitError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
        raise ApiError(f"{param}: {error}", param, code) from None


class Served:
    """The model behind the server, with its name, its context and its chat template."""

    def __init__(self, language: Language, name: str, context: int, template: str | None) -> None:
        self.language = language.for_chat(template)
        self.name = name
        self.context = context
        self.runtime = language.runtime
        self.tokenizer = language.tokenizer
        self._override = None if template is None else language.template(template)

    @lazy
    def template(self) -> ChatTemplate:
        """The chat template. It loads late, so that a model without a valid one still serves the other routes."""
        return self._override or self.language.template()

    @lazy
    def knows_tools(self) -> bool:
        return tools.is_native(self.template)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"model: this server has only {self.name!r}", "model", "model_not_found", 404)

    def checked(self, prompt: Prompt, encode: Callable[[str], list[int]], param: str) -> np.ndarray:
        with blaming(param):
            return self.language.checked(prompt, encode, self.context)

    def token_bytes(self) -> list[bytes]:
        with blaming("logprobs"):
            return self.language.vocabulary.tokens


class Decoding:
    """What a request asks of each of its replies. Making one checks all that needs no prompt."""

    def __init__(self, served: Served, request: GenerationRequest, max_tokens: int) -> None:
        check(request.stream or not request.stream_options, "stream_options", "it needs stream to be true")
        with blaming("model"):
            served.runtime.require_head()
        self._served = served
        self._request = request
        self._ending = Ending(max_tokens, request.stop)
        self._logit_bias: np.ndarray | None = None
        if request.logit_bias:
            with blaming("logit_bias"):
                tokens = served.runtime.known_ids(np.array([int(token) for token in request.logit_bias]))
            self._logit_bias = np.zeros(served.runtime.language_model.vocabulary, np.float32)
            self._logit_bias[tokens] = list(request.logit_bias.values())

    def sequences(
        self, prompt: np.ndarray, grammar: Grammar | None = None, new_turn: bool = False
    ) -> list[Continuation]:
        """The `n` continuations. With a seed, the first is what `generate` gives, and the others count up from it."""
        served = self._served
        samplers = [self._sampler(number, grammar) for number in range(self._request.n)]
        return [Continuation(served.language, prompt, s, self._ending, served.context, new_turn) for s in samplers]

    def _sampler(self, number: int, grammar: Grammar | None) -> Sampler:
        request = self._request
        seed = None if request.seed is None else (request.seed + number) % 2**64
        top_p = max(request.top_p, 1e-9)  # OpenAI's 0 keeps the best token
        options = Sampling(request.repetition_penalty, request.temperature, request.top_k, top_p, request.min_p, seed)
        penalties = (request.frequency_penalty, request.presence_penalty)
        bias = Bias(self._logit_bias, *penalties) if request.logit_bias or any(penalties) else None
        return Sampler(options, grammar.copy() if grammar else None, bias)
