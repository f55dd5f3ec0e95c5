"""MLX's affine matrices, as Bonsai uses them: weight = code * scale + bias, with both for each group of inputs."""

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, require, row_blocks


def from_mlx(words: np.ndarray, scales: np.ndarray, biases: np.ndarray, shape: tuple[int, int]) -> Tensor:
    """A ternary tensor from MLX's `words`: uint32 (rows, cols * bits / 32), with the first code lowest."""
    rows, cols = shape
    misfit = f"its codes, scales and biases do not fit the shape {shape}"
    require(words.dtype == np.uint32, f"it has MLX's scales, but holds {words.dtype}, not uint32")
    require(words.ndim == scales.ndim == 2 and len(words) == len(scales) == rows, misfit)
    require(scales.size and scales.shape == biases.shape and cols % scales.shape[1] == 0, misfit)
    bits, rest = divmod(32 * words.shape[1], cols)
    require(bits and not rest, misfit)
    require(bits <= 2, f"MLX weights of {bits} bits are not ternary; convert the float checkpoint that they came from")
    for values in (scales, biases):
        Tensor.from_floats(values).check_finite()

    group = cols // scales.shape[1]
    codes_of_byte = ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % (1 << bits)).astype(np.float32)
    peaks = np.empty(scales.shape, np.float32)
    parts = []
    for block in row_blocks(rows, cols):
        codes = codes_of_byte.take(words[block].view(np.uint8), axis=0).reshape(-1, scales.shape[1], group)
        values = codes * scales[block, :, None].astype(np.float32) + biases[block, :, None].astype(np.float32)
        peaks[block] = np.abs(values).max(axis=2)
        signs = np.sign(values)
        fits = np.array_equal(signs * peaks[block, :, None], values)
        require(fits, "its MLX codes are neither binary nor ternary; convert the float checkpoint that they came from")
        trits = signs.astype(np.int8).reshape(-1, cols)
        parts.append(Tensor.from_codes(Precision.T1_58, trits, Scales(peaks[block], group)).data)
    narrow = peaks.astype(scales.dtype)
    exact = narrow if np.array_equal(narrow.astype(np.float32), peaks) else peaks
    return Tensor(Precision.T1_58, shape, np.concatenate(parts), Scales(exact, group))
