"""The options of a calibrated conversion."""

from dataclasses import dataclass
from pathlib import Path

from ternkit._base import require

DEFAULT_TOKENS = 16384
MAX_TOKENS = 1 << 20


@dataclass(frozen=True)
class Calibration:
    """Fields named as the options of `ternkit convert`."""

    calibrate: Path | None = None
    calibrate_tokens: int | None = None
    budget: int | str | None = None
    distil_tokens: int | None = None
    distil_minutes: float | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            require(value is None or self.calibrate, f"{flag} needs --calibrate, a text to measure the model on")
            if value is not None and name.endswith(("tokens", "minutes")):
                require(0 < value < 1e15, f"{flag} must be a positive number below 10^15, not {value}")
        require((self.calibrate_tokens or 0) <= MAX_TOKENS, f"--calibrate-tokens may be {MAX_TOKENS} at most")

    @property
    def distils(self) -> bool:
        return bool(self.distil_tokens or self.distil_minutes)
