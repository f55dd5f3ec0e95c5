"""Tables with names, words, gaps and units, and what every user of a classifier does with them."""

import csv
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sklearn import datasets

import ternkit
import ternkit_torch
from support import error, unpack
from ternkit._plugins.importing import open_source
from ternkit._text.input import Input
from ternkit._training.data.survey import layout_of
from ternkit._training.data.tables import read_table


def save(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **dialect).writerows(rows)
    return path


def homes(count, seed=0):
    """A header and rows. The label takes a category, a price in dollars and a current in amperes to tell."""
    random = np.random.default_rng(seed)
    rows = [["name", "Price", "leak", "roof", "verdict"]]
    for number in range(count):
        price, leak = random.choice([-1, 1], 2) * random.uniform(0.3, 1, 2)
        roof = random.choice(["slate", "tile", "thatch"]).item()
        verdict = "no" if roof == "thatch" else ("buy", "wait")[int(price * leak > 0)]
        rows.append([f"No. {number}, Elm St", round(3e5 + 1e5 * price), round(2e-6 + 1e-6 * leak, 12), roof, verdict])
    return rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("homes")
    rows = homes(300)
    rows[5][1] = "n/a"
    ternkit.train(save(folder / "a.csv", rows), 150, save=folder / "a.nnmodel", hidden=[32], threads=1)
    return folder / "a.nnmodel"


@pytest.fixture
def predict(model, run, tmp_path):
    def invoke(rows, *options, model=model):
        outcome = run("predict", model, save(tmp_path / "test.csv", rows), "--json", *options)
        return json.loads(outcome.out) | {"notes": outcome.err}

    return invoke


TEST = homes(60, seed=1)
RAW = [row[1:4] for row in TEST[1:]]


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_raw_tables_of_scikit_learn(load, tmp_path, run, predict):
    data = load()
    random = np.random.default_rng(0)
    rows = random.permutation(np.column_stack([data.data, data.target_names[data.target]]))
    table = np.vstack([[*data.feature_names, "diagnosis"], rows])
    held = len(rows) // 4
    train, test = (
        part[:, random.permutation(table.shape[1])]
        for part in (np.delete(table, range(1, held + 1), 0), table[: held + 1])
    )
    path = tmp_path / "a.nnmodel"
    run("train", "--data", save(tmp_path / "a.csv", train), "--label", "Diagnosis", "--steps", 200, "--save", path)
    result = predict(test, model=path)
    assert result["accuracy"] == np.mean(result["classes"] == rows[:held, -1]) >= 0.93


def test_columns_go_by_name_or_else_by_order(predict, model, run, refused, tmp_path):
    expected = predict(TEST)
    assert expected["accuracy"] > 0.93 and expected["class_names"] == ["buy", "no", "wait"]
    assert run("predict", model, tmp_path / "test.csv").out.split() == expected["classes"]
    backwards = [row[::-1] for row in [[name.upper() for name in TEST[0]], *TEST[1:]]]
    for rows in (backwards, RAW, [list("abcd"), *(row[1:] for row in TEST[1:])]):
        found = predict(rows)
        assert found["scores"] == expected["scores"] and ("by their order" in found["notes"]) == (rows is not backwards)
        assert found["accuracy"] == (None if rows is RAW else expected["accuracy"])
    for header in (["leak", "cost", "roof"], ["cost", "leak", "roof", "age", "verdict"]):
        rows = [header, [1, 1, "tile", 1, "no"][: len(header)]]
        assert "lacks the column 'Price'" in refused("predict", model, save(tmp_path / "test.csv", rows))


def test_python_takes_raw_columns(predict, model):
    loaded = ternkit.load(model)
    assert loaded.predict(RAW).tolist() == predict(TEST)["scores"]
    found = predict([TEST[0][1:], ["", 1e-6, "Tile", ""], ["#N/A", 1e-6, "tin", "sell"]])
    assert all(note in found["notes"] for note in ("2 numbers are missing", "'tin'", "count as wrong"))
    mean = np.mean([row[1] for number, row in enumerate(homes(300)) if number not in (0, 5)])
    assert error(loaded.predict([[mean, 1e-6, "tile"], [np.nan, 1e-6, None]]), np.array(found["scores"])) < 1e-3
    for rows, cause in [([[1, 2]], r"\(batch, 3\)"), ([["tile", 1, 2]], "'Price' must hold numbers")]:
        with pytest.raises(ternkit.TernkitError, match=cause):
            loaded.predict(rows)


def test_a_data_frame_goes_by_name(model):
    import pandas

    loaded = ternkit.load(model)
    assert (loaded.predict(pandas.DataFrame(TEST[1:], columns=TEST[0]).iloc[:, ::-1]) == loaded.predict(RAW)).all()


def test_other_formats_keep_the_scaling_and_the_names(model, tmp_path, run, refused):
    expected = ternkit.load(model, activations="f32").predict(RAW)
    features = np.float32([[*row[:2], *(row[2] == roof for roof in ("slate", "thatch", "tile"))] for row in RAW])
    for name in ("a.onnx", "a.safetensors", "a.nnmodel"):
        run("convert", model, path := tmp_path / name, *(["--precision", "f16"] if name == "a.nnmodel" else []))
        assert open_source(path).spec == open_source(model).spec
        assert error(ternkit.load(path, activations="f32").predict(RAW), expected) < 2e-3
    run("verify", model, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: features})
    assert (scores.argmax(1) == expected.argmax(1)).all() and error(scores, expected) < 0.05
    logits = ternkit_torch.load(model)(torch.tensor(features))["logits"].detach().numpy()
    assert error(logits, expected) < 0.05

    changed = onnx.load(tmp_path / "a.onnx")
    changed.graph.node[-1].output[0] = changed.graph.output[0].name = "other"
    onnx.save(changed, tmp_path / "a.onnx")
    assert "names of its columns" in refused("inspect", tmp_path / "a.onnx")


