"""The ops of a mixture of experts."""

from functools import partial

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close, expect_reference
from ternkit._program import Builder, ReferenceBackend, Step, compile_on, ops
from ternkit._tensors import Precision
from ternkit._weights import random_matrix


def _routes(random: np.random.Generator, tokens: int, experts: int, chosen: int) -> np.ndarray:
    """A Route's result in which low numbers are far more common, as some experts are."""
    numbers = np.argsort(random.random((tokens, experts)) * np.arange(1, experts + 1), axis=1)[:, :chosen]
    return np.concatenate([numbers, random.random((tokens, chosen))], axis=1)


def _route(opener: Opener) -> None:
    random = np.random.default_rng(0)
    for experts, chosen, renormalize in [(1, 1, True), (7, 7, False), (37, 3, False), (256, 8, True)]:
        b = Builder({})
        program = b.finish(b.emit(ops.Route, 2 * chosen, b.input(experts), renormalize))
        logits = np.round(random.standard_normal((40, experts)) * 8) / 2  # with many ties
        actual = compile_on(opener(3), program).run(Step.of_rows(logits), None)
        expected = ReferenceBackend().compile(program).run(Step.of_rows(logits), None)
        expect_close(actual[:, :chosen], expected[:, :chosen], 0, f"{chosen} numbers of {experts}")
        expect_close(actual[:, chosen:], expected[:, chosen:], 1e-6, f"{chosen} probabilities of {experts}")


def _weighted_sum(opener: Opener) -> None:
    random = np.random.default_rng(0)
    for chosen, width in [(1, 2), (3, 46), (8, 1030)]:
        b = Builder({})
        program = b.finish(b.emit(ops.WeightedSum, width, b.input(chosen * width), b.input(2 * chosen)))
        step = Step.of_rows(random.standard_normal((19, chosen * width)), _routes(random, 19, 9, chosen))
        expect_reference(opener(3), program, step, 1e-6, f"{chosen} results of {width}")


def _product(precision: Precision, block: int, opener: Opener) -> None:
    """Each size runs on an input that a token's experts share, and on one for each."""
    random = np.random.default_rng(0)
    backend = opener(3)
    for experts, chosen, rows, cols, group in [(1, 1, 3, 5, None), (9, 3, 40, 200, 32), (5, 2, 256, 384, 128)]:
        weight = random_matrix(random, (experts * rows, cols), precision, group)
        routes = _routes(random, 70, experts, chosen)
        for inputs in (1, chosen):
            b = Builder({"weight": weight})
            operands = (b.input(inputs * cols), b.input(2 * chosen))
            program = b.finish(b.emit(ops.ExpertMatMul, chosen * rows, *operands, "weight", experts, block))
            step = Step.of_rows(random.standard_normal((70, inputs * cols)), routes)
            what = f"{chosen} of {experts} experts of {rows}x{cols}, on {inputs} inputs"
            expect_reference(backend, program, step, 5e-6, what)
            together = compile_on(backend, program).run(step, None)
            alone = compile_on(opener(1), program)
            parts = [alone.run(step.part(start, end), None) for start, end in [(0, 1), (1, 4), (4, 70)]]
            expect_close(np.concatenate(parts), together, 0, f"{what}, in smaller steps")


CASES: dict[str, Case] = {
    "route": _route,
    "weighted-sum": _weighted_sum,
    "experts-f32": partial(_product, Precision.F32, 0),
    "experts-bf16": partial(_product, Precision.BF16, 0),
    "experts-t1_58-float": partial(_product, Precision.T1_58, 0),
    "experts-t1_58-blocks": partial(_product, Precision.T1_58, 128),
    "experts-i4-blocks": partial(_product, Precision.I4, 32),
    "experts-i8-blocks": partial(_product, Precision.I8, 32),
}
