"""Distillation: targets that mix the data's label with a teacher's likeliest classes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ternkit._base import require
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import log_softmax
from ternkit._training.data.examples import Batch
from ternkit._weights import Source

_BEST = 64


class Teacher:
    def __init__(self, runtime: Runtime, student: Source, context: int | None, weight: float) -> None:
        network = student.spec.network()
        if not network.takes_tokens:
            ours = network.as_classifier()
            theirs = None if runtime.network.takes_tokens else runtime.network.as_classifier()
            classes = ours.classes
            require(
                theirs and (theirs.features, theirs.classes) == (ours.features, classes),
                "the teacher must take the student's features and have its classes",
            )
        else:
            classes = network.as_language_model().vocabulary
            longest = runtime.language_model.context
            require(
                runtime.language_model.vocabulary == classes
                and runtime.source.text.tokenizer == student.text.tokenizer,
                "the teacher must have the student's tokenizer and vocabulary",
            )
            require((context or 0) <= longest, f"the teacher's context is only {longest}; lower --context")
            runtime.require_head()
        self._runtime = runtime
        self._weight = weight
        self._best = min(_BEST, classes)
        self.targets = 1 + self._best

    def annotate(self, batch: Batch) -> Batch:
        classes = []
        weights = []
        for logits in self._logits(batch.step):
            classes.append(np.argpartition(logits, -self._best, axis=1)[:, -self._best :].copy())
            weights.append(np.exp(log_softmax(np.take_along_axis(logits, classes[-1], axis=1))))
        mixed = [batch.weights * (1 - self._weight), batch.weights * self._weight * np.concatenate(weights)]
        return replace(batch, classes=np.hstack([batch.classes, np.concatenate(classes)]), weights=np.hstack(mixed))

    def _logits(self, step: Step) -> Iterator[np.ndarray]:
        """Of all the step's rows, in parts."""
        if step.inputs:
            yield self._runtime.predict(step.inputs[0])
            return
        for ids in np.split(step.ids, np.flatnonzero(step.positions == 0)[1:]):
            yield from self._runtime.extend(self._runtime.new_cache(len(ids)), ids, len(ids))
