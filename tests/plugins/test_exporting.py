"""What the core does for every exporter, shown with throwaway ones."""

import sys

import pytest

import checkpoints
import ternkit
from ternkit._plugins import exporting
from ternkit._plugins.registry import Registry
from ternkit.plugin import Exporter, Importer, Precision, TernkitError, hookimpl, quantize, require_extra


def write_pair(source, path, variant):
    path.write_text(str(variant))
    path.with_name(f"{path.name}.data").write_text(source.weights["blocks.0.ffn.up.weight"].precision)
    if variant == "Failing":
        raise TernkitError("it cannot")
    return {"embedding": quantize(source.weights["embedding"], Precision.I4)} if variant == "Lossy" else {}


def write_folder(source, path, variant):
    path.mkdir()
    (path / "weights").touch()
    return {}


@pytest.fixture(autouse=True)
def exporters(monkeypatch):
    offered = [Exporter("pair", write_pair, ".pair", ("Lossy", "Failing")), Exporter("folder", write_folder)]
    monkeypatch.setattr(exporting, "registry", lambda: Registry(exporters=offered))


def test_side_files_arrive_together_or_not_at_all(run, refused, bitnet_file, tmp_path):
    assert "lossless" in run("convert", bitnet_file, tmp_path / "m.PAIR").out
    assert "it cannot" in refused("convert", bitnet_file, tmp_path / "m.PAIR", "--to", "pair:failing")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.PAIR": "None", "m.PAIR.data": "t1_58"}


def test_a_folder_is_new_or_empty(run, refused, bitnet_file, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("new", "empty"):
        run("convert", bitnet_file, tmp_path / name, "--to", "folder")
        assert [path.name for path in (tmp_path / name).iterdir()] == ["weights"]
    assert "not empty" in refused("convert", bitnet_file, tmp_path / "new", "--to", "folder")


def test_loss_that_the_format_causes_is_reported(bitnet_file, tmp_path):
    report = ternkit.convert(bitnet_file, tmp_path / "m.pair", to="pair:lossy")
    assert not report.lossless and report.kl_divergence > 0
    assert list(report.errors) == ["embedding"] and 0.05 < report.errors["embedding"] < 0.12


def test_floats_are_exported_unrounded_unless_asked(tmp_path):
    checkpoints.save(tmp_path / "hf", "llama", "float")
    for precision, stored in ((None, "f32"), ("i8", "i8")):
        assert ternkit.convert(tmp_path / "hf", tmp_path / "m.pair", precision=precision).lossless == (not precision)
        assert (tmp_path / "m.pair.data").read_text() == stored


@pytest.mark.parametrize(
    ("name", "to", "cause"),
    [
        ("m", None, "must end in .nnmodel, .pair, or --to"),
        ("m", "other", "choose from nnmodel, pair, folder"),
        ("m.nnmodel", "pair", "must end in .pair"),
        ("m.pair", "folder", "is a folder"),
        ("m.pair", "pair:x", "only Lossy, Failing"),
        ("m", "folder:x", "no variants"),
    ],
)
def test_an_unclear_format_is_refused(name, to, cause, refused, bitnet_file, tmp_path):
    assert cause in refused("convert", bitnet_file, tmp_path / name, *(["--to", to] if to else []))


def test_a_plugin_for_interface_1_still_loads():
    importer = Importer("mine", bool, print)
    found = Registry()

    class Plugin:
        INTERFACE_VERSION = 1

        @hookimpl
        def ternkit_importers(self):
            return [importer]

    found.add("old", Plugin)
    assert (found.importers, found.exporters, found.failures) == ([importer], [], {})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(TernkitError, match=r"this needs onnx; run `pip install '\.\[onnx\]'`"):
        require_extra("onnx", "this", "json", "onnx")
