"""The ops that look at a sequence's earlier tokens: attention, and the recurrent ones."""

from dataclasses import replace
from functools import partial

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close
from ternkit._networks.positions import alibi_slopes
from ternkit._program import Backend, Builder, CacheShape, Program, ReferenceBackend, Step, compile_on, ops
from ternkit._tensors import Precision, Tensor

_HEADS = [(1, 1, 2, False), (6, 2, 20, True), (4, 1, 128, False), (3, 3, 64, False)]  # queries, keys, size, ALiBi


def _run_sequences(backend: Backend, program: Program, shape: CacheShape) -> np.ndarray:
    """Runs two sequences that share steps, one long enough to split among threads; then a copied slot.

    A model with a state copies that through a snapshot, goes on until its rings wrap, and then starts a slot anew.
    """
    random = np.random.default_rng(1)
    lengths = np.zeros(3, np.int32)
    rows = []
    executable = compile_on(backend, program)
    cache = backend.allocate_cache(shape)

    def run(*counts: int) -> None:
        slots = np.repeat(np.arange(3, dtype=np.int32), counts)
        positions = lengths[slots] + np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        step = Step.of_rows(*(random.standard_normal((len(slots), x.width)) for x in program.inputs))
        rows.append(executable.run(replace(step, slots=slots, positions=positions), cache))
        lengths[:] += counts

    run(5, 0, 270)
    run(1, 0, 1)
    run(0, 0, 1)
    lengths[1] = lengths[2]
    cache.copy(2, 1, lengths[1])
    if shape.snapshots:
        cache.copy_state(2, 3, lengths[1])
        run(0, 0, 90)
        cache.copy_state(3, 1, lengths[1])
    run(17, 2, 3)
    if shape.snapshots:
        lengths[2] = 0
        run(1, 100, 2)
        run(1, 1, 1)
    return np.concatenate(rows)


def _compare(opener: Opener, program: Program, shape: CacheShape, what: str) -> None:
    shared = _run_sequences(opener(3), program, shape)
    expect_close(shared, _run_sequences(ReferenceBackend(), program, shape), 5e-6, what)
    expect_close(shared, _run_sequences(opener(1), program, shape), 0, f"{what} on one thread")


def _attention(precision: Precision, opener: Opener) -> None:
    for heads, kv_heads, size, alibi in _HEADS:
        b = Builder({})
        q, k, v = (b.input(count * size) for count in (heads, kv_heads, kv_heads))
        program = b.finish(b.emit(ops.Attention, q.width, q, k, v, 1, size, alibi_slopes(heads) if alibi else None))
        _compare(opener, program, CacheShape(2, kv_heads, size, 3, 300, precision), f"{heads} heads of {size}")


def _window(precision: Precision, opener: Opener) -> None:
    for (heads, kv_heads, size, alibi), window in zip(_HEADS, (1, 37, 100, 16), strict=True):
        b = Builder({})
        q, k, v = (b.input(count * size) for count in (heads, kv_heads, kv_heads))
        slopes = alibi_slopes(heads) if alibi else None
        program = b.finish(b.emit(ops.WindowAttention, q.width, q, k, v, 1, size, slopes, window))
        shape = CacheShape(0, kv_heads, size, 3, 400, precision, window_layers=2, window=window, ring=288, snapshots=1)
        _compare(opener, program, shape, f"{heads} heads of {size} in a window of {window}")


def _recurrent_shape(floats: int) -> CacheShape:
    return CacheShape(0, 1, 1, 3, 400, Precision.F32, recurrent=floats, snapshots=1)


def _causal_conv(opener: Opener) -> None:
    for taps, width in [(2, 1), (4, 46), (3, 1030), (16, 64)]:
        weight = np.random.default_rng(0).standard_normal((taps, width), np.float32)
        b = Builder({"weight": Tensor.from_floats(weight)})
        program = b.finish(b.emit(ops.CausalConv, width, b.input(width), "weight", taps, 16))
        _compare(opener, program, _recurrent_shape(16 + (taps - 1) * width), f"{taps} taps on {width} columns")


def _delta_rule(opener: Opener) -> None:
    for sizes in [(1, 1, 2, 1), (2, 6, 20, 37), (1, 2, 128, 128), (3, 3, 7, 80)]:
        heads = ops.DeltaHeads(*sizes)
        log_rate = np.linspace(-4, 1, heads.value_heads, dtype=np.float32)
        b = Builder({"log_rate": Tensor.from_floats(log_rate)})
        x, decay, beta = map(b.input, (sum(heads.widths), heads.value_heads, heads.value_heads))
        program = b.finish(b.emit(ops.DeltaRule, heads.widths[2], x, decay, beta, "log_rate", heads, 16))
        _compare(opener, program, _recurrent_shape(16 + heads.state_size), str(heads))


_CACHES = (Precision.F32, Precision.F16, Precision.I8)
CASES: dict[str, Case] = {
    **{f"attention-{precision}": partial(_attention, precision) for precision in _CACHES},
    **{f"window-{precision}": partial(_window, precision) for precision in _CACHES},
    "causal-conv": _causal_conv,
    "delta-rule": _delta_rule,
}
