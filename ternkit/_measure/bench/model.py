"""A whole model's speed and memory."""

import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from ternkit._base import TernkitError, require
from ternkit._measure.bench.figures import is_batch_independent, speedups
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime

_CHECKED_TOKENS = 65  # enough for the kernels of long prompts


class Phases:
    """A checked model that can prefill `prompt` tokens or decode `decode`, again and again, after `depth` others."""

    def __init__(self, runtime: Runtime, prompt: int, decode: int, depth: int) -> None:
        model = runtime.language_model
        longest = depth + max(prompt, decode)
        require(prompt or decode, "there is nothing to measure: -p and -n are both 0")
        require(
            longest <= model.context,
            f"{longest} tokens do not fit the model's context of {model.context}; lower -p, -n or --depth",
        )
        ids = np.random.default_rng(0).integers(model.vocabulary, size=max(longest, _CHECKED_TOKENS), dtype=np.int32)
        _check_output(runtime, ids[: min(_CHECKED_TOKENS, model.context)])
        self.runtime = runtime
        self.depth = depth
        self.tokens = {"prefill": prompt, "decode": decode}
        self.ids = ids[depth:]
        self.cache = runtime.new_cache(longest)
        if depth:
            self.cache.mark(depth)
            self._feed(ids[:depth])

    def _feed(self, tokens: np.ndarray) -> np.ndarray:
        return np.concatenate([*self.runtime.extend(self.cache, tokens, 1, exact=False)]).argmax(axis=1)

    def speed(self, phase: str) -> float:
        """Runs a phase once, and returns its tokens a second. Decoding is greedy."""
        count = self.tokens[phase]
        self.cache.truncate(self.depth)
        start = time.perf_counter()
        token = self._feed(self.ids[: count if phase == "prefill" else 1])
        for _ in range(count - 1 if phase == "decode" else 0):
            token = self._feed(token)
        return count / (time.perf_counter() - start)

    def counts(self) -> dict[str, int | None]:
        """What the backend does for a decoded token, as far as it can say."""
        self.cache.truncate(self.depth)
        try:
            costs = self.runtime.profile(Step.of_sequence(self.ids[:1], self.depth, 1), self.cache)
        except TernkitError:
            costs = []
        return {
            "dispatches_per_token": sum(cost.dispatches for cost in costs) or None,
            "barriers_per_token": sum(cost.barriers for cost in costs) if costs else None,
        }


def benchmark(phases: Phases, repeats: int, rival: Phases | None = None) -> dict[str, Any]:
    """Times both phases, in turns with any `rival`. Speeds are medians; a spread is (max - min) / median."""
    figures: dict[str, float | None] = {}
    contenders = [phases, rival] if rival else [phases]
    for phase, count in phases.tokens.items():
        figures |= {f"{phase}_tok_s": None, f"{phase}_spread": None}
        if not count:
            continue
        rates: dict[Phases, list[float]] = {each: [] for each in contenders}
        for number in range(repeats):
            for each in reversed(contenders) if number % 2 else contenders:
                rates[each].append(each.speed(phase))
        median = statistics.median(rates[phases])
        figures |= {f"{phase}_tok_s": median, f"{phase}_spread": float(np.ptp(rates[phases])) / median}
        if rival:
            figures[f"{phase}_against_tok_s"] = statistics.median(rates[rival])
            figures |= {f"{phase}_{name}": value for name, value in speedups(rates[phases], rates[rival]).items()}
    runtime = phases.runtime
    device = runtime.backend.describe()
    return {
        **figures,
        "peak_rss_mb": peak_resident_bytes() / 1e6,
        **phases.counts(),
        "prompt_tokens": phases.tokens["prefill"],
        "decode_tokens": phases.tokens["decode"],
        "depth": phases.depth,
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
    slack = 1e-5 if is_batch_independent(runtime.backend) else 0.01 * np.ptp(together)
    require(np.allclose(together, alone, rtol=1e-5, atol=slack), "prefill and decode disagree: the backend is faulty")


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's memory from before exec
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
