"""Training a rounded model to predict as its source does."""

import itertools
import math
import time
from collections.abc import Mapping

import msgspec
import numpy as np

from ternkit._base import notes, progress_bar
from ternkit._convert.calibration.saved import Arrays, Saved
from ternkit._convert.calibration.texts import Texts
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
_SNAPSHOT = "training"
_SNAPSHOT_SECONDS = 180
_WARMUP = 5  # steps
_REPORTS = 10


def distilled(
    student: Source, texts: Texts, tokens: float, minutes: float, backend: Backend, saved: Saved
) -> dict[str, Tensor]:
    """The ternary layers, gains and biases of `student`, trained until either limit is reached."""
    began = time.monotonic()
    parameters = parameters_of(student.spec)
    ternary = {p.name for p in parameters if student.weights[p.name].precision is Precision.T1_58}
    frozen = tuple(p.name for p in parameters if p.role == "table" or (p.is_matrix and p.name not in ternary))
    options = msgspec.structs.replace(_OPTIONS, context=texts.length, freeze=frozen)
    latents = trainable(Conversion(student), frozen)
    teacher = Teacher(texts.runtime, latents, texts.length, options.teacher_weight)
    optimizer = Optimizer(latents, options)
    changing = {name: latents.weights[name] for name in optimizer.parameters} | optimizer.moments
    arrays = _arrays_of(changing)
    step = 0
    share = 0.0  # of the run that is done, by tokens or by time
    if _SNAPSHOT in saved:
        step, share, spent = saved.restore(_SNAPSHOT, arrays)["progress"].tolist()
        step = int(step)
        began -= spent
    trainer = Trainer(Runtime(latents, backend), optimizer, options, teacher.targets)

    def state() -> Arrays:
        backend.fetch(changing.values())
        return arrays | {"progress": np.array([step, share, time.monotonic() - began])}

    windows = itertools.islice(texts.endless(tokens), step * BATCH, None)
    step_tokens = BATCH * texts.length
    losses = []
    steps = np.floor(tokens / step_tokens)
    with progress_bar("Distilling", 1) as advance:
        advance(share)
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
            saved.snapshot(_SNAPSHOT, _SNAPSHOT_SECONDS, state)
    backend.fetch(latents.weights.values())
    packed = Conversion(latents).after().weights
    return {name: packed[name] for name in optimizer.parameters}


def _arrays_of(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """The bytes of each tensor's values and of its scales, as views."""
    values = {name: tensor.data for name, tensor in tensors.items()}
    scales = {f"{name} scales": tensor.scales.values for name, tensor in tensors.items() if tensor.scales}
    return {name: array.view(np.uint8) for name, array in (values | scales).items()}
