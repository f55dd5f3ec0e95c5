import itertools

import numpy as np
import pytest

from ternkit import TernkitError
from ternkit._tensors.allocation import bit_error, greedy_bits, knapsack


def test_the_designs_worked_examples():
    costs = (100, 10, 1)
    assert greedy_bits(costs, 30, [(4, 20)] * 3) == [13, 10, 7]
    assert sum(map(bit_error, costs, (13, 10, 7))) == pytest.approx(0.02986, abs=1e-5)
    assert sum(map(bit_error, costs, (10, 10, 10))) == pytest.approx(0.1085, abs=1e-4)
    assert greedy_bits((1, 1), 9, [(4, 20)] * 2) == [5, 4]
    # Ranking by gain per size would pick 4 and 2 bits.
    options = [[(size * bits, bit_error(cost, bits)) for bits in range(2, 9)] for cost, size in ((2, 1), (3, 2))]
    assert [2 + index for index in knapsack(options, 8)] == [2, 3]


def test_greedy_equals_brute_force():
    random = np.random.default_rng(0)
    for _ in range(200):
        costs = random.lognormal(0, 3, 4)
        lows = random.integers(1, 8, 4)
        bounds = [(int(low), int(low + random.integers(5))) for low in lows]
        total = int(lows.sum() + random.integers(14))
        every = (w for w in itertools.product(*(range(low, high + 1) for low, high in bounds)) if sum(w) <= total)
        assert tuple(greedy_bits(costs, total, bounds)) == min(every, key=lambda w: sum(map(bit_error, costs, w)))


def test_the_knapsack_equals_brute_force():
    random = np.random.default_rng(0)
    for _ in range(200):
        options = [[(int(random.integers(1, 40)), random.random()) for _ in range(n)] for n in random.integers(1, 5, 5)]
        budget = sum(min(layer)[0] for layer in options) + int(random.integers(60))
        every = (choice for choice in itertools.product(*options) if sum(size for size, _ in choice) <= budget)
        best = min(every, key=lambda choice: sum(error for _, error in choice))
        assert tuple(layer[i] for layer, i in zip(options, knapsack(options, budget), strict=True)) == best


def test_an_impossible_budget_is_refused_with_the_smallest():
    with pytest.raises(TernkitError, match="smallest possible is 12"):
        greedy_bits((1, 2, 3), 11, [(4, 20)] * 3)
    with pytest.raises(TernkitError, match="smallest possible is 7"):
        knapsack([[(5, 0.0), (3, 1.0)], [(4, 0.0)]], 6)
