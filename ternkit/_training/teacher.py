"""Distillation: targets that mix the data's label with a teacher's likeliest classes."""

from dataclasses import replace

import numpy as np

from ternkit._errors import require
from ternkit._networks.specs import MlpSpec
from ternkit._probe import log_softmax
from ternkit._runtime import Runtime
from ternkit._source import Source
from ternkit._training.trainer import Batch

_BEST = 64


class Teacher:
    def __init__(self, runtime: Runtime, student: Source, context: int | None, weight: float) -> None:
        theirs, ours = runtime.source.spec, student.spec
        if isinstance(ours, MlpSpec):
            ends = isinstance(theirs, MlpSpec) and (theirs.widths[0], theirs.widths[-1])
            require(
                ends == (ours.widths[0], ours.widths[-1]),
                "the teacher must take the student's features and have its classes",
            )
            classes = ours.widths[-1]
        else:
            classes, same = ours.vocabulary, runtime.source.text.tokenizer == student.text.tokenizer
            require(
                runtime.spec.vocabulary == classes and same,
                "the teacher must have the student's tokenizer and vocabulary",
            )
            require(
                (context or 0) <= runtime.spec.context,
                f"the teacher's context is only {runtime.spec.context}; lower --context",
            )
        self._runtime, self._weight, self._best = runtime, weight, min(_BEST, classes)
        self.targets = 1 + self._best

    def annotate(self, batch: Batch) -> Batch:
        runtime, step, classes, weights = self._runtime, batch.step, [], []
        sequences = np.split(step.ids, np.flatnonzero(step.positions == 0)[1:])
        parts = (part for ids in sequences for part in runtime.extend(runtime.new_cache(len(ids)), ids, len(ids)))
        for logits in [runtime.predict(step.inputs[0])] if step.inputs else parts:
            classes.append(np.argpartition(logits, -self._best, axis=1)[:, -self._best :].copy())
            weights.append(np.exp(log_softmax(np.take_along_axis(logits, classes[-1], axis=1))))
        mixed = [batch.weights * (1 - self._weight), batch.weights * self._weight * np.concatenate(weights)]
        return replace(batch, classes=np.hstack([batch.classes, np.concatenate(classes)]), weights=np.hstack(mixed))
