"""Pairs of a query and its answer, which an embedding model trains on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ternkit._base import about, notes, require, validated
from ternkit._model import Model, runtime_of
from ternkit._program import Step
from ternkit._text.input import Input
from ternkit._training.data.documents import files, reading
from ternkit._training.data.examples import Batch, Examples, hold_out
from ternkit._training.data.records import SUFFIXES, records

_MOST_HELD_OUT = 128


class _Line(msgspec.Struct):
    query: str
    positive: str
    negative: str | list[str] = []


@dataclass(frozen=True)
class PairBatch(Batch):
    """A batch whose sequences are the queries, then the candidate answers."""

    answers: np.ndarray  # each query's right candidate


@dataclass
class Pairs(Examples):
    parts: list[list[np.ndarray]]  # the ids of a query, of its answer, and of any wrong answers

    def __len__(self) -> int:
        return len(self.parts)

    def __str__(self) -> str:
        return f"{len(self):,} pairs of texts"

    @property
    def most_texts(self) -> int:
        return max(map(len, self.parts))

    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        parts = [self.parts[number] for number in numbers]
        candidates = {ids.tobytes(): ids for part in parts for ids in part[1:]}  # a copy is no wrong answer
        places = {key: place for place, key in enumerate(candidates)}
        step = Step.of_sequences([*(part[0] for part in parts), *candidates.values()])
        rows = np.arange(len(step.ids), dtype=np.int32)
        answers = [places[part[1].tobytes()] for part in parts]
        unused = np.empty((len(rows), 0))
        return PairBatch(replace(step, rows=rows), unused, unused, np.array(answers))

    def split(self) -> tuple[Examples, Examples | None]:
        kept, held = (Pairs([self.parts[i] for i in chosen]) for chosen in hold_out(len(self), _MOST_HELD_OUT))
        return (kept, held) if len(held) > 1 else (self, None)

    def _arrays(self) -> list[np.ndarray]:
        return [array for part in self.parts for array in (np.array([len(ids) for ids in part]), *part)]


def _lines(data: Input) -> Iterator[tuple[str, _Line]]:
    with reading(data) as (advance, unused):
        for file in files(data):
            require(file.suffix in SUFFIXES, f"{file} is plain text, which cannot be mixed with pairs of texts")
            for place, record in records(file, advance):
                with about(place):
                    line = validated(record, _Line)
                unused.update(record.keys() - _Line.__struct_fields__)
                yield place, line


def read_pairs(data: Input, model: Model, context: int) -> Pairs:
    parts = []
    cut = 0
    for place, line in _lines(data):
        with about(place):
            negatives = [line.negative] if isinstance(line.negative, str) else line.negative
            texts = [model.tokenizer.encode(text) for text in (line.query, line.positive, *negatives)]
            cut += sum(len(ids) > context for ids in texts)
            # A cut text keeps its last token, the one that is pooled.
            parts.append([runtime_of(model).checked_ids([*ids[:-1][: context - 1], *ids[-1:]]) for ids in texts])
    require(sum(map(len, parts)) > 2, f"{data} needs two pairs of texts, or one with a negative")
    if cut:
        notes.warning(f"{cut} texts are cut to {context} tokens; --context sets that.")
    return Pairs(parts)
