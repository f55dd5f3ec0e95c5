"""Gradients of whole small models, and every optimiser."""

from functools import partial
from typing import Any, get_args

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close, expect_reference
from ternkit._conformance.models import MODELS, random_source
from ternkit._networks import Network
from ternkit._networks.adapted import adaptable_weights
from ternkit._program import Backend, Builder, ReferenceBackend, Step, compile_on, ops
from ternkit._program.reference import compact
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Tensor
from ternkit._training.data.examples import Batch, sequences
from ternkit._training.gradients import gradient_of
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Trainer
from ternkit._weights import Conversion, trainable
from ternkit._weights.adapters import Factors, merged, with_adapter
from ternkit._weights.latents import with_writable_adapter

_LENGTHS = (70, 2, 45)
_STOCHASTIC: tuple[ops.Optimizer | ops.BlockOptimizer, ...] = ("adamw", "muon", "adamw8bit", "hc8")


def _batch(network: Network) -> Batch:
    random = np.random.default_rng(1)
    if network.takes_tokens:
        tokens = network.as_language_model().vocabulary
        return sequences([(random.integers(tokens, size=n, dtype=np.int32), random.random(n)) for n in _LENGTHS])
    classifier = network.as_classifier()
    features = random.standard_normal((70, classifier.features))
    return Batch(Step.of_rows(features), random.integers(classifier.classes, size=(70, 1)), np.ones((70, 1)))


def _start(
    name: str, backend: Backend, activations: str | None, moments: Precision = Precision.F32, **settings: Any
) -> tuple[Trainer, Optimizer, Runtime]:
    options = Options(**settings)
    source = trainable(Conversion(random_source(name), {"optimizer": moments}), latents=Precision(options.latents))
    runtime = Runtime(source, backend, activations)
    optimizer = Optimizer(source, options)
    return Trainer(runtime, optimizer, options), optimizer, runtime


def _gradients(name: str, opener: Opener) -> None:
    def measure(backend: Backend, activations: str | None, recompute: bool = False) -> list[np.ndarray]:
        """Each parameter's gradient, and last the loss with the norm of them all."""
        trainer, optimizer, runtime = _start(name, backend, activations, recompute=recompute)
        loss = trainer.gradients([_batch(runtime.network)] * 2)
        backend.fetch(optimizer.state.values())
        arrays = [optimizer.state[gradient_of(parameter)].data.ravel() for parameter in optimizer.parameters]
        return [*arrays, np.array([loss, optimizer.gradient_norm()])]

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([part / size for part, size in zip(parts, sizes, strict=True)], dtype=np.float32)

    expected = {activations: measure(ReferenceBackend(), activations) for activations in ("f32", None)}
    # Every tensor counts alike, however small its gradient.
    sizes = [*(float(np.linalg.norm(part)) + 1e-3 for part in expected["f32"][:-1]), 1]
    for activations, tolerance in (("f32", 1e-4), (None, 0.05)):
        actual = joined(measure(opener(3), activations))
        expect_close(actual, joined(expected[activations]), tolerance, f"activations {activations}")
        expect_close(joined(measure(opener(1), activations, recompute=True)), actual, 0, "recomputed on one thread")


def _updates(name: str, kind: ops.Optimizer, moments: Precision, opener: Opener) -> None:
    def change(backend: Backend) -> np.ndarray:
        trainer, _, runtime = _start(name, backend, "f32", moments, optimizer=kind, lr=0.01, weight_decay=0.1)
        weights = runtime.source.weights.values()
        batch = _batch(runtime.network)
        before = np.concatenate([tensor.data.ravel() for tensor in weights])
        figures = [list(trainer.step([batch], number, 1 / (number + 1)).values()) for number in range(3)]
        backend.fetch(weights)
        after = np.concatenate([tensor.data.ravel() for tensor in weights])
        return np.concatenate([after - before, np.ravel(figures) / 100], dtype=np.float32)

    actual = change(opener(3))
    expect_close(actual, change(ReferenceBackend()), 2e-3, "the change in three steps")
    expect_close(change(opener(1)), actual, 0, "on one thread")


