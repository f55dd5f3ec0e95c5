from pathlib import Path
from typing import Any

import click
import numpy as np

from ternkit._base import notes, require
from ternkit._model import load, runtime_of
from ternkit._text.input import Input
from ternkit._training.data.tables import read_table
from ternkit.cli import _options
from ternkit.cli._output import print_json


@click.command("predict", epilog="Example: ternkit predict digits.nnmodel test.csv")
@click.argument("model")
@click.argument("data", type=click.Path(path_type=Path))
@_options.activations
@_options.device
@_options.as_json
def command(model: str, data: Path, as_json: bool, **options: Any) -> None:
    """Print a classifier's class for each row of DATA, a .csv, .tsv or .npz, and its accuracy if it has labels."""
    loaded = load(model, **options)
    network = runtime_of(loaded).network
    require(not network.takes_tokens, f"{model} is a language model; use `ternkit generate`")
    classifier = network.as_classifier()
    features, labels = read_table(Input(data)).rows(classifier.features, classifier.image)
    scores = loaded.predict(features)
    is_finite = np.isfinite(scores).all(axis=1)
    require(is_finite.all(), f"the model computed NaN or infinity for row {is_finite.argmin() + 1} of {data}")
    classes = scores.argmax(axis=1)
    accuracy = None if labels is None else float((classes == labels).mean())
    if as_json:
        print_json({"accuracy": accuracy, "classes": classes.tolist(), "scores": scores.tolist()})
        return
    click.echo("\n".join(map(str, classes)))
    if accuracy is not None:
        notes.info(f"Accuracy {accuracy:.2%} on {len(classes)} rows")
