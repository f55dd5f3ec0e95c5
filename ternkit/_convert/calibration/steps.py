"""A calibrated conversion from start to end: write text, plan, round, distil, and compare on held-out text."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ternkit._base import about, notes, require, require_memory, thread_count
from ternkit._convert.calibration import budget
from ternkit._convert.calibration.agreement import agreement
from ternkit._convert.calibration.distil import BATCH, distilled
from ternkit._convert.calibration.layers import round_layers, rounded_table
from ternkit._convert.calibration.request import DEFAULT_TOKENS, SELF, Calibration
from ternkit._convert.calibration.rounding import gains_by_care
from ternkit._convert.calibration.sample import Sample, spread, window_length
from ternkit._convert.calibration.saved import Saved, saving
from ternkit._convert.calibration.sensitivity import sensitivity
from ternkit._convert.calibration.texts import Texts
from ternkit._networks import parameters_of
from ternkit._networks.layers import Role
from ternkit._networks.rotation import RotationSpec
from ternkit._plugins.backends import open_backend
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._tensors import LazyWeights, Precision
from ternkit._weights import Conversion, Source, digest_of
from ternkit._weights.rotation import rotated, rotation_for

Compare = Callable[[Source], dict[str, tuple[float, float]]]  # from a result to its `agreement`

_TOKEN_BYTES = 24  # for each unit of the width and of the feed-forward width: two streams, and copies for the fit
_TRAINED_BYTES = 16  # a latent, its gradient and two moments
_WEIGHED_WINDOWS = 16  # on which sensitivity is measured


@contextmanager
def calibrated(
    conversion: Conversion, request: Calibration, destination: Path, exports: bool
) -> Iterator[tuple[Conversion, Compare]]:
    """Plans, rounds and distils. Yields the conversion to write, and a function that compares its result."""
    source = conversion.before()
    tokens = request.calibrate_tokens or DEFAULT_TOKENS
    _check(conversion, request)
    # Other programs may not take a rotation, and a command that names only texts has never given one.
    rotates = request.uses_own_text and not exports if request.rotate is None else request.rotate
    rotation = rotation_for(source, source.weights) if rotates else None
    suitable = "a transformer with widths that 16 divides, which is neither rotated nor trained on int8 inputs"
    require(rotation or not request.rotate, f"--rotate needs {suitable}")
    choices = None
    if request.budget is not None:
        choices = budget.choices(source, conversion.embedding, budget.parse_size(request.budget), rotation)
    backend = open_backend("auto", request.threads)
    samples = [Sample(path, source) for path in request.texts]
    _check_memory(source, tokens if request.uses_own_text else sum(sample.windows(tokens).size for sample in samples))
    if request.distils and not choices:
        _check_training_memory(conversion)

    with saving(destination, _key(conversion, request, samples, rotates)) as saved:
        with threadpool_limits(thread_count(request.threads)):
            texts = Texts(source, samples, request.uses_own_text, saved, backend)
            names = [sample.name for sample in samples] + ["the model's own text"] * request.uses_own_text
            notes.info(f"Calibrating on {' and '.join(names)}. If this is interrupted, the same command resumes it.")
            windows = texts.windows(tokens)
            compare = partial(agreement, source, texts.held_out(), backend)
            texts.unload()
            conversion = _rounded(conversion, choices, rotation, windows, backend, saved)
            if request.distils:
                _check_training_memory(conversion)
                _distil(conversion, request, texts, backend, saved, compare)
                texts.unload()
        yield conversion, compare


def _check(conversion: Conversion, request: Calibration) -> None:
    source = conversion.before()
    network = source.spec.network()
    predicts_text = network.takes_tokens and network.as_language_model().has_head
    require(predicts_text, "--calibrate needs a model that predicts text")
    require(source.text.tokenizer, "--calibrate needs a model with a tokenizer")
    require(
        request.budget is None or "param" not in conversion.changes,
        "--budget chooses the linear layers' precisions, so it takes no --precision or preset",
    )
    step = BATCH * window_length(source)
    require((request.distil_tokens or step) >= step, f"--distil-tokens must be at least one step's {step}")
    require(
        request.budget is not None or _to_round(conversion, "linear") or _to_round(conversion, "table"),
        "calibration has nothing to round here: add --budget, or a --precision from t1_58 to i6 below the model's",
    )


def _check_memory(source: Source, tokens: int) -> None:
    """The widest buffers are the inputs of a linear layer, or the results that a token's experts have together."""
    inputs = [p.shape[1] for p in parameters_of(source.spec) if p.role == "linear"]
    widest = max(inputs + [op.out.width for op in program_of(source).ops if isinstance(op, ops.ExpertMatMul)])
    width = source.spec.network().as_language_model().width
    require_memory(tokens * _TOKEN_BYTES * (width + widest), "lower --calibrate-tokens")


