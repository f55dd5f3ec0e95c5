"""Making the layers of a user's own module ternary."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from ternkit.plugin import require
from ternkit_torch._layers import BitLinear

# To transformers and to ternkit's importer, this says that weights are latents that round as BitLinear's do.
_LATENTS = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}


def ternarize(module: Any, skip: Sequence[str]) -> None:
    head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None
    # A subclass may compute otherwise, or be read by its parent without a call, as MultiheadAttention's is.
    layers = {
        name: layer for name, layer in module.named_modules(remove_duplicate=False) if type(layer) is torch.nn.Linear
    }
    require("" not in layers, "ternarize swaps the layers inside a module; for one layer alone, make a BitLinear")
    kept = {name for name, layer in layers.items() if layer is head}
    for pattern in skip:
        matches = {name for name in layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}
        require(matches, f"skip: no nn.Linear matches {pattern!r}")
        kept |= matches
    require(layers.keys() - kept, "this module has no nn.Linear to swap")
    for name in layers.keys() - kept:
        ternary = BitLinear()
        ternary._take(layers[name])
        module.set_submodule(name, ternary.train(layers[name].training))
    if hasattr(module, "save_pretrained"):
        floats = [name for name, layer in module.named_modules() if type(layer) is torch.nn.Linear]
        module.config.quantization_config = _LATENTS | {"modules_to_not_convert": floats}
