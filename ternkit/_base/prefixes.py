"""Comparing the starts of two sequences."""

from collections.abc import Sequence

import numpy as np


def shared_length(first: np.ndarray | Sequence[int | str], second: np.ndarray | Sequence[int | str]) -> int:
    """The length of the longest common prefix of two lists or arrays."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differences[0]) if len(differences) else length
