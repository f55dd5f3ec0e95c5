"""Finds the file that a user means: by its path, by its folder, or on the hub."""

import re
from pathlib import Path
from urllib.parse import unquote

from ternkit.plugin import HubModel, TernkitError, is_hub_id, require

MAGIC = b"GGUF"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)  # in the names of a split file
# Files beside a model: its image encoder, its draft heads, its importance matrix, and macOS's `._` attributes.
_NO_MODEL = re.compile(r"mmproj|(^|/)(mtp-|\._|imatrix\.)|\.imatrix\.gguf$", re.IGNORECASE)
_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_HUB_FORMS = [
    rf"https://(huggingface|hf)\.co/{_REPOSITORY}/(blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?]+\.gguf)(\?.*)?",
    rf"{_REPOSITORY}/(?P<file>.+\.gguf)",
    rf"{_REPOSITORY}:(?P<tag>[\w.-]+)",  # as llama.cpp's -hf
    rf"{_REPOSITORY}(@(?P<revision>[\w./-]+))?",
]


def accepts(location: str) -> bool:
    path = Path(location)
    if path.is_dir():
        return bool(_models(_files_in(path))) and not any(path.glob("*.safetensors"))
    if path.is_file():
        return path.suffix.lower() == ".gguf" or _has_magic(path)
    wanted = _parse_hub_id(location)
    if not wanted or Path(path.parts[0]).is_dir():  # a mistyped path is no hub id: it should not cause a request
        return False
    if "file" in wanted or "tag" in wanted or wanted["repository"].lower().endswith(("-gguf", "_gguf")):
        return True
    return is_hub_id(location) and _holds_only_gguf(wanted)


def locate(location: str) -> Path:
    path = Path(location)
    if path.is_dir():
        return path / _only(_models(_files_in(path)), "name one of them")
    return path if path.exists() else _download(_parse_hub_id(location))


def part_names(name: str) -> list[str]:
    """All the files of a model that `llama-gguf-split` cut up, or just `name`."""
    match = _PART.search(name)
    count = int(match[2]) if match else 0
    return [_PART.sub(rf"-{number + 1:05}-of-\2\3", name) for number in range(count)] or [name]


def _has_magic(path: Path) -> bool:
    """Whether a file begins as GGUF does. Some model stores name their files by digest."""
    try:
        with path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _holds_only_gguf(wanted: dict[str, str]) -> bool:
    """Whether a repository has a GGUF model and no safetensors. Many have a config.json too, which says nothing."""
    try:
        names = _hub_model(wanted).files
    except TernkitError:  # which the importer of other hub ids reports
        return False
    return bool(_models(names)) and not any(name.lower().endswith(".safetensors") and "/" not in name for name in names)


def _hub_model(wanted: dict[str, str]) -> HubModel:
    return HubModel(wanted["repository"], unquote(wanted.get("revision") or "main"))


def _files_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file()]


def _parse_hub_id(location: str) -> dict[str, str]:
    matches = (re.fullmatch(form, location, re.ASCII | re.IGNORECASE) for form in _HUB_FORMS)
    return next((match.groupdict() for match in matches if match), {})


def _models(names: list[str]) -> list[str]:
    """One file name for each model: of a split one, the first part's."""
    found = (name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({_PART.sub(r"-00001-of-\2\3", name) for name in found})


def _only(names: list[str], remedy: str) -> str:
    require(names, "it holds no .gguf file")
    require(len(names) == 1, f"it holds {len(names)} models ({', '.join(names)}); {remedy}")
    return names[0]


def _choose(names: list[str], repository: str, tag: str | None) -> str:
    if tag:
        ending = re.compile(rf"(^|[-./]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
        tagged = [name for name in names if ending.search(_PART.sub(r"\3", name))]
        require(tagged or not names, f"no file's name ends in {tag}; it holds {', '.join(names)}")
        names = tagged
    return _only(names, f"name one as {repository}/FILE")


def _download(wanted: dict[str, str]) -> Path:
    """Downloads the chosen model alone into the hub's cache, and returns its first file."""
    model = _hub_model(wanted)
    name = unquote(wanted.get("file", "")) or _choose(_models(model.files), wanted["repository"], wanted.get("tag"))
    first, *_ = map(model.fetch, part_names(name))
    return first