def _check_training_memory(conversion: Conversion) -> None:
    linear = (p for p in parameters_of(conversion.original.spec) if p.role == "linear")
    ternary = sum(math.prod(p.shape) for p in linear if conversion.target.of(p) is Precision.T1_58)
    require_memory(_TRAINED_BYTES * ternary, "convert first, then use train --teacher")


def _key(conversion: Conversion, request: Calibration, samples: list[Sample], rotates: bool) -> str:
    """A digest of all that decides the result. A conversion resumes only what has the same."""
    source = conversion.before()
    options = replace(request, calibrate=(SELF,), threads=None), request.uses_own_text, rotates
    settings = version("ternkit"), options, conversion.profile, conversion.target, source.text, digest_of(source)
    digest = hashlib.sha256(repr(settings).encode())
    for sample in samples:
        digest.update(sample.windows(request.calibrate_tokens or DEFAULT_TOKENS).tobytes() + sample.held_out.tobytes())
    return digest.hexdigest()


def _to_round(conversion: Conversion, role: Role) -> dict[str, Precision]:
    """The matrices of a role that calibration rounds, with their new precisions."""
    weights = conversion.before().weights
    targets = {p.name: conversion.target.of(p) for p in parameters_of(conversion.original.spec) if p.role == role}
    return {name: target for name, target in targets.items() if target and gains_by_care(weights[name], target)}


def _rounded(
    conversion: Conversion,
    choices: tuple[budget.Sizes, int] | None,
    rotation: RotationSpec | None,
    windows: np.ndarray,
    backend: Backend,
    saved: Saved,
) -> Conversion:
    """`conversion` with its plan, its rotation, and the tensors that calibration rounds, which lie in `saved`."""
    source = conversion.before()
    weighed = windows[spread(len(windows), _WEIGHED_WINDOWS)]
    sensitivities = cache(partial(sensitivity, source, weighed, backend, saved))
    if choices:
        plan = budget.plan(source, *choices, weighed, sensitivities(), rotation, backend, saved)
        conversion = _planned(conversion, plan)
    tables = _to_round(conversion, "table")
    layers = _to_round(conversion, "linear")
    for name, precision in tables.items():
        if name not in saved:
            with about(f"tensor {name}"):
                saved.keep_tensor(name, rounded_table(source.weights[name], sensitivities().moments[name], precision))
    if rotation := rotation and rotation_for(source, layers):
        packed = replace(conversion.original, weights=source.weights, stored_as={})
        conversion = replace(conversion, original=rotated(packed, rotation))
    conversion.ready = LazyWeights([*tables, *layers], saved.tensor)
    round_layers(conversion.before(), conversion.after().weights, layers, windows, backend, saved)
    return conversion


def _planned(conversion: Conversion, plan: dict[str, Precision]) -> Conversion:
    """`conversion` with `plan`. Its profile names the precision of most linear weights."""
    shares = Counter[Precision]()
    for parameter in parameters_of(conversion.original.spec):
        if parameter.role == "linear":
            shares[plan[parameter.name]] += math.prod(parameter.shape)
    return replace(conversion, changes={**conversion.changes, "param": shares.most_common(1)[0][0]}, plan=plan)


def _distil(
    conversion: Conversion, request: Calibration, texts: Texts, backend: Backend, saved: Saved, compare: Compare
) -> None:
    """Distils, and keeps the trained tensors if they do better on the held-out text."""
    rounded = conversion.in_memory()
    before = request.divergence(compare(rounded))
    notes.info(f"Rounded: held-out KL divergence {before:.3g}")
    tokens = request.distil_tokens or math.inf
    minutes = request.distil_minutes or math.inf
    trained = distilled(rounded, texts, tokens, minutes, backend, saved)
    after = request.divergence(compare(replace(rounded, weights={**rounded.weights, **trained})))
    if after < before:
        conversion.ready = {**conversion.ready, **trained}
        conversion.errors.clear()
    else:
        notes.warning(f"Warning: distilling gave a held-out KL divergence of {after:.3g}; the rounded model is kept.")
