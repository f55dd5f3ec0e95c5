"""Every published family converts without loss, computes what transformers does, and trains."""

import json

import numpy as np
import pytest
import torch

import checkpoints
import families
import ternkit
from checkpoints import IDS
from gradients import our_gradients, text_batch
from support import BACKENDS, error
from ternkit._plugins.importing import open_source
from ternkit_hf._config import Config


def outputs(model, embeds):
    """An embedding model's are its vectors for every prefix of IDS."""
    return model.embed([IDS[:end] for end in range(1, len(IDS) + 1, 23)]) if embeds else model.logits(IDS)


def comparable(expected, embeds):
    return (expected / np.linalg.norm(expected, axis=1, keepdims=True))[::23] if embeds else expected


@pytest.mark.parametrize("name", families.NAMES)
def test_matches_transformers(name, tmp_path_factory, tmp_path):
    pair = families.pair(name, tmp_path_factory)
    path = tmp_path / "m.nnmodel"
    assert ternkit.convert(pair.published, path).lossless
    weights = open_source(path).weights
    assert all(weights[name].precision == "t1_58" for name in weights if name.endswith(".weight") and "blocks" in name)
    expected = comparable(pair.expected(), pair.embeds)
    for backend in BACKENDS:
        assert error(outputs(ternkit.load(path, backend, activations="f32"), pair.embeds), expected) < 1e-4
    assert 0 < error(outputs(ternkit.load(path), pair.embeds), expected) < 0.1  # only ours rounds


@pytest.mark.parametrize(
    ("name", "grids"),
    [
        ("trilm", {"blocks.0.ffn.down.weight": (1, 3), "blocks.0.attention.o.weight": (1, 3), "head.weight": None}),
        ("bonsai-ternary", {"embedding": (331, 2), "blocks.1.ffn.down.weight": (256, 3)}),
        ("bonsai-binary", {"embedding": (331, 2), "head.weight": (331, 2)}),
        ("bonsai-ternary-mlx", {"embedding": (331, 2), "head.weight": (331, 2)}),
        ("bitcpm-8b", {"embedding": None, "blocks.0.ffn.up.weight": (204, 1)}),
    ],
)
def test_scales_keep_their_grid(name, grids, tmp_path_factory):
    weights = open_source(families.pair(name, tmp_path_factory).published).weights
    assert {key: weights[key].scales and weights[key].scales.values.shape for key in grids} == grids


def test_mlx_reads_our_sample_as_we_do(tmp_path_factory):
    import mlx.core as mx

    folder = families.pair("bonsai-ternary-mlx", tmp_path_factory).published
    theirs = mx.load(str(folder / "model.safetensors"))
    parts = (theirs[f"model.layers.1.mlp.down_proj.{part}"] for part in ("weight", "scales", "biases"))
    ours = open_source(folder).weights["blocks.1.ffn.down.weight"]
    assert np.array_equal(ours.floats(), np.array(mx.dequantize(*parts, group_size=128, bits=2)))


@pytest.mark.parametrize(("bits", "cause"), [(2, "neither binary nor ternary"), (4, "4 bits are not ternary")])
def test_ordinary_mlx_weights_are_refused(bits, cause, tmp_path_factory, refused):
    import mlx.core as mx

    folder = families.copy_of("bonsai-ternary-mlx", tmp_path_factory)
    parts = mx.quantize(mx.random.normal((256, 384), key=mx.random.key(0)), group_size=128, bits=bits)
    names = [f"model.layers.1.mlp.down_proj.{part}" for part in ("weight", "scales", "biases")]
    changed = {name: torch.from_numpy(np.array(part)) for name, part in zip(names, parts, strict=True)}
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(changed))
    assert cause in refused("convert", folder, folder / "m.nnmodel")


@pytest.mark.parametrize("name", ["trilm", "bonsai-ternary-mlx", "bitcpm-0.5b", "embedding-sliding"])
def test_gradients_match_autograd(name, tmp_path_factory):
    pair = families.pair(name, tmp_path_factory)
    ids = torch.tensor(IDS).reshape(2, -1)
    oracle = pair.open_twin().requires_grad_()
    with checkpoints.unrounded():
        expected = oracle(ids, labels=ids).loss
    expected.backward()
    theirs = dict(oracle.named_parameters())
    shapes = {key: tuple(parameter.shape) for key, parameter in theirs.items()}
    stored = Config(json.loads((pair.twin / "config.json").read_text())).layout(shapes).stored
    for backend in BACKENDS:
        model = ternkit.load(pair.published, backend, intent="trainable", activations="f32")
        loss, gradients = our_gradients(model, text_batch(ids))
        assert loss == pytest.approx(expected.item(), rel=1e-5) and len(gradients) == len(theirs)
        for key, weight in model._runtime.source.weights.items():
            wanted = theirs[stored(key)].grad.numpy().reshape(weight.shape)
            factors = weight.scales.spread(slice(None), weight.shape[1]) if weight.scales else 1  # ours is by the trit
            assert error(gradients[key], wanted * factors) < 2e-4, key


