"""Perplexity over whole windows of a text."""

import math
from dataclasses import dataclass

import numpy as np

from ternkit._errors import require
from ternkit._probe import log_softmax
from ternkit._progress import progress_bar
from ternkit._runtime import Runtime


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    context: int
    chunks: int
    tokens: int  # scored


def perplexity(runtime: Runtime, ids: list[int], context: int, chunks: int | None = None) -> Perplexity:
    """Cuts `ids` into windows of `context`, and scores every token of a window but the first."""
    longest, available = runtime.spec.context, len(ids) // max(context, 1)
    require(2 <= context <= longest, f"--context must be between 2 and the model's {longest}, not {context}")
    require(available, f"the text has {len(ids)} tokens, fewer than one window of {context}; lower --context")
    require(
        chunks is None or chunks <= available, f"the text has {available} windows of {context} tokens, not {chunks}"
    )
    windows, cache, loss = chunks or available, runtime.new_cache(context), 0.0
    with progress_bar("Scoring", windows) as advance:
        for start in range(0, windows * context, context):
            window = runtime.checked_ids(ids[start : start + context])
            cache.truncate(0)
            rows = (row for part in runtime.extend(cache, window[:-1], context - 1) for row in part)
            loss -= sum(float(log_softmax(row)[target]) for row, target in zip(rows, window[1:], strict=True))
            advance(1)
    require(math.isfinite(loss), "the model computed NaN or infinity: its weights are broken")
    scored = windows * (context - 1)
    return Perplexity(float(np.exp(min(loss / scored, 700))), context, windows, scored)
