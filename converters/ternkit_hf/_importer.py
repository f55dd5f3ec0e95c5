"""Maps a checkpoint's tensors to a decoder's parameters, and accounts for every one of them."""

from pathlib import Path

import numpy as np

from ternkit.plugin import (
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
from ternkit_hf._config import Config, Layout
from ternkit_hf._families import embedding, refuse_rotation
from ternkit_hf._folder import CONFIG, Shards, fetch, read_json
from ternkit_hf._mlx import from_mlx
from ternkit_hf._text import read_text_parts

_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints store RoPE's frequencies
_PROBED_PROJECTIONS = 15
_PERHAPS_LATENT = (
    "The config says is_bitnet_config, but the weights are not ternary, so they count as floats. If they are latents,"
    ' add "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear",'
    ' "quantization_mode": "online"} to it.'
)


def read_checkpoint(location: str) -> Source:
    with about(location):
        path = Path(location)
        remote = not path.exists()
        folder = fetch(location, config_only=True) if remote else path if path.is_dir() else path.parent
        require((folder / CONFIG).exists(), f"there is no {CONFIG} beside the weights")
        fields = read_json(folder / CONFIG)
        with about(CONFIG):
            config = Config(fields)
        if remote:  # only now that the model is known to be supported
            path = folder = fetch(location, config_only=False)
        refuse_rotation(folder)
        shards = Shards(path)
        layout = config.layout(shards.names)
        if layout.spec.head == "none":
            embedding.check_pooling(folder)
        checkpoint = _Checkpoint(layout, shards)
        if checkpoint.storage == "float" and fields.get("is_bitnet_config"):
            notes.info(_PERHAPS_LATENT)
        profile = Profile(Precision.I8 if checkpoint.storage == "float" else Precision.T1_58)
        weights = LazyWeights(checkpoint.parameters, checkpoint.tensor)
        text = read_text_parts(folder, fields, embedding.is_bitnet_embedding(shards.names), config.family.text_end)
        return Source(layout.spec, weights, profile, text, {"format": "safetensors", "weights": checkpoint.storage})


class _Checkpoint:
    def __init__(self, layout: Layout, shards: Shards) -> None:
        self._layout, self._stored, self._shards = layout, layout.names, shards
        self.parameters = {parameter.name: parameter for parameter in parameters_of(layout.spec)}
        quantization, present = layout.quantization, set(shards.names)
        matrices = [name for name, parameter in self.parameters.items() if parameter.is_matrix]
        self._mlx = {name for name in matrices if self._mlx_names(name)[1] in present}
        offline = layout.quantized if quantization and not quantization.is_latent else ()
        self._scaled = {f"{layer}.weight" for layer in offline}  # those that have a weight_scale
        # The class of layer that multiplies also takes its weights as floats.
        multiplies = quantization and not quantization.divides
        self._packed = {
            name
            for name in self._scaled
            if not (multiplies and self._stored(name) in present and shards.holds_floats(self._stored(name)))
        }
        self._check_names()
        if self._mlx or self._packed:
            self.storage = "mlx" if self._mlx else "packed"
        elif quantization and quantization.is_latent:
            self.storage = "latent"
        else:
            self.storage = "baked" if self._looks_baked() else "float"

    def _mlx_names(self, name: str) -> list[str]:
        return [f"{self._stored(name).removesuffix('.weight')}.{part}" for part in ("weight", "scales", "biases")]

    def _check_names(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {}  # empty where it is checked on reading
        for name, parameter in self.parameters.items():
            (rows, cols), stored = parameter.shape, self._stored(name)
            shapes[stored] = (-(-rows // 4) if name in self._packed else rows, cols) if parameter.is_matrix else (rows,)
            if name in self._scaled:
                shapes[f"{stored}_scale"] = ()
            if name in self._mlx:
                shapes |= dict.fromkeys(self._mlx_names(name), ())
        present = dict.fromkeys(name for name in self._shards.names if not name.endswith(_DERIVED))
        _require_none([name for name in shapes if name not in present], "is missing")
        if "head.weight" not in self.parameters:
            for head, table in zip(self._mlx_names("head.weight"), self._mlx_names("embedding"), strict=True):
                if head in present and table in present:
                    same = np.array_equal(self._shards.read(head), self._shards.read(table))
                    require(same, f"the config ties {head} to the embedding, but they differ")
                    del present[head]
        _require_none(
            [name for name in present if name not in shapes], "would be left unused: the config does not describe it"
        )
        for name, shape in shapes.items():
            found = self._shards.shape(name)
            require(found == shape or not shape, f"tensor {name} has shape {found}, but the config implies {shape}")

    def _looks_baked(self) -> bool:
        """Baked and ordinary models share one config, so a sample of the projections decides."""
        names = [name for name, parameter in self.parameters.items() if parameter.role == "linear"]
        sample, found = names[:: max(1, len(names) // _PROBED_PROJECTIONS) | 1], 0
        for name in sample:
            with about(f"tensor {self._stored(name)}"):
                found += find_ternary(self._floats(name)[:64]) is not None
        return 2 * found > len(sample)

    def _floats(self, name: str) -> np.ndarray:
        stored, weight = self._stored(name), f"{name.rpartition('.')[0]}.weight"
        values, quantization = self._shards.read(stored), self._layout.quantization
        require(self._shards.holds_floats(stored), "it holds integers, but the config does not say that it is packed")
        if weight in self._scaled and quantization and not quantization.divides:
            # This class of layer scales its bias along with the product.
            scale = _ternary.single_scale(self._shards.read(f"{self._stored(weight)}_scale"))
            return values if scale == 1 else values.astype(np.float32) * scale
        return values.astype(np.float32) + 1 if self._stored.family.is_offset(name) else values

    def tensor(self, name: str) -> Tensor:
        stored, parameter, quantization = self._stored(name), self.parameters[name], self._layout.quantization
        with about(f"tensor {stored}"):
            if name in self._mlx:
                words, scales, biases = map(self._shards.read, self._mlx_names(name))
                return from_mlx(words, scales, biases, parameter.shape)
            if quantization and name in self._packed:
                packed, scale = self._shards.read(stored), self._shards.read(f"{stored}_scale")
                return _ternary.from_packed(packed, scale, parameter.shape[0], quantization.divides)
            values = self._floats(name)
            if self.storage == "latent" and name.removesuffix(".weight") in self._layout.quantized:
                return _ternary.from_latent(values)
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
