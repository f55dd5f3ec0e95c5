"""The registers, spills and occupancy of each shader of a decode or prefill step, on AMD's RDNA 2 and 3.

It needs no GPU: Mesa's AMD driver, RADV, compiles for a device that it only pretends to have. VK_ICD_FILENAMES must
name that driver alone. The matrix shaders need Mesa 23.3 or later, and an earlier one counts as a miss.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from msgspec.structs import replace

from common import Targets
from stand_in import ONE_BLOCK, write_stand_in
from ternkit._base import validated
from ternkit._networks.transformer import TransformerSpec
from ternkit._plugins.importing import open_source
from ternkit._program import Step
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision

FAMILIES = {"RDNA 2": "navi21", "RDNA 3": "navi31"}
COLUMNS = {  # by RADV's names
    "VGPRs": "VGPRs",
    "SGPRs": "SGPRs",
    "Spilled VGPRs": "spilled V",
    "Spilled SGPRs": "spilled S",
    "Scratch size": "scratch",
    "LDS size": "shared",
    "Subgroups per SIMD": "occupancy",
}
SPILLS = ["Spilled VGPRs", "Spilled SGPRs", "Scratch size"]
STEPS = (1, 8, 64, 512)  # tokens


def write_models(folder: Path) -> None:
    """One block each of BitNet 2B4T, of Qwen3 in four precisions, and of a rotated hybrid with experts."""
    write_stand_in(folder / "bitnet.nnmodel", ONE_BLOCK)
    qwen = replace(ONE_BLOCK, activation="silu", sub_norms=False, int8_inputs=False, head_norms=True, vocabulary=1024)
    for precision, group in [("t1_58", 128), ("i4", 32), ("i8", 32), ("f16", 0)]:
        write_stand_in(folder / f"qwen-{precision}.nnmodel", qwen, Precision(precision), group)
    attention = {"type": "attention", "heads": 8, "kv_heads": 2, "head_dim": 256, "rope": {"columns": 64}}
    attention |= {"gated": True, "head_norm_epsilon": 1e-6, "window": 512}
    delta = {"type": "delta_net", "key_heads": 4, "value_heads": 8, "key_dim": 128, "value_dim": 128}
    blocks = [{"mixer": delta, "ffn": {"width": 512, "experts": {"count": 16, "chosen": 4}}}]
    blocks.append({"mixer": attention, "ffn": {"width": 1024}})
    rotation = {"block": 1024, "layers": ["blocks.1.ffn.gate", "blocks.1.ffn.up"], "signs": ["+-" * 1024]}
    sizes = {"vocabulary": 1024, "context": 4096, "width": 2048, "layers": 2}
    hybrid = validated(sizes | {"blocks": blocks, "rotation": rotation}, TransformerSpec)
    write_stand_in(folder / "hybrid.nnmodel", hybrid, group=128)


def compile_steps(folder: Path) -> None:
    """Compiles what the steps would run, and names each pipeline on stderr before RADV prints its statistics there.

    The pretended device has no memory and runs nothing, so blocks and recordings are replaced.
    """
    from ternkit_vulkan._backend import VulkanBackend
    from ternkit_vulkan._commands import Dispatch
    from ternkit_vulkan._device import open_device
    from ternkit_vulkan._gpus import gpus
    from ternkit_vulkan._kernels import Tiles, kernel_names

    (gpu,) = gpus()
    pipelines = set[Any]()

    class Block:
        def __init__(self, device: Any, size: int, host: bool) -> None:
            self.size = size
            self.mapped = bytearray(size) if host else None

    def recording(device: Any, commands: list[Any], *_: Any) -> Any:
        pipelines.update((each.shader, each.constants) for each in commands if isinstance(each, Dispatch))
        return SimpleNamespace(submit=lambda: None)

    with mock.patch("ternkit_vulkan._memory.Block", Block), mock.patch("ternkit_vulkan._plan.Recording", recording):
        for path, kernel, cache in product(folder.iterdir(), kernel_names(gpu), ("f16", "i8")):
            runtime = Runtime(open_source(path), VulkanBackend(gpu, kernel, 1, Tiles()), kv_cache=cache)
            for tokens in STEPS:
                step = Step.of_sequence(np.arange(tokens), 0, 1)
                runtime._sampling.run(step, runtime.new_cache(4096).memory)
    for shader, constants in sorted(pipelines, key=lambda pipeline: (pipeline[0].name, pipeline[1])):
        names = {number: name for name, number in shader.constants.items()}
        settings = [f"{names[number]}={value}" for number, value in constants if value]
        print("PIPELINE", shader.name, *settings, file=sys.stderr, flush=True)
        open_device(gpu).pipelines.pipeline(shader, constants)


def statistics(folder: Path, family: str) -> dict[str, dict[str, int]]:
    """By pipeline. A driver takes its settings when it loads, so each family needs a process."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"RADV_FORCE_FAMILY": family, "RADV_DEBUG": "shaderstats,nocache", "XDG_CACHE_HOME": cache}
        command = [sys.executable, __file__, "--compile", str(folder)]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"RADV failed to compile for {family}:\n{done.stderr[-2000:]}")
    found = {}
    for text in done.stderr.split("PIPELINE ")[1:]:
        figures = dict(re.findall(r"^([\w ]+): (\d+)$", text, re.MULTILINE))
        found[text.partition("\n")[0]] = {name: int(figures[name]) for name in COLUMNS}
    return found


def main(every_variant: bool) -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        results = {name: statistics(Path(folder), family) for name, family in FAMILIES.items()}
    for name, found in results.items():
        print(f"{name}: {len(found)} pipelines. Scratch and shared memory are bytes, and occupancy is waves a SIMD.")
        print(*(f"{title:>9}" for title in COLUMNS.values()))
        for shader, group in groupby(found, lambda pipeline: pipeline if every_variant else pipeline.split()[0]):
            variants = [found[pipeline] for pipeline in group]
            worst = {key: (min if "SIMD" in key else max)(each[key] for each in variants) for key in COLUMNS}
            print(*(f"{value:9}" for value in worst.values()), "", shader)
        spilling = sum(any(figures[key] for key in SPILLS) for figures in found.values())
        targets.at_most(f"pipelines that spill on {name}", spilling, 0)
    matrices = sum(pipeline.startswith("matrix_") for pipeline in results["RDNA 3"])
    targets.at_least("pipelines for matrix hardware on RDNA 3", matrices, 2)
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="a row for each variant, and not each shader's worst")
    parser.add_argument("--compile", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.compile:
        compile_steps(arguments.compile)
    else:
        main(arguments.all)
