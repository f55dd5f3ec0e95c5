"""The Vulkan tests and every figure, on a stand-in of BitNet 2B4T's shape with random weights.

The targets are an H100's. A software device gets small sizes and no targets, which shows only that this runs.
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from common import Targets, ternkit_json
from ternkit._files.writer import write_file
from ternkit._networks.architecture import parameters_of
from ternkit._networks.decoder import DecoderSpec
from ternkit._plugins.backends import open_backend
from ternkit._tensors.precision import Precision, Profile
from ternkit._tensors.tensor import LazyWeights, Tensor
from ternkit._weights.conversion import Conversion
from ternkit._weights.source import Source
from ternkit._weights.synthetic import random_matrix, random_weights

TESTS = Path(__file__).parent.parent / "tests/backends/vulkan"
WHERE = ["--backend", "vulkan"]


def write_stand_in(path: Path, layers: int) -> None:
    spec = DecoderSpec(
        128256, 4096, 2560, 6912, layers, 20, 5, 128, activation="relu2", sub_norms=True, head="tied", int8_inputs=True
    )
    parameters = {parameter.name: parameter for parameter in parameters_of(spec)}

    def make(name: str) -> Tensor:
        random = np.random.default_rng(list(name.encode()))
        parameter = parameters[name]
        if parameter.role == "table":
            return random_matrix(random, parameter.shape, Precision.BF16)
        return random_weights(random, [parameter], Precision.T1_58)[name]

    write_file(path, Conversion(Source(spec, LazyWeights(parameters, make), Profile(Precision.T1_58))).after())


def products(software: bool, targets: Targets) -> None:
    """--cold makes each timing one submission of dozens of products, with their weights in memory."""
    for m, n in [(256, 1), (256, 64)] if software else product((2560, 6912), (1, 8, 64, 512)):
        sizes = ["--m", m, "--k", 2560, "--n", n, *(["--iter", 2] if software else ["--cold", "--inner", 300])]
        for row in ternkit_json(
            "layer_bench", "--op", "matmul_q,matmul_q_i8", "--against-op", "matmul", "--f16", *sizes, *WHERE
        ):
            what = f"{row['name']} over f16, {m}x2560, n={n} ({row['ms']:.3g} ms, {row['gb_s']:.3g} GB/s)"
            if software or row["name"] == "matmul_q":
                print(f"       {what}: {row['speedup']:.3g}")
            else:
                targets.at_least(what, row["speedup"], 3 if n == 1 else 1)


def whole_model(software: bool, targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_stand_in(path := Path(folder) / "stand-in.nnmodel", 1 if software else 30)
        usual = ternkit_json("bench", path, *(["-p", 32, "-n", 2, "-r", 1] if software else []), *WHERE)
        if software:
            print(f"       one block: prefill {usual['prefill_tok_s']:.3g}, decode {usual['decode_tok_s']:.3g} tok/s")
            return
        targets.at_least("prefill tok/s", usual["prefill_tok_s"], 8000)
        targets.at_least("decode tok/s", usual["decode_tok_s"], 400)
        for options in (["--exact-head"], ["--depth", "3900"]):
            speed = ternkit_json("bench", path, "-p", 0, *options, *WHERE)["decode_tok_s"]
            print(f"       decode tok/s with {' '.join(options)}: {speed:.4g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only the figures")
    arguments = parser.parse_args()
    device = open_backend("vulkan").describe()
    targets = Targets()
    print(*(f"{key}: {value}" for key, value in device.items()), sep=", ", flush=True)
    if not arguments.no_tests:
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", TESTS], check=False)
        targets.at_most("the tests' exit status", status.returncode, 0)
    for measure in (products, whole_model):
        measure(device["device_type"] == "software", targets)
    targets.finish()
