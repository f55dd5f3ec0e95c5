"""Llama, which the other families depart from. Llama3-8B-1.58, Falcon3, Falcon-E and TriLM are plain Llamas."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from ternkit.plugin import AttentionSpec, DecoderSpec, TransformerSpec, require, validated
from ternkit_hf import _rope
from ternkit_hf._folder import Fields

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Renames = Sequence[tuple[str, str]]  # patterns and their replacements, applied in order
Shapes = Mapping[str, tuple[int, ...]]  # of a checkpoint's tensors, by name
_T = TypeVar("_T")

# The types of layer.
FULL = "full_attention"
SLIDING = "sliding_attention"

ACTIVATIONS = {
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


class _Layers(msgspec.Struct):
    layer_types: list[str] | None = None
    sliding_window: Size | None = None


class Llama:
    """Reads a config as a spec's fields, and writes it. Another family is a subclass that overrides what differs."""

    name = "Llama"
    model_type = "llama"
    wrapper_type: str | None = None  # the model_type of its multimodal form, whose `text_config` is this family's
    defaults: Mapping[str, Any] = {}  # what its own code assumes of a missing key, where that is not as in Llama
    fixed: Mapping[str, Any] = {}  # keys that may only have this value
    own_keys: Collection[str] = ()  # keys that it knows, among those that are refused in other families
    layer_types: Collection[str] = (FULL, SLIDING)
    partial_rope = False
    bitnet_layers = True  # whether each projection is a linear module of its own, which BitNet's can replace
    eos_id: int | None = 2  # what it assumes if no file names one
    text_end: str | None = None  # the token that its embedding models pool, if that is not the EOS
    prefix = "model."  # of all tensors but the head's
    renames: Renames = ()  # applied to a parameter's name before Llama's
    unused = r"\.rotary_emb\.inv_freq$"  # tensors that are no weights: old checkpoints store RoPE's frequencies
    left_out: Mapping[str, str] = {}  # patterns for the tensors of parts that ternkit does not run, by the part's name

    @property
    def architecture(self) -> str:
        return f"{self.name}ForCausalLM"

    @property
    def base_model(self) -> str:
        """The architecture without a head."""
        return f"{self.name}Model"

    def read(self, config: Fields) -> Fields:
        """A DecoderSpec's fields, but for those that depend on how the projections are stored."""
        known = validated(config, _Config)
        supported = ", ".join(ACTIVATIONS)
        require(known.hidden_act in ACTIVATIONS, f"activation {known.hidden_act!r} is not supported, only {supported}")
        heads = known.num_attention_heads
        head_dim = known.head_dim or known.hidden_size // heads
        rope = self.rope(config)
        return {
            "vocabulary": known.vocab_size,
            "context": known.max_position_embeddings,
            "width": known.hidden_size,
            "ffn_width": known.intermediate_size,
            "layers": known.num_hidden_layers,
            "heads": heads,
            "kv_heads": known.num_key_value_heads or heads,
            "head_dim": head_dim,
            "activation": ACTIVATIONS[known.hidden_act],
            "epsilon": known.rms_norm_eps,
            "attention_bias": known.attention_bias,
            "ffn_bias": known.mlp_bias,
            "head": "tied" if known.tie_word_embeddings else "table",
            "rope_base": rope["base"],
            "rope_scaling": rope["scaling"] if rope["columns"] == head_dim else None,  # else `adjust` brings it
        }

    def rope(self, config: Fields) -> Fields:
        """The fields of its RopeSpec."""
        known = validated(config, _Config)
        head_dim = known.head_dim or known.hidden_size // known.num_attention_heads
        return _rope.read(config, known.max_position_embeddings, head_dim, self.partial_rope)

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        """Which of the `count` layers see only the last `sliding_window` keys."""
        return ()

    def windows(self, config: Fields, decoder: DecoderSpec) -> Fields:
        """The fields that give `decoder` its sliding layers. A window that holds the whole context is none."""
        layers = list(self.sliding_layers(config, decoder.layers))
        window = window_of(config, decoder.context) if layers else None
        return {"local_layers": layers, "local_window": window, "local_rope_base": decoder.rope_base} if window else {}

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        """Changes the fields of each layer's BlockSpec, for what a DecoderSpec cannot say.

        Here that is a partial RoPE, and a scaled one in a sliding layer.
        """
        rope = self.rope(config)
        for block in blocks:
            block["mixer"]["rope"] = rope

    def write(self, spec: TransformerSpec) -> Fields:
        """A config, in keys that transformers 4 and 5 both read. It is right only if it reads back as the spec."""
        attention = attention_of(spec)
        ffn = spec.blocks[0].ffn
        return {
            "architectures": [self.base_model if spec.head == "none" else self.architecture],
            "model_type": self.model_type,
            "vocab_size": spec.vocabulary,
            "hidden_size": spec.width,
            "intermediate_size": ffn.width,
            "num_hidden_layers": spec.layers,
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "max_position_embeddings": spec.context,
            "hidden_act": next((theirs for theirs, ours in ACTIVATIONS.items() if ours == ffn.activation), "silu"),
            "rms_norm_eps": spec.norm.epsilon,
            "attention_bias": attention.bias is True,
            "mlp_bias": ffn.bias,
            "tie_word_embeddings": spec.head in ("tied", "none"),
            **_rope.write(attention, spec.context),
        }

    def naming(self, tensors: Shapes) -> "Llama":
        """The family whose names and forms these tensors have."""
        return self

    def rows(self, spec: TransformerSpec, parameter: str) -> np.ndarray | None:
        """A parameter's rows in a tensor that it shares with others; None if it has its own."""
        return None

    def is_transposed(self, parameter: str) -> bool:
        """Whether a parameter's rows are its tensor's columns."""
        return False

    def is_offset(self, parameter: str) -> bool:
        """Whether a parameter is stored as its value minus 1."""
        return False


def for_each_layer(values: list[_T], key: str, count: int) -> list[_T]:
    require(len(values) == count, f"{key} has {len(values)} entries for {count} layers")
    return values


def layers_of_type(kind: str, config: Fields, count: int, default: Iterable[int]) -> list[int]:
    """The layers that `layer_types` lists as `kind`, or the `default` ones if the config has no such list."""
    kinds = validated(config, _Layers).layer_types
    if not kinds:
        return list(default)
    return [index for index, found in enumerate(for_each_layer(kinds, "layer_types", count)) if found == kind]


def window_of(config: Fields, context: int) -> int | None:
    """The config's `sliding_window`, if that is shorter than the context."""
    window = validated(config, _Layers).sliding_window
    return window if window and window < context else None


def attention_of(spec: TransformerSpec) -> AttentionSpec:
    """The attention whose settings a config states: if there is one, one with RoPE and without a window."""
    attentions = [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]
    unused = AttentionSpec(heads=1, kv_heads=1, head_dim=8)
    return min(attentions, key=lambda attention: (not attention.rope, bool(attention.window)), default=unused)


def window_keys(spec: TransformerSpec) -> Fields:
    """`layer_types` and `sliding_window`, for a config."""
    windows = [getattr(block.mixer, "window", None) for block in spec.each_block()]
    kinds = [SLIDING if window else FULL for window in windows]
    return {"layer_types": kinds, "sliding_window": next(filter(None, windows), None)}
