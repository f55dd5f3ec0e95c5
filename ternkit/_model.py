"""The Python API: `load` and the model that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ternkit._base import as_path, checks_arguments, notes, require
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of, write_file, write_trained
from ternkit._generate.continuation import Continuation, Ending, check_draft, generate
from ternkit._generate.language import Language
from ternkit._generate.sampling import Sampler, Sampling, check_integer
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import PathLike, open_source
from ternkit._runtime.runtime import Runtime
from ternkit._text import Tokenizer
from ternkit._weights import Conversion, trainable

DEFAULT_TOKENS = 256


class Model:
    """A model ready to run; `ternkit.load` makes one. Several threads may use it, taking turns step by step."""

    def __init__(self, runtime: Runtime, trainable: bool = False) -> None:
        self._runtime = runtime
        self._language = Language(runtime)
        self._trainable = trainable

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
        """A classifier's float32 scores: (batch, in) to (batch, out)."""
        return self._runtime.predict(x)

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
        runtime = self._runtime
        language = self._language
        sampling = Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed)
        ending = Ending(max_tokens, [stop] if isinstance(stop, str) else list(stop))
        check_draft(speculate)
        require(json_schema is None or not ending.stops, "a stop string could cut the JSON short; give it or a schema")
        runtime.require_head()
        ids = language.checked(prompt, language.prompt_ids)
        grammar = None if json_schema is None else language.vocabulary.grammar(json_schema)
        cache = runtime.new_cache(len(ids) + int(max_tokens))
        sequence = Continuation(language, ids, Sampler(sampling, grammar), ending, cache.shape.capacity)
        return generate(runtime, cache, sequence, speculate)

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


# Any public name on `Model` is a promise to users, so the rest of ternkit reaches its two parts through these.
def runtime_of(model: Model) -> Runtime:
    return model._runtime


def language_of(model: Model) -> Language:
    return model._language


@checks_arguments
def load(
    path: PathLike,
    backend: str = "auto",
    threads: int | None = None,
    intent: str = "inference",
    activations: str | None = None,
    *,
    kv_cache: str | None = None,
    exact_head: bool = False,
    device: int | str | None = None,
    context: int | None = None,
    pooling: str | None = None,
) -> Model:
    """Opens a model file, or a folder or hub id, which is converted in memory with `convert`'s defaults.

    A `trainable` model also holds latents, for `ternkit.train`.
    `activations="f32"` turns off all rounding of inputs and of the cache. `kv_cache` is f16 (the default), i8
    or f32. With `exact_head`, generation scores every token exactly, as `logits` always does.
    `device` chooses a GPU, by its number or by part of its name. `context` is the most tokens in a sequence. It
    defaults to all that the model takes or, with LongRoPE, to the original context; more chooses the long factors.
    `pooling` makes an embedding of the `last` token's state or of the `mean` of all; it defaults to the model's own.
    """
    if not all(isinstance(name, str) for name in (backend, intent, activations or "", kv_cache or "", pooling or "")):
        raise TypeError("backend, intent, activations, kv_cache and pooling must be strings")
    require(intent in ("inference", "trainable"), f"intent must be 'inference' or 'trainable', not {intent!r}")
    if context is not None:
        check_integer("the context", context)
    opened = open_backend(backend, threads, device)
    conversion = Conversion(open_source(path, threads))
    source = trainable(conversion) if intent == "trainable" else conversion.in_memory()
    if conversion.errors:
        notes.info(
            f"Rounded {path} to {source.profile.param} in memory; `ternkit convert` saves that, or another precision."
        )
    return Model(Runtime(source, opened, activations, kv_cache, exact_head, context, pooling), intent == "trainable")
