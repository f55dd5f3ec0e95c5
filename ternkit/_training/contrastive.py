"""Training an embedding model on queries and their answers, by contrast with the other texts of a batch."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from ternkit._base import require
from ternkit._program import Executable, Program, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import log_softmax
from ternkit._training.data.examples import Batch
from ternkit._training.data.pairs import PairBatch
from ternkit._training.gradients import Backward
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Trainer

_TEMPERATURE = 0.05  # cosines are divided by it


def contrastive_loss(states: np.ndarray, answers: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed cross-entropy of each query's choice among the candidates, and its gradient by `states`."""
    lengths = np.maximum(np.linalg.norm(states.astype(np.float64), axis=1, keepdims=True), 1e-12)
    units = states / lengths
    right = (np.arange(len(answers)), answers)
    queries, candidates = np.split(units, [len(answers)])
    log_probs = log_softmax(queries @ candidates.T / _TEMPERATURE)
    d_scores = np.exp(log_probs)
    d_scores[right] -= 1
    d_units = np.concatenate([d_scores @ candidates, d_scores.T @ queries]) / _TEMPERATURE
    d_states = (d_units - units * (d_units * units).sum(axis=1, keepdims=True)) / lengths
    return -float(log_probs[right].sum()), d_states


class PairTrainer(Trainer):
    """Trains on pairs. No op ties rows together as the loss does, so numpy computes it between runs."""

    def __init__(
        self, runtime: Runtime, optimizer: Optimizer, options: Options, texts: int, scheduler: Scheduler | None = None
    ) -> None:
        """`texts` is the most texts that one example has."""
        require(options.batch > 1 or texts > 2, "a query needs wrong answers: give negatives, or a --batch above 1")
        all_texts = msgspec.structs.replace(options, batch=options.batch * texts)
        super().__init__(runtime, optimizer, all_texts, scheduler=scheduler)

    def _loss_program(self, targets: int, backward: bool) -> Program:
        b = self._builder()
        states = self._runtime.language_model.states(b)
        output = b.emit(ops.Unselect, states.width, states)
        if backward:
            rules = Backward(b, self._optimizer.parameters, self._runtime.cache_precision, self._options.recompute)
            gradient = b.selected(b.input(states.width))
            rules.emit(states, gradient, lambda name: self._update_if_eager(b, name))
        return b.finish(output)

    def _total_loss(self, executable: Executable, batches: Sequence[Batch]) -> float:
        pairs = [batch for batch in batches if isinstance(batch, PairBatch)]
        queries = sum(len(batch.answers) for batch in pairs)
        total = 0.0
        for batch in pairs:
            states = self._loss.run(batch.step, self._cache)
            rows = self._runtime.pooled(batch.step).rows
            texts = batch.step.slots[rows]
            sums = np.zeros((texts[-1] + 1, states.shape[1]))  # a cosine cannot tell a sum from a mean
            np.add.at(sums, texts, states[rows])
            loss, d_sums = contrastive_loss(sums, batch.answers)
            total += loss / queries
            if executable is not self._loss:
                gradient = np.zeros_like(states)
                gradient[rows] = d_sums[texts] / queries
                executable.run(replace(batch.step, inputs=(gradient,)), self._cache)
        return total
