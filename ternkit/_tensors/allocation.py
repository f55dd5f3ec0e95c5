"""Sharing a budget of bits or bytes among layers, so that their errors add up to the least."""

import heapq
from collections.abc import Sequence

import numpy as np

from ternkit._base import require


def bit_error(cost: float, bits: int) -> float:
    """A layer's error at a width of `bits`. `greedy_bits` minimises the sum of these."""
    return cost / ((1 << bits) - 1)


def greedy_bits(costs: Sequence[float], total: int, bounds: Sequence[tuple[int, int]]) -> list[int]:
    """Widths within each layer's (lowest, highest) that add up to at most `total`. Ties go to the first layer.

    Optimal because every bit has the same price, and each gains less than the one before it.
    """
    require(all(1 <= low <= high for low, high in bounds), "a layer's bounds must be 1 bit or more, and in order")
    widths = [low for low, _ in bounds]
    require(sum(widths) <= total, f"a budget of {total} bits is too small; the smallest possible is {sum(widths)}")
    offers = []  # for each further bit of each layer: the change in error, which is negative
    for layer, (cost, (low, high)) in enumerate(zip(costs, bounds, strict=True)):
        offers += [(bit_error(cost, bits + 1) - bit_error(cost, bits), layer) for bits in range(low, high)]
    for _, layer in heapq.nsmallest(total - sum(widths), offers):
        widths[layer] += 1
    return widths


def knapsack(options: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """Picks one (size, error) of each layer, by index, for exactly the least total error within `budget`.

    Layer by layer, it keeps the partial choices that no other beats in both size and error.
    """
    least = [min(size for size, _ in layer) for layer in options]
    spare = budget - sum(least)
    require(spare >= 0, f"a budget of {budget} is too small; the smallest possible is {sum(least)}")
    sizes = np.zeros(1, np.int64)
    errors = np.zeros(1)
    origins = []
    for layer, floor in zip(options, least, strict=True):
        sizes = np.add.outer([size - floor for size, _ in layer], sizes).ravel()  # (options * kept choices)
        errors = np.add.outer([error for _, error in layer], errors).ravel()
        order = np.lexsort((errors, sizes))
        order = order[sizes[order] <= spare]
        order = order[np.append(True, errors[order][1:] < np.minimum.accumulate(errors[order])[:-1])]
        origins.append((order.astype(np.int32), len(sizes) // len(layer)))
        sizes = sizes[order]
        errors = errors[order]
    chosen = []
    state = len(sizes) - 1
    for kept, before in reversed(origins):
        option, state = divmod(int(kept[state]), before)
        chosen.append(option)
    return chosen[::-1]
