"""Blocks that differ from layer to layer, and architectures that come through the hook."""

import json

import numpy as np
import pytest

import checkpoints
import ternkit
from checkpoints import IDS
from support import BACKENDS, error
from ternkit._files.writer import write_file
from ternkit._plugins.registry import registry
from ternkit._weights.synthetic import random_weights
from ternkit.plugin import (
    Block,
    DecoderSpec,
    HfFamily,
    Parameter,
    Precision,
    Source,
    TernkitError,
    Transformer,
    TransformerSpec,
    hookimpl,
    ops,
    parameters_of,
    validated,
)

SIZES = {"vocabulary": 331, "context": 160, "width": 72, "layers": 3}
ATTENTION = {"type": "attention", "heads": 6, "kv_heads": 2, "head_dim": 12}
BLOCK = {"mixer": ATTENTION, "ffn": {"width": 204}}


@pytest.fixture
def install():
    """Calling it adds a plugin with these architectures and families."""

    def add(architectures=(), families=()):
        class Plugin:
            INTERFACE_VERSION = 3

            @hookimpl
            def ternkit_architectures(self):
                return list(architectures)

            @hookimpl
            def ternkit_hf_families(self):
                return list(families)

        registry().add("mine", Plugin)

    yield add
    registry.cache_clear()


def read_smollm3(config):
    """Some of its layers have no RoPE."""
    norm = {"epsilon": config["rms_norm_eps"]}
    rope = {"columns": 12, "base": config["rope_parameters"]["rope_theta"]}
    mixers = [ATTENTION | {"rope": rope if rotates else None} for rotates in config["no_rope_layers"]]
    blocks = [BLOCK | {"mixer": mixer, "mixer_norm": norm, "ffn_norm": norm} for mixer in mixers]
    return validated(SIZES | {"blocks": blocks, "norm": norm, "head": "tied"}, TransformerSpec)


SMOLLM3 = HfFamily(
    architecture="SmolLM3ForCausalLM",
    model_type="smollm3",
    read=read_smollm3,
    renames=[
        ("^embedding", "embed_tokens.weight"),
        ("^blocks", "layers"),
        ("attention_norm", "input_layernorm"),
        ("ffn_norm", "post_attention_layernorm"),
        (r"\.attention\.(\w)", r".self_attn.\1_proj"),
        (r"\.ffn\.(\w+)", r".mlp.\1_proj"),
        ("gain$", "weight"),
        ("^", "model."),
    ],
)


def test_layers_that_differ_compute_as_in_transformers(install, tmp_path):
    install(families=[SMOLLM3])
    checkpoints.save(tmp_path / "hf", "smollm3", "float", no_rope_layers=[1, 0, 1], pad_token_id=None)
    expected = checkpoints.logits(tmp_path / "hf", rounding=False)
    ternkit.convert(tmp_path / "hf", tmp_path / "m.nnmodel", precision="f32")
    registry.cache_clear()  # the file needs no plugin
    for backend in BACKENDS:
        assert error(ternkit.load(tmp_path / "m.nnmodel", backend, activations="f32").logits(IDS), expected) < 1e-4


def test_blocks_repeat_in_order():
    blocks = [BLOCK, BLOCK | {"ffn": {"width": 8}}]
    shapes = {p.name: p.shape for p in parameters_of(validated(SIZES | {"blocks": blocks}, TransformerSpec))}
    assert [shapes[f"blocks.{index}.ffn.up.weight"][0] for index in range(3)] == [204, 8, 204]


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ([], "length >= 1"),
        ([BLOCK] * 4, "too many for 3 layers"),
        ([BLOCK, BLOCK | {"mixer": ATTENTION | {"kv_heads": 3}}], "same kv_heads"),
        ([BLOCK | {"mixer": ATTENTION | {"rope": {"columns": 14}}}], "more columns than a head has"),
        ([BLOCK | {"mixer": ATTENTION | {"rope": {"columns": 3}}}], "even"),
        ([BLOCK | {"mixer": ATTENTION | {"type": "other"}}], "'other'"),
        ([BLOCK | {"ffn": {"width": 8, "activation": "gelu_erf"}}], "takes no gate"),
    ],
)
def test_parts_that_do_not_fit_are_refused(blocks, cause):
    with pytest.raises(TernkitError, match=cause):
        validated(SIZES | {"blocks": blocks}, TransformerSpec)


class NormedBlock(Block):
    """It has a parameter of its own, and emits an op itself."""

    def __init__(self, spec, width, index, inputs):
        super().__init__(spec, width, index, inputs)
        self.gain = Parameter(f"{self.name}.last_norm.gain", (width, 1), "gain")
        self.parts = [*self.parts, self.gain]

    def combine(self, b, x, mixed):
        return b.emit(ops.Norm, x.width, super().combine(b, x, mixed), self.gain.name, None, 1e-5)


class NormedSpec(TransformerSpec, frozen=True, tag="normed"):
    def network(self):
        return Transformer(self, block=NormedBlock)


def test_a_plugins_own_parameter_is_stored_and_trained(install, bitnet_file, tmp_path):
    install([NormedSpec])
    spec = validated(SIZES | {"blocks": [BLOCK]}, NormedSpec)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.F32)
    text = ternkit.load(bitnet_file)._runtime.source.text
    write_file(tmp_path / "m.nnmodel", Source(spec, weights, text=text, converted=True))
    trained = ternkit.train(json.__file__, 1, resume=tmp_path / "m.nnmodel", context=16, lr=0.01, warmup=0)
    name = "blocks.1.last_norm.gain"
    moved = trained._runtime.source.weights[name].data - weights[name].data
    assert np.median(np.abs(moved)) == pytest.approx(0.01, rel=0.05)  # Adam's first step is the rate


def test_a_plugin_cannot_take_the_name_of_another_architecture(install):
    class Forgetful(DecoderSpec, frozen=True):
        """It inherits its tag."""

    install([Forgetful], [SMOLLM3])
    assert "the architecture 'decoder' exists already" in registry().failures["mine"]
    assert not registry().hf_families and ternkit.load("default").logits([1]).shape[0] == 1
