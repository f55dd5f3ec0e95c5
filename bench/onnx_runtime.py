"""An exported model in onnxruntime, beside ternkit: its perplexity, and its speed at decoding with the cache."""

import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime

import ternkit
from common import TERNKIT, Figures, Targets, interleave, run, ternkit_json
from ternkit._tensors.logits import log_softmax

CONTEXT = 512
CHUNKS = 8
DECODED = 32
THREADS = 2


def step(session: Any, ids: list[int], cache: list[np.ndarray] | None = None) -> list[np.ndarray]:
    """The logits, then the new cache."""
    pasts = session.get_inputs()[3:]
    cache = cache or [np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts]
    positions = np.arange(cache[0].shape[2] + len(ids))[None]
    feeds = {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones_like(positions),
        "position_ids": positions[:, -len(ids) :],
    }
    return session.run(None, feeds | {past.name: values for past, values in zip(pasts, cache, strict=True)})


def perplexity(session: Any, ids: list[int]) -> float:
    windows = np.reshape(ids[: CHUNKS * CONTEXT], (CHUNKS, CONTEXT))
    scores = [log_softmax(step(session, w[:-1].tolist())[0][0])[np.arange(CONTEXT - 1), w[1:]] for w in windows]
    return math.exp(-np.mean(scores, dtype=np.float64))


def decode(session: Any) -> Figures:
    logits, *cache = step(session, [1])
    start = time.perf_counter()
    for _ in range(DECODED):
        logits, *cache = step(session, [int(logits[0, -1].argmax())], cache)
    return {"decode_tok_s": DECODED / (time.perf_counter() - start)}


@click.command()
@click.argument("model")
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="Measure perplexity, not speed.")
@click.option("--to", default="onnx", help="onnx, or onnx:f32.")
def main(model: str, text: Path | None, to: str) -> None:
    """MODEL is a .nnmodel."""
    options = onnxruntime.SessionOptions()
    targets = Targets()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        print(run(*TERNKIT, "convert", model, Path(folder, "m.onnx"), "--to", to).output.replace(folder, "."), end="")
        session = onnxruntime.InferenceSession(Path(folder, "m.onnx"), options)
        if text:
            theirs = perplexity(session, ternkit.load(model).tokenizer.encode(text.read_text(), False))
            ours = ternkit_json("perplexity", model, text, "--chunks", CHUNKS, "--activations", "f32")["perplexity"]
            print(f"perplexity {theirs:.4f} in onnxruntime, {ours:.4f} in ternkit with f32 activations")
            targets.at_most("percent apart", 100 * abs(theirs / ours - 1), 1)
        else:
            bench = partial(ternkit_json, "bench", model, "-p", 1, "-n", DECODED, "--threads", THREADS)
            contenders = {
                "onnxruntime": lambda: decode(session),
                "ternkit": lambda: {"decode_tok_s": bench()["decode_tok_s"]},
            }
            interleave(contenders, rounds=3)
    targets.finish()


if __name__ == "__main__":
    main()
