"""Convolution and pooling, and their gradients."""

import numpy as np

from ternkit._program import ops
from ternkit._program.reference.forward import Context, Rule, product


def _taps(w: ops.Window) -> list[tuple[slice, slice, slice]]:
    """For each pixel of the kernel, row by row: where it falls on a batch of padded images."""
    down, across = w.positions
    high, wide = w.stride
    return [
        (slice(None), slice(i, i + high * down, high), slice(j, j + wide * across, wide))
        for i, j in np.ndindex(w.kernel)
    ]


def im2col(x: np.ndarray, w: ops.Window) -> np.ndarray:
    """(images, size) to (images * positions, kernel pixels, channels)."""
    images = np.pad(x.reshape(-1, *w.image), [(0, 0), *((edge, edge) for edge in w.padding), (0, 0)])
    return np.stack([images[tap].reshape(-1, w.image[2]) for tap in _taps(w)], axis=1)


def col2im(patches: np.ndarray, w: ops.Window) -> np.ndarray:
    """The transpose of im2col: values that came from one pixel are added."""
    height, width, channels = w.image
    top, left = w.padding
    taps = _taps(w)
    patches = patches.reshape(-1, *w.positions, len(taps), channels)
    images = np.zeros((len(patches), height + 2 * top, width + 2 * left, channels))
    for number, tap in enumerate(taps):
        images[tap] += patches[..., number, :]
    return images[:, top : top + height, left : left + width].reshape(-1, height * width * channels)


def _conv(op: ops.Conv, c: Context) -> np.ndarray:
    patches = im2col(c[op.x], op.window).reshape(-1, op.window.patch)
    return (product(patches, c.matrix(op.weight)) + c.vector(op.bias)).reshape(-1, op.out.width)


def _conv_transposed(op: ops.ConvTransposed, c: Context) -> np.ndarray:
    weight = c.matrix(op.weight).floats()
    return col2im(c[op.x].reshape(-1, len(weight)) @ weight, op.window)


def _conv_gradient(op: ops.ConvGradient, c: Context) -> None:
    gradient = c.weights[op.gradient].data
    gradient += c[op.dy].reshape(-1, len(gradient)).T @ im2col(c[op.x], op.window).reshape(-1, op.window.patch)


def _pool(op: ops.Pool, c: Context) -> np.ndarray:
    patches = im2col(c[op.x], op.window)
    return (patches.max(axis=1) if op.largest else patches.mean(axis=1)).reshape(-1, op.out.width)


def _pool_gradient(op: ops.PoolGradient, c: Context) -> np.ndarray:
    patches = im2col(c[op.x], op.window)
    _, area, channels = patches.shape
    first = np.arange(area)[:, None] == patches.argmax(axis=1, keepdims=True)
    shares = first if op.largest else np.full(patches.shape, 1 / area)
    return col2im(shares * c[op.dy].reshape(-1, 1, channels), op.window)


RULES: dict[type[ops.Op], Rule] = {
    ops.Conv: _conv,
    ops.ConvTransposed: _conv_transposed,
    ops.ConvGradient: _conv_gradient,
    ops.Pool: _pool,
    ops.PoolGradient: _pool_gradient,
}
