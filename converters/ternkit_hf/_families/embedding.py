"""Embedding models: a decoder without its head. BitNet's have a norm in every projection, and latent weights."""

from collections.abc import Iterable

from ternkit.plugin import notes, require
from ternkit_hf._folder import POOLING, Fields, Folder

_DENSE = "2_Dense/config.json"
_POOLINGS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}


def is_bitnet_embedding(tensors: Iterable[str]) -> bool:
    """Whether the tensors are a BitNet embedding model's. Its config is that of a float Qwen3 or Gemma 3."""
    return any(name.endswith("_proj.norm.weight") for name in tensors)


def read_pooling(folder: Folder, has_head: bool) -> str:
    """The spec's `pooling`. A model with a head is read for its logits, so there no setting is a reason to refuse."""
    require(has_head or _DENSE not in folder, f"layers after the pooling ({_DENSE}) are not supported")
    settings = folder.settings(POOLING)
    modes = [str(settings["pooling_mode"])] if "pooling_mode" in settings else []
    modes += [key.removeprefix("pooling_mode_") for key, on in settings.items() if "_mode_" in key and on]
    poolings = {_POOLINGS.get(mode) for mode in modes}
    if poolings in ({"last"}, {"mean"}):
        return str(poolings.pop())
    if settings:
        refusal = f"{POOLING}: pooling by {' and '.join(modes)} is not supported, only lasttoken or mean"
        require(has_head, refusal)
        notes.info(f"{refusal}. Embeddings will be those of the last token.")
    return "last"


def mean_pooling(width: int) -> Fields:
    """The settings with which sentence-transformers takes the mean."""
    return {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
