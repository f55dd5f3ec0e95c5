"""The Vulkan tests and every figure, on a stand-in of BitNet 2B4T's shape with random weights.

The targets are an H100's. A software device gets small sizes and no targets of speed, which shows only that this runs.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import fields, replace

from common import Targets, ternkit_json
from stand_in import BITNET_2B, ONE_BLOCK, write_stand_in
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime
from ternkit_vulkan._backend import VulkanBackend
from ternkit_vulkan._gpus import gpus
from ternkit_vulkan._kernels import Tiles, save_tiles

TESTS = Path(__file__).parent.parent / "tests/backends/vulkan"
WHERE = ["--backend", "vulkan"]
LEAST_GAIN = 1.02  # below that, a tile size has won by noise


def tune(path: Path, device: dict[str, Any], software: bool) -> None:
    """Tries the values of each size in turn, with the best so far for the others, and saves the winners."""
    gpu = next(gpu for gpu in gpus() if gpu.name == device["device"])
    source = open_source(path)
    best = Tiles()

    def trial(tiles: Tiles, name: str) -> tuple[Runtime, Any, Step]:
        dots = name == "gemm" and device["int8_matrices"]  # which the matrix kernel would hardly run
        kernel = ("int8-dot" if device["int8_dot"] else "plain") if dots else None
        runtime = Runtime(source, VulkanBackend.checked(gpu, kernel, 1, tiles))
        tokens = 1 if name.startswith("gemv") else 32 if software else runtime.backend.chunk
        return runtime, runtime.new_cache(tokens), Step.of_sequence(np.arange(tokens), 0, 1)

    def seconds(runtime: Runtime, cache: Any, step: Step) -> float:
        cache.truncate(0)
        start = time.perf_counter()
        runtime.step(step, cache, exact=False)
        return time.perf_counter() - start

    for field in fields(Tiles):
        if field.name == "matrix" and not device["int8_matrices"]:
            continue
        champion = trial(best, field.name)
        for value in [value for value in get_args(field.type) if value != getattr(best, field.name)]:
            tiles = replace(best, **{field.name: value})
            rival = trial(tiles, field.name)
            _, *gains = (seconds(*champion) / seconds(*rival) for _ in range(2 if software else 22))  # one records
            print(f"       {field.name} {value} over {getattr(best, field.name)}: {statistics.median(gains):.3g}")
            if statistics.median(gains) > LEAST_GAIN:
                best, champion = tiles, rival
    save_tiles(gpu, best)
    print(f"       saved {best}", flush=True)


def products(device: dict[str, Any], software: bool, targets: Targets) -> None:
    """--cold makes each timing one submission of dozens of products, with their weights in memory."""
    rival = ["--against-op", "matmul", "--f16", *(["--against", "vulkan:matrix-f16"] if device["fragments"] else [])]
    for m, n in [(256, 1), (256, 64)] if software else product((2560, 6912), (1, 8, 64, 512)):
        sizes = ["--m", m, "--k", 2560, "--n", n, *(["--iter", 2] if software else ["--cold", "--inner", 300])]
        for row in ternkit_json("layer_bench", "--op", "matmul_q,matmul_q_i8", *rival, *sizes, *WHERE):
            what = f"{row['name']} over f16, {m}x2560, n={n} ({row['ms']:.3g} ms, {row['gb_s']:.3g} GB/s)"
            if software or row["name"] == "matmul_q":
                print(f"       {what}: {row['speedup']:.3g}")
            else:
                targets.at_least(what, row["speedup"], 3 if n == 1 else 1)


def whole_model(path: Path, software: bool, targets: Targets) -> None:
    short = ["-n", 2, "-r", 1] if software else []
    usual = ternkit_json("bench", path, "-p", 32 if software else 512, *short, "--profile", *WHERE)
    for phase, target in (("prefill", 20000), ("decode", 600)):
        if software:
            print(f"       {phase} tok/s of one block: {usual[f'{phase}_tok_s']:.3g}")
        else:
            targets.at_least(f"{phase} tok/s", usual[f"{phase}_tok_s"], target)
        for row in usual[f"{phase}_profile"]:
            print(f"         {row['ms']:9.3f} ms, {row['barriers']:3.0f} barriers  {row['part']}")
    print(f"       dispatches for a decoded token: {usual['dispatches_per_token']}")
    targets.at_most("barriers for a decoded token", usual["barriers_per_token"], 10 + 6 * (1 if software else 30))
    for options in (["--exact-head"], ["--depth", "40" if software else "3900"]):
        speed = ternkit_json("bench", path, "-p", 0, *short, *options, *WHERE)["decode_tok_s"]
        print(f"       decode tok/s with {' '.join(options)}: {speed:.4g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only the figures")
    parser.add_argument("--tune", action="store_true", help="first find and save the best tile sizes for this device")
    arguments = parser.parse_args()
    device = open_backend("vulkan").describe()
    software = device["device_type"] == "software"
    targets = Targets()
    print(*(f"{key}: {value}" for key, value in device.items()), sep=", ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = write_stand_in(Path(folder) / "stand-in.nnmodel", ONE_BLOCK if software else BITNET_2B)
        if arguments.tune:
            tune(path, device, software)
        if not arguments.no_tests:
            status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "not exhaustive", TESTS], check=False)
            targets.at_most("the tests' exit status", status.returncode, 0)
        products(device, software, targets)
        whole_model(path, software, targets)
    targets.finish()
