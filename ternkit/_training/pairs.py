"""Training an embedding model on queries and their answers, by contrast with the other texts of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ternkit import _ops as ops
from ternkit._backend import Executable
from ternkit._corpus import records
from ternkit._errors import about, notes, require
from ternkit._files.text import Input
from ternkit._logits import log_softmax
from ternkit._model import Model, runtime_of
from ternkit._networks.decoder import Decoder
from ternkit._program import Program, Step
from ternkit._runtime import Runtime
from ternkit._training.examples import Examples, hold_out
from ternkit._training.gradients import Backward
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Batch, Trainer

_TEMPERATURE = 0.05  # cosines are divided by it
_MOST_HELD_OUT = 128


class _Line(msgspec.Struct):
    query: str
    positive: str
    negative: str | list[str] = []


@dataclass(frozen=True)
class _PairBatch(Batch):
    """Its sequences are the queries, then the candidates."""

    answers: np.ndarray  # each query's candidate


@dataclass
class Pairs(Examples):
    parts: list[list[np.ndarray]]  # the ids of a query, of its answer, and of any wrong answers

    def __len__(self) -> int:
        return len(self.parts)

    def __str__(self) -> str:
        return f"{len(self):,} pairs of texts"

    @property
    def most_texts(self) -> int:
        return max(map(len, self.parts))

    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        parts = [self.parts[number] for number in numbers]
        candidates = {ids.tobytes(): ids for part in parts for ids in part[1:]}  # a copy is no wrong answer
        places = {key: place for place, key in enumerate(candidates)}
        step = Step.of_sequences([*(part[0] for part in parts), *candidates.values()])
        rows, answers = np.arange(len(step.ids), dtype=np.int32), [places[part[1].tobytes()] for part in parts]
        unused = np.empty((len(rows), 0))
        return _PairBatch(replace(step, rows=rows), unused, unused, np.array(answers))

    def split(self) -> tuple[Examples, Examples | None]:
        kept, held = (Pairs([self.parts[i] for i in chosen]) for chosen in hold_out(len(self), _MOST_HELD_OUT))
        return (kept, held) if len(held) > 1 else (self, None)

    def _arrays(self) -> list[np.ndarray]:
        return [array for part in self.parts for array in (np.array([len(ids) for ids in part]), *part)]


def read_pairs(data: Input, model: Model, context: int) -> Pairs:
    parts, cut = [], 0
    for place, line in records(data, _Line):
        with about(place):
            negatives = [line.negative] if isinstance(line.negative, str) else line.negative
            texts = [model.tokenizer.encode(text) for text in (line.query, line.positive, *negatives)]
            cut += sum(len(ids) > context for ids in texts)
            # The last token is the one that is pooled.
            parts.append([runtime_of(model).checked_ids([*ids[:-1][: context - 1], *ids[-1:]]) for ids in texts])
    require(sum(map(len, parts)) > 2, f"{data} needs two pairs of texts, or one with a negative")
    if cut:
        notes.warning(f"{cut} texts are cut to {context} tokens; --context sets that.")
    return Pairs(parts)


def contrastive_loss(states: np.ndarray, answers: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed cross-entropy of each query's choice among the candidates, and its gradient by `states`."""
    lengths = np.maximum(np.linalg.norm(states.astype(np.float64), axis=1, keepdims=True), 1e-12)
    units, right = states / lengths, (np.arange(len(answers)), answers)
    queries, candidates = np.split(units, [len(answers)])
    choices = log_softmax(queries @ candidates.T / _TEMPERATURE)
    by_score = np.exp(choices)
    by_score[right] -= 1
    by_unit = np.concatenate([by_score @ candidates, by_score.T @ queries]) / _TEMPERATURE
    return -float(choices[right].sum()), (by_unit - units * (by_unit * units).sum(axis=1, keepdims=True)) / lengths


class PairTrainer(Trainer):
    """The loss ties a batch's rows together, which no op does. So it is computed between two runs of the model."""

    def __init__(
        self, runtime: Runtime, optimizer: Optimizer, options: Options, texts: int, scheduler: Scheduler | None = None
    ) -> None:
        """An example has this many `texts` at most."""
        require(options.batch > 1 or texts > 2, "a query needs wrong answers: give negatives, or a --batch above 1")
        all_texts = msgspec.structs.replace(options, batch=options.batch * texts)
        super().__init__(runtime, optimizer, all_texts, scheduler=scheduler)

    def _loss_program(self, count: int, backward: bool) -> Program:
        b = self._builder()
        states = Decoder(self._runtime.spec).states(b)
        output = b.emit(ops.Unselect, states.width, states)
        if backward:
            rules = Backward(b, self._optimizer.parameters, self._runtime.cache_precision, self._options.recompute)
            gradient = b.emit(ops.Select, states.width, b.input(states.width))
            rules.emit(states, gradient, lambda name: self._finished(b, name))
        return b.finish(output)

    def _total_loss(self, executable: Executable, batches: Sequence[Batch]) -> float:
        pairs = [batch for batch in batches if isinstance(batch, _PairBatch)]
        queries, total = sum(len(batch.answers) for batch in pairs), 0.0
        for batch in pairs:
            states = self._loss.run(batch.step, self._cache)
            last = np.flatnonzero(np.diff(batch.step.slots, append=-1))
            loss, by_state = contrastive_loss(states[last], batch.answers)
            total += loss / queries
            if executable is not self._loss:
                gradient = np.zeros_like(states)
                gradient[last] = by_state / queries
                executable.run(replace(batch.step, inputs=(gradient,)), self._cache)
        return total
