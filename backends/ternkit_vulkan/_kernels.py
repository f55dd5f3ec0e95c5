"""Which hardware the products use, and the sizes of the shaders' tiles."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from ternkit.plugin import TernkitError, require
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._saved import save, saved_path


class Tiles(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes that `bench/gpu.py --tune` sweeps. None of them changes a result."""

    gemv_rows: Literal[2, 4] = 2  # of a team of threads
    gemv_groups: Literal[1, 64, 256, 1024] = 256  # a GEMV with fewer workgroups gives each row more threads
    gemm: Literal["32x32", "64x32", "64x64", "128x64", "64x128"] = "64x64"  # rows by tokens
    matrix: Literal["64x64", "128x64", "64x128", "128x128"] = "64x64"
    attention_tokens: Literal[1, 2, 4, 8] = 4


def saved_tiles(gpu: Gpu) -> Tiles:
    path = saved_path(gpu, "tiles.json")
    try:
        return msgspec.json.decode(path.read_bytes(), type=Tiles)
    except OSError:
        return Tiles()
    except msgspec.DecodeError as error:
        raise TernkitError(f"{path} is damaged, so delete it: {error}") from None


def save_tiles(gpu: Gpu, tiles: Tiles) -> None:
    save(saved_path(gpu, "tiles.json"), msgspec.json.encode(tiles))


@dataclass(frozen=True)
class Kernel:
    name: str
    int8_dot: bool  # the integer dot product, wherever matrix hardware is not used
    int8_matrices: bool
    f16_matrices: bool
    tiles: Tiles


def kernel_names(gpu: Gpu) -> list[str]:
    return ["plain", *["int8-dot"] * gpu.int8_dot, *["matrix", "matrix-f16"] * bool(gpu.fragments)]


def choose_kernel(gpu: Gpu, name: str | None, tiles: Tiles) -> Kernel:
    """The kernel of that name, or the fastest whose results do not depend on the batch."""
    names = kernel_names(gpu)
    require(name in (None, *names), f"it has no kernel {name!r}; {gpu.name} runs {', '.join(names)}")
    fast_dot = gpu.int8_dot and gpu.int8_dot_accelerated  # an emulated one may be slower than the plain shaders
    name = name or ("matrix" if gpu.fragments else "int8-dot" if fast_dot else "plain")
    matrices = name.startswith("matrix")
    return Kernel(name, name == "int8-dot" or (matrices and fast_dot), matrices, name == "matrix-f16", tiles)
