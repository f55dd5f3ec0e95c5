"""The summary with which `inspect` opens."""

import json
import math
import re

import pytest

import assembled
import ternkit
from ternkit._base import amount


def summary(output):
    """The lines under each label."""
    found = {}
    for line in output.splitlines():
        if not line.startswith(" "):
            label, line = line.split(maxsplit=1)
        found.setdefault(label, []).append(line.strip())
    return found


def test_it_is_a_few_lines_and_details_add_the_tensors(run):
    brief = run("inspect", "default")
    facts = json.loads(run("inspect", "default", "--json").out)
    lines = summary(brief.out)
    assert len(brief.out.splitlines()) <= 12
    assert lines["size"][0].startswith(f"{amount(facts['parameters'])} parameters")
    assert lines["mixers"][0].startswith(f"{facts['spec']['layers']} x attention, {facts['spec']['heads']} heads")
    assert "as t1_58" in lines["weights"][0]
    assert f"the {len(facts['tensors'])} tensors" in brief.err

    details = run("inspect", "default", "--details").out
    assert details.startswith(brief.out)
    assert all(tensor["name"] in details for tensor in facts["tensors"])


def test_a_hybrid_lists_each_kind_of_mixer(run, bitnet_file, tmp_path):
    lines = summary(run("inspect", assembled.write_model(tmp_path / "a.nnmodel", "hybrid", bitnet_file)).out)
    kinds = {re.match(r"\d+ x (.*?),", line)[1] for line in lines["mixers"]}
    assert kinds == {"delta-net", "gated attention"}
    assert "rotation" in lines
    assert "active" not in lines


def test_active_parameters_leave_out_the_experts_not_chosen(run, bitnet_file, tmp_path):
    path = assembled.write_model(tmp_path / "a.nnmodel", "experts", bitnet_file)
    facts = json.loads(run("inspect", path, "--json").out)
    sizes = {tensor["name"]: math.prod(tensor["shape"]) for tensor in facts["tensors"]}
    blocks = facts["spec"]["blocks"]
    active = facts["parameters"]
    for layer in range(facts["spec"]["layers"]):
        if experts := blocks[layer % len(blocks)]["ffn"].get("experts"):
            stored = sum(sizes[f"blocks.{layer}.ffn.{part}.weight"] for part in ("gate", "up", "down"))
            active -= stored * (experts["count"] - experts["chosen"]) // experts["count"]
    assert active < facts["parameters"]
    assert summary(run("inspect", path).out)["active"] == [f"{amount(active)} parameters for a token"]


def test_a_classifier_lists_its_columns_and_classes(run, tmp_path):
    (tmp_path / "a.csv").write_text("height,leaf,kind\n" + "0.5,frond,fern\n11.5,needle,pine\n" * 10)
    ternkit.train(tmp_path / "a.csv", 1, save=tmp_path / "a.nnmodel", hidden=[8], threads=1)
    lines = summary(run("inspect", tmp_path / "a.nnmodel").out)
    assert lines["layers"] == ["2 linear, at most 8 wide"]
    assert lines["columns"] == ["height, leaf"]
    assert lines["classes"] == ["fern, pine"]


@pytest.mark.parametrize(("count", "words"), [(6300, "6,300"), (134_515_008, "135 M"), (999_999_999, "1 B")])
def test_amounts(count, words):
    assert amount(count) == words
