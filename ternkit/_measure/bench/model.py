"""A whole model's speed and memory."""

import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ternkit._base import require
from ternkit._runtime.runtime import Runtime

_CHECKED_TOKENS = 33  # enough for the kernels of long prompts


def benchmark(runtime: Runtime, prompt: int, decode: int, depth: int, repeats: int) -> dict[str, Any]:
    """Times prefill and decode, each after `depth` tokens. Speeds are medians; a spread is (max - min) / median."""
    model = runtime.language_model
    longest = depth + max(prompt, decode)
    require(prompt or decode, "there is nothing to measure: -p and -n are both 0")
    require(
        longest <= model.context,
        f"{longest} tokens do not fit the model's context of {model.context}; lower -p, -n or --depth",
    )
    ids = np.random.default_rng(0).integers(model.vocabulary, size=max(longest, _CHECKED_TOKENS), dtype=np.int32)
    _check_output(runtime, ids[: min(_CHECKED_TOKENS, model.context)])
    cache = runtime.new_cache(longest)

    def feed(tokens: np.ndarray) -> np.ndarray:
        return np.concatenate([*runtime.extend(cache, tokens, 1, exact=False)]).argmax(axis=1)

    def decode_greedily() -> None:
        token = ids[depth : depth + 1]
        for _ in range(decode):
            token = feed(token)

    def speeds(name: str, tokens: int, work: Callable[[], object]) -> dict[str, float | None]:
        rates = []
        for _ in range(repeats if tokens else 0):
            cache.truncate(depth)
            start = time.perf_counter()
            work()
            rates.append(tokens / (time.perf_counter() - start))
        median = statistics.median(rates) if rates else None
        return {f"{name}_tok_s": median, f"{name}_spread": (max(rates) - min(rates)) / median if median else None}

    if depth:
        cache.mark(depth)
        feed(ids[:depth])
    device = runtime.backend.describe()
    return {
        **speeds("prefill", prompt, lambda: feed(ids[depth : depth + prompt])),
        **speeds("decode", decode, decode_greedily),
        "peak_rss_mb": peak_resident_bytes() / 1e6,
        "prompt_tokens": prompt,
        "decode_tokens": decode,
        "depth": depth,
        "repeats": repeats,
        "batch": runtime.backend.chunk,
        "backend": device["name"],
        **{key: device[key] for key in ("device", "kernel", "threads")},
        "kv_cache": runtime.cache_precision,
        "head": "shortlist" if runtime.shortlists else "exact",
    }


def _check_output(runtime: Runtime, ids: np.ndarray) -> None:
    """Checks that a prompt run at once ends in the same finite logits as one run token by token."""
    cache = runtime.new_cache(len(ids))
    (together,) = runtime.extend(cache, ids, 1, exact=False)
    require(np.isfinite(together).all() and np.ptp(together) > 0, "the model's logits are not finite, or all the same")
    cache.truncate(0)
    for token in range(len(ids)):
        (alone,) = runtime.extend(cache, ids[token : token + 1], 1, exact=False)
    require(np.allclose(together, alone, rtol=1e-5, atol=1e-5), "prefill and decode disagree: the backend is faulty")


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's memory from before exec
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
