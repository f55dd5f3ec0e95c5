"""How closely a converted model's predictions follow its source's."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ternkit._base import progress_bar
from ternkit._convert.calibration.sample import in_chunks
from ternkit._measure.stream import Stream
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import check_result, mean_kl
from ternkit._weights import Source


def agreement(
    source: Source, held_out: Mapping[str, np.ndarray], backend: Backend, result: Source
) -> dict[str, tuple[float, float]]:
    """For each kind of text, the KL divergence and the share of equal top tokens.

    `source` runs without any rounding, a tensor at a time. `result` runs as it does by default.
    """
    program = program_of(source)
    rounded = Runtime(replace(result, weights=dict(result.weights)), backend, exact_head=True)
    found = {}
    with progress_bar("Comparing", sum(map(len, held_out.values()))) as advance:
        for kind, windows in held_out.items():
            figures = []
            for chunk in in_chunks(windows, program.output.width):
                stream = Stream(program, source.spec.network(), chunk, backend)
                for op in program.ops:
                    stream.advance(op, source.weights)
                for ids, expected in zip(chunk, np.split(stream.buffers[program.output], len(chunk)), strict=True):
                    actual = np.concatenate(list(rounded.extend(rounded.new_cache(len(ids)), ids, len(ids))))
                    figures.append((mean_kl(expected, actual), np.mean(expected.argmax(1) == actual.argmax(1))))
                advance(len(chunk))
            divergence, same_top = np.mean(figures, axis=0).tolist()
            check_result(divergence)
            found[kind] = divergence, same_top
    return found
