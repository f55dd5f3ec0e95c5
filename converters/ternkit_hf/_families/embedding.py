"""Embedding models: a decoder without its head. BitNet's have a norm in every projection, and latent weights."""

from collections.abc import Iterable

from ternkit.plugin import about, require
from ternkit_hf._folder import POOLING, Folder

_DENSE = "2_Dense/config.json"


def is_bitnet_embedding(tensors: Iterable[str]) -> bool:
    """Whether the tensors are a BitNet embedding model's. Its config is that of a float Qwen3 or Gemma 3."""
    return any(name.endswith("_proj.norm.weight") for name in tensors)


def check_pooling(folder: Folder) -> None:
    require(_DENSE not in folder, f"layers after the pooling ({_DENSE}) are not supported")
    if settings := folder.settings(POOLING):
        modes = [str(settings["pooling_mode"])] if "pooling_mode" in settings else []
        modes += [key.removeprefix("pooling_mode_") for key, on in settings.items() if "_mode_" in key and on]
        with about(POOLING):
            require(set(modes) == {"lasttoken"}, f"pooling by {' and '.join(modes)} is not supported, only lasttoken")
