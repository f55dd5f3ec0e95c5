"""What a converter plugin provides beside importers: writers, and each format's own runtime."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ternkit._base.errors import TernkitError, require
from ternkit._tensors.tensor import Tensor
from ternkit._weights.source import Source


@dataclass(frozen=True)
class Exporter:
    """`write(source, path, variant)` creates `path`, and may put side files beside it.

    `path` has the destination's name, in an empty folder whose content the core moves into place afterwards.
    `variant` is one of `variants`, or None for the exporter's own choice. The result holds each tensor whose values
    the format changed, as the file holds it; it may be lazy, and may read `path`.
    """

    name: str  # for `--to`
    write: Callable[[Source, Path, str | None], Mapping[str, Tensor]]
    suffix: str | None = None  # of its files, such as ".gguf"; None if it writes a folder
    variants: tuple[str, ...] = ()  # for `--to NAME:VARIANT`


@dataclass(frozen=True)
class Trace:
    """What a runtime computed for some token ids, or for rows of features."""

    output: np.ndarray  # (rows, columns), for all of the input's rows or its last ones
    # Results on the way, by layer: "embedding", "blocks.0.attention.q" and the other linear layers.
    layers: Mapping[str, np.ndarray] = field(default_factory=dict)
    # False if it rounds activations. A decoder's output then only has to give nearly the same probabilities.
    exact: bool = True


class OwnRuntime:
    """A model in the software that its format comes from. A method that cannot answer raises TernkitError."""

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer adds."""
        raise TernkitError("it has no tokenizer")

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The chat template's text, up to where the assistant's reply begins."""
        raise TernkitError("it has no chat templates")

    def run(self, inputs: np.ndarray) -> Trace:
        """On one sequence of ids (tokens,), or on features (batch, in)."""
        raise TernkitError("it does not compute")


@dataclass(frozen=True)
class Oracle:
    """A format's own runtime, which `ternkit verify` asks for a second opinion."""

    name: str
    accepts: Callable[[str], bool]
    open: Callable[[str, int], OwnRuntime]  # takes a location and a thread count; TernkitError if it cannot


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Call it before importing the `modules` that an extra installs."""
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    require(
        not missing,
        f"{purpose} needs {' and '.join(missing)}; run `pip install '.[{extra}]'` in ternkit's folder",
    )