def _stochastic_updates(kind: ops.Optimizer | ops.BlockOptimizer, opener: Opener) -> None:
    """Checks updates from given gradients: an odd size, a ragged block, and columns of very different sizes or of 0."""
    shape = (151, 131)

    def change(backend: Backend) -> np.ndarray:
        random = np.random.default_rng(0)
        before = random.standard_normal(shape).astype(Precision.BF16.dtype)
        state = compact.state_shape(kind, shape) if kind in compact.LAYOUTS else shape
        arrays = {"weight": before.copy(), "gradient": np.zeros(shape, np.float32), "schedule": np.zeros(6, np.float32)}
        arrays |= {f"moment{i}": np.zeros(state, np.float32) for i in range(2 if kind == "adamw" else 1)}
        b = Builder({name: Tensor.from_floats(array) for name, array in arrays.items()})
        b.emit(ops.MatMulGradient, 0, b.input(shape[0]), b.input(shape[1]), "gradient")
        tensors = ("weight", "gradient", tuple(arrays)[3:], "schedule")
        out = b.emit(ops.StochasticUpdate, 0, *tensors, kind, 0.1, 0.1, (0.9, 0.99), 1e-8, 12345)
        executable = compile_on(backend, b.finish(out))
        sizes = np.append(np.logspace(-7, 0, shape[1] - 1), 0)
        for step in range(4):
            arrays["schedule"][:] = 0.9, 0.5, 3, 20, compact.kalman_gain(step), step
            executable.run(Step.of_rows(np.eye(shape[0]), random.standard_normal(shape) * sizes), None)
        backend.fetch(b.weights.values())
        return arrays["weight"].astype(np.float32) - before.astype(np.float32)

    actual = change(opener(3))
    expect_close(actual, change(ReferenceBackend()), 3e-3, "the change in four steps")  # other noise gives 0.035
    expect_close(change(opener(1)), actual, 0, "on one thread")


def _bf16_latents(opener: Opener) -> None:
    """Checks bf16 latents as they are gathered from, multiplied by, measured and rounded again."""

    def losses(backend: Backend) -> np.ndarray:
        trainer, *_ = _start("gemma-scaled", backend, "f32", optimizer="sgd", latents="bf16", latent_lr=300)
        batch = sequences([(np.arange(9, dtype=np.int32), np.ones(9))])
        return np.array([list(trainer.step([batch], number, 1).values()) for number in range(2)], np.float32)

    actual = losses(opener(3))
    expected = losses(ReferenceBackend())
    for column, figure in enumerate(("loss", "gradient norm", "flip rate")):
        expect_close(actual[:, column], expected[:, column], 5e-3, figure)


def _round_to_width(opener: Opener) -> None:
    x = np.random.default_rng(0).standard_normal((5, 131)) * [[1], [0], [1e-9], [1e6], [1]]
    widths = (2, 7, 20)
    for index, bits in enumerate(widths):
        b = Builder({"widths": Tensor.from_floats(np.array(widths, np.float32))})
        program = b.finish(b.emit(ops.RoundToWidth, 131, b.input(131), "widths", index))
        expect_reference(opener(2), program, Step.of_rows(x), 0, f"{bits} bits")


def _merge(name: str, opener: Opener) -> None:
    """Checks that products use, code for code, the weights that saving an adapter inside the rounding gives."""
    base = random_source(name)
    random = np.random.default_rng(0)
    adapter = {}
    for key, (layer, weight) in adaptable_weights(base.spec).items():
        a = random.standard_normal((layer.experts * 3, weight.shape[1]), np.float32)
        adapter[key] = Factors(a=a, b=random.standard_normal((weight.shape[0], 3), np.float32) / 20, alpha=2.0)
    packed = {key: factors for key, factors in adapter.items() if base.weights[key].scales}
    source = with_adapter(base, packed, merge_seed=7)
    plain = Conversion(merged(source)).in_memory()

    def loss(runtime: Runtime) -> np.ndarray:
        options = Options()
        trainer = Trainer(runtime, Optimizer(runtime.source, options), options)
        return np.array([trainer.evaluate([_batch(runtime.network)])], np.float32)

    actual = loss(Runtime(with_writable_adapter(source), opener(3)))
    expect_close(actual, loss(Runtime(trainable(Conversion(plain)), opener(1))), 0, "the loss")


_INTEGERS = ("llama-i4", "llama-i5", "llama-i6")
CASES: dict[str, Case] = {
    **{f"gradients-{name}": partial(_gradients, name) for name in MODELS},
    **{f"updates-{kind}": partial(_updates, "mlp", kind, Precision.F32) for kind in get_args(ops.Optimizer)},
    "updates-f16-moments": partial(_updates, "mlp", "adamw", Precision.F16),
    **{f"updates-{name}": partial(_updates, name, "sgd", Precision.F32) for name in ("llama-groups", *_INTEGERS)},
    **{f"stochastic-{kind}": partial(_stochastic_updates, kind) for kind in _STOCHASTIC},
    **{f"merge-{name}": partial(_merge, name) for name in ("bitnet", *_INTEGERS, "llama-i8", "experts")},
    "bf16-latents": _bf16_latents,
    "round-to-width": _round_to_width,
}
