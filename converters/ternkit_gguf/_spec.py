"""From a file's keys and tensor names to a model's spec."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ternkit.plugin import DecoderSpec, TransformerSpec, require, validated
from ternkit_gguf._architectures import GEMMA3, GPT2, MAPLE, MINICPM, QWEN35, SMOLLM3
from ternkit_gguf._keys import Keys, architecture_of, chosen_layers, in_every_layer, keys_under, refuse_other_features
from ternkit_gguf._layout import HEAD
from ternkit_gguf._rope import Factors, read_scaling
from ternkit_gguf._rotation import is_rotated, read_rotation

# GGUF has no key for how a model rounds its inputs. All of ternkit's files have the first.
INT8_INPUTS = "ternkit.int8_inputs"
FLOAT_INPUTS = "ternkit.float_inputs"
WHOLE_CONTEXT = "ternkit.context_length"  # where the usual key is cut to a window that llama.cpp ignores
POOLING_TYPES = {"mean": 1, "last": 3}

# Converters have given both BitNets each other's architecture, but their vocabularies differ.
_BITNET_ACTIVATIONS = {128256: ("BitNet b1.58 2B4T", "relu2"), 32002: ("1bitLLM's BitNet", "silu")}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu2": "relu2", "gelu_pytorch_tanh": "gelu_tanh"}
_GEMMA_PATTERN = 6  # by default, each sixth layer has no window
_GEMMA_LOCAL_BASE = 10000.0
_SMOLLM3_PATTERN = 4  # each fourth layer has no RoPE


def parts_of(spec: DecoderSpec | TransformerSpec) -> TransformerSpec:
    return spec.as_parts() if isinstance(spec, DecoderSpec) else spec


def plain(value: Any) -> Any:
    """A spec, or a part of one, as dicts and lists. Fields that hold their defaults are there too."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return {"type": value.__struct_config__.tag} | {name: plain(each) for name, each in fields.items()}
    return [plain(each) for each in value] if isinstance(value, tuple) else value


