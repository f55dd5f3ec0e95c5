"""Hybrids, experts, rotation and the float families against llama-cpp-python, in both directions."""

import functools
import runpy

import gguf
import numpy as np
import pytest

import checkpoints
import ggufs
import random_ggufs
import ternkit
from ggufs import PRISM, Type, library_logits
from support import BACKENDS, ROOT, error
from ternkit._plugins.importing import open_source

IDS = np.random.default_rng(0).integers(random_ggufs.VOCABULARY, size=530)
SHORT = IDS[:40]
EXACT = 1e-4
contents = functools.cache(random_ggufs.contents)


def logits(path, ids=SHORT, backend="cpu", **options):
    return ternkit.load(path, backend, activations="f32", **options).logits(ids)


def rotated(architecture, **options):
    keys, tensors = contents(architecture, **options)
    return keys | random_ggufs.rotation_keys(tensors), tensors


def tq2_0(values):
    return Type.TQ2_0, gguf.quantize(values, Type.TQ2_0)


def both_ways(path, ids=SHORT, tolerance=EXACT, backends=("cpu",), context=None):
    """Holds our reading of a file, and llama.cpp's of our export, to llama.cpp's reading of the file."""
    expected = library_logits(path, ids, context)
    packed = path.with_suffix(".nnmodel")
    export = path.with_name("export.gguf")
    assert ternkit.convert(path, packed).lossless
    for backend in backends:
        assert error(logits(packed, ids, backend, context=context), expected) < tolerance, backend
    assert not ternkit.convert(packed, export, to="gguf:F32").errors
    assert error(library_logits(export, ids, context), expected) < tolerance
    assert open_source(export).origin["architecture"] == open_source(path).origin["architecture"]
    assert open_source(export).spec == open_source(path).spec


def typical_error(actual, expected):
    """Of the median token: where llama.cpp rounds inputs, a few tokens get other experts."""
    return np.median([error(*rows) for rows in zip(actual, expected, strict=True)])


@pytest.mark.parametrize("tied", [True, False])
def test_rotated_hybrid(tmp_path, tied):
    path = ggufs.write(tmp_path / "model.gguf", *rotated("qwen35", tied=tied))
    both_ways(path, IDS[:150], backends=BACKENDS if tied else ["cpu"])


@pytest.mark.parametrize("kind", ["Q2_0", "PQ2_0", "PTQ1_0"])
def test_ternary_bonsai_2_keeps_its_trits(tmp_path, kind):
    keys, tensors = rotated("qwen35", tied=True)
    expected = library_logits(ggufs.write(tmp_path / "f32.gguf", keys, tensors), SHORT)
    path = ggufs.write(tmp_path / "model.gguf", keys, stored := random_ggufs.packed(tensors, PRISM[kind]))
    packed = tmp_path / "model.nnmodel"
    export = tmp_path / "export.gguf"
    assert ternkit.convert(path, packed).lossless and error(logits(packed), expected) < EXACT
    weights = open_source(packed).weights
    for name, theirs in (("embedding", "token_embd.weight"), ("blocks.0.delta.o.weight", "blk.0.ssm_out.weight")):
        assert weights[name].precision == "t1_58" and np.array_equal(weights[name].codes(), np.sign(tensors[theirs]))

    assert not ternkit.convert(packed, export, to="gguf" if kind == "Q2_0" else f"gguf:{kind}").errors
    written = export.read_bytes()
    assert all(stored[name][2] in written for name in random_ggufs.ternary_names(tensors))
    if kind == "Q2_0":  # the one that llama.cpp itself reads, and for which it rounds inputs
        assert error(library_logits(export, SHORT), expected) < 0.05


@pytest.mark.parametrize("group", [64, 128, 512])
def test_hybrid_without_rotation(tmp_path, group):
    """Its ssm_out has tiled columns, and a scale may span two heads or all of them."""
    both_ways(ggufs.write(tmp_path / "model.gguf", *contents("qwen35", group=group)))


