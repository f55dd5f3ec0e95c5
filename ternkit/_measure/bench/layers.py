"""Checks a workload on a backend, then times it alone or in turns with a rival."""

import statistics
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ternkit._base import require
from ternkit._measure.bench.figures import is_batch_independent, resident_bytes, speedups
from ternkit._measure.bench.workloads import Workload
from ternkit._program import Backend, Builder, CacheMemory, ReferenceBackend, Step, compile_on, ops
from ternkit._tensors import Precision, Tensor
from ternkit._training.gradients import gradient_of
from ternkit._weights import random_weights, relative_difference

_COLD_BYTES = 512 << 20  # beyond any cache
_MAX_COPIES = 4096
_F16_ERROR = 2**-10  # the most that rounding changes a value, even toward zero


@dataclass(frozen=True)
class Method:
    rounds: int  # timings
    warmup: int  # untimed rounds before them
    inner: int  # runs in each timing
    cold: bool  # take the weights from memory, not from a cache
    bandwidth: float | None  # of the device's memory, in bytes a second


@dataclass(frozen=True)
class Contender:
    workload: Workload
    backend: Backend


def measure(method: Method, first: Contender, rival: Contender | None) -> dict[str, Any]:
    """One row of the report. `ms` is the best round, and `speedup` the median of the rival's time over the first's."""
    trials = [_Trial(method, contender) for contender in (first, rival) if contender]
    for number in range(method.warmup + method.rounds):
        for trial in reversed(trials) if number % 2 else trials:
            trial.run()
    times = [trial.seconds[method.warmup :] for trial in trials]
    trial = trials[0]
    workload = first.workload
    device = first.backend.describe()
    best = min(times[0])
    rate = trial.bytes / best
    row = {
        "name": workload.name,
        "backward": workload.backward,
        "shape": workload.shape,
        "backend": device["name"],
        **{key: device[key] for key in ("device", "kernel", "threads")},
        "cold": method.cold and workload.has_products,
        "ms": best * 1e3,
        "median_ms": statistics.median(times[0]) * 1e3,
        "gflops": workload.flops / best / 1e9 if workload.counts_flops and workload.flops else None,
        "gb_s": rate / 1e9,
        "bandwidth_share": rate / method.bandwidth if method.bandwidth else None,
        "error": trial.error,
        "hash": trial.hash,
    }
    if rival:
        row["against"] = f"{rival.workload.name} on {rival.backend.describe()['kernel']}"
        row["against_ms"] = min(times[1]) * 1e3
        row |= speedups(times[1], times[0])
    return row


class _Trial:
    """A workload's timings. A timing's runs are one program, to share the cost of a Python call."""

    def __init__(self, method: Method, contender: Contender) -> None:
        workload = contender.workload
        backend = contender.backend
        random = np.random.default_rng(0)
        weights = random_weights(random, workload.parameters, workload.precision, workload.group)
        if workload.backward:
            weights |= {
                gradient_of(p.name): Tensor.from_floats(np.zeros(p.shape, np.float32)) for p in workload.parameters
            }
        order = np.arange(workload.tokens, dtype=np.int32)
        length = workload.tokens // workload.sequences
        x = random.standard_normal((workload.tokens, workload.width), np.float32)
        self._step = Step(np.zeros_like(order), order // length, order % length + workload.depth, order)
        self.seconds: list[float] = []

        self._cache = _filled_cache(workload, backend)
        once = workload.program([weights], 1)
        reference = ReferenceBackend(backend.describe()["threads"])
        shapes = [(workload.tokens, x.width) for x in once.inputs[2:]]
        self._step = replace(self._step, inputs=(x, x, *(random.standard_normal(s, np.float32) for s in shapes)))
        result = compile_on(backend, once).run(self._step, self._cache)
        expected = reference.compile(once).run(self._step, _filled_cache(workload, reference))
        self.error = relative_difference(result, expected)
        self.hash = f"{zlib.crc32(result.tobytes()):08x}"
        rounds_inputs = workload.precision is Precision.F16 and not is_batch_independent(backend)
        is_right = self.error <= max(workload.tolerance, _F16_ERROR * rounds_inputs)
        require(is_right, f"{workload.name} differs from the reference by {self.error:.2g}: not timing it")

        weight_bytes = sum(map(resident_bytes, weights.values()))
        self.bytes = weight_bytes + workload.cache_bytes + x.nbytes + result.nbytes
        copies = [weights]
        if method.cold and workload.has_products:
            copies += [_copy(weights) for _ in range(min(_MAX_COPIES, _COLD_BYTES // weight_bytes))]
        self._runs = -(-method.inner // len(copies)) * len(copies)
        self._executable = compile_on(backend, workload.program(copies, self._runs))

    def run(self) -> None:
        self.seconds.append(self._executable.time(self._step, self._cache) / self._runs)


def _filled_cache(workload: Workload, backend: Backend) -> CacheMemory | None:
    """A KV cache with the same random keys and values, to the workload's depth, on every backend."""
    shape = workload.cache
    if not shape:
        return None
    cache = backend.allocate_cache(shape)
    b = Builder({})
    random = np.random.default_rng(1)
    x = b.input(shape.kv_heads * shape.head_dim)
    fill = compile_on(backend, b.finish(b.emit(ops.Attention, x.width, x, x, x, 0, shape.head_dim)))
    for start in range(0, workload.depth, Backend.chunk):
        count = min(Backend.chunk, workload.depth - start)
        step = Step.of_sequence(np.zeros(count), start, 0)
        fill.run(replace(step, inputs=(random.standard_normal((count, x.width), np.float32),)), cache)
    for slot in range(1, shape.slots):
        cache.copy(0, slot, workload.depth)
    return cache


def _copy(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: replace(tensor, data=tensor.data.copy()) for name, tensor in weights.items()}
