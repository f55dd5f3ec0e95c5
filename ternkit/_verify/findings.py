"""What one check of `verify` found."""

from dataclasses import dataclass
from typing import Literal

# `close`: it differs by no more than rounding explains.
Result = Literal["same", "close", "differs", "not checked"]


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str


def and_more(first: str, count: int) -> str:
    return f"{first} (and {count - 1} more)" if count > 1 else first
