"""`ternkit.train`: the steps of a run, and its reports."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from ternkit._base import TernkitError, as_path, checks_arguments, notes, progress_bar, require
from ternkit._model import Model
from ternkit._plugins.importing import PathLike
from ternkit._program.ops import BlockOptimizer, Optimizer
from ternkit._tensors import Precision
from ternkit._training import outcome
from ternkit._training.request import OPTION_NAMES, Request
from ternkit._training.saving import Outputs, Saver, open_log
from ternkit._training.setup import Run, prepare

_REPORTS = 10  # in a run, each with the validation loss
_FORMATS = {
    "loss": "loss {:.4f}",
    "validation_loss": "validation {:.4f}",
    "flip_rate": "flips {:.3%}",
    "tok_s": "{:,.0f} tok/s",
}
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
Figures = dict[str, Any]


@checks_arguments
def train(
    data: PathLike,
    steps: int | None = None,
    *,
    epochs: float | None = None,
    show_example: bool = False,
    label: str | int | None = None,
    resume: PathLike | Model | None = None,
    restart: bool = False,
    save: PathLike | None = None,
    save_interval: int | None = None,
    validation: PathLike | None = None,
    teacher: PathLike | None = None,
    template: PathLike | None = None,
    log: PathLike | None = None,
    precision: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    activations: str | None = None,
    device: int | str | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: Sequence[str] | None = None,
    merge: bool = False,
    optimizer: Optimizer | BlockOptimizer | None = None,
    lr: float | None = None,
    latent_lr: float | None = None,
    schedule: Literal["cosine", "fixed"] | None = None,
    warmup: int | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    batch: int | None = None,
    context: int | None = None,
    accumulate: int | None = None,
    freeze: Sequence[str] | None = None,
    recompute: bool | None = None,
    eager_updates: bool | None = None,
    teacher_weight: float | None = None,
    seed: int | None = None,
    latents: Literal["f32", "bf16"] | None = None,
    precision_budget: int | None = None,
    replan_interval: int | None = None,
    layers: int | None = None,
    width: int | None = None,
    heads: int | None = None,
    ffn: int | None = None,
    vocabulary: int | None = None,
    hidden: Sequence[int] | None = None,
    image: str | Sequence[int] | None = None,
    channels: Sequence[int] | None = None,
    kernel: int | None = None,
    stride: int | None = None,
    padding: int | None = None,
    pool: Literal["max", "mean", "none"] | None = None,
) -> Model:
    """Trains until the run has made `steps` steps, or `epochs` passes over the data, and returns the trainable model.

    `resume` is any model or checkpoint, or a model loaded as trainable, which changes in place; without it a new
    one is made. The other arguments are the options of `ternkit train`, with underscores. None leaves an option
    as a resumed checkpoint has it, or else at the command's default.
    """
    given = {name: value for name, value in locals().items() if name in OPTION_NAMES and value is not None}
    given |= {name: (given[name],) for name in ("freeze", "lora_targets") if isinstance(given.get(name), str)}
    request = Request(
        data=as_path(data),
        steps=steps,
        epochs=epochs,
        show_example=show_example,
        label=label,
        validation=_path(validation),
        resume=resume,
        restart=restart,
        teacher=teacher,
        template=_path(template),
        backend=backend,
        threads=threads,
        device=device,
        activations=activations,
        precisions={"param": Precision.parse(precision)} if precision else {},
        given=given,
    )
    return train_with(request, Outputs(_path(save), save_interval, _path(log)))


def _path(location: PathLike | None) -> Path | None:
    return None if location is None else as_path(location)


def train_with(request: Request, outputs: Outputs) -> Model:
    outputs.check(request)
    run = prepare(request)
    if outputs.replaces_another_run(request):
        notes.warning(f"Warning: this run will replace {outputs.checkpoint}; to continue that one, --resume from it.")
    progress = run.progress
    steps = run.steps
    saver = Saver(run, outputs)
    with (
        open_log(outputs.log) as log,
        _deferring_signals() as stopped,
        progress_bar("Training", steps - progress.step) as advance,
    ):
        try:
            figures: Figures = dict(run.scheduler.figures() if run.scheduler else {})
            _record(run, steps, figures, log, report=progress.step < steps)
            if progress.step == 0 < steps:
                outcome.record_start(run, figures.get("validation_loss"), is_new=request.resume is None)
            while progress.step < steps and not stopped():
                figures = _step(run, steps)
                is_last = progress.step == steps
                _record(run, steps, figures, log, report=is_last or progress.step % math.ceil(steps / _REPORTS) == 0)
                advance(1)
                if is_last:
                    outcome.report_end(run, figures.get("validation_loss"))
                if outputs.interval and progress.step % outputs.interval == 0 and not (is_last or stopped()):
                    saver.save_midway()
        except (TernkitError, MemoryError):
            saver.save_after_failure()
            raise
        path = outputs.save if progress.step == steps else outputs.checkpoint
        if path:
            saver.save_last(path, stopped)
            if progress.step < steps:
                notes.warning(f"Stopped after step {progress.step}; continue with --resume {path}")
        else:
            run.runtime.backend.fetch(run.runtime.source.weights.values())
    return run.model


def _step(run: Run, steps: int) -> Figures:
    progress = run.progress
    options = progress.options
    start = time.perf_counter()
    positions = range(progress.examples, progress.examples + options.accumulate * options.batch, options.batch)
    batches = [run.examples.shuffled(options.seed, position, options.batch) for position in positions]
    if run.teacher:
        batches = [run.teacher.annotate(batch) for batch in batches]
    factor = options.rate_factor(progress.step, steps)
    figures: Figures = run.trainer.step(batches, progress.step, factor)
    progress.step += 1
    progress.examples = positions.stop
    if run.scheduler:
        run.scheduler.observe(run.optimizer.squared_norms())
        if options.replan_interval and progress.step % options.replan_interval == 0 and run.scheduler.replan():
            figures |= run.scheduler.figures()
    tokens = sum(len(batch.classes) for batch in batches)
    return figures | {"rate_factor": factor, "tok_s": tokens / (time.perf_counter() - start)}


def _record(run: Run, steps: int, figures: Figures, log: Callable[[Figures], None], report: bool) -> None:
    """Logs a step's figures. A `report` adds the validation loss, and shows them."""
    step = run.progress.step
    if report and run.held_out:
        loss = figures["validation_loss"] = run.trainer.evaluate(run.held_out.in_order(run.progress.options.batch))
        require(math.isfinite(loss), f"the validation loss is NaN or infinite after step {step}; lower the rates")
    if not figures:
        return
    if report:
        parts = [text.format(figures[key]) for key, text in _FORMATS.items() if key in figures]
        plans = run.scheduler.figures() if run.scheduler else {}
        for key, plan in plans.items():
            parts.append(f"{key.replace('_', ' ')} {min(plan.values())} to {max(plan.values())}")
        notes.info(f"Step {step}/{steps}: {', '.join(parts)}")
    log({"step": step, **figures})


@contextmanager
def _deferring_signals() -> Iterator[Callable[[], bool]]:
    """Holds back signals to stop until the block ends, and yields a test of whether one has come.

    Only a second Ctrl-C acts at once: closing terminals and service managers repeat theirs, and must not end a save.
    """
    caught: list[int] = []
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        caught.append(number)
        if caught.count(signal.SIGINT) > 1:
            restore()
            signal.raise_signal(number)

    # None stands for a handler from outside Python, which could not be put back.
    handlers = {n: signal.signal(n, defer) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield lambda: bool(caught)
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
