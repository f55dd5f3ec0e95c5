"""Gradients of whole small models, and every optimiser."""

from functools import partial
from typing import Any, get_args

import numpy as np

from ternkit._backend import Backend
from ternkit._conformance.compare import Case, Opener, expect_close
from ternkit._conformance.models import MODELS, random_source
from ternkit._convert import Conversion
from ternkit._networks.specs import MlpSpec, Spec
from ternkit._ops import Optimizer as Kind
from ternkit._precision import Precision
from ternkit._program import Step
from ternkit._reference import ReferenceBackend
from ternkit._runtime import Runtime
from ternkit._training.examples import sequences
from ternkit._training.gradients import gradient_of
from ternkit._training.latents import trainable
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Batch, Trainer

_LENGTHS = (70, 2, 45)


def _batch(spec: Spec) -> Batch:
    random = np.random.default_rng(1)
    if isinstance(spec, MlpSpec):
        features, labels = random.standard_normal((70, spec.widths[0])), random.integers(spec.widths[-1], size=(70, 1))
        return Batch(Step.of_rows(features), labels, np.ones((70, 1)))
    return sequences([(random.integers(spec.vocabulary, size=n, dtype=np.int32), random.random(n)) for n in _LENGTHS])


def _start(
    name: str, backend: Backend, activations: str | None, moments: Precision = Precision.F32, **settings: Any
) -> tuple[Trainer, Optimizer, Runtime]:
    source, options = trainable(Conversion(random_source(name), {"optimizer": moments})), Options(**settings)
    runtime, optimizer = Runtime(source, backend, activations), Optimizer(source, options)
    return Trainer(runtime, optimizer, options), optimizer, runtime


def _gradients(name: str, opener: Opener) -> None:
    def measure(backend: Backend, activations: str | None, recompute: bool = False) -> np.ndarray:
        trainer, optimizer, runtime = _start(name, backend, activations, recompute=recompute)
        loss = trainer.gradients([_batch(runtime.source.spec)] * 2)
        backend.fetch(optimizer.state.values())
        arrays = [optimizer.state[gradient_of(parameter)].data.ravel() for parameter in optimizer.parameters]
        sizes.extend([] if sizes else [float(np.linalg.norm(array)) + 1e-3 for array in arrays])
        # Every tensor counts alike, however small its gradient.
        parts = [array / size for array, size in zip(arrays, sizes, strict=True)]
        return np.concatenate([*parts, [loss, optimizer.gradient_norm()]], dtype=np.float32)

    sizes: list[float] = []
    for activations, tolerance in (("f32", 1e-4), (None, 0.05)):
        expected, actual = measure(ReferenceBackend(), activations), measure(opener(3), activations)
        expect_close(actual, expected, tolerance, f"activations {activations}")
        expect_close(measure(opener(1), activations, recompute=True), actual, 0, "recomputed on one thread")


def _updates(name: str, kind: Kind, moments: Precision, opener: Opener) -> None:
    def change(backend: Backend) -> np.ndarray:
        trainer, _, runtime = _start(name, backend, "f32", moments, optimizer=kind, lr=0.01, weight_decay=0.1)
        weights, batch = runtime.source.weights.values(), _batch(runtime.source.spec)
        before = np.concatenate([tensor.data.ravel() for tensor in weights])
        figures = [list(trainer.step([batch], number, 1 / (number + 1)).values()) for number in range(3)]
        backend.fetch(weights)
        after = np.concatenate([tensor.data.ravel() for tensor in weights])
        return np.concatenate([after - before, np.ravel(figures) / 100], dtype=np.float32)

    actual = change(opener(3))
    expect_close(actual, change(ReferenceBackend()), 2e-3, "the change in three steps")
    expect_close(change(opener(1)), actual, 0, "on one thread")


CASES: dict[str, Case] = {
    **{f"gradients-{name}": partial(_gradients, name) for name in MODELS},
    **{f"updates-{kind}": partial(_updates, "mlp", kind, Precision.F32) for kind in get_args(Kind)},
    "updates-f16-moments": partial(_updates, "mlp", "adamw", Precision.F16),
    **{f"updates-{name}": partial(_updates, name, "sgd", Precision.F32) for name in ("llama-groups", "llama-i4")},
}
