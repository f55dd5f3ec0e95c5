"""A short test of one backend's results and speed, for a bug report."""

import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from ternkit._base import TernkitError, progress_bar
from ternkit._conformance import CASES
from ternkit._conformance.compare import Opener
from ternkit._measure.bench.layers import Contender, Method, measure
from ternkit._measure.bench.workloads import Sizes, Workload
from ternkit._program import Backend

# Every backend has the ops of these.
_CASES = """
    exact-sums-t1_58 product-t1_58-groups-blocks product-i4-blocks product-bf16 attention-f16 rescore model-bitnet
"""
_PRODUCTS = [("matmul_q_i8", 1), ("matmul_q_i8", 128), ("matmul", 1), ("matmul", 128)]  # with their tokens
_SIDE = 2560  # of the weights: the width of BitNet 2B4T


def report(opener: Opener, threads: int) -> dict[str, Any]:
    """Each of its `checks` has a `failure`, or None. It names no user, host or path."""
    backend = opener(threads)
    jobs: dict[str, Callable[[], dict[str, float] | None]] = {
        name: partial(CASES[name], opener) for name in _CASES.split()
    }
    jobs |= {f"{name}, n={tokens}": partial(_speed, backend, name, tokens) for name, tokens in _PRODUCTS}
    checks: list[dict[str, Any]] = []
    with progress_bar("Checking", len(jobs)) as advance:
        for name, job in jobs.items():
            try:
                checks.append({"check": name, "passed": True, "failure": None, **(job() or {})})
            except (AssertionError, TernkitError) as error:
                checks.append({"check": name, "passed": False, "failure": str(error)})
            advance(1)
    system = {"ternkit": version("ternkit"), "python": platform.python_version(), "system": platform.platform()}
    return {"system": system, "backend": backend.describe(), "checks": checks}


def _speed(backend: Backend, name: str, tokens: int) -> dict[str, float]:
    workload = Workload.named(name, Sizes({"m": _SIDE, "k": _SIDE, "n": tokens, "f16": 1}))
    method = Method(rounds=3, warmup=1, inner=8 if tokens == 1 else 1, cold=False, bandwidth=None)
    row = measure(method, Contender(workload, backend), None)
    return {key: row[key] for key in ("ms", "gflops", "gb_s")}
