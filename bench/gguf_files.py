"""GGUF: a float model's perplexity in llama.cpp, and the cost of a full-size BitNet's way to I2_S and back.

Usage: gguf_files.py perplexity CHECKPOINT TEXT     needs llama-perplexity on PATH
       gguf_files.py cost MODEL                     a ternary model with one scale for each tensor
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import TERNKIT, Targets, run

CONTEXT, CHUNKS = 512, 8
EXPORTS = {
    "as stored": [],
    "f16": ["--precision", "f16"],
    "i8": ["--precision", "i8"],
    "Q8_0": ["--to", "gguf:Q8_0"],
    "i4": ["--precision", "i4"],
    "Q4_0": ["--to", "gguf:Q4_0"],
}


def in_transformers(checkpoint: str, text: str) -> float:
    """As llama-perplexity scores: the second half of each window."""
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(checkpoint).encode(Path(text).read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    losses, half = [], CONTEXT // 2
    with torch.no_grad():
        for window in torch.tensor(ids[: CHUNKS * CONTEXT]).split(CONTEXT):
            logits = model(window[None]).logits[0, half:-1]
            losses.append(torch.nn.functional.cross_entropy(logits, window[half + 1 :]).item())
    return math.exp(sum(losses) / CHUNKS)


def in_llama_cpp(model: Path, text: str) -> float:
    command = ["llama-perplexity", "-m", model, "-f", text, "--no-escape", "-c", CONTEXT, "--chunks", CHUNKS]
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def perplexity(folder: Path, targets: Targets, checkpoint: str, text: str) -> None:
    expected, path = in_transformers(checkpoint, text), folder / "model.gguf"
    print(f"transformers: {expected:.3f}")
    for name, options in EXPORTS.items():
        run(*TERNKIT, "convert", checkpoint, path, *options)
        found = in_llama_cpp(path, text)
        print(f"{name}: {found:.3f}, {path.stat().st_size / 1e6:.0f} MB", flush=True)
        if "4" not in name:
            targets.at_most(f"{name}, change in percent", 100 * abs(found / expected - 1), 1)


def cost(folder: Path, targets: Targets, model: str) -> None:
    there, back = folder / "model.gguf", folder / "back.nnmodel"
    for name, arguments in {"to I2_S": (model, there, "--to", "gguf:I2_S"), "from I2_S": (there, back)}.items():
        result = run(*TERNKIT, "convert", *arguments)
        print(result.output, end="")
        targets.at_most(f"{name}, seconds", result.seconds, 120)
        targets.at_most(f"{name}, peak MB", result.peak_mb, 2000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        match sys.argv[1:], Targets():
            case ["perplexity", checkpoint, text], targets:
                perplexity(Path(temporary), targets, checkpoint, text)
            case ["cost", model], targets:
                cost(Path(temporary), targets, model)
            case _:
                sys.exit(__doc__)
    targets.finish()
