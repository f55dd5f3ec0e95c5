"""MLX's affine matrices: weight = code * scale + bias, with a scale and a bias for each group of inputs."""

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, require, row_blocks

_REMEDY = "convert the float checkpoint that they came from"


class AffineMatrix:
    """A matrix from MLX's `words`: uint32 (rows, cols * bits / 32), with the first code lowest."""

    def __init__(self, words: np.ndarray, scales: np.ndarray, biases: np.ndarray, shape: tuple[int, int]) -> None:
        rows, cols = shape
        misfit = f"its codes, scales and biases do not fit the shape {shape}"
        require(words.dtype == np.uint32, f"it has MLX's scales, but holds {words.dtype}, not uint32")
        require(words.ndim == scales.ndim == 2 and len(words) == len(scales) == rows, misfit)
        require(scales.size and scales.shape == biases.shape and cols % scales.shape[1] == 0, misfit)
        self.bits, rest = divmod(32 * words.shape[1], cols)
        require(self.bits and not rest, misfit)
        require(self.bits in (1, 2, 4, 8), f"MLX weights of {self.bits} bits are not ternary; {_REMEDY}")
        for values in (scales, biases):
            Tensor.from_floats(values).check_finite()
        self._words = words
        self._scales = scales
        self._biases = biases
        self._shape = shape
        codes = (np.arange(256)[:, None] >> np.arange(0, 8, self.bits)) % (1 << self.bits)
        self._codes_of_byte = codes.astype(np.float32)

    def _groups(self, rows: slice) -> np.ndarray:
        """The values of some rows: f32 (rows, groups, inputs of a group)."""
        scales = self._scales[rows, :, None].astype(np.float32)
        codes = self._codes_of_byte.take(self._words[rows].view(np.uint8), axis=0)
        return codes.reshape(*scales.shape[:2], -1) * scales + self._biases[rows, :, None].astype(np.float32)

    def floats(self) -> Tensor:
        """Its values in f32."""
        values = np.empty(self._shape, np.float32)
        for block in row_blocks(*self._shape):
            values[block] = self._groups(block).reshape(-1, self._shape[1])
        return Tensor.from_floats(values)

    def ternary(self) -> Tensor:
        """Its values as trits, with a scale for each group."""
        require(self.bits <= 2, f"MLX weights of {self.bits} bits are not ternary; {_REMEDY}")
        cols = self._shape[1]
        group = cols // self._scales.shape[1]
        peaks = np.empty(self._scales.shape, np.float32)
        parts = []
        for block in row_blocks(*self._shape):
            values = self._groups(block)
            peaks[block] = np.abs(values).max(axis=2)
            signs = np.sign(values)
            fits = np.array_equal(signs * peaks[block, :, None], values)
            require(fits, f"its MLX codes are neither binary nor ternary; {_REMEDY}")
            trits = signs.astype(np.int8).reshape(-1, cols)
            parts.append(Tensor.from_codes(Precision.T1_58, trits, Scales(peaks[block], group)).data)
        narrow = peaks.astype(self._scales.dtype)
        exact = narrow if np.array_equal(narrow.astype(np.float32), peaks) else peaks
        return Tensor(Precision.T1_58, self._shape, np.concatenate(parts), Scales(exact, group))
