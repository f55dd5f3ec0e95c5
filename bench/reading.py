"""How fast training reads its data: 10,000 chats, and plain text."""

import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import ternkit
from common import Figures, Targets, interleave
from ternkit._model import Model, runtime_of
from ternkit._text.input import read_text
from ternkit._training.data.loading import open_data, split_examples
from ternkit._training.setup import _with_template

CHATS = 10_000
MESSAGE = 200  # characters


def seconds_to_read(path: Path, location: str, template: Path | None) -> float:
    model = ternkit.load(location)  # anew, so that its tokenizer remembers no words
    if template:
        runtime = runtime_of(model)
        model = Model(type(runtime)(_with_template(runtime.source, template), runtime.backend))
    start = time.perf_counter()
    split_examples(open_data(path, runtime_of(model).network), None, model, 512)
    return time.perf_counter() - start


def write_chats(path: Path, text: str, replies: int) -> None:
    starts = np.random.default_rng(0).integers(len(text) - MESSAGE, size=(CHATS, 2 * replies))
    with path.open("w") as stream:
        for chat in starts:
            turns = zip(["user", "assistant"] * replies, chat, strict=True)
            messages = [{"role": role, "content": text[at : at + MESSAGE]} for role, at in turns]
            print(json.dumps({"messages": messages}), file=stream)


@click.command()
@click.argument("text", type=click.Path(path_type=Path))
@click.option("--model", "location", default="default", help="Whose tokenizer and template.")
@click.option("--template", type=click.Path(path_type=Path), help="Another template.")
@click.option("--rounds", default=3)
def main(text: Path, location: str, template: Path | None, rounds: int) -> None:
    """Reads TEXT, and chats that are made of it."""
    words = read_text(text)
    with tempfile.TemporaryDirectory() as folder:
        short, long = (Path(folder, name) for name in ("1.jsonl", "3.jsonl"))
        write_chats(short, words, 1)
        write_chats(long, words, 3)

        def measure() -> Figures:
            return {
                "one_reply_s": seconds_to_read(short, location, template),
                "three_replies_s": seconds_to_read(long, location, template),
                "text_mb_s": text.stat().st_size / 1e6 / seconds_to_read(text, location, template),
            }

        figures = interleave({"reading": measure}, rounds)["reading"]
    targets = Targets()
    targets.at_most("seconds for 10,000 chats of one reply", figures["one_reply_s"], 10)
    targets.at_most("seconds for 10,000 chats of three replies", figures["three_replies_s"], 10)
    targets.at_least("MB of text a second", figures["text_mb_s"], 3)
    targets.finish()


if __name__ == "__main__":
    main()
