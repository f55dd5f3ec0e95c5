"""Training a rounded model to predict as its source does."""

import itertools
import math
import time
from collections.abc import Iterator

import msgspec
import numpy as np

from ternkit._base import notes, progress_bar
from ternkit._convert.calibration.sample import Sample
from ternkit._networks import parameters_of
from ternkit._program import Backend
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Tensor
from ternkit._training.data.examples import sequences
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.teacher import Teacher
from ternkit._training.trainer import Trainer
from ternkit._weights import Conversion, Source, trainable

BATCH = 2  # windows a step
_OPTIONS = Options(lr=2e-3, latent_lr=0.01, batch=BATCH, teacher_weight=1.0)
_MOST_TOKENS = 1 << 21  # that are read; a longer run goes through them again
_WARMUP = 5  # steps
_REPORTS = 10


def distilled(
    student: Source, source: Source, sample: Sample, tokens: float, minutes: float, backend: Backend
) -> dict[str, Tensor]:
    """The ternary layers, gains and biases of `student`, trained until either limit is reached."""
    began = time.monotonic()
    parameters = parameters_of(student.spec)
    ternary = {p.name for p in parameters if student.weights[p.name].precision is Precision.T1_58}
    frozen = tuple(p.name for p in parameters if p.role == "table" or (p.is_matrix and p.name not in ternary))
    options = msgspec.structs.replace(_OPTIONS, context=sample.length, freeze=frozen)
    latents = trainable(Conversion(student), frozen)
    teacher = Teacher(Runtime(source, backend, exact_head=True), latents, sample.length, options.teacher_weight)
    optimizer = Optimizer(latents, options)
    trainer = Trainer(Runtime(latents, backend), optimizer, options, teacher.targets)

    windows = _shuffled(sample.windows(int(min(tokens, _MOST_TOKENS))))
    step_tokens = BATCH * sample.length
    step = 0
    share = 0.0  # of the run that is done, by tokens or by time
    losses = []
    steps = np.floor(tokens / step_tokens)
    with progress_bar("Distilling", 1) as advance:
        while share < 1:
            batch = sequences([(ids, np.ones(len(ids))) for ids in itertools.islice(windows, options.batch)])
            factor = min((step + 1) / _WARMUP, 1 - share)
            losses.append(trainer.step([teacher.annotate(batch)], step, factor)["loss"])
            step += 1
            before = share
            share = max(step / steps, (time.monotonic() - began) / 60 / minutes)
            advance(share - before)
            if math.floor(share * _REPORTS) > math.floor(before * _REPORTS):
                notes.info(f"Distilled on {step * step_tokens:,} tokens: loss {np.mean(losses):.3f}")
                losses.clear()
    backend.fetch(latents.weights.values())
    packed = Conversion(latents).after().weights
    return {name: packed[name] for name in optimizer.parameters}


def _shuffled(windows: np.ndarray) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    while True:
        yield from random.permutation(windows)
