"""Maps a checkpoint's tensors to a spec's parameters, and accounts for every one of them."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ternkit.plugin import (
    LazyWeights,
    Precision,
    Profile,
    Shards,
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
from ternkit_hf._config import Layout, read_config
from ternkit_hf._families import embedding, refuse_rotation
from ternkit_hf._folder import CONFIG, GENERATION, Folder
from ternkit_hf._mlx import from_mlx
from ternkit_hf._text import read_text_parts, with_end_token

_ADAPTER = "adapter_config.json"
_ADAPTER_LEFT_OUT = f"Warning: the adapter that {_ADAPTER} describes is left out; merge it into the weights to use it."
_PROBED_PROJECTIONS = 15
_PROBED_ROWS = 64
_PERHAPS_LATENT = (
    "The config says is_bitnet_config, but the weights are not ternary, so they count as floats. If they are latents,"
    ' add "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear",'
    ' "quantization_mode": "online"} to it.'
)


def read_checkpoint(location: str) -> Source:
    with about(location):
        folder = Folder(location)
        folder.path(CONFIG)  # which must be there
        fields = folder.settings(CONFIG)
        with about(CONFIG):
            config = read_config(fields)
        refuse_rotation(folder)
        shards = folder.shards()  # downloaded only now that the model is known to be supported
        layout = config.layout(shards.names)
        if not layout.spec.network().as_language_model().has_head:
            embedding.check_pooling(folder)
        checkpoint = _Checkpoint(layout, shards)
        text = read_text_parts(folder, fields if GENERATION in folder else {"eos_token_id": config.eos_id} | fields)
        if embedding.is_bitnet_embedding(shards.names):
            text = with_end_token(text, config.text_end)
    if checkpoint.storage == "float" and fields.get("is_bitnet_config"):
        notes.info(_PERHAPS_LATENT)
    if _ADAPTER in folder:
        notes.warning(_ADAPTER_LEFT_OUT)
    profile = Profile(Precision.I8 if checkpoint.storage == "float" else Precision.T1_58)
    weights = LazyWeights(checkpoint.parameters, checkpoint.tensor)
    return Source(layout.spec, weights, profile, text, {"format": "safetensors", "weights": checkpoint.storage})


class _Checkpoint:
    """Reads parameters from the shards. A `name` is a parameter's; `stored` is its tensor's name in the checkpoint."""

    def __init__(self, layout: Layout, shards: Shards) -> None:
        self._layout = layout
        self._stored = layout.stored
        self._shards = shards
        self.parameters = {parameter.name: parameter for parameter in parameters_of(layout.spec)}
        self._divides = bool(layout.quantization and layout.quantization.divides)
        latent = layout.quantization and layout.quantization.is_latent

        matrices = [name for name, parameter in self.parameters.items() if parameter.is_matrix]
        self._mlx = {name for name in matrices if self._mlx_names(name)[1] in shards.names}
        self._scaled = set() if latent else {f"{layer}.weight" for layer in layout.quantized}  # by a weight_scale
        # AutoBitLinear, whose scale multiplies, also takes its weights as floats.
        self._packed = {name for name in self._scaled if self._divides or not self._holds_floats(name)}
        self._check_tensors()
        if self._mlx or self._packed:
            self.storage = "mlx" if self._mlx else "packed"
        elif latent:
            self.storage = "latent"
        else:
            self.storage = "baked" if self._looks_baked() else "float"

    def _holds_floats(self, name: str) -> bool:
        stored = self._stored(name)
        return stored in self._shards.names and self._shards.holds_floats(stored)

    def _mlx_names(self, name: str) -> list[str]:
        return [f"{self._stored(name).removesuffix('.weight')}.{part}" for part in ("weight", "scales", "biases")]

    def _expected_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The shape of each tensor that must be there, by stored name. None where it is checked on reading."""
        shapes: dict[str, tuple[int, ...] | None] = {}
        heights = Counter[str]()  # parameters may share a tensor
        for name, parameter in self.parameters.items():
            rows, cols = parameter.shape
            stored = self._stored(name)
            heights[stored] += -(-rows // 4) if name in self._packed else rows
            shapes[stored] = (heights[stored], cols) if parameter.is_matrix else (heights[stored],)
            if name in self._scaled:
                shapes[f"{stored}_scale"] = None
            if name in self._mlx:
                shapes |= dict.fromkeys(self._mlx_names(name))
        return shapes

    def _check_tensors(self) -> None:
        shapes = self._expected_shapes()
        present = self._shards.names
        _require_none((stored for stored in shapes if stored not in present), "is missing")
        unused = self._layout.unused
        spare = [name for name in present if name not in shapes and not (unused and re.search(unused, name))]
        for head, table in zip(self._mlx_names("head.weight"), self._mlx_names("embedding"), strict=True):
            if head in spare and table in present:  # a tied head may be stored as a copy
                with about(f"tensor {head}"):
                    same = np.array_equal(self._shards.read(head), self._shards.read(table))
                require(same, f"the config ties {head} to the embedding, but they differ")
                spare.remove(head)
        _require_none(spare, "would be left unused: the config does not describe it")
        for stored, shape in shapes.items():
            found = self._shards.shape(stored)
            require(shape in (None, found), f"tensor {stored} has shape {found}, but the config implies {shape}")

    def _looks_baked(self) -> bool:
        """Whether the floats are trits times scales. The config does not tell, so a sample of projections decides."""
        names = [name for name, parameter in self.parameters.items() if parameter.role == "linear"]
        sample = names[:: max(1, len(names) // _PROBED_PROJECTIONS) | 1]  # an odd step
        found = 0
        for name in sample:
            with about(f"tensor {self._stored(name)}"), np.errstate(all="ignore"):
                found += find_ternary(self._floats(name)[:_PROBED_ROWS]) is not None
        return 2 * found > len(sample)

    def _floats(self, name: str) -> np.ndarray:
        stored = self._stored(name)
        values = self._shards.read(stored)
        if (rows := self._layout.rows(name)) is not None:
            values = values[rows]
        require(self._shards.holds_floats(stored), "it holds integers, but the config does not say that it is packed")
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight in self._scaled and not self._divides:
            # AutoBitLinear scales its bias along with the product.
            scale = _ternary.single_scale(self._shards.read(f"{self._stored(weight)}_scale"))
            return values if scale == 1 else values.astype(np.float32) * scale
        return values.astype(np.float32) + 1 if self._layout.is_offset(name) else values

    def tensor(self, name: str) -> Tensor:
        stored = self._stored(name)
        parameter = self.parameters[name]
        with about(f"tensor {stored}"), np.errstate(all="ignore"):  # what is not finite is refused
            if name in self._mlx:
                words, scales, biases = map(self._shards.read, self._mlx_names(name))
                return from_mlx(words, scales, biases, parameter.shape)
            if name in self._packed:
                packed = self._shards.read(stored)
                scale = self._shards.read(f"{stored}_scale")
                return _ternary.from_packed(packed, scale, parameter.shape[0], self._divides)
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


def _require_none(offenders: Iterable[str], complaint: str) -> None:
    if names := list(offenders):
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise TernkitError(f"tensor {names[0]}{others} {complaint}")
