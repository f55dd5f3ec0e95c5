"""Convert, run, benchmark and train ternary (1.58-bit) models."""

from ternkit._base import TernkitError
from ternkit._convert.convert import convert
from ternkit._model import Model, load
from ternkit._training.loop import train

__all__ = ["Model", "TernkitError", "convert", "load", "train"]
