"""A run's files, written so that a full disk or a lost folder costs as little work as it can."""

import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path
from typing import Any

from ternkit._base import TernkitError, about, as_path, notes, require
from ternkit._files.atomic import check_destination
from ternkit._files.header import MODEL
from ternkit._files.writer import role_of
from ternkit._model import Model
from ternkit._text.corpus import TEXT_SUFFIXES
from ternkit._training.checkpoint import write_checkpoint
from ternkit._training.request import Request
from ternkit._training.setup import Run

_PATIENCE = 0.1  # of the time that the unsaved steps took: how long the last save waits for room
_PAUSE = 30.0  # seconds between its tries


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
        """Refuses outputs that would replace an input, except that a model may replace the one that it continues."""
        if self.interval is not None:
            require(self.interval > 0 and self.save, "--save-interval must be positive, and needs --save")
            require(self.interval == math.inf or self.interval % 1 == 0, "--save-interval must be a whole number")
        inputs = {name: getattr(request, name) for name in ("data", "validation", "teacher", "template")}
        for path in filter(None, (self.save, self.checkpoint)):
            check_destination(path)
            for name, other in inputs.items():
                require(not _same(path, other), f"this run would replace {path}, its --{name}; change --save")
        require(
            self.checkpoint == self.save or not self.replaces_another_run(request),
            f"this run's checkpoints would replace {self.checkpoint}; --resume from it, or move it away",
        )
        if log := self.log:
            if not log.exists():
                check_destination(log)
            others = [*inputs.values(), request.resume, self.save, self.checkpoint]
            require(not any(_same(log, other) for other in others), f"--log {log} is one of the run's other files")
            is_among_data = any(_same(folder, request.data) for folder in log.absolute().parents)
            is_text = log.suffix.lower() in TEXT_SUFFIXES
            require(not (is_among_data and is_text), f"--log {log} would become part of the data; name it .jsonl")

    def replaces_another_run(self, request: Request) -> bool:
        return bool(self.checkpoint and self.checkpoint.exists() and not _same(self.checkpoint, request.resume))


def _same(path: Path, location: Any) -> bool:
    if not location or isinstance(location, Model):
        return False
    other = as_path(location)
    return path.samefile(other) if path.exists() and other.exists() else realpath(path) == realpath(other)


@contextmanager
def open_log(path: Path | None) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that appends a line. Lines that cannot be written do not end the run."""
    if not path:
        yield lambda figures: None
        return
    with about(path):
        stream = path.open("ab")
    warned = False

    def append(figures: dict[str, Any]) -> None:
        nonlocal warned
        try:
            stream.write(f"{json.dumps(figures)}\n".encode())
            stream.flush()
        except OSError as error:
            if not warned:
                notes.warning(f"Warning: {path}: {error.strerror}; the run goes on, and its log may lack steps.")
            warned = True

    try:
        yield append
    finally:
        with suppress(OSError):  # the last flush's error again
            stream.close()


class Saver:
    """Writes a run's checkpoints and its result, and rescues the run if that fails."""

    def __init__(self, run: Run, outputs: Outputs) -> None:
        self._run = run
        self._outputs = outputs
        self._saved_step = run.progress.step
        self._saved_at = time.monotonic()

    def save_midway(self) -> None:
        if path := self._outputs.checkpoint:
            self._require_sound()
            try:
                self._write(path)
            except TernkitError as error:
                notes.warning(f"Warning: {error}; step {self._run.progress.step} is not saved, but the run goes on.")

    def save_last(self, path: Path, hurried: Callable[[], bool]) -> None:
        """Saves to `path`, or else to the temporary folder. If both fail, it waits for room."""
        self._require_sound()
        deadline = time.monotonic() + _PATIENCE * (time.monotonic() - self._saved_at)
        while True:
            try:
                return self._write(path)
            except TernkitError as error:
                if rescued := self._save_to_temporary(path):
                    raise TernkitError(f"{error}; the run is in {rescued}: give that to --resume") from None
                if hurried() or time.monotonic() + _PAUSE > deadline:
                    raise
                minutes = math.ceil((deadline - time.monotonic()) / 60)
                notes.warning(f"Warning: {error}; mend that within {minutes} minutes, and the run will be saved.")
            _pause(hurried)

    def save_after_failure(self) -> None:
        """Keeps the steps before one that failed, beside the last checkpoint: the model may be worse than that."""
        path = self._outputs.checkpoint
        step = self._run.progress.step
        if path and step > self._saved_step:
            with suppress(TernkitError, MemoryError):  # the failure itself is what to report
                self._require_sound()
                beside = path.with_stem(f"{path.stem}-step{step}")
                self._write(beside)
                notes.warning(f"The run up to step {step} is in {beside}.")

    def _save_to_temporary(self, path: Path) -> Path | None:
        if self._run.progress.step > self._saved_step:
            with suppress(OSError):
                folder = tempfile.mkdtemp(prefix="ternkit-")
                rescued = Path(folder, f"{path.stem}.nnckpt")
                with suppress(TernkitError):
                    self._write(rescued)
                    return rescued
                shutil.rmtree(folder)
        return None

    def _require_sound(self) -> None:
        """Raises if the last update has broken the model, which must not replace a good file."""
        run = self._run
        run.runtime.backend.fetch(run.runtime.source.weights.values())
        if run.progress.step:
            loss = run.trainer.evaluate([run.examples.batch([0], [0])])
            with about(f"after step {run.progress.step} the model is broken; lower the rates"):
                require(math.isfinite(loss), "its loss is NaN or infinite")
                for name in run.optimizer.parameters:
                    run.runtime.source.weights[name].check_finite()

    def _write(self, path: Path) -> None:
        run = self._run
        if role_of(path) == MODEL:
            run.model.save(path)
        else:
            run.runtime.backend.fetch(run.optimizer.moments.values())
            write_checkpoint(path, run.runtime.source, run.progress, run.optimizer)
        self._saved_step = run.progress.step
        self._saved_at = time.monotonic()


def _pause(hurried: Callable[[], bool]) -> None:
    for _ in range(100):
        if not hurried():
            time.sleep(_PAUSE / 100)
