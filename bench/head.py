"""The error of generation's coarse output head with exact rescoring, on a real model's head."""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from common import Targets
from ternkit._networks import shortlist
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source
from ternkit._runtime.runtime import Runtime
from ternkit._tensors.logits import mean_kl
from ternkit._text import open_tokenizer

TOKENS = 512
# Of SmolLM2's head, rounded to 6 bits in blocks of 32.
SIX_BIT_KL = 0.0059
SIX_BIT_AGREEMENT = 0.959


@click.command()
@click.argument("text", type=click.Path(path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A float checkpoint with a tied head.")
def main(text: Path, model: str) -> None:
    source = open_source(model)
    weights = {**source.weights, **shortlist.derive(source.weights["embedding"])}
    runtime = Runtime(replace(source, weights=weights), open_backend("auto"))
    ids = runtime.checked_ids(
        open_tokenizer(source.text.tokenizer).encode(text.read_text(), special_tokens=False)[:TOKENS]
    )
    exact, fast = (
        np.concatenate([*runtime.extend(runtime.new_cache(TOKENS), ids, len(ids), mode)]) for mode in (True, False)
    )
    targets = Targets()
    targets.at_most("KL from the exact head", mean_kl(exact, fast), SIX_BIT_KL)
    targets.at_least("same top token", float((exact.argmax(axis=1) == fast.argmax(axis=1)).mean()), SIX_BIT_AGREEMENT)
    targets.finish()


if __name__ == "__main__":
    main()
