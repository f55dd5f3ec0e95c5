"""What a converter plugin provides beside importers: writers, Hugging Face families, and each format's own runtime."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ternkit._base import TernkitError, require
from ternkit._networks import Spec
from ternkit._tensors import BASIC, Precision, Tensor
from ternkit._weights import Source
from ternkit._weights.adapters import Factors


@dataclass(frozen=True)
class Exporter:
    """A format to write. `write(source, path, variant)` creates `path`, and may put side files beside it.

    `path` has the destination's name, in an empty folder whose content the core moves into place afterwards.
    `variant` is one of `variants`, or None for the exporter's own choice. The result holds each tensor whose values
    the format changed, as the file holds it; it may be lazy, and may read `path`.
    """

    name: str  # for `--to`
    write: Callable[[Source, Path, str | None], Mapping[str, Tensor]]
    suffix: str | None = None  # of its files, such as ".gguf"; None if it writes a folder
    variants: tuple[str, ...] = ()  # for `--to NAME:VARIANT`
    # The files beside an existing one that it reads from. Those named after it are removed when it is replaced.
    side_files: Callable[[Path], list[Path]] = field(default=lambda path: [], kw_only=True)
    # For a format whose runtime may not use the tokenizer as it is: from a written path to a tokenizer.json that
    # splits as the runtime will, or to b"" for none.
    runtime_tokenizer: Callable[[Path], bytes] | None = field(default=None, kw_only=True)
    # Whether `write` takes a model with an adapter. If not, the core first adds that to the weights, as floats.
    holds_adapter: bool = field(default=False, kw_only=True)
    # The precisions that `write` takes. The core gives it the others as i8, with the same values.
    precisions: frozenset[Precision] = field(default=BASIC, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class AdapterFormat:
    """A format for an adapter without its base. An adapter is a mapping from weights' names to their `Factors`."""

    name: str  # for `--to`
    suffix: str | None  # of its files; None if it is a folder
    accepts: Callable[[str], bool]
    read: Callable[[str, Spec], Mapping[str, Factors]]  # from a location, for a base with this spec
    write: Callable[[Mapping[str, Factors], Spec, Path], None]  # creates the path, as an Exporter does


@dataclass(frozen=True, kw_only=True)
class HfFamily:
    """How one architecture of transformers is read: its config as a spec, and where each parameter is stored."""

    architecture: str  # as in the config's `architectures`, such as "MistralForCausalLM"
    model_type: str
    read: Callable[[dict[str, Any]], Spec]  # from config.json; it raises TernkitError for what it cannot honour
    # Patterns and their replacements. Applied in order, they turn a parameter's name into its tensor's.
    renames: Sequence[tuple[str, str]]
    # For parameters that share a tensor: from the spec and a parameter's name to its rows there, or None for all.
    rows: Callable[[Any, str], np.ndarray | None] = lambda spec, name: None
    unused: str | None = None  # a pattern for stored tensors that are no weights, such as a causal mask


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
        """The ids of `text`, with the special tokens that the tokenizer adds."""
        raise TernkitError("it has no tokenizer")

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The chat template's text, up to where the assistant's reply begins."""
        raise TernkitError("it has no chat templates")

    def run(self, inputs: np.ndarray) -> Trace:
        """Runs the model on one sequence of ids (tokens,), or on features (batch, in)."""
        raise TernkitError("it does not compute")


@dataclass(frozen=True)
class Oracle:
    """A format's own runtime, which `ternkit verify` asks for a second opinion."""

    name: str
    accepts: Callable[[str], bool]
    open: Callable[[str, int], OwnRuntime]  # takes a location and a thread count; TernkitError if it cannot


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raises TernkitError, naming the extra to install, if one of `modules` is missing. Call it before importing."""
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    remedy = f"run `pip install '.[{extra}]'` in ternkit's folder"
    require(not missing, f"{purpose} needs {' and '.join(missing)}; {remedy}")
