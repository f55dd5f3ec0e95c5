"""Runs a model on a short probe, one op at a time, so that it holds one tensor at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ternkit._base.errors import TernkitError
from ternkit._networks.specs import DecoderSpec, MlpSpec
from ternkit._plugins.backends import open_backend
from ternkit._plugins.exporting import program_of
from ternkit._program.backend import Backend, CacheShape, compile_on
from ternkit._program.ops import Op
from ternkit._program.program import Program, Step
from ternkit._tensors.logits import mean_kl
from ternkit._tensors.precision import Precision
from ternkit._text import open_tokenizer
from ternkit._weights.source import Source

_ROWS = 96
_TEXT = (
    "The river rises in the hills to the north and reaches the sea after 240 kilometres. For centuries it carried"
    " timber, salt and grain, and the towns along its banks grew rich on tolls. When the railway came in 1868, the"
    ' boats lost their trade. "Why did you stay?" she asked. "Because it is home," the old man said, and smiled.'
)


def probe_inputs(source: Source) -> np.ndarray:
    """The ids of a few English sentences; random ids where there is no tokenizer, or random features."""
    spec, random = source.spec, np.random.default_rng(0)
    if isinstance(spec, MlpSpec):
        return random.standard_normal((_ROWS, spec.widths[0]), np.float32)
    words = open_tokenizer(source.text.tokenizer).encode(_TEXT) if source.text.tokenizer else []
    known = [token for token in words if token < spec.vocabulary]
    ids = np.array(known) if known else random.integers(spec.vocabulary, size=_ROWS)
    return ids[: min(_ROWS, spec.context)]


def results(source: Source, inputs: np.ndarray, backend: Backend) -> Iterator[tuple[Op, np.ndarray]]:
    """Each op with what it computes when no activation is rounded. The last gives the model's output."""
    spec, program = source.spec, program_of(source)
    if isinstance(spec, DecoderSpec):
        step = Step.of_sequence(inputs, 0, len(inputs))
        cache = backend.allocate_cache(
            CacheShape(spec.layers, spec.kv_heads, spec.head_dim, 1, len(inputs), Precision.F32)
        )
    else:
        step, cache = Step.of_rows(inputs), None
    buffers = dict(zip(program.inputs, step.inputs, strict=True))
    last_reader = {buffer: op for op in program.ops for buffer in op.reads}
    for op in program.ops:
        reads = tuple(dict.fromkeys(op.reads))
        weights = {name: source.weights[name] for name in op.weights_read}
        executable = compile_on(backend, Program((op,), weights, reads, op.out))
        buffers[op.out] = executable.run(replace(step, inputs=tuple(buffers[x] for x in reads)), cache)
        for tensor in weights.values():
            tensor.release()
        del executable, weights
        yield op, buffers[op.out]
        buffers = {buffer: values for buffer, values in buffers.items() if last_reader.get(buffer, op) is not op}


def divergence(original: Source, converted: Source) -> float:
    """The KL divergence from one's output on the probe to the other's, in nats a row."""
    try:
        backend = open_backend("auto")
    except TernkitError:  # converting needs no fast backend
        backend = open_backend("reference")
    inputs = probe_inputs(original)
    expected, actual = (deque(results(source, inputs, backend), 1)[0][1] for source in (original, converted))
    return mean_kl(expected, actual)
