"""Position encodings: RoPE with its scalings for long contexts, sinusoids and ALiBi."""

from typing import Annotated

import msgspec
import numpy as np

from ternkit._base import require
from ternkit._networks.architecture import Count, Positive, Stored, Width
from ternkit._program import Builder, ops

RopeBase = Annotated[float, msgspec.Meta(gt=1, le=1e30)]


class LinearScaling(Stored, frozen=True, tag="linear"):
    factor: Positive


class Llama3Scaling(Stored, frozen=True, tag="llama3"):
    factor: Positive
    original_context: Count
    low_frequency_factor: Positive
    high_frequency_factor: Positive


class YarnScaling(Stored, frozen=True, tag="yarn"):
    factor: Positive
    original_context: Count
    amplitude: Positive
    beta_fast: Positive
    beta_slow: Positive
    truncate: bool


class DividedScaling(Stored, frozen=True, tag="divided"):
    """LongRoPE: each frequency has a divisor of its own. A context beyond `original_context` takes the long ones."""

    divisors: tuple[Positive, ...]
    amplitude: Positive = 1.0
    long_divisors: tuple[Positive, ...] = ()
    original_context: Count | None = None

    def __post_init__(self) -> None:
        wanted = len(self.divisors) if self.original_context else 0
        require(len(self.long_divisors) == wanted, "LongRoPE needs an original context, and a long factor for each")


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | DividedScaling


class RopeSpec(Stored, frozen=True, kw_only=True, tag="rope"):
    columns: Width  # how many of each head's columns turn; the others carry no position
    base: RopeBase = 10000.0
    scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        require(self.columns % 2 == 0, f"RoPE needs an even head size, not {self.columns}")
        if isinstance(self.scaling, DividedScaling):
            count = len(self.scaling.divisors)
            require(2 * count == self.columns, f"{count} RoPE factors do not fit a head size of {self.columns}")

    @property
    def short_context(self) -> int | None:
        """The longest context under LongRoPE's short factors; None if the factors never change."""
        return self.scaling.original_context if isinstance(self.scaling, DividedScaling) else None


def sinusoids(b: Builder, width: int) -> ops.Buffer:
    columns = np.arange(width)
    frequencies = 10000.0 ** (-2 * (columns // 2) / width)
    return b.emit(ops.Waves, width, frequencies.astype(np.float32), columns % 2 == 1)


def alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's slope for each head. neuralnet.cpp counts heads from 0, so the first is 1."""
    return (2.0 ** (-8 * np.arange(heads) / heads)).astype(np.float32)


def rope_table(b: Builder, rope: RopeSpec, context: int = 0) -> ops.Buffer:
    """Emits each token's cosines and then its sines: (tokens, rope.columns).

    The `context` chooses LongRoPE's factors for all positions, so that a token's result never depends on later ones.
    """
    size = rope.columns
    scaling = rope.scaling
    frequencies = rope.base ** (-np.arange(0, size, 2) / size)
    if isinstance(scaling, DividedScaling):
        frequencies /= scaling.long_divisors if context > (scaling.original_context or context) else scaling.divisors
    elif scaling:
        slowed = _slowed_share(rope, frequencies)
        frequencies *= 1 - slowed + slowed / scaling.factor
    amplitude = scaling.amplitude if isinstance(scaling, YarnScaling | DividedScaling) else 1.0
    return b.emit(ops.Waves, size, np.tile(frequencies, 2).astype(np.float32), np.arange(size) < size // 2, amplitude)


def rotate(b: Builder, x: ops.Buffer, table: ops.Buffer, head_dim: int) -> ops.Buffer:
    """Emits RoPE on each head of `x`."""
    if table.width == head_dim:
        return b.emit(ops.Rope, x.width, x, table)
    return b.emit(ops.PartialRope, x.width, x, table, head_dim)


def _slowed_share(rope: RopeSpec, frequencies: np.ndarray) -> np.ndarray:
    """How far each frequency moves towards frequency / factor: low frequencies fully, high ones not at all."""
    match rope.scaling:
        case Llama3Scaling() as scaling:
            turns = scaling.original_context * frequencies / (2 * np.pi)
            return np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [1, 0])
        case YarnScaling() as scaling:
            # The pairs that make beta_fast and beta_slow turns over the original context.
            periods = scaling.original_context / (2 * np.pi * np.array([scaling.beta_fast, scaling.beta_slow]))
            first, last = rope.columns * np.log(periods) / (2 * np.log(rope.base))
            if scaling.truncate:
                first = np.floor(first)
                last = np.ceil(last)
            first = max(first, 0)
            last = min(last, rope.columns - 1)
            return np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
        case _:
            return np.ones_like(frequencies)
