"""Training data of every kind, up to batches. The first byte chooses the kind."""

import io
import json
import zipfile
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np

from mutations import EDGES, changed, damaged
from ternkit import load, train
from ternkit._model import Model
from ternkit._runtime.runtime import Runtime
from ternkit._training.data.loading import open_data, split_examples
from ternkit._training.data.survey import layout_of, scaling_of
from ternkit._training.data.tables import Table

KINDS = [
    ("gpt", ".txt"),
    ("gpt", ".jsonl"),
    ("embedder", ".jsonl"),
    ("mlp", ".csv"),
    ("mlp", ".npz"),
    ("cnn", ".npz"),
    ("new", ".csv"),
    ("new", ".npz"),
    ("gpt", ".json"),
]
_TURNS = [("System", "Be brief"), ("user", "one"), ("assistant", "two 中"), ("user", "three"), ("assistant", "four")]
_CHAT = json.dumps({"messages": [{"role": role, "content": content} for role, content in _TURNS]}) + "\n"
_CALLS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
_CALLS += [{"role": "assistant", "weight": 1, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}]
_RECORDS = [
    {"messages": _CALLS, "tools": [{"name": "f"}]},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "system": "f"},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"prompt": "a", "completion": "b"},
    {"text": "a"},
]
_FORMS = "\n".join(map(json.dumps, _RECORDS))
_PAIRS = '{"query": "a", "positive": "b", "negative": ["c", "d"]}\n{"Query": "e", "positive": "f", "negative": "g"}\n'
_TABLES = [
    "a,label,b,c,d\n" + "1,0,2.5,3,4\n5,1,-6,7e2,8\n" * 6,
    'sep=;\r\n"1,5";2;3;4;1;\r\n;;\r\n',
    "1\t2\t3\t4\t0\n",
]
_WITH_WORDS = "Title\n,a,b,c,kind\n" + '0,$1.5,red,"1,200",x\n1,n/a,blue,7,y\n' * 3
_CELLS = [*',;\t|" \n\r\ufeff\0', "", "1,234", "1.234", "nan", "1e39", "-1", "label", "sep=", "٣", "131072", "1_0"]
_TYPES = ["<f2", ">f8", "<f16", "|b1", "|i1", "<u8", "<c8", "|O", "<U1", "|V0", "<M8[s]", [("a", "<f4")], "(2,)f4"]


def _npz(save=np.savez, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def seeds(folder):
    rows = _npz(x=np.eye(4), y=[0, 1, 1, 0])
    images = _npz(np.savez_compressed, X=np.ones((3, 2, 2), "u1"), Y=[0, 1, 1])
    text = "\ufeffOne two,\r\n\r\nthree 中文<|end|>. " * 8
    tables = [(3, table) for table in _TABLES]
    contents = [(0, text), (1, _CHAT * 2), (2, _PAIRS), *tables, (4, rows), (5, images), (6, _TABLES[0]), (7, images)]
    contents += [(6, _WITH_WORDS), (1, _FORMS), (8, f"[{_CHAT}, {_CHAT}]")]
    return [bytes([kind]) + (content.encode() if isinstance(content, str) else content) for kind, content in contents]


@cache
def _models(folder):
    (chat := folder / "seed.jsonl").write_text(_CHAT)
    (table := folder / "seed.csv").write_text(_TABLES[0])
    train(chat, 0, save=folder / "gpt.nnmodel", layers=1, width=16, heads=1, context=48, threads=1)
    gpt = load(folder / "gpt.nnmodel", threads=1)
    source = gpt._runtime.source
    backend = gpt._runtime.backend
    return {
        "gpt": gpt,
        "embedder": Model(Runtime(replace(source, spec=msgspec.structs.replace(source.spec, head="none")), backend)),
        "mlp": train(table, 0, hidden=[4], threads=1),
        "cnn": train(table, 0, image="2x2", channels=[2], hidden=[4], threads=1),
    }


def check(data, folder):
    name, suffix = KINDS[data[0] % len(KINDS)] if data else KINDS[0]
    (path := folder / f"data{suffix}").write_bytes(data[1:])
    if name == "new":
        table = open_data(path, None)
        layout = layout_of(table, None)
        features, labels = table.rows(layout=layout)
        scaling_of(features, layout)
        assert np.isfinite(features).all() and (labels is None or len(labels) == len(features))
        return
    model = _models(folder)[name]
    runtime = model._runtime
    opened = open_data(path, model._runtime.network)
    examples, held_out = split_examples(opened, None, model, 48)
    examples.digest()
    for batch in [examples.shuffled(0, len(examples) - 1, 3), *(held_out.in_order(3) if held_out else [])]:
        if isinstance(opened, Table):
            assert 0 <= batch.classes.min() <= batch.classes.max() < runtime.predict(batch.step.inputs[0]).shape[1]
        else:
            runtime.known_ids(np.append(batch.step.ids, batch.classes))
            assert len(batch.step.ids) == len(batch.classes) and batch.step.positions.max() < 48
            assert name == "embedder" or batch.weights.any()


def mutate(data, rng):
    if not data:
        return data
    suffix = KINDS[data[0] % len(KINDS)][1]
    content = data[1:]
    try:
        return data[:1] + {".jsonl": _changed_line, ".npz": _changed_array}.get(suffix, _with_cell)(content, rng)
    except Exception:  # it is too damaged to have a structure
        return data


def _with_cell(content, rng):
    at = rng.randrange(len(content) + 1)
    cell = rng.choice(_CELLS).encode()
    if rng.random() < 0.3:
        return content.replace(rng.choice(_CELLS).encode() or b".", cell)
    return content[:at] + cell + content[at + rng.randrange(3) :]


def _changed_line(content, rng):
    lines = content.split(b"\n")
    at = rng.choice([at for at, line in enumerate(lines) if line])
    lines[at] = json.dumps(changed(json.loads(lines[at]), rng)).encode()
    return b"\n".join(lines)


def _changed_array(content, rng):
    """Packs it again, so that the zip's checksums hold."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(list(members))
    if rng.random() < 0.4:
        members[name] = damaged(members[name], rng)
    else:
        shapes = [(4, 4), (4,), (3,), (3, 2, 2), (3, 1), (), tuple(rng.choices([-1, *EDGES], k=rng.randrange(1, 4)))]
        header = {"descr": rng.choice(_TYPES), "fortran_order": rng.random() < 0.3, "shape": rng.choice(shapes)}
        np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
        members[name] = stream.getvalue() + rng.choice([bytes(256), rng.randbytes(256)])
    with zipfile.ZipFile(stream := io.BytesIO(), "w", rng.choice([0, 8, 8, 12])) as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, archive.compression)
    return stream.getvalue()
