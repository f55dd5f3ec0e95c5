"""Chooses a kernel tier, and ties the engine, the weights and the programs together."""

import platform
import time
from typing import Any

from ternkit.plugin import Backend, CacheMemory, CacheShape, Executable, Program, require
from ternkit_cpu._cache import Cache
from ternkit_cpu._engine import Engine
from ternkit_cpu._executable import CpuExecutable
from ternkit_cpu._memory import allocate
from ternkit_cpu._native import FORMATS, address, lib, tiers
from ternkit_cpu._rules import RULES
from ternkit_cpu._weights import PanelStore

_TIERS = {
    "cpu-avx2": ("avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-zen", "amx"),
    "cpu-neon": ("neon", "neon-dot", "neon-i8mm"),
    "cpu-portable": ("portable",),
}
# These have one instruction for a byte dot product.
_FUSED_DOT = ("avx-vnni", "avx512-vnni", "avx512-zen", "amx", "neon-dot", "neon-i8mm")
_STREAM_BYTES = 512 << 20  # beyond any cache


class CpuBackend(Backend):
    ops = frozenset(RULES)
    precisions = frozenset(FORMATS)
    chunk = 512

    def __init__(self, name: str, kernel: str | None, threads: int) -> None:
        self._kernels = [tier for tier in tiers() if tier in _TIERS[name]]
        usable = [tier for tier in self._kernels if kernel in (None, tier)]
        runnable = f"this processor runs {', '.join(tiers())}"
        require(usable, f"it has no kernel {kernel!r} here; {runnable}" if kernel else runnable)
        self._name = name
        self._engine = Engine(usable[-1], threads)
        self._store = PanelStore(self._engine)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "device": f"{platform.machine()} CPU",
            "kernel": self._engine.tier,
            "kernels": list(self._kernels),
            "threads": self._engine.threads,
            "int8_dot": True,
            "int8_dot_accelerated": self._engine.tier in _FUSED_DOT,
        }

    def compile(self, program: Program) -> Executable:
        return CpuExecutable(program, self._engine, self._store)

    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        return Cache(shape)

    def memory_bandwidth(self) -> float:
        (memory,) = allocate([_STREAM_BYTES], "measuring bandwidth")
        memory.fill(1)  # untouched pages would all be one page of zeros
        pool = self._engine.pool
        seconds = []
        with pool.lock:
            for _ in range(7):
                start = time.perf_counter()
                lib.tk_stream(pool.handle, address(memory), len(memory))
                seconds.append(time.perf_counter() - start)
        return len(memory) / min(seconds)
