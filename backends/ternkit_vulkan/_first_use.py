"""Checks a device and driver on their first use. One that miscompiles a shader would just write worse text."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from ternkit.plugin import (
    Backend,
    Builder,
    Parameter,
    Precision,
    ReferenceBackend,
    Scales,
    Step,
    Tensor,
    TransformerSpec,
    ops,
    parameters_of,
    quantize,
    require,
    validated,
)
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._kernels import Kernel
from ternkit_vulkan._saved import save, saved_path

_STEPS = (130, 3, 1)  # tokens: each takes other shaders
_TOLERANCE = 0.02  # for most rows. Rounding to int8, or a choice between two experts, can magnify the last bit of a sum
_ATTENTION = {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 32, "rope": {"columns": 32}}
_DELTA_NET = {"type": "delta_net", "key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 32}
_BITNET = {"mixer": _ATTENTION | {"sub_norm": {}}, "ffn": {"width": 128, "activation": "relu2", "sub_norm": {}}}
_WINDOWED = {"mixer": _ATTENTION | {"window": 40, "head_norm_epsilon": 1e-6}, "ffn": {"width": 128}}
_ROTATION = {"block": 32, "layers": ["blocks.0.attention.q", "blocks.0.ffn.down"], "signs": ["+--+" * 32]}
_EXPERTS = {"mixer": _DELTA_NET, "ffn": {"width": 128, "experts": {"count": 4, "chosen": 2}}}
_Layers = dict[str, tuple[dict[str, Any], int]]  # a spec's fields, and the inputs per scale or 0 for a row
_LAYERS: _Layers = {
    "a BitNet layer": ({"blocks": [_BITNET], "int8_inputs": {}}, 0),
    "a rotated layer with a window": ({"blocks": [_WINDOWED], "rotation": _ROTATION}, 64),
    "a delta net with experts": ({"blocks": [_EXPERTS]}, 64),
}
_passed: set[Path] = set()  # for a user without a cache folder


def check_once(gpu: Gpu, kernel: Kernel, open_backend: Callable[[], Backend]) -> None:
    """Raises TernkitError if a result is wrong. A pass is remembered for this driver, kernel and set of shaders.

    A software device gets no layers: it would compile them for half a minute, and the project's tests run on it.
    """
    checksum = zlib.crc32(repr(kernel).encode())
    for shader in sorted((files("ternkit_vulkan") / "spirv").iterdir(), key=lambda path: path.name):
        checksum = zlib.crc32(shader.read_bytes(), checksum)
    mark = saved_path(gpu, f"{checksum:08x}.passed")
    with suppress(OSError):
        if mark in _passed or mark.exists():
            return
    wrong = next(_faults(open_backend(), {} if gpu.kind == "software" else _LAYERS), None)
    remedy = "update its driver" + (", or try --backend vulkan:plain" if kernel.name != "plain" else "")
    require(not wrong, f"{gpu.name} computes {wrong}; {remedy}")
    _passed.add(mark)
    with suppress(OSError):
        save(mark, b"")


def _faults(backend: Backend, layers: _Layers) -> Iterator[str]:
    if not _sums_are_exact(backend):
        yield "wrong sums"
    for name, (fields, group) in layers.items():
        spec = validated({"vocabulary": 64, "context": 256, "width": 128, "layers": 1} | fields, TransformerSpec)
        random = np.random.default_rng(0)
        weights = {parameter.name: _random_weight(random, parameter, group) for parameter in parameters_of(spec)}
        results = zip(*(_logits(each, spec, weights) for each in (backend, ReferenceBackend())), strict=True)
        for actual, expected in results:
            errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
            if not np.quantile(errors, 0.95) <= _TOLERANCE:
                yield f"{name} wrongly"


def _sums_are_exact(backend: Backend) -> bool:
    random = np.random.default_rng(0)
    codes = random.integers(-1, 2, (19, 1100), np.int8)
    x = random.integers(-127, 128, (max(_STEPS), 1100))
    x[:, 0] = 127  # which makes the inputs' scale 1
    b = Builder({"weight": Tensor.from_codes(Precision.T1_58, codes, Scales(np.ones((1, 1), np.float32), 1100))})
    product = backend.compile(b.finish(b.emit(ops.MatMul, 19, b.input(1100), "weight", None, 1100)))
    return all(np.array_equal(product.run(Step.of_rows(x[:count]), None), x[:count] @ codes.T) for count in _STEPS)


def _random_weight(random: np.random.Generator, parameter: Parameter, group: int) -> Tensor:
    values = random.standard_normal(parameter.shape, np.float32)
    if parameter.role == "gain":
        return Tensor.from_floats(1 + values / 4)
    floats = Tensor.from_floats(values / np.float32(np.sqrt(parameter.shape[1])))
    return quantize(floats, Precision.T1_58, group) if parameter.role == "linear" else floats


def _logits(backend: Backend, spec: TransformerSpec, weights: dict[str, Tensor]) -> Iterator[np.ndarray]:
    """Of each step of one sequence."""
    network = spec.network()
    b = Builder(weights)
    executable = backend.compile(b.finish(network(b)))
    cache = backend.allocate_cache(network.cache_shape(1, sum(_STEPS), Precision.F16, max(_STEPS)))
    ids = np.random.default_rng(1).integers(spec.vocabulary, size=sum(_STEPS))
    start = 0
    for count in _STEPS:
        yield executable.run(Step.of_sequence(ids[start : start + count], start, count), cache)
        start += count
