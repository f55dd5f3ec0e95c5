"""Perplexity over whole windows of a text."""

from array import array
from dataclasses import dataclass

import numpy as np

from ternkit._base import progress_bar, require
from ternkit._model import Model, runtime_of
from ternkit._tensors import check_result, log_softmax
from ternkit._text.corpus import encoded
from ternkit._text.input import Input


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    context: int
    chunks: int
    tokens: int  # scored


def perplexity(model: Model, text: Input, context: int, chunks: int | None = None) -> Perplexity:
    """Cuts the text into windows of `context` tokens, and scores every token of a window but the first."""
    runtime = runtime_of(model)
    longest = runtime.language_model.context
    require(2 <= context <= longest, f"--context must be between 2 and the model's {longest}, not {context}")
    ids = array("I")
    for part in encoded(model.tokenizer, text.blocks(), text):
        ids.extend(part)
        if chunks and len(ids) >= chunks * context:
            break
    available = len(ids) // context
    require(available, f"the text has {len(ids)} tokens, fewer than one window of {context}; lower --context")
    windows = chunks or available
    require(windows <= available, f"the text has {available} windows of {context} tokens, not {chunks}")
    cache = runtime.new_cache(context)
    loss = 0.0
    with progress_bar("Scoring", windows) as advance:
        for start in range(0, windows * context, context):
            window = runtime.checked_ids(ids[start : start + context])
            cache.truncate(0)
            rows = (row for part in runtime.extend(cache, window[:-1], context - 1) for row in part)
            loss -= sum(float(log_softmax(row)[target]) for row, target in zip(rows, window[1:], strict=True))
            advance(1)
    check_result(loss)
    scored = windows * (context - 1)
    return Perplexity(float(np.exp(min(loss / scored, 700))), context, windows, scored)