def test_hybrid_with_fused_tensors_and_a_list_of_layers(tmp_path):
    keys, tensors = contents("qwen35", recurrent=(1, 2))
    tensors = dict(tensors)
    for layer in (1, 2):
        for fused, parts in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ):
            rows = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{fused}.weight"] = np.vstack(rows)
    rows = [tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"]
    tensors["blk.0.attn_qkv.weight"] = np.vstack(rows)
    keys = keys | {"qwen35.attention.recurrent_layers": [False, True, True, False]}
    both_ways(ggufs.write(tmp_path / "model.gguf", keys, tensors))


def test_the_drafting_block_is_skipped_with_a_note(tmp_path, run):
    keys, tensors = rotated("qwen35", layers=5)
    norm = tensors["output_norm.weight"]
    tensors = tensors | {f"blk.4.nextn.{name}.weight": norm for name in ("enorm", "hnorm", "shared_head_norm")}
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((256, 512), "f")
    keys["qwen35.nextn_predict_layers"] = 1
    path = ggufs.write(tmp_path / "model.gguf", keys, tensors)
    assert "drafting block (nextn) is skipped" in run("convert", path, tmp_path / "model.nnmodel").err
    # llama.cpp skips the block too, but then fails if the rotation names its tensors.
    names = "prism.hadamard.weight_names"
    ggufs.write(path, keys | {names: [name for name in keys[names] if "blk.4." not in name]}, tensors)
    assert error(logits(tmp_path / "model.nnmodel"), library_logits(path, SHORT)) < EXACT


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_rotation_of_some_tensors_without_signs(tmp_path, architecture):
    keys, tensors = rotated(architecture)
    changes = {"sign_mode": "identity", "sign_widths": None, "sign_values": None, "inverse_weight_names": None}
    changes["weight_names"] = keys["prism.hadamard.weight_names"][::2]
    keys |= {f"prism.hadamard.{key}": value for key, value in changes.items()}
    both_ways(ggufs.write(tmp_path / "model.gguf", keys, tensors))


@pytest.mark.slow
def test_maple_sees_512_keys(tmp_path):
    keys, tensors = contents("maple", group=256)
    path = ggufs.write(tmp_path / "model.gguf", keys, tensors)
    both_ways(path, IDS, backends=BACKENDS)
    wider = ggufs.write(tmp_path / "wider.gguf", keys | {"maple.attention.sliding_window": 513}, tensors)
    assert error(logits(wider, IDS), logits(path, IDS)) > 5 * EXACT  # so one more key would have shown


def test_maple_as_tq2_0(tmp_path):
    keys, tensors = contents("maple", group=256)
    expected = library_logits(ggufs.write(tmp_path / "f32.gguf", keys, tensors), SHORT)
    path = ggufs.write(tmp_path / "model.gguf", keys, stored := random_ggufs.packed(tensors, tq2_0))
    export = tmp_path / "export.gguf"
    assert error(logits(path), expected) < EXACT and not ternkit.convert(path, export).errors
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(export).tensors}
    assert all(np.array_equal(written[name], stored[name][2]) for name in random_ggufs.ternary_names(tensors))
    assert typical_error(library_logits(export, SHORT), expected) < 0.05


# llama.cpp looks GELU up in a table of f16.
@pytest.mark.parametrize(
    ("architecture", "tolerance"),
    [("qwen3moe", EXACT), ("qwen2", EXACT), ("smollm3", EXACT), ("gemma3", 2e-3), ("gpt2", 2e-3)],
)
def test_other_architectures(tmp_path, architecture, tolerance):
    both_ways(ggufs.write(tmp_path / "model.gguf", *contents(architecture)), tolerance=tolerance)


@pytest.mark.parametrize("context", [None, 512])
def test_phi3_takes_the_factors_for_its_context(tmp_path, context):
    both_ways(ggufs.write(tmp_path / "model.gguf", *contents("phi3")), context=context)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.5, 2], "long_factor": [2, 4, 8]}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
