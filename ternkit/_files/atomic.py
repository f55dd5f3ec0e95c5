"""Replacing a file all at once, or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ternkit._errors import TernkitError, require


def check_destination(path: Path) -> None:
    """Finds the usual faults before any work is spent."""
    require(not path.is_dir(), f"{path} is a folder; name a file")
    require(path.parent.is_dir(), f"{path}: the folder {path.parent} does not exist")
    require(os.access(path.parent, os.W_OK), f"{path}: the folder {path.parent} is not writable")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    check_destination(path)
    temporary = path.with_name(f".ternkit-{secrets.token_hex(6)}.tmp")
    try:
        nameless = _open_nameless(path.parent)
        with nameless or temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if nameless:  # only with a src_dir_fd does Python follow the link
                os.link(f"/proc/self/fd/{stream.fileno()}", temporary, src_dir_fd=stream.fileno())
        temporary.replace(path)
    except OSError as error:
        raise TernkitError(f"{path}: {error.strerror or error}") from None
    finally:
        temporary.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Where the file system allows it, a file has no name until it is whole, so even SIGKILL leaves nothing."""
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (AttributeError, OSError):
        return None
