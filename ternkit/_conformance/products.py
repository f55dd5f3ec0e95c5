"""Products, on shapes with every kind of tail."""

from functools import partial

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close, expect_reference
from ternkit._program import Builder, Program, Step, compile_on, ops
from ternkit._tensors import PACKED, Precision, Scales, Tensor
from ternkit._weights import random_matrix

# Rows, inputs, tokens.
_SHAPES = [(1, 1, 1), (17, 5, 3), (33, 576, 9), (7, 3200, 2), (19, 5460, 1), (211, 300, 65), (1901, 49, 79)]
_WHOLE_RUNS = [(608, 150, 29), (41, 35, 544)]
_COARSE = 1e-3  # tolerance


def _product(weight: Tensor, block: int, bias: Tensor | None = None) -> Program:
    b = Builder({"weight": weight} | ({"bias": bias} if bias else {}))
    rows, cols = weight.shape
    return b.finish(b.emit(ops.MatMul, rows, b.input(cols), "weight", "bias" if bias else None, block))


def _values(precision: Precision, group: int | None, block: int | None, opener: Opener) -> None:
    """Checks products against the reference. A `block` of None is a whole row."""
    backend = opener(3)
    random = np.random.default_rng(0)
    for rows, cols, tokens in _SHAPES:
        bias = random_matrix(random, (rows, 1), Precision.F32) if rows % 4 == 3 else None
        weight = random_matrix(random, (rows, cols), precision, group)
        program = _product(weight, cols if block is None else block, bias)
        x = random.standard_normal((tokens, cols)) * random.uniform(0.01, 100, (tokens, 1))
        expect_reference(backend, program, Step.of_rows(x), 2e-5, f"{rows}x{cols} times {tokens}")


def _exact_sums(precision: Precision, opener: Opener) -> None:
    """Sums must be exact, though extreme weights and inputs overflow any 16-bit lane kept too long."""
    backend = opener(2)
    random = np.random.default_rng(1)
    lowest, highest = precision.code_range
    for rows, cols, tokens in [(5, 32768, 5), (195, 4099, 67), (21, 257, 1), (200, 15, 32), (3, 1040, 11)]:
        codes = random.integers(lowest, highest + 1, (rows, cols), np.int8)
        x = random.integers(-127, 128, (tokens, cols))
        codes[0] = highest
        codes[1] = lowest
        codes[2] = 0
        x[:, 0] = 127  # a peak of 127 makes the inputs' scale 1
        x[0] = 127
        x[1:2] = -127
        weight = Tensor.from_codes(precision, codes, Scales(np.ones((1, 1), np.float32), cols))
        actual = compile_on(backend, _product(weight, cols)).run(Step.of_rows(x), None)
        expect_close(actual, (x @ codes.T.astype(np.int64)).astype(np.float32), 0, f"{rows}x{cols} times {tokens}")


def _any_batch(precision: Precision, group: int | None, block: int | None, opener: Opener) -> None:
    """Batches of 1 to 65 on three threads give the bits of single tokens on one. Zero in gives zero out."""
    random = np.random.default_rng(2)
    program = _product(random_matrix(random, (203, 300), precision, group), 300 if block is None else block)
    x = random.standard_normal((65, 300))
    x[4] = 0
    single = compile_on(opener(1), program)
    shared = compile_on(opener(3), program)
    expected = np.concatenate([single.run(Step.of_rows(row[None]), None) for row in x])
    expect_close(expected[4], np.zeros(203), 0, "a zero input")
    for tokens in range(1, 66):
        expect_close(shared.run(Step.of_rows(x[:tokens]), None), expected[:tokens], 0, f"a batch of {tokens}")


def _transposed(precision: Precision, group: int | None, coarse: bool, opener: Opener) -> None:
    backend = opener(3)
    random = np.random.default_rng(3)
    for rows, cols, tokens in _SHAPES + _WHOLE_RUNS:
        b = Builder({"weight": random_matrix(random, (rows, cols), precision, group)})
        program = b.finish(b.emit(ops.MatMulTransposed, cols, b.input(rows), "weight", coarse))
        step = Step.of_rows(random.standard_normal((tokens, rows)))
        expect_reference(backend, program, step, _COARSE if coarse else 2e-5, f"{rows}x{cols}")


