"""The Python API: `load` and the model that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ternkit._cache import KVCache
from ternkit._choice import open_backend
from ternkit._convert import Conversion, PathLike, open_source
from ternkit._errors import about, notes, require
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of, write_file
from ternkit._formats import require_extra
from ternkit._generation import MAX_DRAFT, as_text, continue_ids, until_stop
from ternkit._latents import trainable
from ternkit._networks.specs import DecoderSpec
from ternkit._runtime import Runtime
from ternkit._sampling import Sampler, Sampling
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._text.tokenizer import TextStream

if TYPE_CHECKING:
    from ternkit._grammar import Vocabulary

DEFAULT_TOKENS = 256


class Model:
    """A model ready to run; `ternkit.load` makes one. Several threads may use it, taking turns step by step."""

    def __init__(self, runtime: Runtime, trainable: bool = False) -> None:
        self._runtime, self._trainable = runtime, trainable

    @cached_property
    def tokenizer(self) -> Tokenizer:
        data = self._runtime.source.text.tokenizer
        require(
            isinstance(self._runtime.source.spec, DecoderSpec),
            "this model is a classifier: it takes features, not text",
        )
        require(data, "this model has no tokenizer, so it takes no text; convert it from a source that has one")
        return open_tokenizer(data)

    def logits(self, ids: ArrayLike) -> np.ndarray:
        """float32 (tokens, vocabulary): the scores of the token that follows each of `ids`."""
        runtime = self._runtime
        checked = runtime.checked_ids(ids)
        result, row = np.empty((len(checked), runtime.spec.vocabulary), np.float32), 0
        for part in runtime.extend(runtime.new_cache(len(checked)), checked, len(checked)):
            result[row : row + len(part)] = part
            row += len(part)
        return result

    def embed(self, texts: str | Iterable[str | Sequence[int]]) -> np.ndarray:
        """float32 (texts, width): the state of each text's last token, at unit length. One string gives one row.

        A text may also be token ids, to which nothing is added.
        """
        return self._runtime.embed(self._sequences([texts] if isinstance(texts, str) else texts))

    def _sequences(self, texts: Iterable[str | Sequence[int]]) -> list[np.ndarray]:
        sequences = []
        for number, text in enumerate(texts, 1):
            ids = self.tokenizer.encode(text) if isinstance(text, str) else text
            with about(f"text {number}"):
                sequences.append(self._runtime.checked_ids(ids))
        return sequences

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
        stops = [stop] if isinstance(stop, str) else list(stop)
        require(json_schema is None or not stops, "a stop string could cut the JSON short; give it or a schema")
        grammar = None if json_schema is None else self._vocabulary.grammar(json_schema)
        sampler = Sampler(Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed), grammar)
        check_limits(max_tokens, stops, speculate)
        self._runtime.require_head()
        ids = self.tokenizer._prompt(prompt) if isinstance(prompt, str) else prompt
        require(len(ids), "the prompt is empty, and this model has no token to start from")
        checked = self._runtime.checked_ids(ids)
        cache = self._runtime.new_cache(len(checked) + max_tokens)
        return self._continue(
            cache, checked, TextStream(self.tokenizer, checked.tolist()), sampler, max_tokens, stops, speculate
        )

    def _continue(
        self,
        cache: KVCache,
        ids: np.ndarray,
        stream: TextStream,
        sampler: Sampler,
        limit: int,
        stops: list[str],
        speculate: int,
    ) -> Iterator[str]:
        tokens = continue_ids(self._runtime, cache, ids, sampler, limit, self._stop_ids, speculate)
        return until_stop(as_text(tokens, stream), stops)

    @cached_property
    def _stop_ids(self) -> list[int]:
        runtime = self._runtime
        return [*runtime.source.text.stop_ids, *self.tokenizer._conventions(runtime.spec.vocabulary).stop_ids]

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        require_extra("serve", "a JSON schema", "llguidance")
        from ternkit._grammar import Vocabulary

        runtime = self._runtime
        return Vocabulary(self.tokenizer, runtime.source.text.tokenizer, runtime.spec.vocabulary, self._stop_ids)

    def save(self, path: PathLike) -> None:
        """Writes a packed `.nnmodel` or, from a trainable model, a `.nnckpt` of its latents."""
        target, source = Path(path), self._runtime.source
        self._runtime.backend.fetch(source.weights.values())
        if role_of(target) == MODEL:
            write_file(target, Conversion(source).after() if self._trainable else source)
        else:
            require(self._trainable, "a model loaded for inference has no latents to write a checkpoint from")
            write_file(target, source, state={})


def check_limits(max_tokens: int, stops: Sequence[str], speculate: int) -> None:
    require(max_tokens >= 0, f"the number of tokens must be 0 or more, not {max_tokens}")
    require(all(stops), "a stop string must not be empty")
    require(0 <= speculate <= MAX_DRAFT, f"speculate must be between 0 and {MAX_DRAFT}, not {speculate}")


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
) -> Model:
    """Opens a model file, or a folder or hub id, which is converted in memory with `convert`'s defaults.

    A `trainable` model also holds latents, for `ternkit.train`.
    `activations="f32"` turns off all rounding of inputs and of the cache. `kv_cache` is f16 (the default), i8
    or f32. With `exact_head`, generation scores every token exactly, as `logits` always does.
    `device` chooses a GPU, by its number or by part of its name.
    """
    require(intent in ("inference", "trainable"), f"intent must be 'inference' or 'trainable', not {intent!r}")
    opened = open_backend(backend, threads, device)
    conversion = Conversion(open_source(path, threads))
    source = trainable(conversion) if intent == "trainable" else conversion.in_memory()
    if conversion.errors:
        notes.info(
            f"Rounded {path} to {source.profile.param} in memory; `ternkit convert` saves that, or another precision."
        )
    return Model(Runtime(source, opened, activations, kv_cache, exact_head), intent == "trainable")
