"""Position encodings, as the f32 constants of their ops."""

import numpy as np

from ternkit._networks.specs import DecoderSpec, DividedScaling, Llama3Scaling, YarnScaling
from ternkit._program import ops
from ternkit._program.program import Builder


def sinusoids(b: Builder, width: int) -> ops.Buffer:
    columns = np.arange(width)
    frequencies = 10000.0 ** (-2 * (columns // 2) / width)
    return b.emit(ops.Waves, width, frequencies.astype(np.float32), columns % 2 == 1)


def alibi_slopes(heads: int) -> np.ndarray:
    """neuralnet.cpp counts heads from 0, so its first slope is 1."""
    return (2.0 ** (-8 * np.arange(heads) / heads)).astype(np.float32)


def rope_waves(b: Builder, spec: DecoderSpec, local: bool = False) -> ops.Buffer:
    size = spec.head_dim
    base, scaling = (spec.local_rope_base, None) if local else (spec.rope_base, spec.rope_scaling)
    frequencies = base ** (-np.arange(0, size, 2) / size)
    if isinstance(scaling, DividedScaling):
        frequencies /= scaling.divisors
    elif scaling:
        slowed = _slowed_share(spec, frequencies)
        frequencies *= 1 - slowed + slowed / scaling.factor
    amplitude = scaling.amplitude if isinstance(scaling, YarnScaling | DividedScaling) else 1.0
    return b.emit(ops.Waves, size, np.tile(frequencies, 2).astype(np.float32), np.arange(size) < size // 2, amplitude)


def _slowed_share(spec: DecoderSpec, frequencies: np.ndarray) -> np.ndarray:
    """How far each frequency moves towards frequency / factor: slow waves fully, fast ones not at all."""
    match spec.rope_scaling:
        case Llama3Scaling() as scaling:
            turns = scaling.original_context * frequencies / (2 * np.pi)
            return np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [1, 0])
        case YarnScaling() as scaling:
            # The pairs that make beta_fast and beta_slow turns over the original context.
            waves = scaling.original_context / (2 * np.pi * np.array([scaling.beta_fast, scaling.beta_slow]))
            first, last = spec.head_dim * np.log(waves) / (2 * np.log(spec.rope_base))
            if scaling.truncate:
                first, last = np.floor(first), np.ceil(last)
            first, last = max(first, 0), min(last, spec.head_dim - 1)
            return np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
        case _:
            return np.ones_like(frequencies)
