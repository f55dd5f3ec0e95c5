"""Stochastic rounding, and the optimisers whose state is a small record for each weight.

Each row is cut into blocks of 64 weights, the last padded with zeros. A block is its records, then their scales.
A variance is kept as the leading bits of its f32, which are its logarithm with straight lines between powers of two:
on a linear scale, the small ones would be zero.
"""

import numpy as np

from ternkit._program import ops
from ternkit._tensors import in_groups

BLOCK = 64
# `ratio` is the first moment over the root of the second, so that every weight's step has the same resolution.
# `below` counts eighths of an octave from the block's largest second moment, `top`, down to this one.
ADAMW8BIT = np.dtype([("ratio", "i1"), ("below", "u1")])
# The last gradient, the variance of its noise, and the Kalman filter's estimate of it.
HC8 = np.dtype([("gradient", "<i2"), ("variance", "<u2"), ("estimate", "<i2")])
LAYOUTS = {
    "adamw8bit": np.dtype([("records", ADAMW8BIT, BLOCK), ("scale", "<f4", (1,)), ("top", "<u4", (1,))]),
    "hc8": np.dtype([("records", HC8, BLOCK), ("scale", "<f4", (1,))]),
}

_ONE = 1 << 15  # in Q15
_MEASUREMENT_NOISE = _ONE // 2
_PROCESS_NOISE = 182  # settles the gain at 0.1; without any, the filter would stop following the gradient
_SETTLED = 100  # steps after which the gain no longer changes
_LEAST_ROOT = 1e-15
_LEAST_PEAK = 1e-18
_LEAST_VARIANCE = 1e-30


def state_shape(optimizer: str, shape: tuple[int, int]) -> tuple[int, int]:
    """The shape of the state of a weight of `shape`, in 32-bit words."""
    return shape[0], -(-shape[1] // BLOCK) * LAYOUTS[optimizer].itemsize // 4


def _hashed(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's final mix of uint32."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def random_bits(seed: int, step: int, shape: tuple[int, int], first_row: int = 0) -> np.ndarray:
    """A random uint32 for each element. They have no state, so neither threads nor a resume can change them."""
    key = _hashed(np.array([seed + step], np.uint32))
    key += np.uint32(first_row * shape[1] % (1 << 32))
    return _hashed(key + np.arange(shape[0] * shape[1], dtype=np.uint32).reshape(shape))


def round_stochastically(values: np.ndarray, random: np.ndarray, dropped: int) -> np.ndarray:
    """The bits of f32 without the last `dropped`, rounded up with the chance that those stand for: unbiased."""
    return (values.astype(np.float32).view(np.uint32) + (random >> (32 - dropped))) >> dropped


def _restored(bits: np.ndarray, dropped: int) -> np.ndarray:
    return (bits.astype(np.uint32) << dropped).view(np.float32).astype(np.float64)


def kalman_gains(steps: int, process_noise: int = _PROCESS_NOISE) -> list[tuple[int, int]]:
    """Each step's gain and the uncertainty after it, in Q15. They ignore the data, so all weights share them."""
    uncertainty = _MEASUREMENT_NOISE
    results = []
    for _ in range(steps):
        gain = _ONE * uncertainty // (uncertainty + _MEASUREMENT_NOISE)
        uncertainty -= gain * uncertainty // _ONE
        results.append((gain, uncertainty))
        uncertainty += process_noise
    return results


def kalman_gain(step: int) -> int:
    """The Kalman gain, in Q15, of the step numbered from 0."""
    return kalman_gains(min(step + 1, _SETTLED))[-1][0]


def kalman_update(estimate: np.ndarray, measured: np.ndarray, gain: int) -> np.ndarray:
    """Moves `estimate` toward `measured` by the Q15 share `gain`. The move is truncated toward zero."""
    return estimate + np.trunc(gain * (measured - estimate) / _ONE)


def _peak(x: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(x).max(axis=2, keepdims=True), _LEAST_PEAK)


def _moving_average(old: np.ndarray, new: np.ndarray, beta: float) -> np.ndarray:
    variance = beta * old + (1 - beta) * new
    return np.where(variance < _LEAST_VARIANCE, 0, variance)


def _adamw8bit(
    op: ops.StochasticUpdate, blocks: np.ndarray, g: np.ndarray, random: np.ndarray, schedule: np.ndarray
) -> np.ndarray:
    records = blocks["records"]
    beta1, beta2 = op.betas
    v = _restored(blocks["top"] - records["below"], 20)
    m = beta1 * records["ratio"] * blocks["scale"] * (np.sqrt(v) + _LEAST_ROOT) + (1 - beta1) * g
    v = _moving_average(v, g * g, beta2)
    levels = round_stochastically(v, random, 20)
    blocks["top"] = levels.max(axis=2, keepdims=True)
    records["below"] = np.minimum(blocks["top"] - levels, 255)
    ratio = m / (np.sqrt(_restored(blocks["top"] - records["below"], 20)) + _LEAST_ROOT)
    blocks["scale"] = _peak(ratio) / 127
    records["ratio"] = np.clip(np.floor(ratio / blocks["scale"] + ((random & 4095) + 0.5) / 4096), -127, 127)
    return m * schedule[2] / (np.sqrt(v * schedule[3]) + op.epsilon)


def _hc8(
    op: ops.StochasticUpdate, blocks: np.ndarray, g: np.ndarray, random: np.ndarray, schedule: np.ndarray
) -> np.ndarray:
    records = blocks["records"]
    last = records["gradient"] * blocks["scale"]
    estimate = records["estimate"] * blocks["scale"]
    # Two gradients in a row share their signal, so their difference is noise alone, with twice its variance.
    noise = _moving_average(_restored(records["variance"], 15), (g - last) ** 2 / 2, op.betas[1])
    blocks["scale"] = scale = np.maximum(_peak(g), _peak(estimate)) / (_ONE - 1)
    records["gradient"] = np.rint(g / scale)
    records["variance"] = round_stochastically(noise, random, 15)
    records["estimate"] = kalman_update(np.rint(estimate / scale), records["gradient"], int(schedule[4]))
    estimate = records["estimate"] * scale
    return estimate / (np.sqrt(noise * schedule[3] + estimate**2) + op.epsilon)


def advance(op: ops.StochasticUpdate, state: np.ndarray, g: np.ndarray, schedule: np.ndarray) -> np.ndarray:
    """Updates the optimiser's `state` in place by the gradient `g` (rows, cols), and returns the weight's step."""
    random = _hashed(random_bits(op.seed, int(schedule[5]), g.shape))  # hashed again, to differ from the weight's
    rule = _hc8 if op.optimizer == "hc8" else _adamw8bit
    blocks = state.view(LAYOUTS[op.optimizer])
    step = rule(op, blocks, in_groups(g, BLOCK), in_groups(random, BLOCK), schedule)
    return step.reshape(len(g), -1)[:, : g.shape[1]]
