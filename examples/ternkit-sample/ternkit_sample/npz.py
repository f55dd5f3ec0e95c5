"""A ReLU network as arrays `w0`, `b0`, `w1`, ... with weights of shape (in, out), as scikit-learn holds them."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ternkit.plugin import MlpSpec, Source, Tensor, TernkitError, about, require, validated


def _spec(widths: list[int]) -> MlpSpec:
    relu = [{"type": "activation", "function": "relu"}]
    return validated({"widths": widths, "steps": [[], *[relu] * (len(widths) - 2), []]}, MlpSpec)


def _arrays(location: str) -> dict[str, np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(location, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name], np.float32) for name in archive}
    except (ValueError, zipfile.BadZipFile) as error:
        raise TernkitError(f"not an archive of numbers: {error}") from None


def read(location: str) -> Source:
    with about(location):  # puts the file's name before any error
        arrays = _arrays(location)
        layers = range(len(arrays) // 2)
        require(
            layers and set(arrays) == {f"{kind}{i}" for kind in "wb" for i in layers}, "it must hold w0, b0, w1, ..."
        )
        weights = {}
        for i in layers:
            require(arrays[f"w{i}"].ndim == 2 and arrays[f"b{i}"].ndim == 1, f"w{i} must be a matrix and b{i} a vector")
            weights[f"layers.{i}.weight"] = Tensor.from_floats(arrays[f"w{i}"].T)
            weights[f"layers.{i}.bias"] = Tensor.from_floats(arrays[f"b{i}"])
        # The core checks every tensor's shape against the spec.
        return Source(_spec([len(arrays["w0"]), *(len(arrays[f"b{i}"]) for i in layers)]), weights)


def write(source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    spec = source.spec
    if not isinstance(spec, MlpSpec) or spec != _spec(list(spec.widths)):
        raise TernkitError("format npz holds only linear layers with ReLU between them")
    arrays = {}
    for i in range(len(spec.widths) - 1):
        arrays[f"w{i}"] = source.weights[f"layers.{i}.weight"].floats().T
        arrays[f"b{i}"] = source.weights[f"layers.{i}.bias"].floats().ravel()
    with path.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)
    return {}  # f32 holds every value, so no tensor changed
