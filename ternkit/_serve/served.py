"""A model as the routes see it: from texts to checked ids, and from a request's options to replies."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from ternkit._base import TernkitError, lazy
from ternkit._generate.chat import Chat
from ternkit._generate.continuation import Ending
from ternkit._generate.grammar import Grammar
from ternkit._generate.language import ContextError, Language, Prompt
from ternkit._generate.sampling import Bias, Sampler, Sampling
from ternkit._serve.requests import ApiError, GenerationRequest, check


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

    def __init__(
        self,
        language: Language,
        name: str,
        context: int,
        template: str | None,
        *,
        aliases: Sequence[str] = (),
        speculate: int = 0,
        inline_reasoning: bool = False,
    ) -> None:
        self.language = language.for_chat(template)
        self.name = name
        self.names = list(dict.fromkeys([name, *aliases]))
        self.context = context
        self.runtime = language.runtime
        self.tokenizer = language.tokenizer
        self.speculate = speculate
        self.inline_reasoning = inline_reasoning
        # Requests with a grammar are prepared apart from the others, and those whose grammar proves slow apart again.
        self.grammar_thread = ThreadPoolExecutor(1, "ternkit-grammars")
        self.slow_grammar_thread = ThreadPoolExecutor(1, "ternkit-slow-grammars")
        self._chat = None if template is None else Chat(self.language, template)

    @lazy
    def chat(self) -> Chat:
        """The chat side. It loads late, so that a model without a valid template still serves the other routes."""
        return self._chat or Chat(self.language)

    def check_name(self, name: str | None) -> None:
        if name not in (None, *self.names):
            known = " or ".join(map(repr, self.names))
            raise ApiError(f"model: this server has only {known}", "model", "model_not_found", 404)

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
        both = {"repeat_penalty", "repetition_penalty"} <= request.model_fields_set
        agree = request.repeat_penalty == request.repetition_penalty
        check(agree or not both, "repeat_penalty", "it differs from repetition_penalty; give one")
        with blaming("model"):
            served.runtime.require_head()
        self._request = request
        self.ending = Ending(max_tokens, request.stop)
        self._logit_bias: np.ndarray | None = None
        if request.logit_bias:
            with blaming("logit_bias"):
                tokens = served.runtime.known_ids(np.array([int(token) for token in request.logit_bias]))
            self._logit_bias = np.zeros(served.runtime.language_model.vocabulary, np.float32)
            self._logit_bias[tokens] = list(request.logit_bias.values())

    def samplers(self, grammar: Grammar | None = None) -> list[Sampler]:
        """One for each of `n` replies. With a seed, the first is that of `generate`, and the others count up."""
        return [self._sampler(number, grammar) for number in range(self._request.n)]

    def _sampler(self, number: int, grammar: Grammar | None) -> Sampler:
        request = self._request
        seed = None if request.seed is None else (request.seed + number) % 2**64
        top_p = max(request.top_p, 1e-9)  # OpenAI's 0 keeps the best token
        penalty = request.repeat_penalty or request.repetition_penalty
        options = Sampling(penalty, request.temperature, max(request.top_k, 0), top_p, request.min_p, seed)
        penalties = (request.frequency_penalty, request.presence_penalty)
        bias = Bias(self._logit_bias, *penalties) if request.logit_bias or any(penalties) else None
        return Sampler(options, grammar.copy() if grammar else None, bias)
