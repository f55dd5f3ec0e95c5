"""A backend that multiplies trits by int8 inputs with AND and a bit count. The reference runs all other ops."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ternkit.plugin import Precision, ReferenceBackend, Tensor, ops, require

_BIT_VALUES = (1, 2, 4, 8, 16, 32, 64, -128)  # in two's complement


class PopcountBackend(ReferenceBackend):
    precisions = frozenset(Precision)  # `lower` leaves all but trits to the reference

    def __init__(self, kernel: str | None, threads: int) -> None:
        require(kernel in (None, "bit-planes"), f"it has no kernel {kernel!r}")
        super().__init__(threads)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": "popcount", "kernel": "bit-planes"}

    def lower(self, op: ops.Op, weights: Mapping[str, Tensor]) -> Callable[..., np.ndarray] | None:
        """Takes BitNet's products: packed trits, one scale for each row and one for each token."""
        if not isinstance(op, ops.MatMul) or op.block < op.x.width:
            return None
        weight = weights[op.weight]
        bias = weights[op.bias] if op.bias else None
        if weight.precision is not Precision.T1_58 or not weight.scales or weight.scales.group < op.x.width:
            return None
        trits = weight.codes()  # (rows, cols)
        scales = weight.scales.factors().T  # (1, rows or 1)
        plus = np.packbits(trits > 0, axis=1)
        minus = np.packbits(trits < 0, axis=1)

        def product(x: np.ndarray) -> np.ndarray:
            factors = 127 / np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(1e-5))
            inputs = np.rint(x * factors).astype(np.int8)  # (tokens, cols)
            sums = np.zeros((len(x), len(plus)), np.int64)
            for bit, value in enumerate(_BIT_VALUES):
                plane = np.packbits(inputs >> bit & 1, axis=1)[:, None]  # (tokens, 1, cols / 8)
                sums += value * (_ones(plane & plus) - _ones(plane & minus))
            return sums * scales / factors + (bias.floats().T if bias else 0)  # training may change the bias

        return product


def _ones(bits: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bits).sum(axis=-1, dtype=np.int64)