@pytest.mark.parametrize("name", families.NAMES)
def test_trains(name, tmp_path_factory, tmp_path):
    """No step changes nothing, and a few lower the loss and keep every weight's form."""
    folder = families.pair(name, tmp_path_factory).published
    start, same, end = (tmp_path / f"{part}.nnmodel" for part in ("start", "same", "end"))
    ternkit.convert(folder, start)
    ternkit.load(start, intent="trainable").save(same)
    assert same.read_bytes() == start.read_bytes()

    (data := tmp_path / "a.txt").write_text("the cat sat on the mat.")  # one window, so that losses compare
    ternkit.train(data, 6, resume=start, log=tmp_path / "log", context=32, batch=1).save(end)
    losses = [row["loss"] for row in map(json.loads, (tmp_path / "log").read_text().splitlines()) if "loss" in row]
    assert losses[-1] < losses[0] and end.stat().st_size == start.stat().st_size


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": None}, "Qwen3_5MoeForCausalLM is not supported"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer type 'linear_attention'"),
        ({"text_config": {"full_attention_interval": 4}}, "full_attention_interval, a setting of a hybrid model"),
        ({"num_experts": 256}, "num_experts, a setting of a mixture of experts"),
        ({"prism.hadamard.block_size": 1024}, "rotated basis"),
        ({"quantization": {"mode": "mxfp4"}}, "mode 'mxfp4'"),
        ({"hidden_act": "gelu"}, "activation 'gelu' is not supported"),
        (
            {"architectures": ["Gemma3ForCausalLM"], "model_type": None, "attn_logit_softcapping": 50.0},
            "attn_logit_softcapping",
        ),
        (
            {"architectures": ["Gemma3TextModel"], "model_type": None, "use_bidirectional_attention": True},
            "use_bidirectional_attention",
        ),
        (
            {"architectures": ["MiniCPMForCausalLM"], "model_type": None, "sparse_config": {"topk": 64}},
            "sparse attention",
        ),
        ({"architectures": ["MiniCPMForCausalLM"], "model_type": None, "num_hidden_layers": 0}, "layers"),
        ({"architectures": ["LlamaForCausalLM"], "model_type": None}, "_norm.weight (and 3 more) would be left unused"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "1 RoPE factors"),
        ({"intermediate_size": 512}, "do not fit the shape"),
    ],
)
def test_what_cannot_be_computed_is_named(changes, cause, tmp_path_factory, refused):
    folder = families.copy_of("bonsai-ternary-mlx", tmp_path_factory, **changes)
    assert cause in refused("convert", folder, folder / "m.nnmodel")


def test_a_rotation_declared_beside_mlx_weights_is_refused(tmp_path_factory, refused):
    folder = families.copy_of("bonsai-ternary-mlx", tmp_path_factory)
    (folder / "hadamard.json").write_text('{"prism.hadamard.block_size": 1024}')
    assert "rotated basis" in refused("convert", folder / "model.safetensors", folder / "m.nnmodel")


def test_undeclared_latents_are_not_made_ternary_unasked(tmp_path, run):
    checkpoints.save(tmp_path, "llama", "float")
    checkpoints.edit_json(tmp_path / "config.json", is_bitnet_config=True)
    outcome = run("convert", tmp_path, tmp_path / "m.nnmodel")
    assert "If they are latents" in outcome.err and "lossy, KL divergence" in outcome.out
    assert open_source(tmp_path / "m.nnmodel").profile.param == "i8"


def test_a_skipped_layer_does_not_take_those_whose_number_it_begins(tmp_path):
    skipped = {"modules_to_not_convert": ["lm_head", "model.layers.1"]}
    checkpoints.save(tmp_path, "llama", "latent", skipped, num_hidden_layers=11)
    assert error(ternkit.load(tmp_path, activations="f32").logits(IDS), checkpoints.logits(tmp_path, False)) < 1e-4
