"""What a user asks of a run, and the options that follow from it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec

from ternkit._base import notes, require, validated
from ternkit._model import Model
from ternkit._plugins.importing import PathLike
from ternkit._tensors import Precision, ProfileField
from ternkit._training.checkpoint import Progress
from ternkit._training.lora import LoraOptions
from ternkit._training.options import MAX_STEPS, Options, flag_of
from ternkit._training.scratch import SHAPE_OPTIONS

_DEFAULT_ROWS = 64
_MAX_EPOCHS = 1_000_000
_SCRATCH_RATE = 1e-2
_SCRATCH_FLOAT_GPT_RATE = 2e-3  # here --lr also moves the blocks' matrices, which 1e-2 overshoots
# The options that must stay as they are when a checkpoint's run continues.
_FIXED = ("optimizer", "freeze", "seed", "context", "precision_budget")
_LORA_OPTIONS = set(LoraOptions.__struct_fields__)
OPTION_NAMES = {*Options.__struct_fields__, *_LORA_OPTIONS, *SHAPE_OPTIONS}  # those that `Request.given` may have


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of a run, named as the options of `ternkit train`."""

    data: Path
    steps: int | None
    epochs: float | None = None
    show_example: bool = False
    label: str | int | None = None
    validation: Path | None
    resume: PathLike | Model | None
    restart: bool
    teacher: PathLike | None
    template: Path | None
    backend: str
    threads: int | None
    device: int | str | None
    activations: str | None
    precisions: dict[ProfileField, Precision]
    given: dict[str, Any]  # the fields of Options, of LoraOptions and of a new model's shape that the user set

    def __post_init__(self) -> None:
        require((self.steps is None) != (self.epochs is None), "give either --steps or --epochs")
        if self.epochs is None:
            in_range = isinstance(self.steps, int) and 0 <= self.steps <= MAX_STEPS
            require(in_range, f"--steps must be 0 or more, up to 2^62, not {self.steps}")
        else:
            in_range = isinstance(self.epochs, Real) and 0 < self.epochs <= _MAX_EPOCHS
            require(in_range, f"--epochs must be above 0, up to {_MAX_EPOCHS:,}, not {self.epochs}")
        for name in self.shape:
            require(self.resume is None, f"--{name} shapes a new model, but --resume names one")
        require(self.resume is not None or not self.lora.lora, "--lora adapts a trained model; name one with --resume")
        require(self.teacher or "teacher_weight" not in self.given, "--teacher-weight needs --teacher")

    @property
    def shape(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in SHAPE_OPTIONS}

    @property
    def lora(self) -> LoraOptions:
        return validated({name: value for name, value in self.given.items() if name in _LORA_OPTIONS}, LoraOptions)

    def new_options(self, is_classifier: bool) -> Options:
        defaults: dict[str, Any] = {"batch": _DEFAULT_ROWS} if is_classifier else {}
        if self.resume is None:
            is_ternary = self.precisions.get("param", Precision.T1_58) is Precision.T1_58
            defaults["lr"] = _SCRATCH_RATE if is_ternary or is_classifier else _SCRATCH_FLOAT_GPT_RATE
        return self._with_defaults(defaults)

    def last_step(self, progress: Progress, examples: int) -> int:
        """The step after which the run ends, if an epoch has so many `examples`."""
        step = progress.step
        if self.steps is not None:
            require(self.steps >= step, f"the checkpoint is at step {step}, and --steps counts from the run's start")
            return self.steps
        left = Fraction(str(float(self.epochs or 0))) * examples - progress.examples  # 0.1 is then exactly a tenth
        last = step + math.ceil(left / (progress.options.batch * progress.options.accumulate))
        done = f"{progress.examples / examples:.3g} epochs"
        require(last >= step, f"the checkpoint has made {done}, and --epochs counts from the run's start")
        notes.info(f"--epochs {self.epochs:g} is {last:,} steps.")
        return last

    def continued_options(self, earlier: Progress) -> Options:
        options = self._with_defaults(msgspec.structs.asdict(earlier.options))
        changed = [name for name in _FIXED if getattr(options, name) != getattr(earlier.options, name)]
        if bool(self.teacher) != earlier.distils:
            changed.append("teacher")
        if self.precisions.get("optimizer", earlier.moments) is not earlier.moments:
            changed.append("precision_optimizer")
        flags = ", ".join(map(flag_of, changed))
        require(not changed, f"{flags} must be as in the checkpoint's run; or add --restart to begin a new one")
        return options

    def _with_defaults(self, defaults: dict[str, Any]) -> Options:
        given = {name: value for name, value in self.given.items() if name not in SHAPE_OPTIONS | _LORA_OPTIONS}
        options = validated(defaults | given, Options)
        if "replan_interval" in given:
            require(options.precision_budget, "--replan-interval needs --precision-budget")
        return options