@dataclass
class SpecReader:
    """Reads a spec from a file's keys. `remarks` fills with what the user should know."""

    metadata: Mapping[str, Any]
    tensors: Collection[str]
    rope: Factors
    vocabulary: int
    int8_inputs: bool  # the default, for a file without the key INT8_INPUTS
    remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._architecture = architecture_of(self.metadata)
        self._keys = keys_under(self.metadata, f"{self._architecture.name}.", Keys)

    def spec(self) -> DecoderSpec | TransformerSpec:
        """A DecoderSpec if that can describe the model, and else its parts."""
        keys = self._keys
        architecture = self._architecture
        fields = self._common_fields()
        common = validated(fields, DecoderSpec)  # bounds the sizes that the rest computes with
        columns = (architecture.partial_rope and keys.rope_dimension_count) or common.head_dim
        refuse_other_features(self.metadata, architecture, common.head_dim, columns)
        require(architecture.rope_factors or not self.rope, "its architecture takes no RoPE factors")
        scaling = read_scaling(keys, self.rope) if common.positions == "rope" else None
        local = self._local_layers(common.layers)
        window = keys.attention_sliding_window if 0 < keys.attention_sliding_window < common.context else None
        if architecture is MINICPM:
            fields |= self._minicpm(common)
        if architecture is GEMMA3:
            fields |= self._gemma(common, local)
        elif local and window and architecture is not GPT2:
            fields |= {"local_layers": local, "local_rope_base": common.rope_base}
        if "local_layers" in fields:
            fields["local_window"] = window

        flat = validated(fields, DecoderSpec)
        blocks = [plain(block) for block in flat.as_parts().each_block()]
        for layer, block in enumerate(blocks):
            block["mixer"] |= {"window": window if layer in local else None, "bias": self._attention_bias()}
            if rope := block["mixer"]["rope"]:
                rope |= {"columns": columns, "scaling": None if architecture is GEMMA3 and layer in local else scaling}
        self._add_own_parts(blocks, local, flat.epsilon)
        parts = validated(plain(flat.as_parts()) | {"blocks": _shortest_period(blocks)}, TransformerSpec)
        if is_rotated(self.metadata):
            rotation = read_rotation(self.metadata, parts, architecture, self.tensors)
            return validated(plain(parts) | {"rotation": rotation}, TransformerSpec)
        if columns == flat.head_dim:
            flat = validated(fields | {"rope_scaling": scaling}, DecoderSpec)
        return flat if flat.as_parts().each_block() == parts.each_block() else parts

    def _common_fields(self) -> dict[str, Any]:
        """The fields of the DecoderSpec that comes nearest, without windows and RoPE's scaling."""
        keys = self._keys
        architecture = self._architecture
        heads = in_every_layer(keys.attention_head_count)
        require(min(heads, keys.embedding_length, keys.block_count) > 0, "damaged: a size is 0")
        input_norms = any(name.endswith("_norm_in.weight") for name in self.tensors)
        epsilon = self._needed("attention.layer_norm" + ("_epsilon" if architecture is GPT2 else "_rms_epsilon"))
        fields = {
            "vocabulary": self.vocabulary,
            "context": self.metadata.get(WHOLE_CONTEXT, keys.context_length),
            "width": keys.embedding_length,
            "ffn_width": self._ffn_width(),
            "layers": keys.block_count - keys.nextn_predict_layers,
            "heads": heads,
            "kv_heads": in_every_layer(keys.attention_head_count_kv) or heads,
            "head_dim": keys.attention_key_length or keys.embedding_length // heads,
            "rope_base": keys.rope_freq_base,
            "activation": self._activation(),
            "epsilon": epsilon,
            "sub_norms": architecture.sub_norms,
            "head_norms": architecture.head_norms,
            "post_norms": architecture.post_norms,
            "attention_bias": self._attention_bias() is True,
            "ffn_bias": architecture.biases == "all" and "blk.0.ffn_up.bias" in self.tensors,
            "int8_inputs": self.metadata.get(INT8_INPUTS, self.int8_inputs or input_norms),
            "float_inputs": self.metadata.get(FLOAT_INPUTS, ["head"]),
            "input_norm_epsilon": epsilon if input_norms else None,
        }
        if architecture is GPT2:
            fields |= {"positions": "learned", "norm": "layer", "gate": "none", "ffn_bias": True}
        return fields | self._head(input_norms)

    def _needed(self, key: str) -> Any:
        """The value of a key that this architecture cannot do without."""
        value = getattr(self._keys, key.replace(".", "_"))
        require(value is not None, f"it lacks the key {self._architecture.name}.{key}")
        return value

    def _ffn_width(self) -> int:
        keys = self._keys
        if not self._architecture.experts:
            return in_every_layer(keys.feed_forward_length)
        chosen = max(in_every_layer(keys.expert_used_count), 1)
        return in_every_layer(keys.expert_feed_forward_length) or in_every_layer(keys.feed_forward_length) // chosen

    def _attention_bias(self) -> bool | str:
        biases = self._architecture.biases
        if self._architecture is GPT2:
            return True
        if biases == "none" or not any(f"blk.0.attn_{name}.bias" in self.tensors for name in ("q", "qkv")):
            return False
        return True if biases == "all" and "blk.0.attn_output.bias" in self.tensors else "qkv"

    def _activation(self) -> str:
        architecture = self._architecture
        named = self._keys.hidden_activation
        if not architecture.sub_norms:
            usual = _ACTIVATIONS.get(named or "", named) in (None, architecture.activation)
            require(usual, f"activation {named!r} is not supported in architecture {architecture.name}")
            return architecture.activation
        if named:
            require(named in _ACTIVATIONS, f"activation {named!r} is not supported, only {', '.join(_ACTIVATIONS)}")
            return _ACTIVATIONS[named]
        family, activation = _BITNET_ACTIVATIONS.get(self.vocabulary, ("", architecture.activation))
        if activation != architecture.activation:
            self.remarks.append(f"By its vocabulary this is {family}, so its activation is {activation}.")
        return activation

    def _head(self, input_norms: bool) -> dict[str, str]:
        number = self._keys.pooling_type
        if not number:
            return {"head": "table" if HEAD in self.tensors else "tied"}
        poolings = {number: name for name, number in POOLING_TYPES.items()}
        require(number in poolings, f"pooling_type {number} is not supported, only the mean (1) and the last token (3)")
        # Microsoft's converter says mean whenever it finds no pooling config.
        if poolings[number] == "mean" and input_norms and INT8_INPUTS not in self.metadata:
            self.remarks.append("The file says mean pooling, but BitNet's embedding models take the last token.")
            return {"head": "none"}
        return {"head": "none", "pooling": poolings[number]}

    def _local_layers(self, layers: int) -> list[int]:
        """The layers whose attention slides over a window."""
        keys = self._keys
        if self._architecture is MAPLE:
            require(keys.attention_sliding_window > 0, "it lacks the key maple.attention.sliding_window")
            self._needed("attention.sliding_window_pattern")
        pattern = keys.attention_sliding_window_pattern
        if pattern is None:
            pattern = _GEMMA_PATTERN if self._architecture is GEMMA3 else 0
        if isinstance(pattern, int):
            local = [layer for layer in range(layers) if not pattern or (layer + 1) % pattern]
        else:
            local = chosen_layers(pattern, "attention.sliding_window_pattern", layers)
        return local if keys.attention_sliding_window > 0 else []

    def _minicpm(self, spec: DecoderSpec) -> dict[str, Any]:
        return {
            "embedding_scale": self._keys.embedding_scale,
            "branch_scale": self._keys.residual_scale or 1.4 / math.sqrt(spec.layers),
            "head_scale": 1 / (self._keys.logit_scale or 256 / spec.width),
        }

    def _gemma(self, spec: DecoderSpec, local: list[int]) -> dict[str, Any]:
        keys = self._keys
        fields = dict[str, Any](embedding_scale=math.sqrt(spec.width))
        if spec.layers == 62:  # how llama.cpp recognises the one size that scales queries otherwise
            fields["query_scale"] = math.sqrt(spec.head_dim / max(spec.width // spec.heads, 1))
        if local:
            require(keys.rope_scaling_attn_factor == 1, "a RoPE attention factor in sliding layers is not supported")
            fields |= {"local_layers": local, "local_rope_base": keys.rope_freq_base_swa or _GEMMA_LOCAL_BASE}
        return fields

    def _add_own_parts(self, blocks: list[dict[str, Any]], local: list[int], epsilon: float) -> None:
        """Changes each layer's block, which is plain data, to what this architecture has beyond a decoder."""
        keys = self._keys
        architecture = self._architecture
        recurrent = self._recurrent_layers() if architecture is QWEN35 else []
        for layer, block in enumerate(blocks):
            mixer = block["mixer"]
            if architecture.experts:
                chosen = in_every_layer(keys.expert_used_count)
                block["ffn"]["experts"] = {"type": "experts", "count": keys.expert_count, "chosen": chosen}
            if architecture is MAPLE:
                block["ffn"]["limit"] = in_every_layer(self._needed("swiglu_clamp_exp")) or None
                base = keys.rope_freq_base_swa or keys.rope_freq_base
                mixer["rope"] = mixer["rope"] | {"base": base} if layer in local else None
            if architecture is SMOLLM3 and (layer + 1) % _SMOLLM3_PATTERN == 0:
                mixer["rope"] = None
            if architecture is QWEN35:
                block["mixer"] = self._delta_net(epsilon) if layer in recurrent else mixer | {"gated": True}

    def _recurrent_layers(self) -> list[int]:
        count = self._keys.block_count
        flags = self._keys.attention_recurrent_layers
        if flags is None:
            interval = self._keys.full_attention_interval
            require(interval > 0, "damaged: its full_attention_interval is 0")
            return [layer for layer in range(count - self._keys.nextn_predict_layers) if (layer + 1) % interval]
        return chosen_layers(flags, "attention.recurrent_layers", count)

    def _delta_net(self, epsilon: float) -> dict[str, Any]:
        size = self._needed("ssm.state_size")
        heads = self._needed("ssm.time_step_rank")
        inner = self._needed("ssm.inner_size")
        require(inner == heads * size, f"its ssm.inner_size is {inner}, and only {heads} heads of {size} are supported")
        return {
            "type": "delta_net",
            "key_heads": self._needed("ssm.group_count"),
            "value_heads": heads,
            "key_dim": size,
            "value_dim": size,
            "taps": self._needed("ssm.conv_kernel"),
            "norm_epsilon": epsilon,
        }


def _shortest_period(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The fewest first blocks that give all of them when they are repeated."""
    period = next(n for n in range(1, len(blocks) + 1) if blocks[n:] == blocks[: len(blocks) - n])
    return blocks[:period]
