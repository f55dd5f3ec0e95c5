"""Maps a checkpoint's tensors to a decoder's parameters, and accounts for every one of them."""

import re
from pathlib import Path

import msgspec
import numpy as np

from ternkit.plugin import (
    DecoderSpec,
    LazyWeights,
    Precision,
    Profile,
    Source,
    Tensor,
    TernkitError,
    about,
    find_ternary,
    notes,
    parameters_of,
    require,
)
from ternkit_hf import _ternary
from ternkit_hf._config import Config, decoder_spec, parse_config
from ternkit_hf._folder import CONFIG, Shards, fetch, read_json
from ternkit_hf._text import read_text_parts

# Applied in order to a parameter's name.
_RENAMES = [
    (r"^embedding$", "model.embed_tokens.weight"),
    (r"^norm\.", "model.norm."),
    (r"^head\b", "lm_head"),
    (r"^blocks\.", "model.layers."),
    (r"(?<!^model)\.norm\.", ".rms_norm."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.sub_norm\.", ".self_attn.attn_sub_norm."),
    (r"\.ffn\.sub_norm\.", ".mlp.ffn_sub_norm."),
    (r"\.attention\.([qkvo])\b", r".self_attn.\1_proj"),
    (r"\.ffn\.(gate|up|down)\b", r".mlp.\1_proj"),
    (r"\.gain$", ".weight"),
]
_1BITLLM_NORMS = {"attn_sub_norm": "inner_attn_ln", "ffn_sub_norm": "ffn_layernorm"}
_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints store RoPE's frequencies
_PROBED_PROJECTIONS = 15


def read_checkpoint(location: str) -> Source:
    with about(location):
        path = Path(location)
        remote = not path.exists()
        folder = fetch(location, config_only=True) if remote else path if path.is_dir() else path.parent
        require((folder / CONFIG).exists(), f"there is no {CONFIG} beside the weights")
        fields = read_json(folder / CONFIG)
        with about(CONFIG):
            config = parse_config(fields)
            spec = decoder_spec(config)
        if remote:  # only now that the model is known to be supported
            path = folder = fetch(location, config_only=False)
        checkpoint = _Checkpoint(config, spec, Shards(path))
        profile = Profile(Precision.I8 if checkpoint.storage == "float" else Precision.T1_58)
        weights = LazyWeights(checkpoint.parameters, checkpoint.tensor)
        origin = {"format": "safetensors", "weights": checkpoint.storage}
        return Source(checkpoint.spec, weights, profile, read_text_parts(folder, fields), origin)


class _Checkpoint:
    def __init__(self, config: Config, spec: DecoderSpec, shards: Shards) -> None:
        self._quantization, self._shards = config.quantization_config, shards
        self._aliases = _1BITLLM_NORMS if any("inner_attn_ln" in name for name in shards.names) else {}
        self._ternary: set[str] = set()  # layers that the config makes ternary
        if self._quantization:
            layers = [p.name.removesuffix(".weight") for p in parameters_of(spec) if p.role == "linear"] + ["head"]
            self._ternary = {layer for layer in layers if self._quantization.covers(self._stored(layer))}
            require(
                spec.head != "tied" or "head" not in self._ternary, "modules_to_not_convert must list the tied lm_head"
            )
            spec = msgspec.structs.replace(
                spec, float_inputs=tuple(layer for layer in layers if layer not in self._ternary)
            )
        self.spec, self.parameters = spec, {parameter.name: parameter for parameter in parameters_of(spec)}
        self._check_names()
        if self._quantization:
            self.storage = "latent" if self._quantization.is_latent else "packed"
        else:
            self.storage = "baked" if self._looks_baked() else "float"

    def _stored(self, name: str) -> str:
        for pattern, replacement in [*_RENAMES, *self._aliases.items()]:
            name = re.sub(pattern, replacement, name)
        return name

    def _is_packed(self, name: str) -> bool:
        return (
            bool(self._quantization and not self._quantization.is_latent)
            and name.removesuffix(".weight") in self._ternary
        )

    def _check_names(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, parameter in self.parameters.items():
            (rows, cols), stored = parameter.shape, self._stored(name)
            shapes[stored] = (rows, cols) if parameter.is_matrix else (rows,)
            if self._is_packed(name):
                shapes |= {stored: (-(-rows // 4), cols), f"{stored}_scale": ()}
        present = dict.fromkeys(name for name in self._shards.names if not name.endswith(_DERIVED))
        _require_none([name for name in shapes if name not in present], "is missing")
        if self.spec.head == "tied" and "lm_head.weight" in present:
            head, table = (self._shards.read(self._stored(name)) for name in ("head.weight", "embedding"))
            require(np.array_equal(head, table), "the config ties lm_head.weight to the embedding, but they differ")
            del present["lm_head.weight"]
        _require_none(
            [name for name in present if name not in shapes], "would be left unused: the config does not describe it"
        )
        for name, shape in shapes.items():
            found = self._shards.shape(name)
            require(found == shape or not shape, f"tensor {name} has shape {found}, but the config implies {shape}")

    def _looks_baked(self) -> bool:
        """Baked and ordinary models share one config, so a sample of the projections decides."""
        names = [name for name, parameter in self.parameters.items() if parameter.role == "linear"]
        sample = names[:: max(1, len(names) // _PROBED_PROJECTIONS) | 1]
        return 2 * sum(find_ternary(self._floats(name)[:64]) is not None for name in sample) > len(sample)

    def _floats(self, name: str) -> np.ndarray:
        with about(f"tensor {self._stored(name)}"):
            values = self._shards.read(self._stored(name))
            require(values.dtype != np.uint8, "it holds bytes, but the config does not say that it is packed")
        return values

    def tensor(self, name: str) -> Tensor:
        stored, parameter, (layer, _, part) = self._stored(name), self.parameters[name], name.rpartition(".")
        quantization = self._quantization
        if quantization and self._is_packed(name):
            with about(f"tensor {stored}"):
                packed, scale = self._shards.read(stored), self._shards.read(f"{stored}_scale")
                return _ternary.from_packed(packed, scale, parameter.shape[0], quantization.divides)
        values = self._floats(name)
        with about(f"tensor {stored}"):
            if part == "weight" and layer in self._ternary:
                return _ternary.from_latent(values)
            if part == "bias" and quantization and not quantization.divides and self._is_packed(f"{layer}.weight"):
                # This class of layer scales its bias along with the product.
                values = values.astype(np.float32) * self._shards.read(f"{self._stored(layer)}.weight_scale").item()
            if self.storage == "baked" and parameter.is_matrix:
                if found := find_ternary(values):
                    return found
                if parameter.role == "linear":
                    notes.info(f"{stored} is not ternary like the other projections; it keeps its floats.")
            tensor = Tensor.from_floats(values)
            tensor.check_finite()
            return tensor


def _require_none(names: list[str], complaint: str) -> None:
    if names:
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise TernkitError(f"tensor {names[0]}{others} {complaint}")
