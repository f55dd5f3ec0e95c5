"""A checkpoint's files: its JSON, its safetensors shards, and fetching them from the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ternkit.plugin import TernkitError, about, require, validated

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
ROTATION = "hadamard.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"  # as sentence-transformers saves them
_TEXT_FILES = [
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "*_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_FLOATS = ("F32", "F16", "BF16")
_DTYPES = (*_FLOATS, "U8", "U32")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TernkitError(f"{path.name}: {getattr(error, 'strerror', error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TernkitError(f"{path.name} is not valid JSON: {error}") from None
    require(isinstance(content, dict), f"{path.name} does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def fetch(repository: str, config_only: bool) -> Path:
    """The folder in the hub's cache. Nothing but safetensors, JSON, the tokenizer and the template is downloaded."""
    import huggingface_hub

    try:
        if config_only:
            return Path(huggingface_hub.hf_hub_download(repository, CONFIG)).parent
        patterns = [CONFIG, WEIGHTS, _INDEX, "model-*.safetensors", ROTATION, POOLING, DENSE, *_TEXT_FILES]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # of the hub, of its HTTP client, or of the disk
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if huggingface_hub.constants.HF_HUB_OFFLINE:  # the hub would blame the connection
            reason = "HF_HUB_OFFLINE is set, and the cache does not have it"
        raise TernkitError(f"no such file or folder, and the hub did not supply it: {reason}") from None


class Shards:
    """The tensors of one file or of a folder, read one at a time."""

    def __init__(self, path: Path) -> None:
        self._files: dict[str, tuple[str, Any]] = {}  # by tensor
        for shard in _shard_paths(path):
            require(shard.is_file(), f"the shard {shard.name} is missing; download it again")
            with _reading(shard.name):
                # Mapped pages would count as resident until the whole conversion ends.
                handle = safetensors.safe_open(shard, "numpy", backend="pread")
            for name in handle.keys():  # noqa: SIM118 - it is no mapping
                require(name not in self._files, f"tensor {name} is in two shards")
                self._files[name] = shard.name, handle

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name][1].get_slice(name).get_shape())

    def holds_floats(self, name: str) -> bool:
        return self._files[name][1].get_slice(name).get_dtype() in _FLOATS

    def read(self, name: str) -> np.ndarray:
        shard, handle = self._files[name]
        dtype = handle.get_slice(name).get_dtype()
        require(dtype in _DTYPES, f"values of type {dtype} are not supported, only {', '.join(_DTYPES)}")
        with _reading(shard):
            return handle.get_tensor(name)


def metadata_of(path: Path) -> dict[str, str]:
    with _reading(path.name):
        return safetensors.safe_open(path, "numpy", backend="pread").metadata() or {}


def _shard_paths(path: Path) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    if (folder / _INDEX).exists():
        index = read_json(folder / _INDEX)
        with about(_INDEX):
            names = sorted(set(validated(index.get("weight_map"), dict[str, str]).values()))
            require(all(name == Path(name).name for name in names), "it names a shard outside the folder")
        if path.name in names or (path.is_dir() and not (folder / WEIGHTS).exists()):
            return [folder / name for name in names]
    if not path.is_dir():
        return [path]
    found = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else sorted(folder.glob("*.safetensors"))
    require(found, "it holds no .safetensors file; pickled checkpoints (.bin, .pt) are never opened")
    return found


@contextmanager
def _reading(shard: str) -> Iterator[None]:
    with about(shard):
        try:
            yield
        except safetensors.SafetensorError as error:
            raise TernkitError(f"truncated or damaged ({error}); download it again") from None
