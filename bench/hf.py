"""A float model's perplexity in transformers, before and after `--to hf`.

python bench/hf.py MODEL TEXT
"""

import math
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from common import TERNKIT, Targets, run

_WINDOWS = 8
_CONTEXT = 512


def perplexity(location: str | Path, text: str) -> float:
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(location).encode(text, add_special_tokens=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)
    with torch.no_grad():
        windows = torch.tensor(ids[: _WINDOWS * _CONTEXT]).reshape(_WINDOWS, 1, _CONTEXT)
        return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / _WINDOWS)


def main(source: str, text_file: str) -> None:
    targets = Targets()
    text = Path(text_file).read_text()
    original = perplexity(source, text)
    for precision in ("bf16", "i8"):
        with tempfile.TemporaryDirectory() as scratch:
            packed = Path(scratch, "m.nnmodel")
            folder = Path(scratch, "hf")
            run(*TERNKIT, "convert", source, packed, "--precision", precision)
            run(*TERNKIT, "convert", packed, folder, "--to", "hf")
            exported = perplexity(folder, text)
        what = f"through {precision}, {exported:.4f} against {original:.4f}; change in %"
        targets.at_most(what, 100 * abs(exported / original - 1), 1)
    targets.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
