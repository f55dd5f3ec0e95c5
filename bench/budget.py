"""Size, perplexity, time and speed of a budget, beside llama.cpp's Q4_K_M; and of any other conversions.

It needs llama-quantize, llama-imatrix and llama-bench on PATH, built for this CPU. The texts that it scores are
WikiText-2's validation text, Tiny Shakespeare, and Python's own argparse.py.
"""

import argparse
import filecmp
import shlex
import tempfile
from functools import partial
from pathlib import Path

import click

from common import TERNKIT, Figures, Targets, interleave, run, ternkit_json
from peers import ours, theirs

SCORED_LINES = 100  # of WikiText-2: the scored windows lie within these, and the importance matrix gets the rest
TEXTS = ("WikiText-2", "Shakespeare", "Python")


def measured(texts: list[Path], name: str, path: Path, *command: object) -> Figures:
    """Runs a command that writes `path`, and scores that."""
    done = run(*command)
    scores = [ternkit_json("perplexity", path, text, "--context", 512, "--chunks", 8)["perplexity"] for text in texts]
    figures = {"bytes": path.stat().st_size, "minutes": done.seconds / 60, "peak_mb": done.peak_mb}
    figures |= dict(zip(TEXTS, scores, strict=True))
    print(f"{name}:", ", ".join(f"{key} {value:,.2f}" for key, value in figures.items()), flush=True)
    return figures


def against_release(model: str, release: str, folder: Path, targets: Targets) -> None:
    """Plain rounding must give the release's bytes, as quickly."""

    def plain(command: list[str], name: str) -> Figures:
        return {"seconds": run(*command, "convert", model, folder / name, "--precision", "i4").seconds}

    contenders = {"i4": partial(plain, TERNKIT, "now.nnmodel"), "release": partial(plain, [release], "then.nnmodel")}
    medians = interleave(contenders, 5)
    same = filecmp.cmp(folder / "now.nnmodel", folder / "then.nnmodel", shallow=False)
    targets.at_least("plain i4 has the release's bytes", same, 1)
    targets.at_most("its time over the release's", medians["i4"]["seconds"] / medians["release"]["seconds"], 1.05)


@click.command()
@click.argument("model")
@click.argument("wikitext", type=click.Path(exists=True, path_type=Path))
@click.argument("shakespeare", type=click.Path(exists=True, path_type=Path))
@click.option("--budget", type=int, help="Bytes.  [default: nine tenths of Q4_K_M's]")
@click.option("--minutes", default=15.0, help="The most that the budget may take.")
@click.option("--imatrix", is_flag=True, help="Also score Q4_K_M with an importance matrix.")
@click.option("--ternary", is_flag=True, help="Also score --precision t1_58 --calibrate self.")
@click.option("--also", multiple=True, help="The options of another conversion to score.")
@click.option("--release", help="The `ternkit` command of edc69cc, installed apart, with the same extras.")
@click.option("--threads", default=2, help="For decoding.")
def main(
    model: str,
    wikitext: Path,
    shakespeare: Path,
    budget: int | None,
    minutes: float,
    imatrix: bool,
    ternary: bool,
    also: list[str],
    release: str | None,
    threads: int,
) -> None:
    score = partial(measured, [wikitext, shakespeare, Path(argparse.__file__)])
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path, f16, peer = (folder / name for name in ("a.nnmodel", "f16.gguf", "q4.gguf"))
        convert = [*TERNKIT, "convert", model, path]
        source = score("the source", path, *convert, "--precision", "bf16")
        run(*TERNKIT, "convert", model, f16, "--precision", "f16")
        q4 = score("Q4_K_M", peer, "llama-quantize", f16, peer, "Q4_K_M")
        budget = budget or int(0.9 * q4["bytes"])
        fitted = score("the budget", path, *convert, "--budget", budget)
        engines = {
            "ternkit": partial(ours, TERNKIT, str(path), "--threads", threads),
            "llama.cpp": partial(theirs, shlex.join(["llama-bench", "-m", str(peer)]), threads),
        }
        speeds = interleave(engines, 3)
        for text in TEXTS:
            targets.at_most(f"the budget's perplexity on {text}", fitted[text], q4[text])
        for key, most in {"bytes": budget, "minutes": minutes, "peak_mb": 3000}.items():
            targets.at_most(f"the budget's {key}", fitted[key], most)
        targets.at_least("decode over llama.cpp's", speeds["ternkit"]["decode"] / speeds["llama.cpp"]["decode"], 1)

        if imatrix:
            rest, matrix = folder / "rest.txt", folder / "imatrix.gguf"
            rest.write_text("".join(wikitext.read_text().splitlines(keepends=True)[SCORED_LINES:]))
            run("llama-imatrix", "-m", f16, "-f", rest, "-o", matrix, "--chunks", 32, "--no-ppl", "-t", threads)
            score("Q4_K_M with an importance matrix", peer, "llama-quantize", "--imatrix", matrix, f16, peer, "Q4_K_M")
        if ternary:
            found = score("ternary", path, *convert, "--precision", "t1_58", "--calibrate", "self")
            targets.at_most("its worst text over the source's", max(found[text] / source[text] for text in TEXTS), 12)
            targets.at_most("its minutes", found["minutes"], 30)
        for options in also:
            score(options, path, *convert, *shlex.split(options))
        if release:
            against_release(model, release, folder, targets)
    targets.finish()


if __name__ == "__main__":
    main()
