"""The options that decide a run's result. A checkpoint stores them."""

import math
from fnmatch import fnmatchcase
from typing import Annotated, Literal

import msgspec

from ternkit._base import require
from ternkit._networks import Count, Parameter, Positive, Spec, parameters_of
from ternkit._networks.adapted import has_adapter
from ternkit._networks.layers import is_factor
from ternkit._program.ops import BlockOptimizer, Optimizer

MAX_STEPS = 1 << 62
MAX_ACCUMULATE = 1 << 16
MAX_PATTERNS = 1 << 14
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEPS)]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A run's options (docs/training.md). None is a default that depends on the model or on other options."""

    optimizer: Optimizer | BlockOptimizer = "adamw"
    lr: Positive = 3e-4
    latent_lr: Positive = 0.03  # times the mean magnitude of each ternary weight's latents
    schedule: Literal["cosine", "fixed"] = "cosine"
    warmup: Whole | None = None
    weight_decay: NonNegative = 0.0
    clip: NonNegative | None = None
    batch: Count = 8
    context: Count | None = None
    accumulate: Annotated[int, msgspec.Meta(ge=1, le=MAX_ACCUMULATE)] = 1
    freeze: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_PATTERNS)] = ()
    recompute: bool = False
    eager_updates: bool = False
    teacher_weight: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.5
    seed: Whole = 0
    latents: Literal["f32", "bf16"] = "f32"
    precision_budget: Count | None = None
    replan_interval: Whole = 20

    def __post_init__(self) -> None:
        if self.eager_updates:
            require(self.accumulate == 1, "eager updates leave no gradient to accumulate")
            require(not self.clip, "eager updates cannot clip: they come before the gradient's norm is known")

    def rate_factor(self, step: int, steps: int) -> float:
        """The factor on the rates at the step numbered from 0: a linear rise, then 1 or half a cosine down to 0.1."""
        warmup = steps // 20 if self.warmup is None else self.warmup
        if step < warmup or self.schedule == "fixed":
            return min(1, (step + 1) / max(warmup, 1))
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))

    def clip_factor(self, norm: float) -> float:
        limit = 1.0 if self.clip is None else self.clip
        return limit / norm if 0 < limit < norm else 1.0

    def savings(self, has_blocks: bool) -> dict[str, "Options"]:
        """Ever more frugal options that give the same result, each under the flags that it adds."""
        names = ["recompute"] if has_blocks and not self.recompute else []
        if self.clip == 0 and self.accumulate == 1 and not self.eager_updates:
            names.append("eager_updates")
        choices = (names[: count + 1] for count in range(len(names)))
        return {
            " and ".join(map(flag_of, chosen)): msgspec.structs.replace(self, **dict.fromkeys(chosen, True))
            for chosen in choices
        }

    def trained(self, spec: Spec) -> list[Parameter]:
        parameters = parameters_of(spec)
        frozen = set[str]()
        for pattern in self.freeze:
            matches = {p.name for p in parameters if fnmatchcase(p.name, pattern)}
            require(matches, f"no tensor matches {pattern[:80]!r}; see `ternkit inspect`")
            frozen |= matches
        chosen = [p for p in parameters if p.role not in ("mean", "variance") and p.name not in frozen]
        if has_adapter(spec):
            chosen = [p for p in chosen if is_factor(p)]
        require(chosen, "every tensor is frozen")
        return chosen
