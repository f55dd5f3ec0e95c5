"""Replacing a file or a folder all at once, or not at all.

As with `cp`, a symbolic link is followed, and what is replaced hands on its permissions.
"""

import filecmp
import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ternkit._base import os_errors, require

_STAGE = ".ternkit-"  # begins the name of a folder in which a result is made


def check_destination(path: Path, folder: bool = False) -> None:
    """Raises TernkitError for the usual reasons why `path` cannot be written, before any work is spent."""
    with os_errors(path):
        target = _target(path)
        if folder and path.exists():
            require(path.is_dir(), f"{path} is a file, and this format is a folder; choose another name")
            empty = all(entry.name.startswith(_STAGE) for entry in path.iterdir())
            require(empty, f"{path} is not empty; name a new or empty folder")
            return
        if path.exists():
            require(not path.is_dir(), f"{path} is a folder; name a file")
            require(path.is_file(), f"{path} is a pipe or device; name a file")
            require(path.stat().st_mode & 0o222, f"{path} is write-protected; choose another name")
            cached = any(part.startswith("models--") for part in target.parts)
            require(not cached, f"{path} is a file of the hub's cache; choose another name")
        home = target.parent if path.is_symlink() else path.parent
        require(home.is_dir(), f"{path}: the folder {home} does not exist")
        require(os.access(home, os.W_OK), f"{path}: the folder {home} is not writable")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a stream whose bytes become the file `path` on success."""
    check_destination(path)
    nameless = _open_nameless(_target(path).parent)
    if not nameless:
        with staging(path) as staged, staged.open("xb") as stream:
            yield stream
        return
    with os_errors(path), nameless:
        yield nameless
        nameless.flush()
        os.fsync(nameless.fileno())
        with _stage(_target(path).parent, path) as staged:
            # Only with a src_dir_fd does Python follow the link.
            os.link(f"/proc/self/fd/{nameless.fileno()}", staged, src_dir_fd=nameless.fileno())
            _move(staged, _target(path))


@contextmanager
def staging(path: Path, folder: bool = False, old_sides: Collection[Path] = ()) -> Iterator[Path]:
    """Yields where to create a file with any side files, or a folder. On success they move to `path`.

    `old_sides` are the side files of what is replaced, and go with it.
    """
    check_destination(path, folder)
    target = _target(path)
    in_place = target.is_dir() and _must_stay(target)
    with os_errors(path), _stage(target if in_place else target.parent, path) as staged:
        yield staged
        for file in filter(Path.is_file, staged.parent.rglob("*")):
            with file.open("rb+") as stream:  # Windows flushes only what may be written
                os.fsync(stream.fileno())
        if in_place:
            for entry in list(staged.iterdir()):
                entry.replace(target / entry.name)
        else:
            _move_with_sides(staged, target, old_sides)


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Opens a file that has no name until it is whole, so even SIGKILL leaves nothing. None if the system cannot."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextmanager
def _stage(home: Path, path: Path) -> Iterator[Path]:
    """Yields the name of `path` in a new folder under `home`, and removes such folders that killed runs left."""
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 - a link keeps its own name
    prefix = f"{_STAGE}{zlib.crc32(os.fsencode(platform.node() + name)):08x}-"  # a process id holds on one host
    for stale in home.glob(f"{prefix}*-*.tmp"):
        import psutil

        owner = stale.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(".tmp", f"{prefix}{os.getpid()}-", home) as temporary:
        yield Path(temporary, name)


def _must_stay(folder: Path) -> bool:
    """Whether an empty folder has to be filled entry by entry, as another cannot take its place unnoticed."""
    return (
        sys.platform == "win32"
        or folder.is_mount()
        or folder.samefile(".")
        or folder.stat().st_uid != os.getuid()
        or not os.access(folder.parent, os.W_OK)
        or any(folder.iterdir())  # a killed run's stage
    )


def _move_with_sides(staged: Path, target: Path, old_sides: Collection[Path]) -> None:
    """Moves a staged file into place after its side files, so that it never lacks them."""
    sides = {entry: target.with_name(entry.name) for entry in staged.parent.iterdir() if entry != staged}
    for place in sides.values():
        check_destination(place)
    if any(place.exists() and not filecmp.cmp(side, place, shallow=False) for side, place in sides.items()):
        target.unlink(missing_ok=True)  # or for a moment the old one would meet the wrong side files
    for side, place in sides.items():
        _move(side, place)
    _move(staged, target)
    for place in set(old_sides) - set(sides.values()):
        place.unlink()


def _move(new: Path, target: Path) -> None:
    if target.exists():
        old = target.stat()
        with suppress(OSError):  # some file systems have no owners or modes, and only root may give a file away
            new.chmod(old.st_mode & 0o7777)
            if sys.platform != "win32":
                os.chown(new, -1, old.st_gid)
                os.chown(new, old.st_uid, -1)
    new.replace(target)
