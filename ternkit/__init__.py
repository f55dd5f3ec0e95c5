"""Convert, run, benchmark and train ternary (1.58-bit) models."""

import importlib as _importlib
import typing as _typing

__all__ = ["Model", "Reply", "TernkitError", "convert", "load", "train"]

if _typing.TYPE_CHECKING:
    from ternkit._base import TernkitError
    from ternkit._convert.convert import convert
    from ternkit._generate.reply import Reply
    from ternkit._model import Model, load
    from ternkit._training.loop import train

# Each is imported on first use, so that a first token does not wait for the code of training.
_HOMES = {
    "Model": "_model",
    "Reply": "_generate.reply",
    "TernkitError": "_base",
    "convert": "_convert.convert",
    "load": "_model",
    "train": "_training.loop",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ternkit' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"ternkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
