"""A large float output head, approximated so that generation reads a quarter of it.

All rows are scored coarsely and the best again exactly. A few directions hold most of a real head's
weight and of its input's; rounding them along with the rest would make the error seven times as large.
So they are kept in floats, and only what remains is rounded to i4.

A large vocabulary is screened before that, on the upper two bits of the i4 codes, which halves the bytes again.
"""

import numpy as np

from ternkit._networks.layers import Parameter
from ternkit._program import Buffer, Builder, ops
from ternkit._tensors import Precision, Scales, Tensor, quantize, row_blocks

KEEP = 1024  # rows scored exactly
KEEP_SCREENED = 256  # the same after screening, whose own error is the larger
PASS_SCREENING = 16384  # rows, on average, that are scored with all four bits
# head = LOADINGS @ BASIS + COARSE, and REMOVAL = -BASIS.T
NAMES = ("head.basis", "head.removal", "head.loadings", "head.coarse")
BASIS, REMOVAL, LOADINGS, COARSE = NAMES
_RANK = 16
_GROUP = 128
_STRIDE = 61  # of the sample that sets screening's bar. A prime does not fall in step with any pattern in a vocabulary
_SAMPLE = 4096  # rows that the directions are found from


def parameters(vocabulary: int, width: int) -> list[Parameter]:
    shapes = [(_RANK, width), (width, _RANK), (vocabulary, _RANK), (vocabulary, width)]
    return [Parameter(name, shape, "table") for name, shape in zip(NAMES, shapes, strict=True)]


def suits(vocabulary: int, width: int) -> bool:
    return vocabulary >= 16 * KEEP and width >= 4 * _RANK


def emit(b: Builder, x: Buffer, head: Parameter) -> Buffer:
    vocabulary = head.shape[0]
    main = b.emit(ops.MatMul, _RANK, x, BASIS)
    rest = b.emit(ops.Add, x.width, x, b.emit(ops.MatMul, x.width, main, REMOVAL))
    prior = b.emit(ops.MatMul, vocabulary, main, LOADINGS)
    if b.screened and vocabulary >= 3 * PASS_SCREENING:
        scores = b.emit(ops.ScreenedMatMul, vocabulary, rest, prior, COARSE, _GROUP, PASS_SCREENING // _STRIDE, _STRIDE)
        return b.emit(ops.Rescore, vocabulary, x, scores, head.name, KEEP_SCREENED)
    scores = b.emit(ops.Add, vocabulary, b.emit(ops.MatMul, vocabulary, rest, COARSE, None, _GROUP), prior)
    return b.emit(ops.Rescore, vocabulary, x, scores, head.name, KEEP)


def derive(head: Tensor) -> dict[str, Tensor]:
    """The four tensors of `NAMES` that approximate a float head."""
    rows, cols = head.shape
    sample = head.floats(np.linspace(0, rows - 1, _SAMPLE).astype(int)).astype(np.float64)
    directions = np.random.default_rng(0).standard_normal((cols, _RANK))
    for _ in range(8):  # subspace iteration
        directions = np.linalg.qr(sample.T @ (sample @ directions)).Q
    basis = directions.T.astype(np.float32)

    loadings = np.empty((rows, _RANK), Precision.F16.dtype)
    group = min(_GROUP, cols)
    codes = np.empty((rows, -(-cols // 2)), np.uint8)
    scales = np.empty((rows, -(-cols // group)), Precision.BF16.dtype)
    for block in row_blocks(rows, cols):
        values = head.floats(block)
        main = values @ basis.T
        loadings[block] = quantize(Tensor.from_floats(main), Precision.F16).data
        rest = quantize(Tensor.from_floats(values - main @ basis), Precision.I4, group)
        assert rest.scales
        codes[block] = rest.data
        scales[block] = rest.scales.values
    floats = {BASIS: basis, REMOVAL: -basis.T, LOADINGS: loadings}
    coarse = Tensor(Precision.I4, head.shape, codes, Scales(scales, group))
    return {name: Tensor.from_floats(values) for name, values in floats.items()} | {COARSE: coarse}
