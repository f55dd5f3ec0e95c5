"""Files from the Hugging Face hub, by way of its cache."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ternkit._base import TernkitError, notes, require

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_NOT_FOUND = f"no such file or folder, and the hub shows no such model; check the name or, if it is private, {_LOG_IN}"
_BY_STATUS = {
    401: f"the hub asks for a valid login (401); check the model's name, and {_LOG_IN}",
    403: "the hub refused access (403); check that your token may read this model",
    404: _NOT_FOUND,
    429: "the hub has had too many requests (429); wait a few minutes and try again",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)  # owner/name, and a revision
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", ".onnx", ".bin", ".pt", ".pth")
# Inside `listing_once`: the hub's answer, or its failure, for each repository and revision.
_answers: ContextVar[dict[tuple[str, str], Any]] = ContextVar("answers")


def is_hub_id(location: str) -> bool:
    """Whether `location` is OWNER/NAME or OWNER/NAME@REVISION, and not a path. A mistyped path causes no request."""
    path = Path(location)
    return bool(_HUB_ID.fullmatch(location)) and path.suffix.lower() not in _FILE_SUFFIXES and not path.parent.is_dir()


@contextmanager
def listing_once() -> Iterator[None]:
    """Within it the hub is asked once for a model's files, however many importers look at them."""
    before = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(before)


def _listing(repository: str, revision: str) -> tuple[list[str], str | None]:
    """The names of a model's files, and its commit."""
    import huggingface_hub as hub

    answers = _answers.get({})
    key = (repository, revision)
    if key not in answers:
        try:
            # Of the library's ways to list files, only this one has a timeout.
            with _hub_errors():
                timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
                info = hub.HfApi().model_info(repository, revision=revision, timeout=timeout)
                answers[key] = ([file.rfilename for file in info.siblings or ()], info.sha)
        except TernkitError as failure:
            answers[key] = failure
    if isinstance(answers[key], TernkitError):
        raise TernkitError(str(answers[key]))
    return answers[key]


class HubModel:
    """One commit of a model on the hub. `files` are the names in it or, if the hub fails, in the cached copy."""

    def __init__(self, repository: str, revision: str = "main") -> None:
        import huggingface_hub as hub

        self._repository = repository
        self._revision = revision
        self._cached: Path | None = None  # the folder that stands in for the hub
        try:
            self.files, self._commit = _listing(repository, revision)
        except TernkitError as failure:
            with suppress(OSError, ValueError):  # it is not in the cache, or no valid name
                found = hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])
                self._cached = Path(found)
            if not self._cached:
                raise
            self._failure = failure
            paths = filter(Path.is_file, self._cached.rglob("*"))
            self.files = [path.relative_to(self._cached).as_posix() for path in paths]
            self._owes_note = not hub.constants.HF_HUB_OFFLINE

    def fetch(self, name: str) -> Path:
        """Downloads a file if need be, and returns its place in the cache, where it appears whole or not at all."""
        import huggingface_hub as hub

        if self._cached:
            if self._owes_note:
                notes.info(f"Using the cached copy of {self._repository}: {str(self._failure).partition(';')[0]}.")
                self._owes_note = False
            require(name in self.files, f"the cached copy lacks {name}, and {self._failure}")
            return self._cached / name
        require(name in self.files, f"the hub's model has no {name}")
        with _hub_errors():
            path = Path(hub.hf_hub_download(self._repository, name, revision=self._revision))
        # The first file goes by the branch's name, which the cache then knows. The others come from the same commit.
        self._revision = path.parents[name.count("/")].name
        if self._revision != self._commit:  # the library has fallen back on it
            notes.info(f"Using the cached copy of {self._repository}: the hub did not supply its newest commit.")
            self._commit = self._revision
        return path


@contextmanager
def _hub_errors() -> Iterator[None]:
    """Makes the library's errors one TernkitError line, and shows its reports of retries only at a terminal."""
    from huggingface_hub.utils.logging import get_verbosity, set_verbosity

    level = get_verbosity()
    if level == logging.WARNING and not sys.stderr.isatty():
        set_verbosity(logging.ERROR)
    try:
        yield
    except Exception as error:  # of the hub, of its HTTP and Xet clients, or of the disk
        raise TernkitError(_reason(error)) from None
    finally:
        set_verbosity(level)


def _reason(error: BaseException) -> str:
    """A message for an error of the hub: the cause and, after a semicolon, the remedy."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    match error:
        case errors.HFValidationError():
            return "no such file or folder"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set; unset it to download what the cache lacks"
        case errors.GatedRepoError():
            return f"the model is gated; ask for access on its page on the hub, and {_LOG_IN}"
        case errors.RepositoryNotFoundError():  # the hub answers so for a private model too
            return _NOT_FOUND
        case errors.RevisionNotFoundError():
            return "the model has no such revision; check the name of the branch, tag or commit"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            return _BY_STATUS.get(status, f"the hub failed ({status}); try again later")
        case OSError(errno=int()):  # the HTTP client has its own classes for a socket's errors
            return f"the hub's cache cannot be written ({error.strerror}); make room, or set HF_HOME to another folder"
    return f"the hub at {constants.ENDPOINT} gave no usable answer ({detail}); check the connection and try again"
