"""Whole small models."""

from functools import partial
from typing import Any

import numpy as np

from ternkit._base import validated
from ternkit._conformance.compare import Case, Opener, expect_close
from ternkit._model import Model
from ternkit._networks import Spec, parameters_of
from ternkit._networks.cnn import CnnSpec, Convolution, Pooling
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.mlp import Activation, MlpSpec
from ternkit._networks.transformer import TransformerSpec
from ternkit._program import ReferenceBackend
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Profile
from ternkit._weights import Source, random_matrix, random_weights


def _decoder(**fields: Any) -> DecoderSpec:
    sizes = {"vocabulary": 101, "context": 80, "width": 72, "ffn_width": 200, "layers": 2, "heads": 4, "kv_heads": 2}
    return validated(sizes | {"head_dim": 18} | fields, DecoderSpec)


def _mixed_blocks() -> TransformerSpec:
    """A transformer whose layers differ in all that they may."""
    with_rope = {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 18, "rope": {"columns": 6}}
    with_alibi = {"type": "attention", "heads": 2, "kv_heads": 2, "head_dim": 18, "alibi": True, "bias": True}
    ungated = {"width": 90, "activation": "gelu_erf", "gate": "none"}
    blocks = [
        {"mixer": with_rope, "ffn": {"width": 200}},
        {"mixer": with_alibi, "ffn": ungated, "post_norm": {"kind": "layer"}},
    ]
    return validated({"vocabulary": 101, "context": 80, "width": 72, "layers": 3, "blocks": blocks}, TransformerSpec)


def _transformer(blocks: list[dict[str, Any]], **fields: Any) -> TransformerSpec:
    sizes = {"vocabulary": 101, "context": 200, "width": 96, "layers": 3}
    return validated(sizes | {"blocks": blocks} | fields, TransformerSpec)


_ATTENTION = {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 24, "rope": {"columns": 8}}


def _hybrid() -> TransformerSpec:
    """Delta-net layers around gated attention, with most linear layers rotated."""
    delta = {"type": "delta_net", "key_heads": 2, "value_heads": 4, "key_dim": 20, "value_dim": 40}
    mixers = (delta, _ATTENTION | {"gated": True, "head_norm_epsilon": 1e-6})
    rotated = ["0.delta.qkv", "0.delta.gate", "0.delta.o", "1.attention.q", "1.attention.k", "1.ffn.down", "2.ffn.up"]
    random = np.random.default_rng(3)
    signs = ["".join(random.choice(["+", "-"], width)) for width in (96, 160)]
    rotation = {"block": 32, "layers": ["embedding", *(f"blocks.{name}" for name in rotated)], "signs": signs}
    return _transformer([{"mixer": mixer, "ffn": {"width": 160}} for mixer in mixers], head="tied", rotation=rotation)


def _windowed() -> TransformerSpec:
    mixers = (_ATTENTION | {"window": 21, "bias": "qkv"}, _ATTENTION, _ATTENTION | {"window": 5, "alibi": True})
    return _transformer([{"mixer": mixer, "ffn": {"width": 100}} for mixer in mixers])


def _experts() -> TransformerSpec:
    first = {"width": 40, "limit": 1.0, "experts": {"count": 7, "chosen": 3}}
    second = {"width": 64, "experts": {"count": 3, "chosen": 2, "renormalize": False}}
    return _transformer([{"mixer": _ATTENTION, "ffn": ffn} for ffn in (first, second)], layers=2)


_GPT = {"attention_bias": True, "ffn_bias": True, "head": "linear"}
_GEMMA = {"head_norms": True, "post_norms": True, "activation": "gelu_tanh", "local_layers": [0], "rope_base": 100}
_SCALES = {"embedding_scale": 8.5, "query_scale": 0.7, "branch_scale": 0.6, "head_scale": 0.5}
_STAGES = (Convolution(5, 3, 1, 1), Activation("tanh"), Pooling("max"), Convolution(7, 3, 2, 2), Pooling("mean", 2, 1))
MODELS: dict[str, tuple[Spec, Precision, int | None]] = {  # last, the inputs per scale
    "bitnet": (_decoder(activation="relu2", sub_norms=True, int8_inputs=True, head="tied"), Precision.T1_58, None),
    "llama-groups": (_decoder(), Precision.T1_58, 32),
    "llama-i4": (_decoder(), Precision.I4, 32),
    "llama-i5": (_decoder(), Precision.I5, 32),
    "llama-i6": (_decoder(head="tied"), Precision.I6, 32),
    "llama-i8": (_decoder(head="tied"), Precision.I8, 32),
    "gemma-scaled": (_decoder(head="tied", **_GEMMA, **_SCALES), Precision.T1_58, 32),
    "gpt-learned": (
        _decoder(positions="learned", gate="none", activation="gelu", norm="layer", **_GPT),
        Precision.F32,
        None,
    ),
    "gpt-alibi": (_decoder(positions="alibi", gate="fused", **_GPT), Precision.T1_58, None),
    "mixed-blocks": (_mixed_blocks(), Precision.I8, 32),
    "hybrid": (_hybrid(), Precision.T1_58, 32),
    "windowed": (_windowed(), Precision.T1_58, None),
    "experts": (_experts(), Precision.T1_58, 32),
    "experts-f32": (_experts(), Precision.F32, None),
    "mlp": (MlpSpec((13, 50, 33, 7), "layer"), Precision.T1_58, None),
    "mlp-batch-norm": (MlpSpec((13, 50, 7), "batch"), Precision.F32, None),
    "cnn": (CnnSpec((144, 7), steps=((), ()), image=(6, 8, 3), stages=_STAGES, input_scale=0.5), Precision.T1_58, None),
}


def random_source(name: str) -> Source:
    spec, precision, group = MODELS[name]
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), precision, group)
    if name in ("gemma-scaled", "hybrid"):  # a ternary table, which is both gathered from and multiplied by
        weights["embedding"] = random_matrix(np.random.default_rng(2), weights["embedding"].shape, precision, group)
    return Source(spec, weights, Profile(precision), converted=True)


def _outputs(runtime: Runtime) -> np.ndarray:
    random = np.random.default_rng(1)
    if not runtime.network.takes_tokens:
        return runtime.predict(random.standard_normal((70, runtime.network.as_classifier().features)))
    return Model(runtime).logits(random.integers(runtime.language_model.vocabulary, size=70))


def _model(name: str, opener: Opener) -> None:
    source = random_source(name)
    for activations, tolerance in (("f32", 1e-4), (None, 0.05)):  # int8 rounding amplifies the last bit of a sum
        actual = _outputs(Runtime(source, opener(3), activations))
        expected = _outputs(Runtime(source, ReferenceBackend(), activations))
        expect_close(actual, expected, tolerance, f"activations {activations}")
        for chunk in (1, 37):
            backend = opener(1)
            backend.chunk = chunk
            chunked = _outputs(Runtime(source, backend, activations))
            expect_close(chunked, actual, 0, f"in steps of {chunk} on one thread")


CASES: dict[str, Case] = {f"model-{name}": partial(_model, name) for name in MODELS}
