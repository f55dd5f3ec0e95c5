"""A network compiled for a backend. Everything that reaches native code is checked here."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ternkit._backend import Backend, CacheShape, Executable, compile_on
from ternkit._cache import KVCache
from ternkit._errors import TernkitError, require
from ternkit._networks import network_of, shortlist
from ternkit._networks.specs import DecoderSpec, MlpSpec
from ternkit._precision import Precision
from ternkit._program import Builder, Step
from ternkit._source import Source

ACTIVATIONS = ("int8", "f32")
CACHE_PRECISIONS = ("f16", "i8", "f32")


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
        require(not kv_cache or isinstance(source.spec, DecoderSpec), "an MLP has no KV cache")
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

    @cached_property
    def _exact(self) -> Executable:
        return self._compile(shortlists=False) if self.shortlists else self._sampling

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
        cache.check(step)
        logits = (self._exact if exact else self._sampling).run(step, cache.memory)
        cache.record(step)
        return logits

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
        require(
            x.ndim == 2 and x.shape[1] == spec.widths[0],
            f"features must have shape (batch, {spec.widths[0]}), not {x.shape}",
        )
        require((np.abs(x) <= np.finfo(np.float32).max).all(), "features must be finite in f32")
        chunk = self.backend.chunk
        parts = [self._exact.run(Step.of_rows(x[start : start + chunk]), None) for start in range(0, len(x), chunk)]
        return np.concatenate([np.empty((0, spec.widths[-1]), np.float32), *parts])


def _array(values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise TernkitError("the input's rows differ in length") from None
