"""A network compiled for a backend. Everything that reaches native code is checked here."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ternkit._base.errors import TernkitError, require
from ternkit._base.threads import lazy
from ternkit._networks import network_of, shortlist
from ternkit._networks.decoder import Decoder
from ternkit._networks.specs import Activation, CnnSpec, DecoderSpec, MlpSpec, describe_image
from ternkit._program.backend import Backend, CacheShape, Executable, compile_on
from ternkit._program.program import Builder, Step
from ternkit._runtime.cache import KVCache
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import check_result
from ternkit._weights.source import Source

ACTIVATIONS = ("int8", "f32")
CACHE_PRECISIONS = ("f16", "i8", "f32")
_IMAGE_VALUES = 1 << 23  # of the widest buffer of a CNN's step
_SMALLEST_SLOT = 16  # backends round a slot's capacity up


class Runtime:
    def __init__(
        self,
        source: Source,
        backend: Backend,
        activations: str | None = None,
        kv_cache: str | None = None,
        exact_head: bool = False,
    ) -> None:
        require(activations in (None, *ACTIVATIONS), f"activations must be int8 or f32, not {activations!r}")
        require(kv_cache in (None, *CACHE_PRECISIONS), f"the KV cache must be f16, i8 or f32, not {kv_cache!r}")
        require(
            activations != "f32" or kv_cache in (None, "f32"),
            f"f32 activations keep the KV cache in f32, not {kv_cache}",
        )
        require(not kv_cache or isinstance(source.spec, DecoderSpec), "a classifier has no KV cache")
        integers = any(not tensor.effective.is_float for tensor in source.weights.values())
        trained = isinstance(source.spec, DecoderSpec) and source.spec.int8_inputs
        require(activations != "int8" or integers or trained, "float weights take no int8 activations")
        self.source, self.backend = source, backend
        self.rounding = activations != "f32"
        self.cache_precision = Precision(kv_cache or ("f16" if self.rounding else "f32"))
        self.shortlists = self.rounding and not exact_head and shortlist.COARSE in source.weights
        self._sampling = self._compile(self.shortlists)

    def _compile(self, shortlists: bool) -> Executable:
        source = self.source
        network, builder = network_of(source.spec), Builder(source.weights, source.profile, self.rounding, shortlists)
        network.check(source.profile)
        return compile_on(self.backend, builder.finish(network(builder)))

    @lazy
    def _exact(self) -> Executable:
        return self._compile(shortlists=False) if self.shortlists else self._sampling

    @lazy
    def _states(self) -> Executable:
        if self.spec.head == "none":
            return self._sampling
        builder = Builder(self.source.weights, self.source.profile, self.rounding)
        return compile_on(self.backend, builder.finish(Decoder(self.spec).states(builder)))

    @property
    def spec(self) -> DecoderSpec:
        if isinstance(self.source.spec, MlpSpec):
            raise TernkitError("this model is a classifier: it takes features, not tokens")
        return self.source.spec

    def new_cache(self, capacity: int, slots: int = 1) -> KVCache:
        spec = self.spec
        shape = CacheShape(
            spec.layers, spec.kv_heads, spec.head_dim, slots, min(capacity, spec.context), self.cache_precision
        )
        return KVCache(self.backend, shape)

    def checked_ids(self, ids: ArrayLike) -> np.ndarray:
        array, spec = _array(ids), self.spec
        require(array.size, "there are no tokens to run on")
        require(array.ndim == 1 and array.dtype.kind in "iu", "token ids must be a flat sequence of integers")
        require(
            len(array) <= spec.context,
            f"{len(array)} tokens do not fit the model's context of {spec.context}; shorten the input",
        )
        return self.known_ids(array)

    def known_ids(self, array: np.ndarray) -> np.ndarray:
        spec = self.spec
        outside = array[(array < 0) | (array >= spec.vocabulary)]
        if len(outside):
            raise TernkitError(f"token id {outside[0]} is outside the model's vocabulary of {spec.vocabulary}")
        return array.astype(np.int32)

    def step(self, step: Step, cache: KVCache, exact: bool = True) -> np.ndarray:
        """Logits (rows, vocabulary) for checked ids. Unless `exact`, unlikely tokens' may be approximate."""
        self.require_head()
        return _run(self._exact if exact else self._sampling, step, cache)

    def require_head(self) -> None:
        require(self.spec.head != "none", "this is an embedding model: it has no output head; use `ternkit embed`")

    def states(self, step: Step, cache: KVCache) -> np.ndarray:
        """Like `step`, but the last norm's results (rows, width) instead of logits."""
        return _run(self._states, step, cache)

    def embed(self, sequences: Sequence[np.ndarray]) -> np.ndarray:
        """(sequences, width) for checked ids: the state of each one's last token, at unit length."""
        parts, chunk = [np.empty((0, self.spec.width), np.float32)], self.backend.chunk
        for group in _groups(sequences, chunk):
            cache, whole = self.new_cache(max(map(len, group)), len(group)), Step.of_sequences(group)
            parts += [self.states(whole.part(start, start + chunk), cache) for start in range(0, len(whole.ids), chunk)]
        return unit_length(np.concatenate(parts))

    def extend(self, cache: KVCache, ids: np.ndarray, outputs: int, exact: bool = True) -> Iterator[np.ndarray]:
        """Appends `ids` to the cache in chunks, and yields the logits of the last `outputs` in parts."""
        for start in range(0, len(ids), self.backend.chunk):
            chunk = ids[start : start + self.backend.chunk]
            wanted = min(len(chunk), max(0, outputs - (len(ids) - start - len(chunk))))
            logits = self.step(Step.of_sequence(chunk, len(cache.ids()), wanted), cache, exact)
            if wanted:
                yield logits

    def predict(self, features: ArrayLike) -> np.ndarray:
        spec, x = self.source.spec, _array(features)
        if not isinstance(spec, MlpSpec):
            raise TernkitError("this is a language model: it takes tokens, not features")
        require(x.dtype.kind in "biuf", "features must be numbers")
        if isinstance(spec, CnnSpec):
            x = image_rows(x, spec.image)
        require(
            x.ndim == 2 and x.shape[1] == spec.widths[0],
            f"features must have shape (batch, {spec.widths[0]}), not {x.shape}",
        )
        require((np.abs(x) <= np.finfo(np.float32).max).all(), "features must be finite in f32")
        chunk = min(self.backend.chunk, _images_at_once(spec)) if isinstance(spec, CnnSpec) else self.backend.chunk
        parts = [self._exact.run(Step.of_rows(x[start : start + chunk]), None) for start in range(0, len(x), chunk)]
        return np.concatenate([np.empty((0, spec.widths[-1]), np.float32), *parts])


