"""Plain data and JSON as checked objects, with one line for what is wrong."""

from typing import Any, TypeVar

import msgspec

from ternkit._base.errors import TernkitError

_T = TypeVar("_T")


def validated(fields: Any, kind: type[_T]) -> _T:
    """Converts plain data to a `kind`, or raises TernkitError with the field that is wrong."""
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None


def from_json(data: bytes | str, kind: type[_T]) -> _T:
    """JSON as a checked `kind`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TernkitError(str(error).replace("`$.", "`")) from None
