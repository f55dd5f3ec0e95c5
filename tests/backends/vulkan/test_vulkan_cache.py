"""What Vulkan's cache keeps besides plain keys and values: rings, recurrent states and snapshots."""

from dataclasses import replace

import numpy as np
import pytest

from support import error
from ternkit import TernkitError
from ternkit._plugins.backends import open_backend
from ternkit._program import Builder, CacheShape, Step, ops
from ternkit._tensors import Precision, Tensor

pytestmark = pytest.mark.usefixtures("vulkan")


def mixers(window, heads):
    """A program of all three ops that have a state, side by side, and the floats of recurrent state that it needs."""
    random = np.random.default_rng(0)
    width = sum(heads.widths)
    arrays = {"taps": random.standard_normal((4, width)), "log_rate": np.linspace(-5, 0, heads.value_heads)}
    b = Builder({name: Tensor.from_floats(array.astype(np.float32)) for name, array in arrays.items()})
    x = b.emit(ops.CausalConv, width, b.input(width), "taps", 4, 0)
    gates = (b.input(heads.value_heads), b.input(heads.value_heads))
    y = b.emit(ops.DeltaRule, heads.widths[2], x, *gates, "log_rate", heads, 3 * width)
    z = b.emit(ops.WindowAttention, 8, b.input(8), b.input(8), b.input(8), 0, 4, None, window)
    total = y.width + z.width
    both = b.added(b.emit(ops.Pad, total, y, 0), b.emit(ops.Pad, total, z, y.width))
    return b.finish(both), 3 * width + heads.state_size


class Sequences:
    """Runs `mixers` on a cache of its own. A token's inputs depend on its position alone."""

    def __init__(self, backend, window, ring, slots=1, heads=(1, 2, 20, 24), longest=1500):
        program, floats = mixers(window, ops.DeltaHeads(*heads))
        state = {"window_layers": 1, "window": window, "ring": ring, "recurrent": floats, "snapshots": 1}
        self.cache = backend.allocate_cache(CacheShape(0, 2, 4, slots, longest, Precision.F32, **state))
        self._executable = backend.compile(program)
        random = np.random.default_rng(1)
        self._inputs = [random.standard_normal((longest, x.width)) for x in program.inputs]

    def run(self, slots, positions):
        step = Step.of_rows(*(x[positions] for x in self._inputs))
        return self._executable.run(replace(step, slots=slots, positions=positions), self.cache)

    def extend(self, start, end, chunk, slot=0):
        parts = [np.arange(first, min(first + chunk, end)) for first in range(start, end, chunk)]
        return np.concatenate([self.run(np.full(len(part), slot), part) for part in parts])


@pytest.mark.parametrize("binding_bytes", [1 << 27, 12288])
def test_sequences_whose_tokens_are_shuffled_together(binding_bytes, vulkan):
    """With 12 kB to a binding, the rings and the delta rule's state are in parts."""
    alone = Sequences(open_backend("vulkan"), 40, 64).extend(0, 150, 16)
    vulkan({"binding_bytes": binding_bytes})
    sequences = Sequences(open_backend("vulkan"), 40, 64, slots=5)
    random = np.random.default_rng(2)
    lengths = np.zeros(5, int)
    for number in range(25):
        slots = random.integers(5, size=random.integers(9, 17))
        positions = lengths[slots] + [np.count_nonzero(slots[:i] == slot) for i, slot in enumerate(slots)]
        assert np.array_equal(sequences.run(slots, positions), alone[positions]), number
        lengths += np.bincount(slots, minlength=5)
        source, target = random.integers(5, size=2)
        sequences.cache.copy_state(source, target, lengths[source])
        lengths[target] = lengths[source]
    storage = sequences.cache.storage
    parts = [len(layer) for layer in (*storage.rings.layers, *storage.recurrent.values())]
    assert parts == ([2, 1, 2] if binding_bytes == 12288 else [1, 1, 1]) and lengths.max() > 64


def test_a_ring_grows_and_then_wraps():
    """The window has more tiles than a token has workgroups, and the snapshot is first taken of a shorter ring."""
    expected = Sequences(open_backend("reference"), 600, 720).extend(0, 1500, 120)
    sequences = Sequences(open_backend("vulkan"), 600, 720)
    rows = []
    for start, end in [(0, 100), (100, 800), (800, 1500)]:
        sequences.cache.copy_state(0, 1, start)
        rows.append(sequences.extend(start, end, 100))
        sequences.cache.copy_state(1, 0, start)
        assert np.array_equal(sequences.extend(start, end, 110), rows[-1]), start
        assert sequences.cache.storage.rings.tiles == (16 if end == 100 else 23)
    assert error(np.concatenate(rows), expected) < 5e-6


def test_the_size_of_a_ring_changes_no_bit_even_in_memory_that_served_another():
    backend = open_backend("vulkan")
    results = []
    tiles = []
    for ring in (48, 96, 48):
        sequences = Sequences(backend, 30, ring)
        results.append(sequences.extend(0, 160, 16))
        tiles.append(sequences.cache.storage.rings.tiles)
        del sequences
    assert tiles == [2, 3, 3] and all(np.array_equal(result, results[0]) for result in results)


def test_the_delta_rule_reaches_the_end_of_a_step_or_refuses_it(vulkan):
    """It has one loop over a sequence's tokens, and lavapipe cuts long loops short."""
    vulkan({"cuts_loops": True})
    sequences = Sequences(open_backend("vulkan"), 1, 4112, heads=(1, 1, 128, 2), longest=4097)
    assert np.array_equal(sequences.extend(0, 4096, 4096), sequences.extend(0, 4096, 256))
    with pytest.raises(TernkitError, match="takes up to 4096 tokens"):
        sequences.extend(0, 4097, 4097)
