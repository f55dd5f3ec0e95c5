"""The Python API: `load` and the model that it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ternkit._base import TernkitError, about, as_path, checks_arguments, lazy, notes, require, return_free_memory
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of, write_file, write_trained
from ternkit._generate.calls import Offer, Tool, ToolChoice
from ternkit._generate.chat import Chat, Effort, Terms, template_variables
from ternkit._generate.guesses import check_draft
from ternkit._generate.jobs import Piece, Writing
from ternkit._generate.language import Language
from ternkit._generate.messages import Message, checked_messages
from ternkit._generate.reply import Reply
from ternkit._generate.runner import DEFAULT_CACHE_MB, Runner
from ternkit._generate.sampling import Sampling, check_integer
from ternkit._generate.writer import Writer
from ternkit._plugins.adapters import open_adapted
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import PathLike
from ternkit._program import Backend
from ternkit._runtime.runtime import Runtime
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._weights import Conversion, Source, trainable

DEFAULT_TOKENS = 256
DEFAULT_REPLY_TOKENS = 1024
_LARGE_TOKENIZER = 3_000_000  # bytes
_Input = TypeVar("_Input")


class Model:
    """A model ready to run; `ternkit.load` makes one. Several threads may use it, taking turns step by step."""

    def __init__(
        self, runtime: Runtime, trainable: bool = False, draft: Runtime | None = None, cache_mb: int = DEFAULT_CACHE_MB
    ) -> None:
        self._runtime = runtime
        self._language = Language(runtime)
        self._trainable = trainable
        # Training changes the weights, and with them all that a cache holds.
        self._runner = Runner(runtime, draft, cache_mb, keeps=bool(cache_mb) and not trainable)

    @lazy
    def _chat(self) -> Chat:
        return Chat(self._language)

    @property
    def tokenizer(self) -> Tokenizer:
        """Turns text into token ids with `encode`, and back with `decode`."""
        return self._language.tokenizer

    def logits(self, ids: ArrayLike) -> np.ndarray:
        """float32 (tokens, vocabulary): the scores of the token that follows each of `ids`."""
        runtime = self._runtime
        checked = runtime.checked_ids(ids)
        result = np.empty((len(checked), runtime.language_model.vocabulary), np.float32)
        row = 0
        for part in runtime.extend(runtime.new_cache(len(checked)), checked, len(checked)):
            result[row : row + len(part)] = part
            row += len(part)
        return result

    def embed(self, texts: str | Iterable[str | Sequence[int]]) -> np.ndarray:
        """float32 (texts, width): each text's pooled states, at unit length. One string gives one row.

        A text may also be token ids, to which nothing is added.
        """
        return self._runtime.embed(self._language.to_embed([texts] if isinstance(texts, str) else texts))

    def predict(self, x: ArrayLike) -> np.ndarray:
        """A classifier's float32 scores: (batch, in) to (batch, out).

        A model that stores its columns takes them raw and in that order: numbers, categories, and None or NaN.
        """
        layout = self._runtime.network.as_classifier().layout
        return self._runtime.predict(layout.features_of_rows(x) if layout and layout.columns else x)

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int = DEFAULT_TOKENS,
        temperature: float = Sampling.temperature,
        *,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        speculate: int = 0,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The continuation of a text or of token ids, piece by piece. To cancel it, stop iterating.

        It ends at a stop token, before a `stop` string, after `max_tokens`, or when the context is full.
        `speculate` tokens a step are guessed from the text so far, which changes the speed and never the result.
        With a `json_schema`, the text is one value that follows it; running out of tokens first is an error.
        """
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        writer = Writer(self._language, sampling, max_tokens, stop, speculate, json_schema)
        return self._continuation(writer.continuing(prompt))

    def _continuation(self, job: Writing) -> Iterator[str]:
        yield from self._runner.text(job)
        if job.sequence.ended_at_once and self._runtime.source.text.chat_template:
            notes.info("The model ended the text at once. It is a chat model, so ask it with `chat`.")

    def generate_many(
        self,
        prompts: Iterable[str | Sequence[int]],
        *,
        max_tokens: int = DEFAULT_TOKENS,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        speculate: int = 0,
        json_schema: Mapping[str, Any] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
    ) -> list[Reply]:
        """The continuations of several prompts, in order. They run in shared steps, and each is what it is alone."""
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        writer = Writer(self._language, sampling, max_tokens, stop, speculate, json_schema, logprobs, top_logprobs)
        return self._replies(writer.continuing, prompts, "prompt")

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int = DEFAULT_REPLY_TOKENS,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        speculate: int = 0,
        json_schema: Mapping[str, Any] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: Effort | None = None,
        inline_reasoning: bool = False,
    ) -> Reply:
        """The assistant's reply to a conversation, or to one string. It is computed as it is read.

        Messages, `tools` and `tool_choice` are as in OpenAI's API, and sampling is as in `generate`.
        `chat_template_kwargs`, such as `enable_thinking`, and `reasoning_effort` go to the chat template.
        With `inline_reasoning`, a thinking model's reasoning stays in the text.
        """
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        writer = Writer(self._language, sampling, max_tokens, stop, speculate, json_schema, logprobs, top_logprobs)
        offer = Offer.of(tools, tool_choice, parallel_tool_calls)
        terms = Terms(offer, json_schema, template_variables(chat_template_kwargs, reasoning_effort), inline_reasoning)
        job = writer.replying(self._chat, checked_messages(messages), terms)
        return Reply(job, (piece for _, piece in self._runner.run([job])))

    def chat_many(
        self,
        conversations: Iterable[str | Sequence[Message]],
        *,
        max_tokens: int = DEFAULT_REPLY_TOKENS,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        speculate: int = 0,
        json_schema: Mapping[str, Any] | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: Effort | None = None,
        inline_reasoning: bool = False,
    ) -> list[Reply]:
        """The replies to several conversations, in order. They run in shared steps, and each is what `chat` gives."""
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        writer = Writer(self._language, sampling, max_tokens, stop, speculate, json_schema, logprobs, top_logprobs)
        offer = Offer.of(tools, tool_choice, parallel_tool_calls)
        terms = Terms(offer, json_schema, template_variables(chat_template_kwargs, reasoning_effort), inline_reasoning)
        chat = self._chat
        return self._replies(lambda x: writer.replying(chat, checked_messages(x), terms), conversations, "conversation")

    def _replies(self, job_of: Callable[[_Input], Writing], inputs: Iterable[_Input], noun: str) -> list[Reply]:
        """Checks all inputs, and then runs them."""
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError(f"give a list of {noun}s, not one")
        jobs = []
        for number, given in enumerate(inputs, 1):
            with about(f"{noun} {number}"):
                jobs.append(job_of(given))
        pieces: list[list[Piece]] = [[] for _ in jobs]
        for number, piece in self._runner.run(jobs) if jobs else ():
            pieces[number].append(piece)
        return [Reply(job, own) for job, own in zip(jobs, pieces, strict=True)]

    def save(self, path: PathLike) -> None:
        """Writes a packed `.nnmodel` or, from a trainable model, a `.nnckpt` of its latents."""
        target = as_path(path)
        source = self._runtime.source
        self._runtime.backend.fetch(source.weights.values())
        if self._trainable:
            write_trained(target, source)
        else:
            require(role_of(target) == MODEL, "a model loaded for inference has no latents to write a checkpoint from")
            write_file(target, source)


