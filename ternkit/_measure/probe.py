"""Runs a model on a short probe, one op at a time, so that it holds one tensor at a time."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ternkit._base import TernkitError
from ternkit._measure.stream import Stream
from ternkit._plugins.backends import open_backend
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, Op
from ternkit._tensors import mean_kl
from ternkit._text import open_tokenizer
from ternkit._weights import Source

_ROWS = 96
_TEXT = (
    "The river rises in the hills to the north and reaches the sea after 240 kilometres. For centuries it carried"
    " timber, salt and grain, and the towns along its banks grew rich on tolls. When the railway came in 1868, the"
    ' boats lost their trade. "Why did you stay?" she asked. "Because it is home," the old man said, and smiled.'
)


def probe_inputs(source: Source) -> np.ndarray:
    """The ids of a few English sentences; random ids where there is no tokenizer, or random features."""
    network = source.spec.network()
    random = np.random.default_rng(0)
    if not network.takes_tokens:
        return random.standard_normal((_ROWS, network.as_classifier().features), np.float32)
    model = network.as_language_model()
    words = open_tokenizer(source.text.tokenizer).encode(_TEXT) if source.text.tokenizer else []
    known = [token for token in words if token < model.vocabulary]
    ids = np.array(known) if known else random.integers(model.vocabulary, size=_ROWS)
    return ids[: min(_ROWS, model.context)]


def results(source: Source, inputs: np.ndarray, backend: Backend) -> Iterator[tuple[Op, np.ndarray]]:
    """Each op with what it computes when no activation is rounded. The last gives the model's output."""
    program = program_of(source)
    stream = Stream(program, source.spec.network(), inputs[None], backend)
    for op in program.ops:
        stream.advance(op, source.weights)
        yield op, stream.buffers[op.out]


def divergence(original: Source, converted: Source) -> float:
    """The KL divergence from one's output on the probe to the other's, in nats a row."""
    try:
        backend = open_backend("auto")
    except TernkitError:  # converting needs no fast backend
        backend = open_backend("reference")
    inputs = probe_inputs(original)
    _, expected = deque(results(original, inputs, backend), maxlen=1).pop()
    _, actual = deque(results(converted, inputs, backend), maxlen=1).pop()
    return mean_kl(expected, actual)