def _gradient(coarse: bool, opener: Opener) -> None:
    """Checks each row of a weight's gradient alone: rare tokens have tiny gradients."""

    def gradient(threads: int) -> np.ndarray:
        total = (np.ones((rows, cols)) * sizes[:, None]).astype(np.float32)
        b = Builder({"gradient": Tensor.from_floats(total)})
        program = b.finish(b.emit(ops.MatMulGradient, 0, b.input(rows), b.input(cols), "gradient", coarse))
        backend = opener(threads)
        compile_on(backend, program).run(Step.of_rows(dy * sizes, x), None)
        backend.fetch(b.weights.values())
        return (total / sizes[:, None]).astype(np.float32)

    random = np.random.default_rng(5)
    for rows, cols, tokens in _SHAPES + _WHOLE_RUNS:
        dy = random.standard_normal((tokens, rows))
        x = random.standard_normal((tokens, cols))
        dy[:, 0] = -1  # with the next line, the largest sum that there can be
        x[:, 0] = 1
        sizes = 10 ** random.uniform(-15, 3, rows)
        expect_close(gradient(3), 1 + dy.T @ x, _COARSE if coarse else 2e-5, f"{rows}x{cols} over {tokens}")
        expect_close(gradient(1), gradient(3), 0, f"{rows}x{cols} on one thread")


def _rescore(opener: Opener) -> None:
    random = np.random.default_rng(4)
    b = Builder({"weight": random_matrix(random, (1003, 200), Precision.BF16)})
    program = b.finish(b.emit(ops.Rescore, 1003, b.input(200), b.input(1003), "weight", 50))
    step = Step.of_rows(*(random.standard_normal((3, x.width)) for x in program.inputs))
    expect_reference(opener(3), program, step, 2e-5, "the best 50 of 1003")


def _screened(opener: Opener) -> None:
    random = np.random.default_rng(4)
    b = Builder({"weight": random_matrix(random, (1003, 300), Precision.I4, 128)})
    program = b.finish(b.emit(ops.ScreenedMatMul, 1003, b.input(300), b.input(1003), "weight", 128, 20, 7))
    step = Step.of_rows(*(random.standard_normal((11, x.width)) for x in program.inputs))
    expect_reference(opener(3), program, step, 2e-5, "about 140 of 1003")


_T = Precision.T1_58
_I4 = Precision.I4
_I8 = Precision.I8
_KINDS: dict[str, tuple[Precision, int | None, int | None]] = {  # then inputs per scale, and per int8 block
    **{str(precision): (precision, None, 0) for precision in (Precision.F32, Precision.F16, Precision.BF16)},
    "t1_58-float": (_T, None, 0),
    "t1_58-groups-float": (_T, 48, 0),
    "t1_58-int8": (_T, None, None),
    "t1_58-blocks": (_T, None, 128),
    "t1_58-groups-int8": (_T, 128, None),
    "t1_58-groups-blocks": (_T, 48, 128),
    "i4-float": (_I4, 32, 0),
    "i4-blocks": (_I4, 32, 32),
    "i4-wide-blocks": (_I4, 128, 128),
    "i5-float": (Precision.I5, 48, 0),
    "i5-blocks": (Precision.I5, 48, 64),
    "i6-float": (Precision.I6, 64, 0),
    "i6-blocks": (Precision.I6, 64, 32),
    "i8-float": (_I8, 32, 0),
    "i8-blocks": (_I8, 32, 32),
    "i8-int8": (_I8, 32, None),
}
CASES: dict[str, Case] = {
    **{f"product-{name}": partial(_values, *kind) for name, kind in _KINDS.items()},
    **{f"batches-{name}": partial(_any_batch, *kind) for name, kind in _KINDS.items()},
    **{f"exact-sums-{precision}": partial(_exact_sums, precision) for precision in PACKED},
    "transposed": partial(_transposed, _T, None, False),
    "transposed-groups": partial(_transposed, _T, 48, False),
    **{f"transposed-coarse-{p}": partial(_transposed, p, 32, True) for p in (_T, Precision.I5, _I8, Precision.F32)},
    "weight-gradient": partial(_gradient, False),
    "weight-gradient-coarse": partial(_gradient, True),
    "rescore": _rescore,
    "screened": _screened,
}
