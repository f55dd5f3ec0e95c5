"""A float model's perplexity in llama.cpp after each kind of export, beside its own in transformers.

Usage: gguf_perplexity.py CHECKPOINT TEXT, with llama-perplexity on PATH
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import TERNKIT, Targets, run

CONTEXT = 512
CHUNKS = 8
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
    losses = []
    half = CONTEXT // 2
    with torch.no_grad():
        for window in torch.tensor(ids[: CHUNKS * CONTEXT]).split(CONTEXT):
            logits = model(window[None]).logits[0, half:-1]
            losses.append(torch.nn.functional.cross_entropy(logits, window[half + 1 :]).item())
    return math.exp(sum(losses) / CHUNKS)


def in_llama_cpp(model: Path, text: str) -> float:
    command = ["llama-perplexity", "-m", model, "-f", text, "--no-escape", "-c", CONTEXT, "--chunks", CHUNKS]
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def main(path: Path, checkpoint: str, text: str) -> None:
    expected = in_transformers(checkpoint, text)
    targets = Targets()
    print(f"transformers: {expected:.3f}")
    for name, options in EXPORTS.items():
        run(*TERNKIT, "convert", checkpoint, path, *options)
        found = in_llama_cpp(path, text)
        print(f"{name}: {found:.3f}, {path.stat().st_size / 1e6:.0f} MB", flush=True)
        if "4" not in name:
            targets.at_most(f"{name}, change in percent", 100 * abs(found / expected - 1), 1)
    targets.finish()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary, "model.gguf"), *sys.argv[1:])
