"""A calibrated conversion from start to end: plan, round, distil, and measure on held-out text."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from ternkit._base import notes, require, require_memory, thread_count
from ternkit._convert.calibration import budget
from ternkit._convert.calibration.distil import BATCH, distilled
from ternkit._convert.calibration.layers import calibrated
from ternkit._convert.calibration.request import DEFAULT_TOKENS, Calibration
from ternkit._convert.calibration.sample import Sample
from ternkit._networks import parameters_of
from ternkit._plugins.backends import open_backend
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import CALIBRATED, Precision, check_result, mean_kl
from ternkit._weights import Conversion, Source

_TOKEN_BYTES = 24  # for each unit of the width and of the feed-forward width: two streams, and copies for the fit
_TRAINED_BYTES = 16  # a latent, its gradient and two moments


def calibrate(conversion: Conversion, request: Calibration) -> tuple[Conversion, Callable[[Source], float]]:
    """Plans, rounds and distils. Returns the conversion, and a function for a result's held-out KL divergence."""
    source = conversion.before()
    network = source.spec.network()
    assert request.calibrate
    predicts_text = network.takes_tokens and network.as_language_model().has_head
    require(predicts_text, "--calibrate needs a model that predicts text")
    require(source.text.tokenizer, "--calibrate needs a model with a tokenizer")
    require(
        request.budget is None or "param" not in conversion.changes,
        "--budget chooses the linear layers' precisions, so it takes no --precision or preset",
    )
    backend = open_backend("auto", request.threads)
    sample = Sample(request.calibrate, source)
    step = BATCH * sample.length
    require((request.distil_tokens or step) >= step, f"--distil-tokens must be at least one step's {step}")
    choices = None
    if request.budget is not None:
        choices = budget.choices(source, conversion.embedding, budget.parse_size(request.budget))
    else:
        require(
            _to_round(conversion),
            "--calibrate has nothing to round here: add --budget, or a --precision of i4 or t1_58 below the model's",
        )
    windows = sample.windows(request.calibrate_tokens or DEFAULT_TOKENS)
    token_bytes = _TOKEN_BYTES * (network.as_language_model().width + _widest_product(source))
    require_memory(windows.size * token_bytes, "lower --calibrate-tokens")
    notes.info(f"Calibrating on {windows.size:,} tokens of {request.calibrate}; {sample.held_out.size:,} are held out.")
    measure = partial(_divergence, source, sample.held_out, backend)
    with threadpool_limits(thread_count(request.threads)):
        if choices:
            conversion = _planned(conversion, budget.plan(source, *choices, windows, backend))
        if request.distils:
            require_memory(_TRAINED_BYTES * _ternary_weights(conversion), "convert first, then use train --teacher")
        conversion.ready |= calibrated(source, conversion.after().weights, _to_round(conversion), windows, backend)
        if request.distils:
            _distil(conversion, request, sample, backend, measure)
    return conversion, measure


def _widest_product(source: Source) -> int:
    """The most inputs of a linear layer, or the most results that a token's experts have together."""
    inputs = [p.shape[1] for p in parameters_of(source.spec) if p.role == "linear"]
    return max(inputs + [op.out.width for op in program_of(source).ops if isinstance(op, ops.ExpertMatMul)])


def _ternary_weights(conversion: Conversion) -> int:
    linear = (p for p in parameters_of(conversion.original.spec) if p.role == "linear")
    return sum(math.prod(p.shape) for p in linear if conversion.target.of(p) is Precision.T1_58)


def _planned(conversion: Conversion, plan: dict[str, Precision]) -> Conversion:
    """`conversion` with `plan`. Its profile names the precision of most linear weights."""
    shares = Counter[Precision]()
    for parameter in parameters_of(conversion.original.spec):
        if parameter.role == "linear":
            shares[plan[parameter.name]] += math.prod(parameter.shape)
    return replace(conversion, changes={**conversion.changes, "param": shares.most_common(1)[0][0]}, plan=plan)


def _to_round(conversion: Conversion) -> dict[str, Precision]:
    """The linear layers that become i4 or ternary, and lose by it."""
    weights = conversion.before().weights
    targets = {p.name: conversion.target.of(p) for p in parameters_of(conversion.original.spec) if p.role == "linear"}
    return {
        name: target
        for name, target in targets.items()
        if target and target in CALIBRATED and weights[name].precision not in (target, Precision.T1_58)
    }


def _distil(
    conversion: Conversion, request: Calibration, sample: Sample, backend: Backend, measure: Callable[[Source], float]
) -> None:
    """Distils, and keeps the trained tensors if they do better on the held-out text."""
    rounded = conversion.in_memory()
    before = measure(rounded)
    notes.info(f"Rounded: held-out KL divergence {before:.3g}")
    tokens = request.distil_tokens or math.inf
    minutes = request.distil_minutes or math.inf
    trained = distilled(rounded, Conversion(conversion.original).in_memory(), sample, tokens, minutes, backend)
    after = measure(replace(rounded, weights={**rounded.weights, **trained}))
    if after < before:
        conversion.ready |= trained
        conversion.errors.clear()
    else:
        notes.warning(f"Warning: distilling gave a held-out KL divergence of {after:.3g}; the rounded model is kept.")


def _divergence(source: Source, windows: np.ndarray, backend: Backend, result: Source) -> float:
    """The KL divergence from `source`, without any rounding, to `result` as it runs by default."""
    exact = Runtime(replace(source, weights=dict(source.weights)), backend, "f32", exact_head=True)
    rounded = Runtime(replace(result, weights=dict(result.weights)), backend, exact_head=True)
    total = 0.0
    for ids in windows:
        logits = [runtime.extend(runtime.new_cache(len(ids)), ids, len(ids)) for runtime in (exact, rounded)]
        total += sum(mean_kl(expected, actual) * len(expected) for expected, actual in zip(*logits, strict=True))
    check_result(total)
    return total / windows.size
