"""Figures that the benchmarks of a model and of a layer share."""

from collections.abc import Sequence

import numpy as np

from ternkit._program import Backend
from ternkit._tensors import Precision, Tensor


def speedups(over: Sequence[float], under: Sequence[float]) -> dict[str, float]:
    """The median of each round's ratio, with the 10th and 90th percentiles."""
    low, median, high = np.quantile(np.divide(over, under), [0.1, 0.5, 0.9]).tolist()
    return {"speedup_low": low, "speedup": median, "speedup_high": high}


def resident_bytes(tensor: Tensor) -> int:
    """The bytes that kernels read: two bits a trit, unlike in the file."""
    rows, cols = tensor.shape
    return tensor.nbytes + (rows * cols // 4 - tensor.data.nbytes if tensor.precision is Precision.T1_58 else 0)


def is_batch_independent(backend: Backend) -> bool:
    """False for a kernel that the user chose although it rounds the inputs of many tokens to f16."""
    return bool(backend.describe().get("batch_independent", True))
