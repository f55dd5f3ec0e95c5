"""From `--data` to the examples that a model trains on."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from ternkit._base import TernkitError, about, notes, require, require_memory
from ternkit._model import Model, runtime_of
from ternkit._networks import Network
from ternkit._networks.architecture import Classifier
from ternkit._networks.layout import UNKNOWN
from ternkit._text import Tokenizer
from ternkit._text.input import STDIN, Input
from ternkit._training.data import documents, tables
from ternkit._training.data.chats import read_conversations
from ternkit._training.data.examples import Conversations, Examples, Rows, Windows
from ternkit._training.data.pairs import Pairs, read_pairs
from ternkit._training.data.tables import Table
from ternkit._training.data.texts import read_windows

Data = Table | Input  # a table is read at once, and a text when there is a tokenizer for it


def open_data(path: Path, network: Network | None, label: str | int | None = None) -> Data:
    """Opens a table or a text. Without a `network` the model is yet to be made, and the suffix decides which."""
    require(path == STDIN or path.exists(), f"{path}: no such file or folder")
    data = Input(path)
    takes_table = not network.takes_tokens if network else data.suffix in tables.SUFFIXES
    if takes_table:
        return tables.read_table(data, label)
    require(label is None, f"--label names a column of a .csv or .tsv, but {data} is text")
    require(data.suffix not in tables.SUFFIXES, f"{data} is a table, but this is a language model")
    documents.files(data, report=True)
    size = documents.size_of(data)
    with about(data):
        require_memory(size, "use less of it")  # an id has 4 bytes, and stands for about as many
    return data if network else data.rereadable()  # a new model reads it for its vocabulary first


def split_examples(
    data: Data, validation: Data | None, model: Model, context: int | None, show: bool = False
) -> tuple[Examples, Examples | None]:
    """The examples to train on, and any that are held out. `show` prints the first."""
    examples = _examples(data, model, context)
    if show:
        print(_shown(examples, model), flush=True)
    held_out = _examples(validation, model, context) if validation else None
    if held_out:
        same_kind = isinstance(examples, Pairs) == isinstance(held_out, Pairs)
        require(same_kind, "--data and --validation must both be pairs of texts, or both plain text")
    network = runtime_of(model).network
    if network.takes_tokens and not network.as_language_model().has_head and not isinstance(examples, Pairs):
        notes.info("On plain text it learns to predict tokens; for better embeddings give a .jsonl of pairs.")
    return (examples, held_out) if held_out else examples.split()


def _examples(data: Data, model: Model, context: int | None) -> Examples:
    if isinstance(data, Table):
        return _rows(data, runtime_of(model).network.as_classifier())
    assert context
    if documents.first_form(data) == "text":
        return read_windows(data, model, context)
    read = read_conversations if runtime_of(model).language_model.has_head else read_pairs
    return read(data, model, context)


def _rows(table: Table, classifier: Classifier) -> Rows:
    features, labels = table.rows(classifier.features, classifier.image, classifier.layout)
    if labels is None:
        raise TernkitError(f"{table.name} has no labels to train on")
    classes = classifier.classes
    require(labels.max() < classes, f"{table.name} has the label {labels.max()}, but the model has {classes} classes")
    unknown = labels == UNKNOWN
    require(not unknown.any(), f"{table.name}: the label of row {unknown.argmax() + 1} is none of the model's classes")
    labelled = labels != tables.UNLABELLED
    if labelled.all():
        return Rows(features, labels)
    notes.warning(f"{(~labelled).sum():,} rows of {table.name} have no label, and are left out.")
    return Rows(features[labelled], labels[labelled])


def _shown(examples: Examples, model: Model) -> str:
    """The first example as text, with [[ and ]] around what is learnt. A conversation may be several examples."""
    if isinstance(examples, Conversations):
        parts = examples.parts[: examples.sizes[0]]
    elif isinstance(examples, Windows):
        ids = examples.ids[: examples.context + 1]
        parts = [(ids, np.ones(len(ids), bool))]
    else:
        raise TernkitError("--show-example needs text or conversations")
    return "\n\n".join(_with_marks(model.tokenizer, *part) for part in parts)


def _with_marks(tokenizer: Tokenizer, ids: np.ndarray, counted: np.ndarray) -> str:
    text = tokenizer.decode(ids)
    targets = np.array([False, *counted[1:], False])  # nothing comes before the first token to predict it
    edges = np.flatnonzero(np.diff(targets)) + 1
    # A token's text can depend on those before it, so each edge is found by decoding all up to it.
    cuts = [0, *(len(tokenizer.decode(ids[:edge])) for edge in edges), len(text)]
    runs = (text[start:end] for start, end in pairwise(cuts))
    return "".join(f"[[{run}]]" if number % 2 else run for number, run in enumerate(runs))
