"""Compares what models compute, and finds the first layer that differs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ternkit._base import TernkitError
from ternkit._measure.probe import probe_inputs, results
from ternkit._networks import parameters_of
from ternkit._plugins.formats import OwnRuntime, Trace
from ternkit._program import Backend
from ternkit._tensors import LazyWeights, Tensor, mean_kl, quantize
from ternkit._verify.findings import Finding
from ternkit._verify.weights import Changes
from ternkit._weights import Source, relative_difference

_EXACT = 1e-3  # relative error; two programs' f32 sums differ by about 1e-5
# Shares of the output's information that may be lost. Each is about the square of a relative error.
_ROUNDED_INPUTS = 0.01
_ROUNDED_WEIGHTS = 0.5
_WORSE_THAN_PLAIN = 2  # by which calibration may lose to plain rounding, on a text unlike its own
_INPUT_NOISE = 0.03  # relative; about twice what rounding all of a layer's inputs to int8 adds


class Outputs:
    """A model's results on the probe, to compare others' with."""

    def __init__(self, source: Source, backend: Backend) -> None:
        self._source = source
        self._backend = backend
        self._inputs = probe_inputs(source)
        network = source.spec.network()
        self._has_logits = network.takes_tokens and network.as_language_model().has_head
        self._check = "logits" if self._has_logits else "outputs"
        self._layers: dict[str, np.ndarray] = {}
        self._output = self._run(source, self._layers.__setitem__)

    def compare_runtime(self, runtime: OwnRuntime, name: str) -> Finding:
        try:
            theirs = runtime.run(self._inputs)
        except TernkitError as error:
            return Finding(self._check, "not checked", f"{name}: {error}")
        ours = self._output[-len(theirs.output) :]
        if theirs.exact or ours.shape != theirs.output.shape:
            return self._exact_finding(ours, theirs, self._first_far_layer(theirs, _EXACT), name)

        share, detail = self._share_lost(ours, theirs.output)
        detail += f"; {name} rounds activations"
        if share <= _ROUNDED_INPUTS:
            return Finding(self._check, "close", detail)
        # Some networks, such as deep random ones, amplify that rounding. This one shows how much it does.
        if share <= self._share_lost(self._run(_with_noise(self._source)), self._output)[0]:
            return Finding(self._check, "not checked", f"{detail}, and so much noise moves this model as far")
        return self._differs(self._first_far_layer(theirs, _ROUNDED_INPUTS**0.5), theirs, detail)

    def compare_model(self, model: Source, changes: Changes) -> Finding:
        """Compares `model`, at first with the source's tensors for its rounded ones: rounding would hide a fault."""
        network = model.spec.network()
        inputs = self._inputs
        if network.takes_tokens:
            sizes = network.as_language_model()
            fits = inputs.ndim == 1 and len(inputs) <= sizes.context and inputs.max() < sizes.vocabulary
        else:
            fits = inputs.shape[1:] == (network.as_classifier().features,)
        if not fits:
            return Finding(self._check, "not checked", "the two take different inputs")

        first_far: str | None = None

        def compare(layer: str, values: np.ndarray) -> None:
            nonlocal first_far
            if first_far is None and _is_far(values, self._layers.get(layer), _EXACT):
                first_far = layer

        changed = {*changes.rounded, *changes.calibrated}
        restored = _with_weights(model, lambda name: (self._source if name in changed else model).weights[name])
        output = self._run(restored, compare)
        finding = self._exact_finding(output, Trace(self._output, self._layers), first_far, "the source")
        return self._cost_of_rounding(model, changes) if changed and finding.result == "same" else finding

    def _cost_of_rounding(self, model: Source, changes: Changes) -> Finding:
        def plainly_rounded(name: str) -> Tensor:
            tensor = model.weights[name]
            return quantize(self._source.weights[name], tensor.precision) if name in changes.calibrated else tensor

        share, detail = self._share_lost(self._run(model), self._output)
        if not share <= _ROUNDED_WEIGHTS:
            return Finding(self._check, "differs", f"rounding the weights has ruined them: {detail}")
        if not changes.calibrated:
            return Finding(self._check, "close", detail)
        plain_share, plain_detail = self._share_lost(self._run(_with_weights(model, plainly_rounded)), self._output)
        detail += f"; plain rounding gives {plain_detail}"
        return Finding(self._check, "close" if share <= _WORSE_THAN_PLAIN * plain_share else "differs", detail)

    def _run(self, model: Source, visit: Callable[[str, np.ndarray], None] = lambda layer, values: None) -> np.ndarray:
        """`model`'s output on the probe. `visit` gets the result of each layer that has weights."""
        layers = set()
        for op, values in results(model, self._inputs, self._backend):
            for name in op.weights_read[:1]:
                layer = name.rpartition(".")[0] or name
                if layer not in layers:  # a tied head is no second embedding
                    layers.add(layer)
                    visit(layer, values)
        return values

    def _first_far_layer(self, theirs: Trace, limit: float) -> str | None:
        far = (layer for layer, values in self._layers.items() if _is_far(values, theirs.layers.get(layer), limit))
        return next(far, None)

    def _exact_finding(self, output: np.ndarray, theirs: Trace, layer: str | None, name: str) -> Finding:
        """Same only if no `layer` differs either: a norm cancels a wrong scale, so right logits prove little."""
        if output.shape != theirs.output.shape:
            detail = f"their shape is {output.shape}, but {theirs.output.shape} in {name}"
            return Finding(self._check, "differs", detail)
        error = relative_difference(output, theirs.output)
        detail = f"relative error {error:.2g}"
        if error <= _EXACT and not layer:
            return Finding(self._check, "same", detail)
        return self._differs(layer, theirs, detail)

    def _differs(self, layer: str | None, theirs: Trace, detail: str) -> Finding:
        place = f"first in {layer}; at the end, " if layer else "after the last layer that both have; "
        return Finding(self._check, "differs", place + detail if theirs.layers else detail)

    def _share_lost(self, actual: np.ndarray, expected: np.ndarray) -> tuple[float, str]:
        """The share of the information in `expected` that `actual` has lost, and a figure to show."""
        if not self._has_logits:
            error = relative_difference(actual, expected)
            return error**2, f"relative error {error:.2g}"
        kl = mean_kl(expected, actual)
        uniform = np.broadcast_to(np.float32(0), expected.shape)
        return kl / max(mean_kl(expected, uniform), 1e-30), f"KL divergence {kl:.3g} nats a token"


def _is_far(values: np.ndarray, expected: np.ndarray | None, limit: float) -> bool:
    """Whether a layer differs by more than `limit`. False if only one side has it."""
    if expected is None:
        return False
    return values.shape != expected.shape or not relative_difference(values, expected) <= limit


def _with_weights(model: Source, tensor: Callable[[str], Tensor]) -> Source:
    return replace(model, weights=LazyWeights(model.weights, tensor))


def _with_noise(model: Source) -> Source:
    """`model` with noise in its norms' gains, and so in its layers' inputs."""
    gains = {parameter.name for parameter in parameters_of(model.spec) if parameter.role == "gain"}
    random = np.random.default_rng(0)

    def noisy(name: str) -> Tensor:
        tensor = model.weights[name]
        if name not in gains:
            return tensor
        return Tensor.from_floats(tensor.floats() * random.normal(1, _INPUT_NOISE, tensor.shape).astype(np.float32))

    return _with_weights(model, noisy)
