"""Convert, run, benchmark and train ternary (1.58-bit) models."""

from ternkit._base import TernkitError
from ternkit._convert.convert import convert
from ternkit._generate.reply import Reply
from ternkit._model import Model, load
from ternkit._training.loop import train

__all__ = ["Model", "Reply", "TernkitError", "convert", "load", "train"]
