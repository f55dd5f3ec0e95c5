"""A run's progress and optimiser state, and how a `.nnckpt` stores them."""

from pathlib import Path
from typing import Annotated

import msgspec

from ternkit._base import Field, about, from_json, require
from ternkit._files.reader import ModelFile
from ternkit._files.writer import write_file
from ternkit._tensors import Precision
from ternkit._training.levels import Level
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import NonNegative, Options, Whole
from ternkit._weights import Source


class Progress(msgspec.Struct, forbid_unknown_fields=True):
    options: Options
    data: str  # the SHA-256 of the training examples
    sizes: dict[str, NonNegative]  # `Optimizer.sizes`
    moments: Precision
    activations: str | None
    distils: bool
    step: Whole = 0
    examples: Whole = 0  # trained on so far
    levels: dict[str, Level] = {}  # the scheduler's, if there is one
    teacher: str | None = None  # `Teacher.digest`
    own_text: list[Annotated[list[Whole], msgspec.Meta(min_length=2)]] = []  # ids that the base wrote before step 1
    first_losses: dict[str, float] = {}  # before step 1, by what they were measured on


def progress_in(file: ModelFile) -> Progress | None:
    """The progress stored in `file`. None for a model, and for another program's checkpoint."""
    stored = file.state and file.state.blob("ternkit_run")
    with about("its training state is invalid, or from a newer ternkit"):
        return from_json(stored, Progress) if stored else None


def restore_moments(file: ModelFile, optimizer: Optimizer) -> None:
    expected = [(moment.shape, moment.precision) for moment in optimizer.moments.values()]
    found = [(stored.shape, stored.precision) for stored in file.moments]
    require(found == expected, "the checkpoint's optimiser state does not fit its tensors")
    for stored, moment in zip(file.moments, optimizer.moments.values(), strict=True):
        moment.data[:] = stored.data
        stored.release()
    require(optimizer.is_sound(), "the checkpoint's optimiser state holds impossible values; add --restart to drop it")


def write_checkpoint(path: Path, source: Source, progress: Progress, optimizer: Optimizer) -> None:
    state: dict[str, Field] = {
        "global_step": progress.step,
        "optimizer": progress.options.optimizer,
        "optimizer_step": progress.step,
        "dataset_sha256": progress.data,
        "ternkit_run": msgspec.json.encode(progress),
    }
    write_file(path, source, state, list(optimizer.moments.values()))
