"""How the library speaks to its user: one exception, and a logger for notes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

notes = logging.getLogger("ternkit")


class TernkitError(Exception):
    """Bad input or a refused request. The message is one line that names the cause."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts `subject`, such as a file or a tensor, before the message of an error that is raised inside."""
    try:
        yield
    except TernkitError as error:
        raise TernkitError(f"{subject}: {error}") from None
    except OSError as error:
        raise _failure(subject, error) from None


@contextmanager
def os_errors(subject: object) -> Iterator[None]:
    """Turns an OSError into a TernkitError that names the file."""
    try:
        yield
    except OSError as error:
        raise _failure(subject, error) from None


def _failure(subject: object, error: OSError) -> TernkitError:
    return TernkitError(f"{subject}: {error.strerror or error}")


def require(condition: object, message: str) -> None:
    """Raises TernkitError with `message` unless `condition` holds."""
    if not condition:
        raise TernkitError(message)
