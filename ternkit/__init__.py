"""Convert, run and benchmark ternary (1.58-bit) models."""

from ternkit._convert import convert
from ternkit._errors import TernkitError
from ternkit._model import Model, load

__all__ = ["Model", "TernkitError", "convert", "load"]
