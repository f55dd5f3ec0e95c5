"""Measures what a lossy conversion changed, reading one tensor at a time."""

import numpy as np

from ternkit._backend import CacheShape
from ternkit._networks import network_of
from ternkit._networks.specs import MlpSpec
from ternkit._precision import Precision
from ternkit._program import Builder, Step
from ternkit._reference import ReferenceBackend
from ternkit._source import Source
from ternkit._text import open_tokenizer
from ternkit._threads import thread_count

_ROWS = 96
_TEXT = (
    "The river rises in the hills to the north and reaches the sea after 240 kilometres. For centuries it carried"
    " timber, salt and grain, and the towns along its banks grew rich on tolls. When the railway came in 1868, the"
    ' boats lost their trade. "Why did you stay?" she asked. "Because it is home," the old man said, and smiled.'
)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected: np.ndarray, actual: np.ndarray) -> float:
    """Between two sets of logits, (rows, classes), in nats a row."""
    p, q = log_softmax(expected.astype(np.float64)), log_softmax(actual.astype(np.float64))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def divergence(original: Source, converted: Source) -> float:
    """On a few English sentences; on random inputs where there is no tokenizer."""
    spec, random, shape = original.spec, np.random.default_rng(0), None
    if isinstance(spec, MlpSpec):
        step = Step.of_rows(random.standard_normal((_ROWS, spec.widths[0])))
    else:
        words = open_tokenizer(original.text.tokenizer).encode(_TEXT) if original.text.tokenizer else []
        ids = np.array(
            [token for token in words if token < spec.vocabulary] or random.integers(spec.vocabulary, size=_ROWS)
        )
        ids = ids[: min(_ROWS, spec.context)]
        step = Step.of_sequence(ids, 0, len(ids))
        shape = CacheShape(spec.layers, spec.kv_heads, spec.head_dim, 1, len(ids), Precision.F32)

    def logits(source: Source) -> np.ndarray:
        backend, builder = ReferenceBackend(thread_count(None)), Builder(source.weights, rounding=False)
        program = builder.finish(network_of(spec)(builder))
        return backend.compile(program).run(step, backend.allocate_cache(shape) if shape else None)

    return mean_kl(logits(original), logits(converted))
