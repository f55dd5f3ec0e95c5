"""A wrong value anywhere in the Python API raises TernkitError, and a wrong type that or TypeError."""

import inspect
import math

import numpy as np
import pytest

import ternkit
import ternkit_torch
from support import ROOT, unpack
from ternkit import TernkitError, conformance
from ternkit._training.options import Options
from ternkit._training.scratch import CnnShape

HUGE = 10**5000  # Python refuses to print it
NUMBERS = [HUGE, -HUGE, -1, math.nan, math.inf]
TEXTS = ["a\0b", "\ud800", "9" * 5000]
ODD = [*NUMBERS, *TEXTS, *([value] for value in NUMBERS + TEXTS), {"const": HUGE}, np.array([1, 2]), object()]


def named(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


@pytest.fixture
def calls(bitnet_file, tmp_path, monkeypatch):
    """By name: a function, arguments that it takes, and the names of those to spoil."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("".join(f"{i},{i % 3},0,1,{i % 2}\n" for i in range(20)))
    model = ternkit.load(bitnet_file, "cpu")
    classifier = ternkit.load(unpack("v1-mlp-steps.nnmodel", tmp_path)[0], "cpu")
    files = {"src": bitnet_file, "dst": "a.nnmodel"}
    training = {"data": ROOT / "LICENSE", "steps": 0, "resume": bitnet_file, "context": 8, "backend": "cpu"}
    table = {"data": "a.csv", "steps": 0, "image": "2x2", "channels": [2], "backend": "cpu"}
    plain = {
        "load": (ternkit.load, {"path": bitnet_file, "backend": "cpu"}),
        "logits": (model.logits, {}),
        "embed": (model.embed, {}),
        "predict": (classifier.predict, {}),
        "save": (classifier.save, {}),
        "generate": (model.generate, {"prompt": "a"}),
        "encode": (model.tokenizer.encode, {"text": "a"}),
        "decode": (model.tokenizer.decode, {"ids": [1]}),
        "convert": (ternkit.convert, files),
        "calibrate": (ternkit.convert, files | {"calibrate": ROOT / "README.md", "budget": 1}),
        "train": (ternkit.train, training | {"save": "a.nnmodel"}),
        "cases": (conformance.cases, {}),
        "check": (conformance.check, {"case": "add", "backend": "cpu"}),
        "torch": (ternkit_torch.load, {"path": bitnet_file}),
    }
    return {name: (function, usual, named(function)) for name, (function, usual) in plain.items()} | {
        "options": (ternkit.train, training, Options.__struct_fields__),
        "shape": (ternkit.train, table, CnnShape.__struct_fields__),
    }


def test_no_other_exception_escapes(calls):
    escaped = []
    for call, (function, usual, names) in calls.items():
        for name in names:
            for index, value in enumerate(ODD):
                try:
                    function(**usual | {name: value})
                except (TernkitError, TypeError):
                    pass
                except Exception as error:
                    escaped.append((call, name, index, type(error)))
    assert escaped == []


@pytest.mark.parametrize(
    ("call", "name", "value", "cause"),
    [
        ("load", "threads", HUGE, "threads is out of range"),
        ("decode", "ids", [math.nan], "32-bit integers"),
        ("decode", "ids", [1.5], "32-bit integers"),
        ("train", "steps", -HUGE, "steps is out of range"),
        ("train", "save_interval", 1.5, "a whole number"),
        ("train", "log", "a\0b", "cannot be a file's name"),
        ("convert", "calibrate", "9" * 5000, "too long"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_a_wrong_value_is_named(call, name, value, cause, calls):
    function, usual, _ = calls[call]
    with pytest.raises(TernkitError, match=cause):
        function(**usual | {name: value})


def test_ids_may_be_whole_numbers_of_any_type(calls):
    decode = calls["decode"][0]
    assert decode(np.array([40, 41], np.int16)) == decode([40.0, 41.0]) == decode(iter([40, 41])) != ""
