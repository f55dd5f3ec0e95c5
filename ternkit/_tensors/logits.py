"""From scores to probabilities, and how far two sets of them differ."""

import numpy as np

from ternkit._tensors.tensor import row_blocks


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@np.errstate(invalid="ignore")
def mean_kl(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean KL divergence of two sets of logits (rows, classes), in nats a row. NaN if a model overflowed."""
    total = 0.0
    for rows in row_blocks(*expected.shape):
        p = log_softmax(expected[rows].astype(np.float64))
        q = log_softmax(actual[rows].astype(np.float64))
        total += (np.exp(p) * (p - q)).sum()
    return float(total / len(expected))
