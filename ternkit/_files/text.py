"""Text files of users."""

from pathlib import Path

from ternkit._errors import TernkitError, about


def read_text(path: Path) -> str:
    """Without any BOM, and with every line ending as a newline."""
    with about(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise TernkitError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