def image_rows(x: np.ndarray, image: tuple[int, int, int]) -> np.ndarray:
    """A batch of images as rows. One with its channels first has as many values, and must not pass for it."""
    if x.ndim <= 2:
        return x
    require(
        [side for side in x.shape[1:] if side > 1] == [side for side in image if side > 1],
        f"the images are {describe_image(x.shape[1:])}, but the model takes {describe_image(image)}:"
        " height, width and then channels",
    )
    return x.reshape(len(x), math.prod(image))


def _images_at_once(spec: CnnSpec) -> int:
    images = spec.images()
    windows = [s.window(image) for s, image in zip(spec.stages, images, strict=False) if not isinstance(s, Activation)]
    return _IMAGE_VALUES // max([*map(math.prod, images), *(math.prod(w.positions) * w.patch for w in windows)])


def unit_length(states: np.ndarray) -> np.ndarray:
    check_result(states)
    lengths = np.linalg.norm(states.astype(np.float64), axis=1, keepdims=True)  # the square of an f32 may not be one
    return (states / np.maximum(lengths, 1e-12)).astype(np.float32)


def _run(executable: Executable, step: Step, cache: KVCache) -> np.ndarray:
    cache.check(step)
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
            start, longest = end, len(ids)
    if sequences:
        yield sequences[start:]


def _array(values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise TernkitError("the input's rows differ in length") from None
