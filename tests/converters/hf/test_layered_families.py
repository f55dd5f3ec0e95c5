"""Hybrids, windows, experts, rotation and the common float families, against transformers. The weights are random."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import checkpoints
import hf_models
import ternkit
from checkpoints import edit_json, edit_tensors
from hf_models import CONTEXT, EXPERTS, FULL, HYBRID, IDS, SLIDING, WIDTHS, WINDOW
from support import BACKENDS, error
from ternkit._plugins.importing import open_source
from ternkit_hf import _checkpoint

MIXED = {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": WINDOW}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}}


def long_rope(pairs):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(2, 30, pairs).tolist()}
    return {"rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": 80, **factors}}


# The model_type, its settings, and the architecture of the spec that it becomes.
FLOAT_MODELS = {
    "qwen3.5": ("qwen3_5_text", HYBRID | {"attention_bias": True}, "transformer"),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, "transformer"),
    "qwen3-moe-window": (
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        "transformer",
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}, "transformer"),
    "qwen3-window-yarn": ("qwen3", MIXED | YARN | {"use_sliding_window": True, "head_dim": 16}, "transformer"),
    "mistral": ("mistral", {"sliding_window": WINDOW}, "decoder"),
    "mistral-mixed": ("mistral", MIXED, "decoder"),
    "phi3": (
        "phi3",
        long_rope(3) | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 80, "sliding_window": 99},
        "transformer",
    ),
    "granite-longrope": ("granite", long_rope(6) | {"attention_multiplier": 0.2}, "decoder"),
    "smollm3": (
        "smollm3",
        {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 9},
        "transformer",
    ),
    "gemma3": ("gemma3_text", MIXED | {"head_dim": 16, "query_pre_attn_scalar": 40}, "decoder"),
    "gpt2": ("gpt2", {}, "decoder"),
    "gpt2-options": (
        "gpt2",
        {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        "transformer",
    ),
}
# These only read other settings of a family that runs on every backend. Software Vulkan is slow.
VARIANTS = ("qwen3-moe-window", "mistral-mixed", "granite-longrope", "gpt2-options")


def assert_computes(location, expected, backends=BACKENDS):
    for backend in backends:
        model = ternkit.load(location, backend, activations="f32", context=CONTEXT)
        assert model._runtime.backend.chunk < len(IDS)
        assert error(model.logits(IDS), expected) < 1e-4, backend


def assert_exports(location, folder, expected):
    assert ternkit.convert(location, folder, to="hf").lossless
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        assert error(model.float()(torch.tensor(IDS)[None]).logits[0].numpy(), expected) < 1e-4


def assert_verifies(run, path, folder):
    checks = json.loads(run("verify", path, folder, "--json").out)["checks"]
    assert [check["result"] for check in checks if check["check"] == "logits"] == ["same", "same"]


def ternary_names(location):
    return {name for name, tensor in open_source(location).weights.items() if tensor.precision == "t1_58"}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_families_are_read_verified_and_written(name, tmp_path, run):
    model_type, settings, architecture = FLOAT_MODELS[name]
    folder = hf_models.save(tmp_path / "hf", model_type, **settings)
    expected = hf_models.logits(folder)
    path = tmp_path / "m.nnmodel"
    assert ternkit.convert(folder, path, precision="f32").lossless
    assert open_source(path).spec.architecture == architecture
    assert_computes(path, expected, ["cpu"] if name in VARIANTS else BACKENDS)
    assert_verifies(run, path, folder)
    assert_exports(path, tmp_path / "out", expected)
    assert open_source(tmp_path / "out").spec == open_source(path).spec


@pytest.mark.parametrize("name", ["phi3", "granite-longrope"])
def test_longrope_has_its_short_factors_unless_more_context_is_asked_for(name, tmp_path):
    model_type, settings, _ = FLOAT_MODELS[name]
    folder = hf_models.save(tmp_path / "hf", model_type, **settings)
    ternkit.convert(folder, path := tmp_path / "m.nnmodel", precision="f32")
    short = hf_models.logits(folder, IDS[:80])
    assert error(ternkit.load(path, activations="f32").logits(IDS[:80]), short) < 1e-4
    assert error(ternkit.load(path, activations="f32", context=81).logits(IDS[:80]), short) > 1e-2


def test_minicpm_has_both_sets_of_factors(tmp_path):
    folder = hf_models.save(tmp_path / "hf", "granite", **long_rope(6), attention_multiplier=12**-0.5)
    expected = hf_models.logits(folder)
    own = {"architectures": ["MiniCPMForCausalLM"], "model_type": "minicpm", "scale_depth": 3**0.5}
    edit_json(folder / "config.json", **own, dim_model_base=72)
    ternkit.convert(folder, tmp_path / "m.nnmodel", precision="f32")
    assert_computes(tmp_path / "m.nnmodel", expected, ["cpu"])


@pytest.mark.parametrize(
    ("model_type", "settings", "rotation"),
    [
        ("qwen3_5_text", HYBRID, None),
        ("qwen3_5_text", HYBRID, "explicit"),
        ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}, "explicit"),
        ("llama", WIDTHS | {"num_attention_heads": 4}, "identity"),
    ],
)
def test_ternary_models_keep_their_trits(model_type, settings, rotation, tmp_path, run):
    plain = hf_models.make_ternary(hf_models.save(tmp_path / "plain", model_type, **settings))
    folder = hf_models.rotated_twins(plain, rotation == "identity") if rotation else plain
    expected = hf_models.logits(plain)
    path = tmp_path / "m.nnmodel"
    assert ternkit.convert(folder, path).lossless
    parameters = ternkit.plugin.parameters_of(open_source(path).spec)
    assert ternary_names(path) == {parameter.name for parameter in parameters if parameter.is_matrix}
    assert_computes(path, expected)
    assert_verifies(run, path, folder)
    assert_exports(path, tmp_path / "out", expected)
    assert ("folded into the weights" in run("convert", path, tmp_path / "again", "--to", "hf").err) == bool(rotation)


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    """A rotated ternary Qwen3.5 with a tied head, and its logits."""
    plain = hf_models.save(
        tmp_path_factory.mktemp("bonsai") / "plain", "qwen3_5_text", **HYBRID, tie_word_embeddings=True
    )
    return hf_models.rotated_twins(hf_models.make_ternary(plain)), hf_models.logits(plain)


@pytest.fixture(scope="module")
def maple(tmp_path_factory):
    return hf_models.maple(tmp_path_factory.mktemp("maple"))


def test_a_hadamard_pack_is_the_same_model(rotated, tmp_path):
    folder, expected = rotated
    pack = hf_models.qwen35_for_mlx(folder, tmp_path / "pack")
    assert open_source(pack).spec == open_source(folder).spec and ternary_names(pack) == ternary_names(folder)
    assert_computes(pack, expected, ["cpu"])


def test_mlx_also_packs_the_small_matrices_of_an_unrotated_hybrid(tmp_path):
    plain = hf_models.make_ternary(hf_models.save(tmp_path / "plain", "qwen3_5_text", **HYBRID))
    hf_models.make_ternary(plain, ("in_proj_a.weight", "in_proj_b.weight"))
    assert_computes(hf_models.qwen35_for_mlx(plain, tmp_path / "mlx"), hf_models.logits(plain), ["cpu"])


def test_large_tensors_are_read_in_pieces(rotated, tmp_path, monkeypatch):
    folder = shutil.copytree(rotated[0], tmp_path / "hf")

    def vary_the_grid(tensors):  # the first piece has one scale, and the second a scale per row
        table = tensors["model.embed_tokens.weight"]
        table[:50] = table[:50].sign() / 8
        table[50:100] = table[50:100].sign() * torch.rand(50, 1)
        tensors["lm_head.weight"] = table.clone()

    edit_tensors(folder, vary_the_grid)
    ternkit.convert(folder, tmp_path / "whole.nnmodel")
    monkeypatch.setattr(_checkpoint, "_PIECE_VALUES", 50 * 64)
    sizes = []
    read = ternkit.plugin.Shards.read

    def counting(*arguments, **options):
        sizes.append((values := read(*arguments, **options)).size)
        return values

    monkeypatch.setattr(ternkit.plugin.Shards, "read", counting)
    ternkit.convert(folder, tmp_path / "pieces.nnmodel")
    assert (tmp_path / "pieces.nnmodel").read_bytes() == (tmp_path / "whole.nnmodel").read_bytes()
    assert max(sizes) == 2 * 96 * 64  # q_proj, which two parameters share; the embedding has 331 rows


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        ("qwen3_5", HYBRID, {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4}),
        ("gemma3", MIXED | {"head_dim": 16}, {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
    ],
)
def test_a_vision_tower_and_a_drafting_block_are_left_out_with_a_note(model_type, text, vision, tmp_path, run):
    text = checkpoints.SIZES | {"max_position_embeddings": CONTEXT} | json.loads(json.dumps(text))
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.12)
    model.save_pretrained(folder := tmp_path / "hf")
    if model_type == "qwen3_5":
        edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    notes = run("convert", folder, path := tmp_path / "m.nnmodel", "--precision", "f32").err
    assert "vision tower is left out" in notes and ("drafting block is left out" in notes) == (model_type == "qwen3_5")
    assert open_source(path).text.stop_ids == (1,)
    assert_computes(path, model(input_ids=torch.tensor(IDS)[None]).logits[0].numpy(), ["cpu"])
    assert_verifies(run, path, folder)


def test_maple(maple, tmp_path, refused):
    folder, twin = maple
    path = tmp_path / "m.nnmodel"
    assert ternkit.convert(folder, path).lossless
    assert open_source(path).weights["blocks.0.ffn.down.weight"].scales.values.shape == (5 * 64, 1)
    assert_computes(path, hf_models.maple_logits(twin))
    assert "no architecture for Maple" in refused("convert", path, tmp_path / "out", "--to", "hf")


def test_maple_from_mlx(maple, tmp_path, run):
    pack, tables = hf_models.maple_for_mlx(maple[0], tmp_path / "mlx")
    path = tmp_path / "m.nnmodel"
    assert "approximate head is left out" in run("convert", pack, path).err
    ours = open_source(path).weights
    for name, tensor in open_source(maple[0]).weights.items():
        stored = {"embedding": "model.word_embeddings.weight", "head.weight": "lm_head.weight"}.get(name)
        assert error(ours[name].floats(), tables.get(stored, tensor.floats())) <= (1e-6 if stored else 0), name
    assert ternary_names(path) == ternary_names(maple[0])


@pytest.mark.parametrize("family", ["hybrid", "maple"])
def test_training_lowers_the_loss_and_keeps_the_trits(family, rotated, maple, tmp_path):
    folder = shutil.copytree(maple[0] if family == "maple" else rotated[0], tmp_path / "hf")
    checkpoints.add_tokenizer(folder)
    (data := tmp_path / "a.txt").write_text("the cat sat on the mat.")  # one window, so that losses compare
    ternkit.train(data, 6, resume=folder, log=tmp_path / "log", context=32, batch=1).save(tmp_path / "m.nnmodel")
    losses = [row["loss"] for row in map(json.loads, (tmp_path / "log").read_text().splitlines()) if "loss" in row]
    assert losses[-1] < losses[0] and ternary_names(tmp_path / "m.nnmodel") == ternary_names(folder)


def test_mean_pooling_is_read_and_written(tmp_path, refused):
    folder = hf_models.save(tmp_path / "hf", "mistral", sliding_window=WINDOW)
    edit_json(folder / "config.json", architectures=["MistralModel"])
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    (settings := folder / "1_Pooling" / "config.json").parent.mkdir()
    settings.write_text('{"pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false}')
    with torch.no_grad():
        mean = transformers.AutoModel.from_pretrained(folder)(torch.tensor(IDS[:50])[None])[0][0].mean(0).numpy()
    ternkit.convert(folder, tmp_path / "out", to="hf")
    ternkit.convert(tmp_path / "out", path := tmp_path / "m.nnmodel", precision="f32")
    assert error(ternkit.load(path, activations="f32").embed([IDS[:50]])[0], mean / np.linalg.norm(mean)) < 1e-4
    settings.write_text('{"pooling_mode_cls_token": true}')
    assert "pooling by cls_token is not supported" in refused("inspect", folder)


def edited(source, folder, name, change):
    shutil.copytree(source, folder)
    content = json.loads((folder / name).read_text())
    change(content)
    (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(permutation=[1, 0]), "permutation"),
        (lambda m: m["transform"].update(seed=3), "seed"),
        (lambda m: m["tensors"][0].update(block_size=16), "block_size"),
        (lambda m: m["transform"].update(name="dct"), "'dct'"),
        (lambda m: m["transform"].update(sign_mode="random"), "'random'"),
        (lambda m: m["transform"].update(block_size=24), "a power of 2"),
        (lambda m: m["transform"].update(block_size=64), "does not divide"),
        (lambda m: m.update(schema_version=4), "schema_version"),
        (lambda m: m["tensors"][1].update(axis=0), "axis"),
        (lambda m: m["tensors"][1].update(role="inverse-after-lookup"), "has the wrong role"),
        (lambda m: m["tensors"].append({"name": "model.norm.weight", "axis": -1}), "a rotation of norm.weight"),
        (lambda m: m.update(schema_version=2, tied_output=False), "tied_output"),
        (lambda m: m["signs"].pop("96"), "no signs for 96 inputs"),
        (lambda m: m["signs"].update({"64": [2] * 64}), "1 and -1"),
        (lambda m: m.pop("signs"), "it has no signs"),
    ],
)
def test_an_unknown_rotation_is_refused_by_name(change, cause, rotated, tmp_path, refused):
    reason = refused("inspect", edited(rotated[0], tmp_path / "hf", "hadamard_packing.json", change))
    assert "hadamard_packing.json" in reason and cause in reason


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", lambda c: c.update(gdn_activation_layout="tiled"), "gdn_activation_layout"),
        ("config.json", lambda c: c.update(hadamard_axis="output"), "hadamard_axis"),
        ("config.json", lambda c: c["modules"][0].update(inverse=True), "inverse"),
        ("config.json", lambda c: c["modules"][0].update(block=16), "different blocks"),
        ("config.json", lambda c: c["modules"].pop(), ".signs would be left unused"),
        ("hadamard.json", lambda c: c.update({"prism.hadamard.seed": 1}), "prism.hadamard.seed"),
        ("hadamard.json", lambda c: c.update({"prism.hadamard.axis": "output"}), "prism.hadamard.axis"),
    ],
)
def test_an_unknown_pack_is_refused_by_name(name, change, cause, rotated, tmp_path, refused):
    pack = hf_models.qwen35_for_mlx(rotated[0], tmp_path / "pack")
    assert cause in refused("inspect", edited(pack, tmp_path / "edited", name, change))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("hybrid", {"layer_types": ["mamba", FULL, FULL]}, "layer type 'mamba'"),
        ("hybrid", {"layer_types": [SLIDING, FULL, FULL]}, "layer type 'sliding_attention'"),
        ("hybrid", {"layer_types": [FULL]}, "layer_types has 1 entries for 3 layers"),
        ("hybrid", {"attn_output_gate": False}, "attn_output_gate"),
        ("hybrid", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("hybrid", {"linear_conv_bias": True}, "linear_conv_bias"),
        ("hybrid", {"num_experts": 8}, "num_experts"),
        ("hybrid", {"quantization_config": {"quant_method": "bitnet"}}, "not supported with BitNet's layers"),
        ("maple", {"layer_types": ["chunked_attention", FULL, FULL]}, "layer type 'chunked_attention'"),
        ("maple", {"num_shared_experts": 1}, "num_shared_experts"),
        ("maple", {"moe_router_enable_expert_bias": True}, "moe_router_enable_expert_bias"),
        ("maple", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("maple", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("maple", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("maple", {"num_experts_per_tok": 6}, "6 experts cannot be chosen from 5"),
        ("maple", {"num_experts": 4}, "would be left unused"),
        ("maple", {"num_experts": 4096, "num_hidden_layers": 9, "layer_types": [FULL] * 9}, "experts at most"),
    ],
)
def test_unknown_layers_and_expert_settings_are_refused_by_name(
    family, changes, cause, rotated, maple, tmp_path, refused
):
    source = maple[0] if family == "maple" else rotated[0]
    assert cause in refused("inspect", edited(source, tmp_path / "hf", "config.json", lambda c: c.update(changes)))


def test_hf_packed_refuses_a_rotated_model(rotated, tmp_path, refused):
    assert "cannot hold a rotated model" in refused("convert", rotated[0], tmp_path / "out", "--to", "hf-packed")
