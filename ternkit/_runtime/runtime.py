"""A network compiled for a backend. Everything that reaches native code is checked here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ternkit._base import TernkitError, lazy, notes, require
from ternkit._networks import LanguageModel, shortlist
from ternkit._networks.cnn import describe_image
from ternkit._program import Backend, Buffer, Builder, CacheShape, Cost, Executable, Step, compile_on, ops
from ternkit._runtime.cache import KVCache
from ternkit._tensors import Precision, check_result
from ternkit._weights import Source

ACTIVATIONS = ("int8", "f32")
CACHE_PRECISIONS = ("f16", "i8", "f32")
POOLINGS = ("last", "mean")
_SMALLEST_SLOT = 16  # backends round a slot's capacity up


class Runtime:
    """Runs one model on one backend: as a language model, step by step on a KVCache, or as a classifier."""

    def __init__(
        self,
        source: Source,
        backend: Backend,
        activations: str | None = None,
        kv_cache: str | None = None,
        exact_head: bool = False,
        context: int | None = None,
        pooling: str | None = None,
    ) -> None:
        require(pooling in (None, *POOLINGS), f"pooling must be last or mean, not {pooling!r}")
        require(activations in (None, *ACTIVATIONS), f"activations must be int8 or f32, not {activations!r}")
        require(kv_cache in (None, *CACHE_PRECISIONS), f"the KV cache must be f16, i8 or f32, not {kv_cache!r}")
        if activations == "f32":
            require(kv_cache in (None, "f32"), f"f32 activations keep the KV cache in f32, not {kv_cache}")
        self.network = source.spec.network()
        self.network.check(source.profile)
        require(not kv_cache or self.network.takes_tokens, "a classifier has no KV cache")
        integers = any(not tensor.effective.is_float for tensor in source.weights.values())
        require(activations != "int8" or integers or self.network.int8_inputs, "float weights take no int8 activations")
        self.source = source
        self.backend = backend
        if context is not None or self.network.takes_tokens:
            self._set_context(context)
        if pooling:
            self.language_model.pooling = "mean" if pooling == "mean" else "last"
        self.rounding = activations != "f32"
        self.cache_precision = Precision(kv_cache or ("f16" if self.rounding else "f32"))
        self.shortlists = self.rounding and not exact_head and shortlist.COARSE in source.weights
        self._sampling = self._compile(self.network, self.shortlists)

    def _set_context(self, asked: int | None) -> None:
        model = self.language_model
        longest = model.longest_context
        if asked is not None:
            require(1 <= asked <= longest, f"the context must be between 1 and the model's {longest}")
            model.set_context(asked)
        elif model.window and model.window < model.context and ops.WindowAttention not in self.backend.ops:
            notes.info(f"The context is cut to {model.window} tokens, since this backend has no sliding windows.")
            model.set_context(model.window)

    def builder(self, shortlist: bool = False, training: bool = False) -> Builder:
        """An empty program on this model's weights, with its rounding."""
        return Builder(
            self.source.weights,
            profile=self.source.profile,
            rounding=self.rounding,
            shortlist=shortlist,
            screened=shortlist and ops.ScreenedMatMul in self.backend.ops,
            training=training,
        )

    def _compile(self, emit: Callable[[Builder], Buffer], shortlist: bool = False) -> Executable:
        builder = self.builder(shortlist)
        return compile_on(self.backend, builder.finish(emit(builder)))

    @lazy
    def _exact(self) -> Executable:
        return self._compile(self.network) if self.shortlists else self._sampling

    @lazy
    def _states(self) -> Executable:
        return self._compile(self.language_model.states) if self.language_model.has_head else self._sampling

    @property
    def language_model(self) -> LanguageModel:
        """The network, which must be one that takes tokens."""
        return self.network.as_language_model()

    def cache_shape(self, capacity: int, slots: int = 1) -> CacheShape:
        model = self.language_model
        return model.cache_shape(slots, min(capacity, model.context), self.cache_precision, self.backend.chunk)

    def new_cache(self, capacity: int, slots: int = 1) -> KVCache:
        return KVCache(self.backend, self.cache_shape(capacity, slots))

    def checked_ids(self, ids: ArrayLike) -> np.ndarray:
        array = _array(ids)
        context = self.language_model.context
        require(array.size, "there are no tokens to run on")
        require(array.ndim == 1 and array.dtype.kind in "iu", "token ids must be a flat sequence of integers")
        count = len(array)
        require(count <= context, f"{count} tokens do not fit the model's context of {context}; shorten the input")
        return self.known_ids(array)

    def known_ids(self, array: np.ndarray) -> np.ndarray:
        vocabulary = self.language_model.vocabulary
        outside = array[(array < 0) | (array >= vocabulary)]
        if len(outside):
            raise TernkitError(f"token id {outside[0]} is outside the model's vocabulary of {vocabulary}")
        return array.astype(np.int32)

    def step(self, step: Step, cache: KVCache, exact: bool = True) -> np.ndarray:
        """Runs checked ids, and returns logits (rows, vocabulary). Unless `exact`, low ones may be approximate."""
        self.require_head()
        return _run(self._exact if exact else self._sampling, step, cache)

    def profile(self, step: Step, cache: KVCache) -> list[Cost]:
        """Runs a step as generation does, and says where its time went."""
        cache.begin(step)
        _, costs = self._sampling.profile(step, cache.memory)
        cache.record(step)
        return costs

    def require_head(self) -> None:
        require(self.language_model.has_head, "this is an embedding model: it has no output head; use `ternkit embed`")

    def states(self, step: Step, cache: KVCache) -> np.ndarray:
        """Like `step`, but the last norm's results (rows, width) instead of logits."""
        return _run(self._states, step, cache)

    def first_pooled(self, length: int) -> int:
        """The first position whose state is part of the embedding of a text of `length` tokens."""
        return 0 if self.language_model.pooling == "mean" else length - 1

    def pooled(self, step: Step) -> Step:
        """`step`, of whole sequences, asking for the rows that their embeddings are made of."""
        lengths = np.bincount(step.slots)[step.slots]
        wanted = step.positions >= [self.first_pooled(length) for length in lengths]
        return replace(step, rows=np.flatnonzero(wanted).astype(np.int32))

    def embed(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """(sequences, width) for checked ids: each one's pooled states, at unit length."""
        sums = np.zeros((len(sequences), self.language_model.width))
        done = 0
        chunk = self.backend.chunk
        for group in _groups(sequences, chunk):
            cache = self.new_cache(max(map(len, group)), len(group))
            whole = self.pooled(Step.of_sequences(group))
            for start in range(0, len(whole.ids), chunk):
                part = whole.part(start, start + chunk)
                for slot, state in zip(part.slots[part.rows], self.states(part, cache), strict=True):
                    sums[done + slot] += state
            done += len(group)
        return unit_length(sums)

    def extend(self, cache: KVCache, ids: np.ndarray, outputs: int, exact: bool = True) -> Iterator[np.ndarray]:
        """Appends `ids` to the cache in chunks, and yields the logits of the last `outputs` in parts."""
        while len(ids):
            chunk, ids = np.split(ids, [min(self.backend.chunk, cache.until_mark())])
            wanted = min(len(chunk), max(0, outputs - len(ids)))
            logits = self.step(Step.of_sequence(chunk, len(cache.ids()), wanted), cache, exact)
            if wanted:
                yield logits

    def predict(self, features: ArrayLike) -> np.ndarray:
        classifier = self.network.as_classifier()
        x = _array(features)
        require(x.dtype.kind in "biuf", "features must be numbers")
        if classifier.image:
            x = image_rows(x, classifier.image)
        fits = x.ndim == 2 and x.shape[1] == classifier.features
        require(fits, f"features must have shape (batch, {classifier.features}), not {x.shape}")
        require((np.abs(x) <= np.finfo(np.float32).max).all(), "features must be finite in f32")
        chunk = min(self.backend.chunk, classifier.largest_batch)
        parts = [self._exact.run(Step.of_rows(x[start : start + chunk]), None) for start in range(0, len(x), chunk)]
        return np.concatenate([np.empty((0, classifier.classes), np.float32), *parts])


def image_rows(x: np.ndarray, image: tuple[int, int, int]) -> np.ndarray:
    """Flattens a batch of images to rows. Channels first would give as many values, so the sides are checked."""
    if x.ndim <= 2:
        return x
    same_sides = [side for side in x.shape[1:] if side > 1] == [side for side in image if side > 1]
    mismatch = f"the images are {describe_image(x.shape[1:])}, but the model takes {describe_image(image)}"
    require(same_sides, f"{mismatch}: height, width and then channels")
    return x.reshape(len(x), math.prod(image))


def unit_length(states: np.ndarray) -> np.ndarray:
    check_result(states)
    lengths = np.linalg.norm(states.astype(np.float64), axis=1, keepdims=True)  # the square of an f32 may not be one
    return (states / np.maximum(lengths, 1e-12)).astype(np.float32)


def _run(executable: Executable, step: Step, cache: KVCache) -> np.ndarray:
    cache.begin(step)
    result = executable.run(step, cache.memory)
    cache.record(step)
    return result


def _groups(sequences: Sequence[np.ndarray], tokens: int) -> Iterator[Sequence[np.ndarray]]:
    """Runs of sequences that share a cache of about twice `tokens` positions. A longer one has its own."""
    start = longest = 0
    for end, ids in enumerate(sequences):
        longest = max(longest, len(ids), _SMALLEST_SLOT)
        if end > start and longest * (end + 1 - start) > 2 * tokens:
            yield sequences[start:end]
            start = end
            longest = len(ids)
    if sequences:
        yield sequences[start:]


def _array(values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise TernkitError("the input's rows differ in length") from None
