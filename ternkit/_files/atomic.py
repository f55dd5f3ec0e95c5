"""Replacing a file or a folder all at once, or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ternkit._errors import TernkitError, require


def check_destination(path: Path, folder: bool = False) -> None:
    """Finds the usual faults before any work is spent."""
    if folder and path.exists():
        require(path.is_dir(), f"{path} is a file, and this format is a folder; choose another name")
        require(not any(path.iterdir()), f"{path} is not empty; name a new or empty folder")
        return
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


@contextmanager
def staging(path: Path, folder: bool = False) -> Iterator[Path]:
    """Yields where to create a file with any side files, or a folder. On success they move to `path`."""
    check_destination(path, folder)
    filling = path.is_dir()  # an empty folder stays: it may be a mount, or a shell's working folder
    home = path if filling else path.parent
    try:
        with tempfile.TemporaryDirectory(".tmp", ".ternkit-", home) as temporary:
            staged = Path(temporary, path.resolve().name if filling else path.name)
            yield staged
            for file in filter(Path.is_file, Path(temporary).rglob("*")):
                with file.open("rb+") as stream:  # Windows flushes only what may be written
                    os.fsync(stream.fileno())
            # The main file comes last, and an older one goes first: it must never meet the wrong side files.
            entries = sorted((staged if filling else staged.parent).iterdir(), key=lambda entry: entry == staged)
            for entry in entries[:-1]:
                check_destination(home / entry.name)
            if len(entries) > 1 and not folder:
                path.unlink(missing_ok=True)
            for entry in entries:
                entry.replace(home / entry.name)
    except OSError as error:
        raise TernkitError(f"{path}: {error.strerror or error}") from None


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Where the file system allows it, a file has no name until it is whole, so even SIGKILL leaves nothing."""
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (AttributeError, OSError):
        return None
