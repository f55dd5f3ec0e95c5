"""A checkpoint's files, on disk or on the hub. Every read of a checkpoint goes through here."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ternkit.plugin import HubModel, Shards, TernkitError, about, require, validated

MAX_TEXT = 16 << 20  # bytes of a config, an index or a template
MAX_TOKENIZER = 128 << 20
MAX_NESTING = 32
MAX_SHARDS = 1000

CONFIG = "config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
VOCABULARY = "vocab.json"
MERGES = "merges.txt"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADAPTER_CONFIG = "adapter_config.json"
ADDED_TOKENS = "added_tokens.json"
POOLING = "1_Pooling/config.json"  # as sentence-transformers saves it
ROTATION = "hadamard_packing.json"
PACK_ROTATION = "hadamard.json"  # beside MLX's packs
_TEXT_FILES = (TOKENIZER, SENTENCEPIECE, TEMPLATE, TEMPLATE_JSON, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
_SMALL_FILES = (CONFIG, GENERATION, *_TEXT_FILES, POOLING, ROTATION, PACK_ROTATION)

# Keys whose value is one of a few names.
_CHOICES = {"model_type", "hidden_act", "hidden_activation", "layer_types", "rope_type", "type", "pooling_mode"}
_CHOICES |= {"quant_method", "linear_class", "quantization_mode", "mode", "activation_function"}

Fields = dict[str, Any]  # of a JSON object, or of a spec
_T = TypeVar("_T")


class Folder:
    """The files at `location`: a folder, a file in one, or a hub id. Their names may have any letter case."""

    def __init__(self, location: str) -> None:
        path = Path(location)
        self._chosen = path.name if path.is_file() else None
        self._locate: Callable[[str], Path]
        if path.exists():
            root = path.parent if self._chosen else _snapshot_in(path)
            names = [file.relative_to(root).as_posix() for file in (*root.iterdir(), *root.glob("[12]_*/*"))]
            self._locate = root.joinpath
        else:
            repository, _, revision = location.partition("@")
            model = HubModel(repository, revision or "main")
            names = model.files
            self._locate = model.fetch
        self._names = defaultdict[str, list[str]](list)  # by their lower case
        for name in sorted(names):
            self._names[name.lower()].append(name)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names

    def path(self, name: str) -> Path:
        """The file's local path. Downloads it if need be."""
        spellings = self._names.get(name.lower(), [name])
        require(name in spellings or len(spellings) == 1, f"{' and '.join(spellings)} differ only in case; keep one")
        path = self._locate(name if name in spellings else spellings[0])
        require(path.exists() or not path.is_symlink(), f"{name} links to a file that is gone; download it again")
        require(path.is_file(), f"{name} is missing")
        return path

    def bytes(self, name: str) -> bytes:
        path = self.path(name)
        limit = MAX_TOKENIZER if name in (TOKENIZER, SENTENCEPIECE) else MAX_TEXT
        with about(name):
            require(path.stat().st_size <= limit, f"it is larger than {limit >> 20} MiB")
            data = path.read_bytes()
            require(not data.startswith(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`")
        return data

    def text(self, name: str) -> str:
        try:
            return self.bytes(name).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            raise TernkitError(f"{name}: byte {error.start} is not UTF-8; save the file as UTF-8") from None

    def json(self, name: str, kind: type[_T]) -> _T:
        text = self.text(name)
        with about(name):
            return validated(_parse_json(text), kind)

    def settings(self, name: str) -> Fields:
        """A JSON object with its keys and choices in lower case. Empty if there is no such file."""
        return _lower_cased(self.json(name, Fields)) if name in self else {}

    def shards(self) -> Shards:
        """Opens the weights. The small files are fetched first, so a cached copy that has its weights is whole."""
        names = self._shard_names()
        require(len(names) <= MAX_SHARDS, f"it has {len(names):,} shards; ternkit reads {MAX_SHARDS:,} at most")
        for name in (*_SMALL_FILES, *(() if TOKENIZER in self else (VOCABULARY, MERGES))):
            if name in self:
                self.path(name)
        return Shards(map(self.path, names))

    def _shard_names(self) -> list[str]:
        """The files of weights. As in transformers, model.safetensors goes before an index."""
        if self._chosen in (None, WEIGHTS) and WEIGHTS in self:
            return [WEIGHTS]
        if _INDEX in self:
            index = self.json(_INDEX, Fields)
            with about(_INDEX):
                names = sorted(set(validated(index.get("weight_map"), dict[str, str]).values()))
                require(all(name == Path(name).name for name in names), "it names a shard outside the folder")
                require(all(map(_is_shard, names)), "it names a shard that is no .safetensors file")
            if not self._chosen or self._chosen.lower() in map(str.lower, names):
                return names
        if self._chosen:
            return [self._chosen]
        found = [name for spellings in self._names.values() for name in spellings if _is_shard(name)]
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in self._names)
        require(found or not pickled, "it holds no .safetensors file; pickled checkpoints (.bin, .pt) are never opened")
        return found or [WEIGHTS]


def is_ternkit_file(path: Path) -> bool:
    return path.is_file() and "ternkit" in Shards([path]).metadata


def _is_shard(name: str) -> bool:
    """Whether a file may hold weights. One named ._NAME holds macOS's attributes."""
    return name.lower().endswith(".safetensors") and "/" not in name and not name.startswith("._")


def _snapshot_in(folder: Path) -> Path:
    """The main branch's snapshot, or the only one, if `folder` is a model's in the hub's cache; else `folder`."""
    snapshots = {path.name: path for path in folder.glob("snapshots/*") if path.is_dir()}
    if not snapshots or (not (folder / "refs").is_dir() and not folder.name.startswith("models--")):
        return folder
    main = folder / "refs" / "main"
    if main.is_file() and (commit := main.read_text("ascii", "replace").strip()) in snapshots:
        return snapshots[commit]
    require(len(snapshots) == 1, f"it holds {len(snapshots)} revisions; name one of the folders in its snapshots")
    return snapshots.popitem()[1]


def _parse_json(text: str) -> Any:
    too_deep = f"its JSON is nested more than {MAX_NESTING} deep"
    try:
        content = json.loads(text)
        json.dumps(content, ensure_ascii=False).encode()  # an escape can make half a character
    except RecursionError:
        raise TernkitError(too_deep) from None
    except ValueError as error:
        raise TernkitError(f"it is not valid JSON: {error}") from None
    level = [content]
    for _ in range(MAX_NESTING):
        members = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [value for values in members for value in values if isinstance(value, dict | list)]
    require(not level, too_deep)
    return content


def _lower_cased(value: Any, is_choice: bool = False) -> Any:
    if isinstance(value, dict):  # of two spellings of a key, transformers reads the lower case one
        keys = (key for key in value if key == key.lower() or key.lower() not in value)
        return {key.lower(): _lower_cased(value[key], key.lower() in _CHOICES) for key in keys}
    if isinstance(value, list):
        return [_lower_cased(member, is_choice) for member in value]
    return value.lower() if is_choice and isinstance(value, str) else value
