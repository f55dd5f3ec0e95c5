"""A ternary CNN's accuracy on scikit-learn's digits, and with --col2im the size from which threads help col2im."""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ternkit
from common import Targets
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.backend import Executable
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._tensors.tensor import Tensor
from ternkit_cpu import _lowering

FILTERS = 16


def digits() -> None:
    """Five folds, so every image is held out once."""
    from sklearn.datasets import load_digits  # type: ignore[import-untyped]

    data = load_digits()
    targets = Targets()
    folds = np.array_split(np.random.default_rng(1).permutation(len(data.target)), 5)
    for precision in ("t1_58", "f32"):
        scores = []
        for seed, held in enumerate(folds):
            with tempfile.TemporaryDirectory() as folder:
                table = Path(folder, "digits.npz")
                path = Path(folder, "digits.nnmodel")
                np.savez(table, x=np.delete(data.images, held, 0), y=np.delete(data.target, held))
                ternkit.train(table, 300, image="8x8", save=path, precision=precision, seed=seed)
                scores.append((ternkit.load(path).predict(data.images[held]).argmax(1) == data.target[held]).mean())
                size = path.stat().st_size
        print(f"{precision}: {size:,} bytes, mean {np.mean(scores):.2%}, folds", *(f"{s:.2%}" for s in scores))
        targets.at_least(f"{precision}, the worst fold", min(scores), 0.97)
    targets.finish()


def col2im() -> None:
    """A convolution's input gradient, 5 times a call, with col2im on one thread and on all, in turns."""
    backend = open_backend("cpu")
    random = np.random.default_rng(0)
    print(backend.describe()["kernel"], backend.describe()["threads"], "threads; serial below", _lowering.SERIAL_BELOW)

    def compiled(window: ops.Window, serial_below: int) -> Executable:
        _lowering.SERIAL_BELOW = serial_below
        b = Builder({"weight": Tensor.from_floats(random.standard_normal((FILTERS, window.patch), np.float32))})
        dy = b.input(math.prod(window.positions) * FILTERS)
        results = [b.emit(ops.ConvTransposed, math.prod(window.image), dy, "weight", window) for _ in range(5)]
        return backend.compile(b.finish(results[-1]))

    for channels in (3, 16):
        window = ops.Window((8, 8, channels), (3, 3), (1, 1), (1, 1))
        pair = compiled(window, 2**31 - 1), compiled(window, 0)
        for images in (1, 2, 3, 4, 6, 8, 12, 16, 28):
            step = Step.of_rows(random.standard_normal((images, 64 * FILTERS)))
            seconds = np.zeros((201, 2))
            for number, row in enumerate(seconds):
                for side in (number % 2, 1 - number % 2):
                    start = time.perf_counter()
                    pair[side].run(step, None)
                    row[side] = (time.perf_counter() - start) / 5
            serial, shared = seconds.min(axis=0)
            median = np.median(seconds[:, 0] / seconds[:, 1])
            print(
                f"{channels:2} channels, {images * 64 * window.patch:7,} values: at best {serial * 1e6:6.1f} us serial,"
                f" and {serial / shared:.2f} times as fast on threads; median {median:.2f}"
            )


if __name__ == "__main__":
    (col2im if "--col2im" in sys.argv else digits)()
