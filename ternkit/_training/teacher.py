"""Distillation: targets that mix the data's label with a teacher's likeliest classes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ternkit._base import require
from ternkit._networks.layout import have_same_meaning
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import log_softmax
from ternkit._training.data.examples import Batch
from ternkit._weights import Source, digest_of

_TOP_CLASSES = 64


class Teacher:
    """A model that the student learns from. `annotate` adds its likeliest classes to a batch's targets."""

    def __init__(self, runtime: Runtime, student: Source, context: int | None, weight: float) -> None:
        network = student.spec.network()
        if not network.takes_tokens:
            ours = network.as_classifier()
            theirs = None if runtime.network.takes_tokens else runtime.network.as_classifier()
            classes = ours.classes
            fits = theirs is not None and (theirs.features, theirs.classes) == (ours.features, classes)
            require(fits, "the teacher must take the student's features and have its classes")
            assert theirs
            require(have_same_meaning(ours.layout, theirs.layout), "the teacher has other columns or classes")
        else:
            classes = network.as_language_model().vocabulary
            model = runtime.language_model
            fits = model.vocabulary == classes and runtime.source.text.tokenizer == student.text.tokenizer
            require(fits, "the teacher must have the student's tokenizer and vocabulary")
            require((context or 0) <= model.context, f"the teacher's context is only {model.context}; lower --context")
            runtime.require_head()
        self._runtime = runtime
        self._weight = weight
        self._top = min(_TOP_CLASSES, classes)
        self.targets = 1 + self._top

    def digest(self) -> str:
        """The SHA-256 of the teacher's spec and parameters."""
        return digest_of(self._runtime.source)

    def annotate(self, batch: Batch) -> Batch:
        classes = []
        weights = []
        for logits in self._logits(batch.step):
            classes.append(np.argpartition(logits, -self._top, axis=1)[:, -self._top :].copy())
            weights.append(np.exp(log_softmax(np.take_along_axis(logits, classes[-1], axis=1))))
        mixed = [batch.weights * (1 - self._weight), batch.weights * self._weight * np.concatenate(weights)]
        return replace(batch, classes=np.hstack([batch.classes, np.concatenate(classes)]), weights=np.hstack(mixed))

    def _logits(self, step: Step) -> Iterator[np.ndarray]:
        """The teacher's logits for all the step's rows, in parts."""
        if step.inputs:
            yield self._runtime.predict(step.inputs[0])
            return
        for ids in np.split(step.ids, np.flatnonzero(step.positions == 0)[1:]):
            yield from self._runtime.extend(self._runtime.new_cache(len(ids)), ids, len(ids))
