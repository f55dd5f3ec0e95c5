"""Checks on the arguments of the Python API, for values that a command line could never hold."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np

from ternkit._base.errors import TernkitError, os_errors, require

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def checks_arguments(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes `function` refuse what its own checks would trip over: an array, or a number too long to print."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
            require(not isinstance(value, np.ndarray) or value.size == 1, f"{name} must not be an array")
            try:
                repr(value)
            except ValueError:  # Python prints no integer of more than 4300 digits
                raise TernkitError(f"{name} is out of range") from None
        return function(*args, **kwargs)

    return checked


def as_path(location: str | os.PathLike[str]) -> Path:
    """A path that the system can look up. The file need not exist."""
    path = Path(location)
    try:
        with os_errors(path), suppress(FileNotFoundError, NotADirectoryError):
            path.lstat()
    except ValueError:  # for a NUL, or half a character
        raise TernkitError(f"{str(path)!a} cannot be a file's name") from None
    return path
