"""Weights that are reordered for the work at hand give the bits that panels do."""

import os
import threading

import numpy as np
import pytest

from chooser import Chooser
from random_programs import relu2_feed_forward
from ternkit._plugins.backends import open_backend
from ternkit._program.program import Step
from ternkit_cpu import _orders
from ternkit_cpu._native import lib, tiers


def both_ways(tier, monkeypatch, widths=(768, 2096), **options):
    """One program, with its weights always in panels and with them reordered."""
    program = relu2_feed_forward(Chooser(np.random.PCG64(0)), widths, **options)
    plain = open_backend(f"cpu:{tier}", 3).compile(program)
    monkeypatch.setattr(_orders, "REORDER_FROM", 0)
    return plain, open_backend(f"cpu:{tier}", 3).compile(program)


def orders(executable):
    """Those of gate, up, down and the product after them."""
    return [target["panels"].order for each in executable._lowering.instructions for target in each.targets]


def step(tokens, seed=0, width=768):
    return Step.of_rows(np.random.default_rng(seed).standard_normal((tokens, width)))


def lone_order(tier):
    return lib.TK_BASE3 if tier == "avx512-zen" else lib.TK_BY_PANEL


@pytest.mark.parametrize("tier", tiers())
def test_skipping_changes_no_bit(tier, monkeypatch):
    plain, reordered = both_ways(tier, monkeypatch)
    columns = lib.TK_BY_COLUMN if tier in ("avx512-vnni", "avx512-zen") else lib.TK_BY_PANEL
    for seed, tokens in enumerate([1] * 30 + [2, 3, 5, 17, 70, 200, 1]):
        assert reordered.run(step(tokens, seed), None).tobytes() == plain.run(step(tokens, seed), None).tobytes()
        if tokens == 1:
            assert orders(reordered) == [lone_order(tier), lib.TK_BY_ROW, lib.TK_BY_COLUMN, lone_order(tier)]
        else:
            assert orders(reordered) == [lib.TK_BY_PANEL, lib.TK_BY_PANEL, columns, lib.TK_BY_PANEL]
    assert orders(plain) == [lib.TK_BY_PANEL] * 4


@pytest.mark.parametrize("tier", tiers())
@pytest.mark.parametrize("options", [{"group": 128}, {"block": 128}, {"group": 256, "block": 128}])
def test_scales_for_128_inputs_allow_base_3_and_no_skipping(tier, options, monkeypatch):
    plain, reordered = both_ways(tier, monkeypatch, (1424, 1300), **options)
    lone = step(1, width=1424)
    assert reordered.run(lone, None).tobytes() == plain.run(lone, None).tobytes()
    assert orders(reordered) == [lone_order(tier)] * 4


@pytest.mark.parametrize("tier", tiers())
def test_a_token_of_zeros_or_of_equal_inputs(tier, monkeypatch):
    plain, reordered = both_ways(tier, monkeypatch, (16384, 32))
    for x in (np.zeros((1, 16384)), np.ones((1, 16384)), np.zeros((5, 16384))):
        assert np.array_equal(reordered.run(Step.of_rows(x), None), plain.run(Step.of_rows(x), None))


def test_work_that_keeps_changing_is_left_in_panels(monkeypatch):
    _, reordered = both_ways("portable", monkeypatch)
    changes = 0
    for tokens in [1, 1, 1, 4] * 20:
        before = orders(reordered)[1]
        reordered.run(step(tokens), None)
        changes += orders(reordered)[1] != before
    assert changes == 2
    for _ in range(30):
        reordered.run(step(1), None)
    assert orders(reordered)[1] == lib.TK_BY_ROW


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_never_catches_a_matrix_half_reordered(monkeypatch):
    plain, reordered = both_ways("portable", monkeypatch)
    expected = plain.run(step(2), None)
    up = reordered._lowering.instructions[0].targets[1]["panels"]
    done = threading.Event()

    def keep_reordering():
        while not done.is_set():
            up.patience = 0
            reordered.run(step(1), None)
            reordered.run(step(2), None)

    thread = threading.Thread(target=keep_reordering)
    thread.start()
    try:
        for _ in range(40):
            if not (child := os.fork()):
                os._exit(not np.array_equal(reordered.run(step(2), None), expected))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
