"""Reads a checkpoint as a Source: its config, rotation, pooling, weights and tokenizer."""

import msgspec

from ternkit.plugin import (
    DecoderSpec,
    LazyWeights,
    Precision,
    Profile,
    Source,
    Spec,
    TransformerSpec,
    about,
    notes,
    require,
)
from ternkit_hf._checkpoint import Checkpoint
from ternkit_hf._config import read_config
from ternkit_hf._families import embedding
from ternkit_hf._folder import ADAPTER_CONFIG, CONFIG, GENERATION, Folder
from ternkit_hf._rotation import with_rotation
from ternkit_hf._text import read_text_parts, with_end_token

_ADAPTER_LEFT_OUT = f"Warning: the adapter that {ADAPTER_CONFIG} describes is left out, unless --adapter names it."
_PERHAPS_LATENT = (
    "The config says is_bitnet_config, but the weights are not ternary, so they count as floats. If they are latents,"
    ' add "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear",'
    ' "quantization_mode": "online"} to it.'
)


def read_checkpoint(location: str) -> Source:
    with about(location):
        folder = Folder(location)
        is_adapter = ADAPTER_CONFIG in folder and CONFIG not in folder
        require(not is_adapter, "it is an adapter, not a model; name its base, and give it to --adapter")
        folder.path(CONFIG)  # which must be there
        fields = folder.settings(CONFIG)
        with about(CONFIG):
            config = read_config(fields)
        shards = folder.shards()  # downloaded only now that the model is known to be supported
        layout = config.layout({name: shards.shape(name) for name in shards.names})
        layout, signs = with_rotation(layout, folder, fields, shards)
        spec = _with_pooling(layout.spec, folder)
        checkpoint = Checkpoint(layout, shards, signs)
        settings = config.settings if GENERATION in folder else {"eos_token_id": config.eos_id} | config.settings
        text = read_text_parts(folder, settings)
        if embedding.is_bitnet_embedding(shards.names):
            text = with_end_token(text, config.text_end)
    if checkpoint.storage == "float" and fields.get("is_bitnet_config"):
        notes.info(_PERHAPS_LATENT)
    if ADAPTER_CONFIG in folder:
        notes.warning(_ADAPTER_LEFT_OUT)
    profile = Profile(Precision.I8 if checkpoint.storage == "float" else Precision.T1_58)
    weights = LazyWeights(checkpoint.parameters, checkpoint.tensor)
    return Source(spec, weights, profile, text, {"format": "safetensors", "weights": checkpoint.storage})


def _with_pooling(spec: Spec, folder: Folder) -> Spec:
    pooling = embedding.read_pooling(folder, spec.network().as_language_model().has_head)
    if pooling == "last":
        return spec
    require(isinstance(spec, DecoderSpec | TransformerSpec), f"architecture {spec.architecture} has no mean pooling")
    return msgspec.structs.replace(spec, pooling=pooling)