def test_training_goes_on_by_name(model, tmp_path, run, refused):
    rows = homes(40, seed=2)
    rows[3][-1] = ""
    saved = []
    for step in (1, -1):
        data = save(tmp_path / "a.csv", [row[::step] for row in rows])
        saved.append(tmp_path / f"{step}.nnmodel")
        train = ["train", "--data", data, "--steps", 3, "--save", saved[-1]]
        assert "1 rows of" in run(*train, "--resume", model).err
    before, after = open_source(model), open_source(saved[0])
    assert saved[0].read_bytes() == saved[1].read_bytes() and before.spec == after.spec
    assert (before.weights["norms.0.variance"].data == after.weights["norms.0.variance"].data).all()

    with pytest.raises(ternkit.TernkitError, match="teacher has other columns"):
        ternkit.train(data, 1, label="verdict", teacher=model)
    rows[3][-1] = "sell"
    with pytest.raises(ternkit.TernkitError, match="row 3 is none of the model's classes"):
        ternkit.train(save(data, rows), 1, resume=model)


def test_labels_are_printed_as_they_were_given(tmp_path, run):
    for labels in (["-1", "1"], ["01", "02"], ["none", "crème brûlée"], ["2", "4"]):
        rows = [[labels[i % 2], f"row {i}", i % 2 * 50 + i % 7] for i in range(30)]
        path = tmp_path / "a.nnmodel"
        run("train", "--data", data := save(tmp_path / "a.csv", rows), "--label", 1, "--steps", 30, "--save", path)
        assert run("predict", path, data).out.splitlines() == labels * 15


def test_images_take_labels_that_are_words(tmp_path, run):
    np.savez(data := tmp_path / "a.npz", x=np.eye(4).reshape(4, 2, 2), y=["up", "up", "down", "down"])
    shape = ["--image", "2x2", "--channels", 4, "--pool", "none"]
    run("train", "--data", data, "--steps", 40, "--save", path := tmp_path / "a.nnmodel", *shape)
    assert run("predict", path, data).out.split() == ["up", "up", "down", "down"]


@pytest.mark.parametrize(
    "content",
    [
        "volts,cost,kind\n1.5,1200,a\n2,30,b\n2,30,a",
        "Sales, 2024\n\n# by: me\nvolts,cost,kind\n1.5,1200,a\n2,30,b\n2,30,a",
        "Report,,\nMeasured,Measured,\nvolts,cost,kind\nV,$,\n1.5,1200,a\n2,30,b\n2,30,a",
        '```csv\nvolts,cost,kind\n1.5,"$1,200",a\n2,$30,b\n2,$30.00, a \n```',
        "volts;cost;kind\n1,5;1.200;a\n2;30;b\n2;30;a",
        "volts;cost;kind\n1,5;1.200,0 €;a\n2;30;b\n2;30;a",
        "volts\tcost\tkind\n1,5\t1\u00a0200\ta\n2\t30\tb\n2\t30\ta",
        ",volts,cost,kind,Remarks\n0,1.5,1200,a,ok\n1,2,30,b,ok\n2,2,30,a,ok",
        "kind,empty,volts,cost,id\na,,1.5,1200,7.1\nb,,2,30,7.2\na,,2,30,7.3",
        "2023,2024,label\n1.5,1200,a\n2,30,b\n2,30,a",
        "volts,cost,kind\n\uff11\uff0e\uff15,1200,a\n2,30,b\n2,30,a",
        "1.5,1200,a\n2,30,b\n2,30,a",
    ],
)
def test_tables_as_people_have_them(content, tmp_path):
    (path := tmp_path / "a.csv").write_text(content, "utf-8")
    table = read_table(Input(path))
    layout = layout_of(table, None)
    features, labels = table.rows(layout=layout)
    assert features.tolist() == [[1.5, 1200], [2, 30], [2, 30]] and [layout.classes[i] for i in labels] == list("aba")


@pytest.mark.parametrize("header", ["", "doors,colour,class\n"])
def test_a_table_of_categories(header, tmp_path):
    (path := tmp_path / "a.csv").write_text(header + "3+,red,a\n2,blue,b\n3+,,a\n2,RED.,b")
    table = read_table(Input(path))
    features, _ = table.rows(layout=layout_of(table, None))
    assert features.tolist() == [[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1]]


def test_a_released_file_with_a_layout(tmp_path, run):
    """Its scores are those of ternkit_torch."""
    path, expected = unpack("v1-mlp-layout.nnmodel", tmp_path)
    assert error(ternkit.load(path, activations="f32").predict(expected["rows"]), np.array(expected["scores"])) < 1e-4
    (data := tmp_path / "a.csv").write_text(expected["csv"])
    assert run("predict", path, data).out.split() == expected["classes"]
