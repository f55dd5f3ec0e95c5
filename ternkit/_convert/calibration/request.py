"""The options of a calibrated conversion."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ternkit._base import require

DEFAULT_TOKENS = 16384
MAX_TOKENS = 1 << 20
SELF = Path("self")  # in place of a text: what the model writes itself


@dataclass(frozen=True)
class Calibration:
    """Fields named as the options of `ternkit convert`."""

    calibrate: tuple[Path, ...] = ()
    calibrate_tokens: int | None = None
    budget: int | str | None = None
    distil_tokens: int | None = None
    distil_minutes: float | None = None
    threads: int | None = None
    rotate: bool | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            if value is not None and name.endswith(("tokens", "minutes")):
                require(0 < value < 1e15, f"{flag} must be a positive number below 10^15, not {value}")
            require(value in (None, ()) or self.is_wanted, f"{flag} needs --calibrate or --budget")
        require((self.calibrate_tokens or 0) <= MAX_TOKENS, f"--calibrate-tokens may be {MAX_TOKENS} at most")

    @property
    def is_wanted(self) -> bool:
        return bool(self.calibrate) or any(
            x is not None for x in (self.budget, self.distil_tokens, self.distil_minutes)
        )

    @property
    def distils(self) -> bool:
        return bool(self.distil_tokens or self.distil_minutes)

    @property
    def texts(self) -> list[Path]:
        """The user's texts. A file that is called `self` is one of them."""
        return [path for path in dict.fromkeys(self.calibrate) if path != SELF or path.exists()]

    @property
    def uses_own_text(self) -> bool:
        return not self.calibrate or (SELF in self.calibrate and SELF not in self.texts)

    def divergence(self, agreement: Mapping[str, tuple[float, float]]) -> float:
        """One figure for all kinds of held-out text: the mean over the user's texts, which come first, or over all."""
        figures = [divergence for divergence, _ in agreement.values()]
        return fmean(figures[: len(self.texts)] or figures)