# Any public name on `Model` is a promise to users, so the rest of ternkit reaches its parts through these.
def runtime_of(model: Model) -> Runtime:
    return model._runtime


def language_of(model: Model) -> Language:
    return model._language


def runner_of(model: Model) -> Runner:
    return model._runner


@checks_arguments
def load(
    path: PathLike,
    backend: str = "auto",
    threads: int | None = None,
    intent: Literal["inference", "trainable"] = "inference",
    activations: Literal["int8", "f32"] | None = None,
    *,
    kv_cache: Literal["f16", "i8", "f32"] | None = None,
    exact_head: bool = False,
    device: int | str | None = None,
    context: int | None = None,
    pooling: Literal["last", "mean"] | None = None,
    adapter: PathLike | None = None,
    draft: PathLike | None = None,
    cache_mb: int = DEFAULT_CACHE_MB,
) -> Model:
    """Opens a model file, or a folder or hub id, which is converted in memory with `convert`'s defaults.

    A `trainable` model also holds latents, for `ternkit.train`.
    `activations="f32"` turns off all rounding of inputs and of the cache. `kv_cache` is f16 (the default), i8
    or f32. With `exact_head`, generation scores every token exactly, as `logits` always does.
    `device` chooses a GPU, by its number or by part of its name. `context` is the most tokens in a sequence. It
    defaults to all that the model takes or, with LongRoPE, to the original context; more chooses the long factors.
    `pooling` makes an embedding of the `last` token's state or of the `mean` of all; it defaults to the model's own.
    `adapter` is a LoRA to apply: PEFT's folder, llama.cpp's GGUF file, or a `.nnmodel` that has one.
    `draft` is a smaller model with the same tokenizer, whose guesses change the speed and never the text.
    `cache_mb` bounds the cache in which calls find the prefixes of earlier ones; with 0, nothing is kept.
    """
    if not all(isinstance(name, str) for name in (backend, intent, activations or "", kv_cache or "", pooling or "")):
        raise TypeError("backend, intent, activations, kv_cache and pooling must be strings")
    require(intent in ("inference", "trainable"), f"intent must be 'inference' or 'trainable', not {intent!r}")
    if context is not None:
        check_integer("the context", context)
    check_integer("cache_mb", cache_mb)
    opened = open_backend(backend, threads, device)
    source = _in_memory(path, threads, intent == "trainable", adapter)
    tokenizer = _early_tokenizer(source)
    runtime = Runtime(source, opened, activations, kv_cache, exact_head, context, pooling)
    guessing = None if draft is None else _open_draft(draft, threads, opened)
    model = Model(runtime, intent == "trainable", guessing, cache_mb)
    if tokenizer:
        model._language.tokenizer = tokenizer
    if guessing:
        with about(f"the draft model {draft}"):
            check_draft(Language(guessing), model._language)
    return model


def _early_tokenizer(source: Source) -> Tokenizer | None:
    """Opens a large tokenizer before the weights fill memory, since parsing takes twice what it keeps."""
    with suppress(TernkitError):  # it is reported when text is used
        if len(source.text.tokenizer) >= _LARGE_TOKENIZER:
            tokenizer = open_tokenizer(source.text.tokenizer)
            return_free_memory()
            return tokenizer
    return None


def _open_draft(path: PathLike, threads: int | None, backend: Backend) -> Runtime:
    source = _in_memory(path, threads)
    with about(f"the draft model {path}"):
        return Runtime(source, backend)


def _in_memory(
    path: PathLike, threads: int | None, with_latents: bool = False, adapter: PathLike | None = None
) -> Source:
    conversion = Conversion(open_adapted(path, adapter, threads))
    source = trainable(conversion) if with_latents else conversion.in_memory()
    if conversion.errors:
        notes.info(
            f"Rounded {path} to {source.profile.param} in memory; `ternkit convert` saves that, or another precision."
        )
    return source
