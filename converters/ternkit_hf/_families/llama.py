"""Llama, which the other families depart from. Llama3-8B-1.58, Falcon3, Falcon-E and TriLM are plain Llamas."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from ternkit.plugin import DecoderSpec, require, validated
from ternkit_hf import _rope
from ternkit_hf._folder import Fields

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Renames = Sequence[tuple[str, str]]  # patterns and their replacements, applied in order

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu2": "relu2",
    "quick_gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class _Config(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama:
    """Reads a config as a spec's fields, and writes it. Another family is a subclass that overrides what differs."""

    name = "Llama"  # the architecture, without ForCausalLM
    model_type = "llama"
    defaults: Mapping[str, Any] = {}  # what its own code assumes of a missing key, where that is not as in Llama
    eos_id: int | None = 2  # what it assumes if no file names one
    renames: Renames = ()  # applied to a parameter's name before Llama's
    text_end: str | None = None  # the token that its embedding models pool, if that is not the EOS

    @property
    def base_model(self) -> str:
        """The architecture without a head."""
        return f"{self.name}Model"

    def read(self, config: Fields) -> Fields:
        """The spec's fields, but for those that depend on how the projections are stored."""
        known = validated(config, _Config)
        supported = ", ".join(_ACTIVATIONS)
        require(known.hidden_act in _ACTIVATIONS, f"activation {known.hidden_act!r} is not supported, only {supported}")
        heads = known.num_attention_heads
        return {
            "vocabulary": known.vocab_size,
            "width": known.hidden_size,
            "ffn_width": known.intermediate_size,
            "layers": known.num_hidden_layers,
            "heads": heads,
            "kv_heads": known.num_key_value_heads or heads,
            "head_dim": known.head_dim or known.hidden_size // heads,
            "activation": _ACTIVATIONS[known.hidden_act],
            "epsilon": known.rms_norm_eps,
            "attention_bias": known.attention_bias,
            "ffn_bias": known.mlp_bias,
            "head": "tied" if known.tie_word_embeddings else "table",
            **_rope.read(config, known.max_position_embeddings),
        }

    def write(self, spec: DecoderSpec) -> Fields:
        """A config, in keys that transformers 4 and 5 both read. It is right only if `read` gives the spec back."""
        return {
            "architectures": [self.base_model if spec.head == "none" else f"{self.name}ForCausalLM"],
            "model_type": self.model_type,
            "vocab_size": spec.vocabulary,
            "hidden_size": spec.width,
            "intermediate_size": spec.ffn_width,
            "num_hidden_layers": spec.layers,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "max_position_embeddings": spec.context,
            "hidden_act": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == spec.activation),
            "rms_norm_eps": spec.epsilon,
            "attention_bias": spec.attention_bias,
            "mlp_bias": spec.ffn_bias,
            "tie_word_embeddings": spec.head in ("tied", "none"),
            **_rope.write(spec),
        }

    def naming(self, tensors: Collection[str]) -> "Llama":
        """The family whose names these tensors have."""
        return self

    def is_offset(self, parameter: str) -> bool:
        """Whether a parameter is stored as its value minus 1."""
        return False
