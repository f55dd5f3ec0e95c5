"""The programs of a training step, compiled for a backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ternkit._base import require
from ternkit._program import Builder, Executable, Program, Step, compile_on, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Tensor
from ternkit._training.data.examples import Batch
from ternkit._training.gradients import Backward
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options

_CHUNK_LOGITS = 1 << 21  # logits held at a time, or 96 rows of them if that is more
_NO_INPUT = Step.of_sequence(np.zeros(1), 0, 0)


class Trainer:
    """Changes the latents of `runtime`'s model in place. Batches have `targets` classes a row, or 1 to evaluate."""

    def __init__(
        self,
        runtime: Runtime,
        optimizer: Optimizer,
        options: Options,
        targets: int = 1,
        scheduler: Scheduler | None = None,
    ) -> None:
        require(runtime.cache_precision is not Precision.I8, "training needs an f16 or f32 KV cache")
        self._runtime = runtime
        self._optimizer = optimizer
        self._options = options
        self._cache = None
        if runtime.network.takes_tokens:
            model = runtime.language_model
            shape = model.cache_shape(options.batch, options.context or model.context, runtime.cache_precision)
            shared = replace(shape, layers=1, window_layers=min(shape.window_layers, 1))
            self._cache = runtime.backend.allocate_cache(shared)
        program = self._loss_program(targets, backward=True)
        self.program = scheduler.applied_to(program) if scheduler else program
        self._gradients = compile_on(runtime.backend, self.program)
        self._loss = compile_on(runtime.backend, self._loss_program(1, backward=False))
        self._norms = self._for_each_parameter(optimizer.emit_norm)
        self._updates = self._for_each_parameter(optimizer.emit_update)
        self._merger = Merger.of(runtime)

    def _builder(self) -> Builder:
        b = self._runtime.builder(training=True)
        return replace(b, weights={**b.weights, **self._optimizer.state})

    def _loss_program(self, targets: int, backward: bool) -> Program:
        b = self._builder()
        logits = self._runtime.network(b)
        rules = Backward(b, self._optimizer.parameters, self._runtime.cache_precision, self._options.recompute)
        labels = b.input(2 * targets)  # each row's classes, then their weights
        labels = b.selected(labels) if logits.selected else labels
        loss = b.emit(ops.CrossEntropy, 2, logits, labels)
        output = b.emit(ops.Unselect, 2, loss) if loss.selected else loss
        if backward:
            gradient = b.emit(ops.CrossEntropyGradient, logits.width, logits, labels, loss)
            rules.emit(logits, gradient, lambda name: self._update_if_eager(b, name))
        return b.finish(output, chunk=max(96, _CHUNK_LOGITS // logits.width))

    def _update_if_eager(self, b: Builder, name: str) -> None:
        if self._options.eager_updates:
            self._optimizer.emit_norm(b, name)
            self._optimizer.emit_update(b, name)

    def _for_each_parameter(self, emit: Callable[[Builder, str], None]) -> Executable:
        b = self._builder()
        for name in self._optimizer.parameters:
            emit(b, name)
        return compile_on(self._runtime.backend, b.finish(b.ops[-1].out))

    def _total_loss(self, executable: Executable, batches: Sequence[Batch]) -> float:
        total = sum(float(batch.weights.sum()) for batch in batches)
        return sum(
            float(executable.run(batch.with_targets(total), self._cache)[:, 0].sum(dtype=np.float64))
            for batch in batches
        )

    def evaluate(self, batches: Sequence[Batch]) -> float:
        return self._total_loss(self._loss, batches)

    def gradients(self, batches: Sequence[Batch]) -> float:
        """Adds the mean loss's gradients, and returns that loss. Eager updates happen here too."""
        loss = self._total_loss(self._gradients, batches)
        if not self._options.eager_updates:
            self._norms.run(_NO_INPUT, None)
        self._runtime.backend.fetch(self._optimizer.figures)
        return loss

    def step(self, batches: Sequence[Batch], number: int, rate_factor: float) -> dict[str, float]:
        optimizer = self._optimizer
        optimizer.prepare(number, rate_factor, 1)
        loss = self.gradients(batches)
        norm = optimizer.gradient_norm()
        is_finite = math.isfinite(loss + norm)
        require(is_finite, f"the loss or its gradient is NaN or infinite at step {number + 1}; lower the rates")
        if not self._options.eager_updates:
            optimizer.prepare(number, rate_factor, self._options.clip_factor(norm))
            self._updates.run(_NO_INPUT, None)
            self._runtime.backend.fetch(optimizer.figures)
        flip_rate = self._merger.run() if self._merger else optimizer.flip_rate()
        return {"loss": loss, "gradient_norm": norm, "flip_rate": flip_rate}


class Merger:
    """Keeps the codes that a backend multiplies by in step with an adapter inside the rounding."""

    def __init__(self, runtime: Runtime, merges: Sequence[ops.Merge]) -> None:
        weights = runtime.source.weights
        self._backend = runtime.backend
        self._codes = sum(math.prod(weights[op.weight].shape) for op in merges)
        self._changes = {op.changes: Tensor.from_floats(np.zeros(1, np.float32)) for op in merges}
        program = Program(tuple(merges), {**weights, **self._changes}, (), merges[-1].out)
        self._executable = compile_on(runtime.backend, program)
        self.run()  # a run that continues starts from its base's codes

    @classmethod
    def of(cls, runtime: Runtime) -> "Merger | None":
        """None for a model that has no such adapter."""
        b = runtime.builder(training=True)
        runtime.network(b)
        return cls(runtime, list(b.merges.values())) if b.merges else None

    def run(self) -> float:
        """Rounds again, and returns the share of codes that this changes."""
        self._executable.run(_NO_INPUT, None)
        self._backend.fetch(self._changes.values())
        return sum(tensor.data.item() for tensor in self._changes.values()) / self._codes


def activation_bytes(program: Program, tokens: int) -> int:
    """The most bytes that the program's buffers hold at one time."""
    last_use = {buffer: op for op in program.ops for buffer in (op.out, *op.reads)}
    held = peak = 0
    for op in program.ops:
        sizes = {x: 4 * x.width * (min(tokens, program.chunk) if x.selected else tokens) for x in (op.out, *op.reads)}
        held += sizes[op.out]
        peak = max(peak, held)
        held -= sum(size for buffer, size in sizes.items() if last_use[buffer] is op)
    return peak
