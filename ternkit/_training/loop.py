"""`ternkit.train`: the steps of a run, its reports and its files."""

import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ternkit._convert import PathLike
from ternkit._errors import about, notes, require
from ternkit._files.atomic import check_destination
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of
from ternkit._model import Model
from ternkit._precision import Precision
from ternkit._progress import progress_bar
from ternkit._training.checkpoint import write_checkpoint
from ternkit._training.setup import Request, Run, prepare

_REPORTS = 10  # in a run, each with the validation loss


def train(
    data: PathLike,
    steps: int,
    *,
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
    **options: Any,
) -> Model:
    """Trains until the run has made `steps` steps, and returns the trainable model.

    `resume` is any model or checkpoint, or a model loaded as trainable, which changes in place; without it a new
    one is made. The other arguments are the options of `ternkit train`, with underscores.
    """
    changes: dict[Any, Precision] = {"param": Precision.parse(precision)} if precision else {}
    inputs = (Path(data), _path(validation), resume, restart, teacher, _path(template))
    request = Request(*inputs, changes, options, backend, threads, device, activations)
    return train_with(request, steps, Outputs(_path(save), save_interval, _path(log)))


def _path(location: PathLike | None) -> Path | None:
    return None if location is None else Path(location)


@dataclass(frozen=True)
class Outputs:
    save: Path | None
    interval: int | None
    log: Path | None

    @property
    def checkpoint(self) -> Path | None:
        """Where an unfinished run is saved."""
        return self.save.with_suffix(".nnckpt") if self.save and role_of(self.save) == MODEL else self.save

    def check(self, request: Request) -> None:
        require(
            self.interval is None or (self.interval > 0 and self.save),
            "--save-interval must be positive, and needs --save",
        )
        inputs = [
            Path(x).resolve()
            for x in (request.resume, request.data, request.validation, request.teacher, request.template)
            if x and not isinstance(x, Model)
        ]
        for path in filter(None, (self.save, self.log)):
            check_destination(path)
        require(
            not self.log
            or self.log.resolve() not in [*inputs, *(p.resolve() for p in (self.save, self.checkpoint) if p)],
            f"--log {self.log} is one of the run's other files",
        )
        if (beside := self.checkpoint) and beside != self.save and beside.exists():
            require(
                beside.resolve() in inputs,
                f"this run's checkpoints would replace {beside}; --resume from it, or move it away",
            )


def train_with(request: Request, steps: int, outputs: Outputs) -> Model:
    require(isinstance(steps, int) and steps >= 0, f"--steps must be 0 or more, not {steps}")
    outputs.check(request)
    run = prepare(request, steps)
    progress = run.progress
    with ExitStack() as stack:
        with about(outputs.log):
            log = stack.enter_context(outputs.log.open("a", buffering=1)) if outputs.log else None
        signals = stack.enter_context(_deferring_signals())
        advance = stack.enter_context(progress_bar("Training", steps - progress.step))
        _record(run, steps, run.scheduler.figures() if run.scheduler else {}, log, report=steps > progress.step)
        while progress.step < steps and not signals:
            figures = _step(run, steps)
            _record(
                run, steps, figures, log, report=progress.step == steps or progress.step % -(-steps // _REPORTS) == 0
            )
            advance(1)
            if outputs.interval and progress.step % outputs.interval == 0 and progress.step < steps:
                _save(run, outputs.checkpoint)
        _save(run, outputs.save if progress.step == steps else outputs.checkpoint)
        if progress.step < steps and outputs.checkpoint:
            notes.warning(f"Stopped after step {progress.step}; continue with --resume {outputs.checkpoint}")
    return run.model


def _step(run: Run, steps: int) -> dict[str, Any]:
    progress, options, start = run.progress, run.progress.options, time.perf_counter()
    positions = range(progress.examples, progress.examples + options.accumulate * options.batch, options.batch)
    batches = [run.examples.shuffled(options.seed, position, options.batch) for position in positions]
    batches = [run.teacher.annotate(batch) for batch in batches] if run.teacher else batches
    factor = options.rate_factor(progress.step, steps)
    figures: dict[str, Any] = run.trainer.step(batches, progress.step, factor)
    progress.step, progress.examples = progress.step + 1, positions.stop
    if run.scheduler:
        run.scheduler.observe(run.optimizer.squares())
        if options.replan_interval and progress.step % options.replan_interval == 0 and run.scheduler.replan():
            figures |= run.scheduler.figures()
    return figures | {
        "rate_factor": factor,
        "tok_s": sum(len(batch.classes) for batch in batches) / (time.perf_counter() - start),
    }


def _record(run: Run, steps: int, figures: dict[str, Any], log: TextIO | None, report: bool) -> None:
    if report and run.held_out:
        figures["validation_loss"] = run.trainer.evaluate(run.held_out.in_order(run.progress.options.batch))
        require(
            math.isfinite(figures["validation_loss"]),
            f"the validation loss is NaN or infinite after step {run.progress.step}; lower the rates",
        )
    if report and figures:
        layouts = {
            "loss": "loss {:.4f}",
            "validation_loss": "validation {:.4f}",
            "flip_rate": "flips {:.3%}",
            "tok_s": "{:,.0f} tok/s",
        }
        parts = [layout.format(figures[key]) for key, layout in layouts.items() if key in figures]
        for key, plan in run.scheduler.figures().items() if run.scheduler else ():
            parts.append(f"{key.replace('_', ' ')} {min(plan.values())} to {max(plan.values())}")
        notes.info(f"Step {run.progress.step}/{steps}: {', '.join(parts)}")
    if log and figures:
        with about(log.name):
            print(json.dumps({"step": run.progress.step, **figures}), file=log)


def _save(run: Run, path: Path | None) -> None:
    """The last update may have broken the model, and that must not replace a good file."""
    runtime = run.model._runtime
    runtime.backend.fetch(runtime.source.weights.values())
    if not path:
        return
    if run.progress.step:
        loss = run.trainer.evaluate([run.examples.batch([0], [0])])
        with about(f"after step {run.progress.step} the model is broken; lower the rates"):
            require(math.isfinite(loss), "its loss is NaN or infinite")
            for name in run.optimizer.parameters:
                runtime.source.weights[name].check_finite()
    if role_of(path) == MODEL:
        run.model.save(path)
    else:
        runtime.backend.fetch(run.optimizer.moments.values())
        write_checkpoint(path, runtime.source, run.progress, run.optimizer)


@contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM joins the list and is delivered on leaving; a second acts at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        caught.append(number)
        restore()

    handlers = {
        number: signal.signal(number, defer) for number in numbers if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        restore()
    for number in caught:
        signal.raise_signal(number)
