"""A module's state dict as a model. It carries a description, so it opens by itself and without PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from ternkit.plugin import (
    CnnSpec,
    DecoderSpec,
    LazyWeights,
    MlpSpec,
    Precision,
    Profile,
    Scales,
    Source,
    Tensor,
    TernkitError,
    Text,
    about,
    parameters_of,
    require,
    rescaled,
)

DESCRIPTION = "ternkit._extra_state"  # its key
_IN_FOLDER = "model.safetensors"  # as transformers' Trainer and Accelerate name it


class Grid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a matrix of latents is rounded."""

    codes: Literal["t1_58", "i4", "i8"]
    scales: Literal["f32", "f16", "bf16"]
    group: int
    divide: bool


class Description(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    spec: DecoderSpec | MlpSpec | CnnSpec
    profile: Profile
    text: Text
    grids: dict[str, Grid]
    stored_as: dict[str, Precision]

    @classmethod
    def of(cls, source: Source) -> "Description":
        grids = {
            name: Grid(t.effective.value, Precision.of(t.scales.values).value, t.scales.group, t.scales.divide)  # type: ignore[arg-type]
            for name, t in source.weights.items()
            if t.scales
        }
        return cls(1, source.spec, source.profile, source.text, grids, dict(source.stored_as))

    @classmethod
    def decode(cls, data: np.ndarray) -> "Description":
        try:
            return msgspec.msgpack.decode(data.tobytes(), type=cls)
        except msgspec.DecodeError as error:
            raise TernkitError(f"its description is damaged, or from a newer ternkit: {error}") from None

    def encode(self) -> np.ndarray:
        return np.frombuffer(msgspec.msgpack.encode(self), np.uint8)


def place(name: str) -> tuple[str, str]:
    """A tensor's module and its attribute there. A table, such as `embedding`, is a module of its own."""
    module, _, attribute = name.rpartition(".")
    return (module, attribute) if module else (name, "weight")


def source_of(description: Description, array: Callable[[str], np.ndarray]) -> Source:
    """`array` gives the state dict's entry under a key. It is asked one tensor at a time."""
    parameters = {parameter.name: parameter for parameter in parameters_of(description.spec)}

    def tensor(name: str) -> Tensor:
        module, attribute = place(name)
        with about(f"tensor {name}"):
            values, shape = array(f"{module}.{attribute}"), parameters[name].shape
            wanted = shape if parameters[name].is_matrix else shape[:1]
            require(values.shape == wanted, f"its shape is {values.shape}, but the model needs {wanted}")
            floats = Tensor.from_floats(values.astype(np.float32, copy=False))
            floats.check_finite()
            if not (grid := description.grids.get(name)):
                return floats
            stored = array(f"{module}.scales").astype(Precision(grid.scales).dtype)
            scales = Scales(stored, grid.group, grid.divide)
            return rescaled(Tensor(Precision.F32, shape, floats.data, scales, rounds_to=Precision(grid.codes)))

    weights, origin = LazyWeights(parameters, tensor), {"format": "state dict", "version": description.version}
    return Source(description.spec, weights, description.profile, description.text, origin, True, description.stored_as)


@contextmanager
def _reading() -> Iterator[None]:
    import safetensors

    try:
        yield
    except safetensors.SafetensorError as error:
        raise TernkitError(f"truncated or damaged ({error})") from None


def _open(location: str) -> tuple[Any, Mapping[str, str]]:
    """The file, and its keys without the prefix that a wrapper such as DDP gives them. None without a description."""
    import safetensors

    path = Path(location) / _IN_FOLDER if Path(location).is_dir() else Path(location)
    with _reading():
        file = safetensors.safe_open(path, "numpy", backend="pread")
    keys = file.keys()
    prefixes = [key.removesuffix(DESCRIPTION) for key in keys if key.endswith(DESCRIPTION)]
    return file, {key.removeprefix(prefixes[0]): key for key in keys} if prefixes else {}


def is_state_dict(location: str) -> bool:
    path = Path(location)
    if not (path / _IN_FOLDER).is_file() and not (path.suffix.lower() == ".safetensors" and path.is_file()):
        return False
    try:
        return bool(_open(location)[1])
    except (TernkitError, OSError):  # the importer of all other safetensors files says why
        return False


def read(location: str) -> Source:
    def array(key: str) -> np.ndarray:
        require(key in keys, f"the state dict has no {key}")
        dtype = file.get_slice(keys[key]).get_dtype()
        require(dtype in (["U8"] if key == DESCRIPTION else ["F32", "F16", "BF16"]), f"{key} has the type {dtype}")
        with _reading():
            return file.get_tensor(keys[key])

    with about(location):
        file, keys = _open(location)
        return source_of(Description.decode(array(DESCRIPTION)), array)
