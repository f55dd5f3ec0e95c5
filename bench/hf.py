"""Hugging Face folders in both directions: time and memory at full size, and perplexity in transformers.

python bench/hf.py convert PACKED_FOLDER SCRATCH_FOLDER
python bench/hf.py perplexity MODEL TEXT SCRATCH_FOLDER
"""

import filecmp
import math
import sys
import tempfile
from pathlib import Path

from common import TERNKIT, Targets, run

_WINDOWS, _CONTEXT = 8, 512


def convert(targets: Targets, source: str, scratch: Path) -> None:
    def timed(what: str, *arguments: object) -> None:
        result = run(*TERNKIT, "convert", *arguments)
        targets.at_most(f"{what}, seconds", result.seconds, 120)
        targets.at_most(f"{what}, peak MB", result.peak_mb, 2000)

    first = scratch / "first.nnmodel"
    timed("from the source", source, first)
    for form in ("hf-packed", "hf"):
        back = scratch / f"{form}.nnmodel"
        timed(f"to {form}", first, scratch / form, "--to", form)
        timed(f"from {form}", scratch / form, back)
        targets.at_least(f"the same file after {form}", filecmp.cmp(first, back, shallow=False), 1)


def _in_transformers(location: str | Path, text: str) -> float:
    import torch
    import transformers

    ids = transformers.PreTrainedTokenizerFast.from_pretrained(location).encode(text, add_special_tokens=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)
    with torch.no_grad():
        windows = torch.tensor(ids[: _WINDOWS * _CONTEXT]).reshape(_WINDOWS, 1, _CONTEXT)
        return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / _WINDOWS)


def perplexity(targets: Targets, source: str, text: str, scratch: Path) -> None:
    content = Path(text).read_text()
    original = _in_transformers(source, content)
    for precision in ("bf16", "i8"):
        run(*TERNKIT, "convert", source, scratch / "m.nnmodel", "--precision", precision)
        run(*TERNKIT, "convert", scratch / "m.nnmodel", scratch / precision, "--to", "hf")
        exported = _in_transformers(scratch / precision, content)
        what = f"through {precision}, {exported:.4f} against {original:.4f}; change in %"
        targets.at_most(what, 100 * abs(exported / original - 1), 1)


if __name__ == "__main__":
    _, task, *arguments, folder = sys.argv
    results = Targets()
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        if task == "convert":
            convert(results, arguments[0], Path(temporary))
        else:
            perplexity(results, arguments[0], arguments[1], Path(temporary))
    results.finish()
