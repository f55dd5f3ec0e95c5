"""Compares what models compute, and finds the first layer that differs."""

from dataclasses import replace

import numpy as np

from ternkit._backend import Backend
from ternkit._errors import TernkitError
from ternkit._formats import OwnRuntime, Trace
from ternkit._networks.specs import DecoderSpec
from ternkit._probe import mean_kl, probe_inputs, results, weights_of
from ternkit._source import Source
from ternkit._synthetic import relative_difference
from ternkit._tensor import LazyWeights
from ternkit._verify.findings import Finding

_EXACT = 1e-3  # relative error; two programs' f32 sums differ by about 1e-5
# Shares of the output's information that may be lost. Each is about the square of a relative error.
_ROUNDED_INPUTS, _ROUNDED_WEIGHTS = 0.01, 0.5


def _trace(source: Source, inputs: np.ndarray, backend: Backend) -> Trace:
    layers: dict[str, np.ndarray] = {}
    for op, values in results(source, inputs, backend):
        if names := weights_of(op, source):
            layers.setdefault(names[0].rpartition(".")[0] or names[0], values)  # a tied head is no second embedding
    return Trace(values, layers)


def _compare(actual: Trace, expected: Trace, logits: bool, name: str) -> Finding:
    check, theirs = "logits" if logits else "outputs", expected.output
    ours = actual.output[-len(theirs) :]
    if ours.shape != theirs.shape:
        return Finding(check, "differs", f"their shape is {ours.shape}, but {theirs.shape} in {name}")
    if expected.exact:
        error = relative_difference(ours, theirs)
        passed, detail, limit = error <= _EXACT, f"relative error {error:.2g}", _EXACT
    else:
        share, detail = _lost(ours, theirs, logits)
        passed, detail, limit = share <= _ROUNDED_INPUTS, f"{detail}; {name} rounds activations", _ROUNDED_INPUTS**0.5
    if passed and not expected.exact:
        return Finding(check, "close", detail)
    # Right logits do not prove right layers: a norm cancels a wrong scale before it.
    for layer, values in actual.layers.items():
        other = expected.layers.get(layer)
        if other is not None and not (other.shape == values.shape and relative_difference(values, other) <= limit):
            return Finding(check, "differs", f"first in {layer}; at the end, {detail}")
    if passed:
        return Finding(check, "same", detail)
    return Finding(check, "differs", f"{'after the last layer that both have; ' if expected.layers else ''}{detail}")


def _lost(actual: np.ndarray, expected: np.ndarray, logits: bool) -> tuple[float, str]:
    """The share of the information in `expected` that `actual` has lost, and a figure to show."""
    if not logits:
        error = relative_difference(actual, expected)
        return error**2, f"relative error {error:.2g}"
    kl = mean_kl(expected, actual)
    return kl / max(mean_kl(expected, np.zeros_like(expected)), 1e-30), f"KL divergence {kl:.3g} nats a token"


class Outputs:
    """A model's results on the probe, to which others' are held."""

    def __init__(self, source: Source, backend: Backend) -> None:
        self._source, self._backend, self._inputs = source, backend, probe_inputs(source)
        self._logits = isinstance(source.spec, DecoderSpec) and source.spec.head != "none"
        self._check = "logits" if self._logits else "outputs"
        self._trace = _trace(source, self._inputs, backend)

    def compare_runtime(self, runtime: OwnRuntime, name: str) -> Finding:
        try:
            return _compare(self._trace, runtime.run(self._inputs), self._logits, name)
        except TernkitError as error:
            return Finding(self._check, "not checked", f"{name}: {error}")

    def compare_model(self, model: Source, rounded: set[str]) -> Finding:
        """Rounding would hide a fault, so the `rounded` tensors are the source's at first."""
        spec, inputs, source = model.spec, self._inputs, self._source
        if isinstance(spec, DecoderSpec):
            fits = inputs.ndim == 1 and len(inputs) <= spec.context and inputs.max() < spec.vocabulary
        else:
            fits = inputs.shape[1:] == spec.widths[:1]
        if not fits:
            return Finding(self._check, "not checked", "the two take different inputs")
        restored = LazyWeights(model.weights, lambda name: (source if name in rounded else model).weights[name])
        actual = _trace(replace(model, weights=restored), inputs, self._backend)
        finding = _compare(actual, self._trace, self._logits, "the source")
        if finding.result == "differs" or not rounded:
            return finding
        share, detail = _lost(_trace(model, inputs, self._backend).output, self._trace.output, self._logits)
        if share <= _ROUNDED_WEIGHTS:
            return Finding(self._check, "close", detail)
        return Finding(self._check, "differs", f"rounding the weights has ruined them: {detail}")
