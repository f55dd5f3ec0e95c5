"""Qwen3.5, the base of Bonsai-27B and Ternary-Bonsai-2: gated delta-nets, and gated attention in every fourth layer."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import numpy as np

from ternkit.plugin import DeltaNetSpec, TransformerSpec, require, validated
from ternkit_hf._families.llama import FULL, Llama, Renames, Shapes, Size, attention_of, layers_of_type
from ternkit_hf._folder import Fields

_LINEAR = "linear_attention"
# A DeltaNetSpec's fields, by their names in the config.
_DELTA_KEYS = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_conv_kernel_dim": "taps",
}


class _Config(msgspec.Struct):
    full_attention_interval: Size = 4
    output_gate_type: str = "silu"


class Qwen35(Llama):
    name = "Qwen3_5"
    model_type = "qwen3_5_text"
    wrapper_type: str | None = "qwen3_5"
    defaults: Mapping[str, Any] = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    fixed: Mapping[str, Any] = {"attn_output_gate": True}
    own_keys: Collection[str] = (*_DELTA_KEYS, "full_attention_interval", "mamba_ssm_dtype")
    layer_types = (FULL, _LINEAR)
    partial_rope = True
    bitnet_layers = False
    eos_id = None
    renames: Renames = (
        (r"\.attention\.gate\.", ".self_attn.q_proj."),
        (r"\.delta\.qkv\.", ".delta.in_proj_qkv."),
        (r"\.delta\.gate\.", ".delta.in_proj_z."),
        (r"\.delta\.decay\.weight", ".delta.in_proj_a.weight"),
        (r"\.delta\.decay\.bias", ".delta.dt_bias"),
        (r"\.delta\.beta\.", ".delta.in_proj_b."),
        (r"\.delta\.conv\.", ".delta.conv1d."),
        (r"\.delta\.log_rate", ".delta.A_log"),
        (r"\.delta\.o\.", ".delta.out_proj."),
        (r"\.delta\.", ".linear_attn."),
    )
    left_out: Mapping[str, str] = {"vision tower": r"^(model\.)?(visual|vision_tower)\.", "drafting block": r"\bmtp\."}

    @property
    def base_model(self) -> str:
        return "Qwen3_5TextModel"

    def read(self, config: Fields) -> Fields:
        fields = super().read(config)
        require(fields["activation"] == "silu", f"activation {config.get('hidden_act')!r} is not supported, only silu")
        gate = validated(config, _Config).output_gate_type
        require(gate in ("silu", "swish"), f"output_gate_type {gate!r} is not supported, only silu")
        return fields | {"head_norms": True, "ffn_bias": False}

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        super().adjust(config, blocks)
        sizes = {field: config[key] for key, field in _DELTA_KEYS.items()}
        delta = {"type": "delta_net", "norm_epsilon": blocks[0]["mixer"]["head_norm_epsilon"], **sizes}
        period = validated(config, _Config).full_attention_interval
        usual = (index for index in range(len(blocks)) if (index + 1) % period)
        for block in blocks:
            block["mixer"]["gated"] = True
        for index in layers_of_type(_LINEAR, config, len(blocks), usual):
            blocks[index]["mixer"] = delta

    def write(self, spec: TransformerSpec) -> Fields:
        mixers = [block.mixer for block in spec.each_block()]
        deltas = [mixer for mixer in mixers if isinstance(mixer, DeltaNetSpec)]
        sizes = {key: getattr(deltas[0], field) for key, field in _DELTA_KEYS.items()} if deltas else {}
        kinds = [_LINEAR if isinstance(mixer, DeltaNetSpec) else FULL for mixer in mixers]
        config = super().write(spec) | sizes | {"layer_types": kinds}
        config.setdefault("partial_rotary_factor", 1.0)
        return config

    def naming(self, tensors: Shapes) -> Llama:
        """MLX has a convolution's taps before its one input, and transformers after."""
        convolutions = [shape for name, shape in tensors.items() if name.endswith(".conv1d.weight")]
        packed = any(name.endswith(".scales") for name in tensors)
        is_mlx = convolutions[0][-1:] == (1,) if convolutions else packed
        return _MlxQwen35() if is_mlx else self

    def rows(self, spec: TransformerSpec, parameter: str) -> np.ndarray | None:
        """In `q_proj`, each head's query is followed by its gate."""
        attention = attention_of(spec)
        for place, part in enumerate(("q", "gate")):
            if f".attention.{part}." in parameter:
                rows = np.arange(2 * attention.heads * attention.head_dim)
                return rows.reshape(attention.heads, 2, attention.head_dim)[:, place].ravel()
        return None

    def is_transposed(self, parameter: str) -> bool:
        return parameter.endswith(".conv.weight")

    def is_offset(self, parameter: str) -> bool:
        """True for all gains but that of the norm inside a delta-net."""
        return parameter == "norm.gain" or parameter.endswith("_norm.gain")


class _MlxQwen35(Qwen35):
    """As MLX saves it, with the 1 already added to the gains."""

    def is_offset(self, parameter: str) -> bool:
        return False


class HadamardPack(Qwen35):
    """MLX's pack of a rotated Qwen3.5. `_rotation` reads what it adds."""

    model_type = "prism_hadamard_qwen35"
    own_keys = (*Qwen35.own_keys, "hadamard_config")
