from pathlib import Path
from typing import Any

import click
import numpy as np

from ternkit._base import notes, require
from ternkit._model import load, runtime_of
from ternkit._networks.layout import UNKNOWN
from ternkit._text.input import Input
from ternkit._training.data.tables import UNLABELLED, read_table
from ternkit.cli import _options
from ternkit.cli._output import print_json


@click.command("predict", epilog="Example: ternkit predict digits.nnmodel test.csv")
@click.argument("model")
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--label", metavar="COLUMN", help="The column of the true labels, by name or by number from 1.")
@_options.activations
@_options.device
@_options.as_json
def command(model: str, data: Path, label: str | None, as_json: bool, **options: Any) -> None:
    """Print a classifier's class for each row of DATA, a .csv, .tsv or .npz, and its accuracy if it has labels."""
    loaded = load(model, **options)
    network = runtime_of(loaded).network
    require(not network.takes_tokens, f"{model} is a language model; use `ternkit generate`")
    classifier = network.as_classifier()
    layout = classifier.layout
    features, labels = read_table(Input(data), label).rows(classifier.features, classifier.image, layout)
    scores = runtime_of(loaded).predict(features)
    is_finite = np.isfinite(scores).all(axis=1)
    require(is_finite.all(), f"the model computed NaN or infinity for row {is_finite.argmin() + 1} of {data}")
    classes = scores.argmax(axis=1)
    names = layout.classes if layout else ()
    shown = [names[number] for number in classes] if names else classes.tolist()
    accuracy = None
    if labels is not None:
        are_right = (classes == labels)[labels != UNLABELLED]
        accuracy = float(are_right.mean())
        if unknown := (labels == UNKNOWN).sum():
            notes.warning(f"{unknown:,} rows have a label that is none of the model's classes, and count as wrong.")
    if as_json:
        order = {"class_names": names} if names else {}
        print_json({"accuracy": accuracy, "classes": shown, "scores": scores.tolist()} | order)
        return
    click.echo("\n".join(map(str, shown)))
    if accuracy is not None:
        notes.info(f"Accuracy {accuracy:.2%} on {len(are_right)} rows")
