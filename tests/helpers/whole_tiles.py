"""Products whose rows are whole steps of the tile unit, which the ragged shapes of the conformance suite seldom are."""

import numpy as np

from ternkit._conformance.compare import expect_reference
from ternkit._conformance.products import _product
from ternkit._plugins.backends import open_backend
from ternkit._program.program import Step
from ternkit._tensors.precision import Precision
from ternkit._weights.synthetic import random_matrix

# Precision, inputs, inputs to a weight scale, inputs to an input scale.
KINDS = [
    (Precision.T1_58, 64, None, 64),
    (Precision.T1_58, 443, None, 443),
    (Precision.T1_58, 448, 128, 448),
    (Precision.T1_58, 448, 256, 128),
    (Precision.I4, 224, 32, 32),
    (Precision.I4, 224, 128, 128),
    (Precision.I5, 224, 64, 64),
    (Precision.I6, 224, 32, 32),
    (Precision.I8, 224, 64, 32),
]


def check(name):
    """Any batch gives the bits of single tokens, which go by vectors."""
    random = np.random.default_rng(0)
    backend = open_backend(name, 3)
    for precision, cols, group, block in KINDS:
        for rows in (7, 75, 96):
            bias = random_matrix(random, (rows, 1), Precision.F32) if rows % 2 else None
            program = _product(random_matrix(random, (rows, cols), precision, group), block, bias)
            product = backend.compile(program)
            x = random.standard_normal((100, cols))
            expect_reference(backend, program, Step.of_rows(x), 2e-5, f"{precision} {rows}x{cols}")
            singly = np.concatenate([product.run(Step.of_rows(row[None]), None) for row in x])
            for tokens in (2, 3, 15, 16, 17, 31, 32, 34, 35, 49, 64, 100):
                batch = product.run(Step.of_rows(x[:tokens]), None)
                assert np.array_equal(batch, singly[:tokens]), (precision, rows, cols, tokens)
