"""Time and peak memory at a usual size of text, data set, context and tensor count, and at 5 and 10 times that size.

Start-up would hide most growth in a plain ratio. So the target is on the `bend`: what a further unit of size costs
from 5 to 10, over what it costs from 1 to 5. That is 1 for a linear cost, and 2.5 for a quadratic one.
"""

import contextlib
import json
import shlex
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

from common import TERNKIT, Figures, Targets, interleave, run

SIZES = (1, 5, 10)
LINEAR = 1.5  # the most bend that passes
QUADRATIC = 3.0
NOISE = {"seconds": 0.1, "peak_mb": 5.0}  # a unit that costs less counts as costing this
NEW_GPT = "train --data small.txt --steps 0 --vocabulary 512 --batch 1 --width 64 --heads 1"
ONE_STEP = "--steps 1 --batch 1 --save trained.nnmodel"
Jobs = dict[str, str]  # a name, and a command in which {n} is the size


def ternkit(command: str) -> Figures:
    done = run(*TERNKIT, *shlex.split(command))
    return {"seconds": done.seconds, "peak_mb": done.peak_mb}


def write(pattern: str, unit: str) -> None:
    """A unit at a time: a child's peak memory is never below its parent's."""
    for n in SIZES:
        with Path(pattern.format(n=n)).open("w") as stream:
            stream.writelines([unit] * n)


def texts(text: str) -> Jobs:
    write("text{n}.txt", (text * (1 + 5_000_000 // len(text)))[:5_000_000])
    return {
        "fine-tune on 5 MB of text": f"train --resume default --data text{{n}}.txt {ONE_STEP}",
        "begin a new model on it": f"train --data text{{n}}.txt {ONE_STEP}",
        "score its first 8 windows": "perplexity default text{n}.txt --context 256 --chunks 8",
    }


def data_sets(text: str) -> Jobs:
    random = np.random.default_rng(0)
    write("rows{n}.csv", "".join(",".join(map(str, random.integers(10, size=65))) + "\n" for _ in range(50_000)))
    chats = (
        [{"role": "user", "content": text[at - 200 : at]}, {"role": "assistant", "content": text[at : at + 200]}]
        for at in random.integers(200, len(text) - 200, size=10_000)
    )
    write("chats{n}.jsonl", "".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    ternkit("train --data rows1.csv --steps 1 --save mlp.nnmodel")
    return {
        "train on 50,000 rows of CSV": f"train --data rows{{n}}.csv {ONE_STEP}",
        "predict them": "predict mlp.nnmodel rows{n}.csv",
        "train on 10,000 chats": f"train --resume default --data chats{{n}}.jsonl {ONE_STEP}",
    }


def contexts(text: str) -> Jobs:
    ternkit(f"{NEW_GPT} --context 50000 --save long.nnmodel")
    return {"read 4,000 tokens, then decode": "bench long.nnmodel -p 0 --depth {tokens} -n 100 -r 1"}


def tensors(text: str) -> Jobs:
    for n in SIZES:
        ternkit(f"{NEW_GPT} --layers {50 * n} --context 32 --save deep{n}.nnmodel")
    jobs = {
        "generate with 50 layers": "generate deep{n}.nnmodel -p And -n 10",
        "train them": f"train --resume deep{{n}}.nnmodel --data small.txt {ONE_STEP}",
    }
    for suffix in ("safetensors", "gguf", "onnx"):
        jobs[f"write them as {suffix}"] = f"convert deep{{n}}.nnmodel deep{{n}}.{suffix}"
        jobs[f"read that {suffix}"] = f"convert deep{{n}}.{suffix} back.nnmodel"
    return jobs


SUBJECTS = {subject.__name__: subject for subject in (texts, data_sets, contexts, tensors)}


def bend(costs: list[float], noise: float) -> float:
    first, second = np.maximum(np.diff(costs) / np.diff(SIZES), noise)
    return second / first


@click.command()
@click.argument("text_file", type=click.Path(exists=True, path_type=Path))
@click.option("--only", "subjects", multiple=True, type=click.Choice(list(SUBJECTS)), help="[default: all]")
@click.option("--rounds", default=3)
def main(text_file: Path, subjects: tuple[str, ...], rounds: int) -> None:
    text = text_file.read_text()
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("small.txt").write_text(text[:300_000])
        for subject in subjects or SUBJECTS:
            for name, command in SUBJECTS[subject](text).items():
                runs = {f"{n} x": partial(ternkit, command.format(n=n, tokens=4000 * n)) for n in SIZES}
                results = interleave(runs, rounds).values()
                for key, noise in NOISE.items():
                    attends = (subject, key) == ("contexts", "seconds")  # each token to all before it
                    measured = bend([figures[key] for figures in results], noise)
                    targets.at_most(f"{name}: bend of {key}", measured, QUADRATIC if attends else LINEAR)
    targets.finish()


if __name__ == "__main__":
    main()
