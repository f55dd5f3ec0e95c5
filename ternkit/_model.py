"""The Python API: `load` and the model that it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ternkit._cache import KVCache
from ternkit._convert import Conversion, PathLike, open_source
from ternkit._errors import notes, require
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of, write_file
from ternkit._generation import MAX_DRAFT, as_text, continue_ids, until_stop
from ternkit._networks.specs import DecoderSpec
from ternkit._plugins import open_backend
from ternkit._runtime import Runtime
from ternkit._sampling import Sampler, Sampling
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._text.tokenizer import TextStream

DEFAULT_TOKENS = 256


class Model:
    """A model ready to run; `ternkit.load` makes one. Several threads may use it, taking turns step by step."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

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
    ) -> Iterator[str]:
        """The continuation of a text or of token ids, piece by piece. To cancel it, stop iterating.

        It ends at a stop token, before a `stop` string, after `max_tokens`, or when the context is full.
        `speculate` tokens a step are guessed from the text so far, which changes the speed and never the result.
        """
        sampler = Sampler(Sampling(repetition_penalty, temperature, top_k, top_p, min_p, seed))
        stops = [stop] if isinstance(stop, str) else list(stop)
        check_limits(max_tokens, stops, speculate)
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
        runtime = self._runtime
        stop_ids = {*runtime.source.text.stop_ids, *self.tokenizer._conventions(runtime.spec.vocabulary).stop_ids}
        return until_stop(
            as_text(continue_ids(runtime, cache, ids, sampler, limit, stop_ids, speculate), stream), stops
        )

    def save(self, path: PathLike) -> None:
        """Writes a packed `.nnmodel`."""
        require(role_of(Path(path)) == MODEL, "a model loaded for inference has no latents to write a checkpoint from")
        write_file(Path(path), self._runtime.source)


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
) -> Model:
    """Opens a model file, or a folder or hub id, which is converted in memory with `convert`'s defaults.

    `activations="f32"` turns off all rounding of inputs and of the cache. `kv_cache` is f16 (the default), i8
    or f32. With `exact_head`, generation scores every token exactly, as `logits` always does.
    """
    require(intent == "inference", f"intent must be 'inference', not {intent!r}: this version cannot train")
    device = open_backend(backend, threads)
    conversion = Conversion(open_source(path, threads))
    lazy = conversion.after()
    source = replace(lazy, weights=dict(lazy.weights))
    if conversion.errors:
        notes.info(
            f"Rounded {path} to {source.profile.param} in memory; `ternkit convert` saves that, or another precision."
        )
    return Model(Runtime(source, device, activations, kv_cache, exact_head))
