"""A module's state dict as a model. It carries a description, so it opens by itself and without PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ternkit.plugin import (
    LazyWeights,
    Parameter,
    Precision,
    Profile,
    Scales,
    Shards,
    Source,
    Tensor,
    TernkitError,
    Text,
    about,
    notes,
    parameters_of,
    require,
    rescaled,
    spec_from,
    validated,
)

_DESCRIPTION = "ternkit._extra_state"  # its key
_IN_FOLDER = "model.safetensors"  # as transformers' Trainer and Accelerate name it


class Grid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a matrix of latents is rounded."""

    codes: Literal["t1_58", "i4", "i5", "i6", "i8"]
    scales: Literal["f32", "f16", "bf16"]
    group: Annotated[int, msgspec.Meta(gt=0)]
    divide: bool

    @classmethod
    def of(cls, codes: Precision, scales: Scales) -> "Grid":
        precisions = {"codes": codes.value, "scales": Precision.of(scales.values).value}
        return validated(precisions | {"group": scales.group, "divide": scales.divide}, cls)


class Description(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    spec: Any  # a Spec; in the bytes, its fields
    profile: Profile
    text: Text
    grids: dict[str, Grid]
    stored_as: dict[str, Precision]

    @classmethod
    def of(cls, source: Source) -> "Description":
        grids = {name: Grid.of(t.effective, t.scales) for name, t in source.weights.items() if t.scales}
        return cls(1, source.spec, source.profile, source.text, grids, dict(source.stored_as))

    @classmethod
    def decode(cls, data: np.ndarray) -> "Description":
        try:
            stored = msgspec.msgpack.decode(data.tobytes(), type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TernkitError(f"its description is damaged, or from a newer ternkit: {error}") from None
        return msgspec.structs.replace(stored, spec=spec_from(stored.spec))

    def encode(self) -> np.ndarray:
        return np.frombuffer(msgspec.msgpack.encode(self), np.uint8)


def place(name: str) -> tuple[str, str]:
    """A tensor's module and its attribute there. A table, such as `embedding`, is a module of its own."""
    module, _, attribute = name.rpartition(".")
    return (module, attribute) if module else (name, "weight")


def shape_of(parameter: Parameter) -> tuple[int, ...]:
    """A parameter's shape in a module, where a vector has one axis."""
    return parameter.shape if parameter.is_matrix or parameter.role == "dense" else parameter.shape[:1]


def source_of(description: Description, array: Callable[[str], np.ndarray]) -> Source:
    """A state dict as a model. `array` gives the entry under a key, and is asked for one tensor at a time."""
    parameters = {parameter.name: parameter for parameter in parameters_of(description.spec)}

    def tensor(name: str) -> Tensor:
        module, attribute = place(name)
        with about(f"tensor {name}"), np.errstate(all="ignore"):  # what is not finite is refused
            values = array(f"{module}.{attribute}")
            shape = parameters[name].shape
            wanted = shape_of(parameters[name])
            require(values.shape == wanted, f"its shape is {values.shape}, but the model needs {wanted}")
            floats = Tensor.from_floats(values.astype(np.float32, copy=False))
            grid = description.grids.get(name)
            if not grid:
                floats.check_finite()
                return floats
            scales = Scales(array(f"{module}.scales").astype(Precision(grid.scales).dtype), grid.group, grid.divide)
            latents = Tensor(Precision.F32, shape, floats.data, scales, rounds_to=Precision(grid.codes))
            latents.check_finite()
            require(np.isfinite(scales.values).all(), "a scale is NaN or infinite")  # infinite divisors too
            return rescaled(latents)

    weights = LazyWeights(parameters, tensor)
    origin = {"format": "state dict", "version": description.version}
    return Source(description.spec, weights, description.profile, description.text, origin, True, description.stored_as)


def _file_at(location: str) -> Path:
    return Path(location, _IN_FOLDER) if Path(location).is_dir() else Path(location)


def _prefix_in(file: Shards) -> str | None:
    """What a wrapper such as DDP puts before every key. None without a description."""
    return min((key.removesuffix(_DESCRIPTION) for key in file.names if key.endswith(_DESCRIPTION)), default=None)


def is_state_dict(location: str) -> bool:
    path = _file_at(location)
    try:
        return path.suffix.lower() == ".safetensors" and path.is_file() and _prefix_in(Shards([path])) is not None
    except TernkitError:  # the importer of all other safetensors files says why
        return False


def read_state_dict(location: str) -> Source:
    def array(key: str) -> np.ndarray:
        require(prefix + key in file.names, f"the state dict has no {key}")
        require(file.holds_floats(prefix + key), f"{key} must hold f32, f16 or bf16")
        return file.read(prefix + key)

    with about(location):
        file = Shards([_file_at(location)])
        prefix = _prefix_in(file) or ""
        description = Description.decode(file.read(prefix + _DESCRIPTION))
        if unused := set(file.names) - {prefix + key for key in _keys(description)}:
            examples = f"{len(unused)} tensors, such as {min(unused)}"
            notes.warning(f"Warning: {examples}, are not the model's, and are left out.")
        return source_of(description, array)


def _keys(description: Description) -> list[str]:
    """The keys in the state dict of a module with this description."""
    parameters = [".".join(place(parameter.name)) for parameter in parameters_of(description.spec)]
    return [_DESCRIPTION, *parameters, *(f"{place(name)[0]}.scales" for name in description.grids)]