PHI3 = {"pad_token_id": 0, "max_position_embeddings": 1024, "original_max_position_embeddings": 256}
# transformers' family, its options, and the architecture that it is written as.
CHECKPOINTS = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"head_dim": 16, "num_hidden_layers": 4}, "qwen35"),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
        "qwen3moe",
    ),
    "qwen2": ("qwen2", {}, "qwen2"),
    "mistral": ("mistral", {"sliding_window": 50}, "llama"),
    "phi3": ("phi3", PHI3 | {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.5}}, "phi3"),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "pad_token_id": 0}, "smollm3"),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 7, "sliding_window": 9},
        "gemma3",
    ),
    "gpt2": ("gpt2", {}, "gpt2"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_llama_cpp_gives_transformers_logits_for_an_export(tmp_path, name):
    family, options, architecture = CHECKPOINTS[name]
    folder = tmp_path / "folder"
    path = tmp_path / "model.gguf"
    checkpoints.save(folder, family, "float", **options)
    checkpoints.add_tokenizer(folder)
    assert max(ternkit.convert(folder, path).errors.values(), default=0) < 1e-6  # a hybrid's rates of decay
    assert open_source(path).origin["architecture"] == architecture
    tolerance = 2e-3 if architecture in ("gemma3", "gpt2") else EXACT
    assert error(library_logits(path, SHORT), checkpoints.logits(folder, False, SHORT)) < tolerance


def test_a_window_that_llama_cpp_ignores_cuts_only_its_context(tmp_path, run):
    folder = tmp_path / "folder"
    path = tmp_path / "model.gguf"
    checkpoints.save(folder, "mistral", "baked", sliding_window=9)
    assert "a context of only 9 tokens" in run("convert", folder, path, "--to", "gguf:F32").err
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == 9
    assert error(logits(path), checkpoints.logits(folder, False, SHORT)) < EXACT


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}, "qwen3moe, has renormalize True, not False"),
        ("qwen3.5", {"linear_value_head_dim": 32}, "qwen35, has value_dim 16, not 32"),
        ("smollm3", {"no_rope_layer_interval": 2}, "smollm3, has rope"),
        ("gpt2", {"activation_function": "gelu"}, "gpt2, has activation gelu_tanh, not gelu_erf"),
    ],
)
def test_what_llama_cpp_cannot_express_is_refused(tmp_path, refused, name, options, words):
    family, usual, _ = CHECKPOINTS[name]
    checkpoints.save(tmp_path, family, "float", **usual | options)
    assert words in refused("convert", tmp_path, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("architecture", "key", "value", "words"),
    [
        ("qwen35", "prism.hadamard.permutation", "bit-reversed", "rotation key prism.hadamard.permutation"),
        ("qwen35", "other.hadamard", 1, "rotation key other.hadamard"),
        ("qwen35", "prism.hadamard.version", 3, "prism.hadamard.version is 3"),
        ("qwen35", "prism.hadamard.version", None, "version"),
        ("qwen35", "prism.hadamard.transform", "paley", "prism.hadamard.transform is 'paley'"),
        ("qwen35", "prism.hadamard.axis", "output", "prism.hadamard.axis is 'output'"),
        ("qwen35", "prism.hadamard.sign_mode", "seeded", "prism.hadamard.sign_mode is 'seeded'"),
        ("qwen35", "prism.hadamard.block_size", 96, "a power of 2, not 96"),
        ("qwen35", "prism.hadamard.block_size", 256, "block of 256 does not divide 384"),
        ("qwen35", "prism.hadamard.sign_widths", [256], "sign_widths do not add up"),
        ("qwen35", "prism.hadamard.sign_widths", [256, 128, 256], "two sets of signs"),
        ("qwen35", "prism.hadamard.sign_widths", [128, 512], "no signs for 256"),
        ("qwen35", "prism.hadamard.sign_values", [0] * 640, "must all be 1 or -1"),
        ("qwen35", "prism.hadamard.tied_output", True, "tied_output and version 2"),
        ("qwen35", "prism.hadamard.gdn_v_grouped", False, "only with prism.hadamard.gdn_v_grouped"),
        ("qwen35", "prism.hadamard.weight_names", ["blk.0.ssm_alpha.weight"], "'blk.0.ssm_alpha.weight'"),
        ("qwen35", "prism.hadamard.weight_names", ["blk.9.ffn_up.weight"], "'blk.9.ffn_up.weight'"),
        ("qwen35", "prism.hadamard.inverse_weight_names", ["output.weight"], "has 'output.weight'"),
        ("qwen35", "qwen35.attention.recurrent_layers", [1, 0, 2, 0], "recurrent_layers has the layer type 2"),
        ("qwen35", "qwen35.layer_types", ["mamba"] * 4, "qwen35.layer_types is not supported"),
        ("qwen35", "qwen35.ssm.dt_b_c_rms", True, "qwen35.ssm.dt_b_c_rms is not supported"),
        ("qwen35", "qwen35.ssm.inner_size", 512, "ssm.inner_size is 512"),
        ("qwen35", "qwen35.ssm.group_count", None, "lacks the key qwen35.ssm.group_count"),
        ("qwen35", "qwen35.expert_count", 4, "qwen35.expert_count is not supported"),
        ("maple", "prism.hadamard.version", 1, "not supported in architecture maple"),
        ("maple", "maple.expert_shared_count", 1, "maple.expert_shared_count is 1"),
        ("maple", "maple.expert_gating_func", 2, "maple.expert_gating_func is 2"),
        ("maple", "maple.expert_weights_scale", 2.5, "maple.expert_weights_scale is 2.5"),
        ("maple", "maple.expert_weights_norm", False, "maple.expert_weights_norm is False"),
        ("maple", "maple.expert_group_count", 2, "maple.expert_group_count is 2"),
        ("maple", "maple.expert_capacity", 2, "maple.expert_capacity is not supported"),
        ("maple", "maple.expert_used_count", 7, "7 experts cannot be chosen from 6"),
        ("maple", "maple.swiglu_clamp_exp", None, "lacks the key maple.swiglu_clamp_exp"),
        ("maple", "maple.attention.sliding_window_pattern", [1, 1, 3, 0], "the layer type 3"),
        ("qwen3moe", "qwen3moe.swiglu_clamp_exp", 7.0, "qwen3moe.swiglu_clamp_exp is not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_unknown_setting_is_refused_by_name(tmp_path, refused, architecture, key, value, words):
    keys, tensors = rotated(architecture) if architecture == "qwen35" else contents(architecture)
    assert words in refused("inspect", ggufs.write(tmp_path / "model.gguf", keys | {key: value}, tensors))


def test_rotated_experts_and_growing_states_are_refused(tmp_path, refused):
    assert "'blk.0.ffn_gate_exps.weight'" in refused("inspect", ggufs.write(tmp_path / "a.gguf", *rotated("qwen3moe")))
    keys, tensors = contents("qwen35")
    path = ggufs.write(tmp_path / "b.gguf", keys, tensors | {"blk.2.ssm_a": np.ones(6, "f")})
    assert "blk.2.ssm_a: its rates of decay must be negative" in refused("convert", path, tmp_path / "b.nnmodel")


def findings(run, model, path, status=0):
    return " ".join(run("verify", model, path, status=status).out.partition("against llama.cpp")[2].split())


@pytest.mark.parametrize("architecture", ["qwen35", "maple"])
@pytest.mark.slow
def test_verify_asks_the_library(tmp_path, run, monkeypatch, architecture):
    ggufs.need_library()
    keys, tensors = rotated(architecture) if architecture == "qwen35" else contents(architecture)
    path = ggufs.write(tmp_path / "model.gguf", keys, tensors)
    ternkit.convert(path, packed := tmp_path / "model.nnmodel")
    found = findings(run, packed, path)
    assert "token ids same" in found and "logits close" in found
    if architecture == "qwen35":
        monkeypatch.setattr("ternkit_gguf._layout._tiled", lambda mixer, size: np.arange(mixer.value_heads * size))
        assert "logits differs" in findings(run, path, path, status=1)


def test_verify_does_not_trust_a_build_that_ignores_rotation(tmp_path, run, monkeypatch):
    ggufs.need_llama("results")
    ggufs.hide_library(monkeypatch)
    path = ggufs.write(tmp_path / "model.gguf", *rotated("qwen3"))
    found = findings(run, path, path)
    assert "this build ignores the rotation" in found or "logits close" in found  # whichever build is on PATH


def test_the_stand_in_has_the_trits_of_ternary_bonsai_2_2b():
    """The count follows from the sizes of the published Q2_0 and PQ2_0 files."""
    _, contents = runpy.run_path(str(ROOT / "bench" / "standins.py"))["MODELS"]["bonsai-2b"]
    tensors = contents("Q2_0")[1].values()
    assert sum(np.prod(tensor.shape) for tensor in tensors if tensor.type == "Q2_0") == 1_880_096_768
