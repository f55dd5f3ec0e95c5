"""A model's spec as keys. A spec that would not survive is refused."""

import math
from typing import Any

from ternkit.plugin import DecoderSpec, DeltaNetSpec, TernkitError, TransformerSpec, require
from ternkit_gguf._architectures import BITNET, GEMMA3, GPT2, MAPLE, MINICPM, QWEN3, QWEN35, Architecture, attentions_of
from ternkit_gguf._layout import Layout
from ternkit_gguf._rope import Factors, scaling_keys, written_scaling
from ternkit_gguf._rotation import rotation_keys
from ternkit_gguf._spec import FLOAT_INPUTS, INT8_INPUTS, POOLING_TYPES, WHOLE_CONTEXT, SpecReader, parts_of, plain

REMEDY = "--to safetensors holds any model"
_ONLY_HEAD = {BITNET: "tied", MAPLE: "table"}


def spec_keys(
    model: DecoderSpec | TransformerSpec, architecture: Architecture, layout: Layout
) -> tuple[dict[str, Any], Factors]:
    """The file's keys for a spec, and its tensors of RoPE's factors."""
    spec = parts_of(model)
    attentions = attentions_of(spec)
    require(attentions, f"llama.cpp has no architecture without attention; {REMEDY}")
    attention = next(iter(attentions.values()))
    block = spec.blocks[0]
    keys: dict[str, Any] = {
        "vocab_size": spec.vocabulary,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": block.ffn.width,
        "block_count": spec.layers,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        f"attention.layer_norm_{'' if architecture is GPT2 else 'rms_'}epsilon": float(spec.norm.epsilon),
    }
    if architecture.sub_norms:
        keys["hidden_activation"] = architecture.activation
    if architecture is MINICPM:
        keys["embedding_scale"] = float(spec.embedding_scale)
        keys["residual_scale"] = float(block.branch_scale)
        keys["logit_scale"] = 1 / spec.head_scale
    if architecture is QWEN35:
        keys |= _hybrid_keys(spec)
    if experts := block.ffn.experts:
        keys["expert_count"] = experts.count
        keys["expert_used_count"] = experts.chosen
        keys["expert_feed_forward_length"] = block.ffn.width
    if architecture is MAPLE:
        keys["swiglu_clamp_exp"] = [float(block.ffn.limit or 0)] * spec.layers
    if spec.head == "none":
        keys["pooling_type"] = POOLING_TYPES[spec.pooling]

    local = _local_layers(model, architecture)
    keys |= _window_keys(spec, architecture, local)
    factors: Factors = {}
    # Only Gemma's local layers have a RoPE of their own, so a global layer's comes first.
    if rope := next((rope for layer in sorted(attentions, key=local.count) if (rope := attentions[layer].rope)), None):
        scaling, factors = scaling_keys(written_scaling(plain(rope)), architecture)
        keys |= {"rope.dimension_count": rope.columns, "rope.freq_base": float(rope.base)}
        keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
        if architecture is QWEN35:  # its frequencies take turns among an image's three axes, which are equal for text
            keys["rope.dimension_sections"] = [len(range(axis, rope.columns // 2, 3)) for axis in range(3)] + [0]

    metadata = {"general.architecture": architecture.name, INT8_INPUTS: spec.int8_inputs is not None}
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}
    if spec.int8_inputs and spec.int8_inputs.float_layers != ("head",):
        metadata[FLOAT_INPUTS] = list(spec.int8_inputs.float_layers)
    if keys["context_length"] < spec.context:
        metadata[WHOLE_CONTEXT] = spec.context
    try:
        metadata |= rotation_keys(spec, layout)
        found = SpecReader(metadata, layout.members, factors, spec.vocabulary, False).spec()
    except TernkitError as error:
        raise TernkitError(f"architecture {architecture.name} cannot hold this model: {error}; {REMEDY}") from None
    _check(spec, parts_of(found), architecture)
    return metadata, factors


def _hybrid_keys(spec: TransformerSpec) -> dict[str, Any]:
    mixers = [block.mixer for block in spec.each_block()]
    recurrent = [isinstance(mixer, DeltaNetSpec) for mixer in mixers]
    interval = _period(recurrent)
    keys = {"full_attention_interval": interval} if interval else {"attention.recurrent_layers": recurrent}
    delta = next((mixer for mixer in mixers if isinstance(mixer, DeltaNetSpec)), None)
    if not delta:
        raise TernkitError(f"llama.cpp has gated attention only beside delta-net layers; {REMEDY}")
    return keys | {
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_dim,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.key_dim,
    }


def _period(flags: list[bool]) -> int | None:
    """The n for which each nth flag is false and the others are true, if there is one."""
    period = [*flags, False].index(False) + 1
    return period if flags == [(layer + 1) % period > 0 for layer in range(len(flags))] else None


def _local_layers(model: DecoderSpec | TransformerSpec, architecture: Architecture) -> list[int]:
    """The layers that the file marks as sliding. In Gemma and Maple, that also decides their RoPE."""
    if architecture is GEMMA3 and isinstance(model, DecoderSpec):
        return sorted(model.local_layers)
    attentions = attentions_of(parts_of(model))
    if architecture is MAPLE:
        return [layer for layer, attention in attentions.items() if attention.rope]
    longest = math.inf if architecture is GEMMA3 else model.context
    return [layer for layer, attention in attentions.items() if attention.window and attention.window < longest]


def _window_keys(spec: TransformerSpec, architecture: Architecture, local: list[int]) -> dict[str, Any]:
    if not local:
        return {}
    attention = attentions_of(spec)[local[0]]
    window = min(attention.window or spec.context, spec.context)
    slides = [layer in local for layer in range(spec.layers)]
    keys: dict[str, Any] = {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}
    if architecture is GEMMA3 and attention.rope:
        keys["rope.freq_base_swa"] = float(attention.rope.base)
        keys["attention.sliding_window_pattern"] = _period(slides) or slides  # older builds take only a number
    if not architecture.windows:  # within so short a context, llama.cpp is right without the window
        keys["context_length"] = window
    return keys


def _check(spec: TransformerSpec, found: TransformerSpec, architecture: Architecture) -> None:
    """Compares a spec with the one that its keys give, so that a field without a key cannot be dropped unnoticed."""
    held = _comparable(found)
    if spec.head != "none":
        held["head"] = _ONLY_HEAD.get(architecture, found.head)
    if difference := _difference(_comparable(spec), held, "spec"):
        raise TernkitError(
            f"llama.cpp would compute this model wrongly: its nearest architecture, {architecture.name},"
            f" has {difference}; {REMEDY}"
        )
    attention = next(iter(attentions_of(spec).values()))
    if architecture.full_heads and attention.heads * attention.head_dim != spec.width:
        raise TernkitError(f"architecture {architecture.name} needs heads that add up to the model's width; {REMEDY}")
    inputs = spec.int8_inputs
    if inputs and inputs.norm_epsilon and not (architecture in (QWEN3, GEMMA3) and "head" in inputs.float_layers):
        raise TernkitError(f"architecture {architecture.name} has no norm inside each projection; {REMEDY}")


def _comparable(spec: TransformerSpec) -> dict[str, Any]:
    """A spec as plain data, in one of the forms that mean the same."""
    fields = plain(spec) | {"blocks": [plain(block) for block in spec.each_block()]}
    for block in fields["blocks"]:
        mixer = block["mixer"]
        if (mixer.get("window") or 0) >= spec.context:
            mixer["window"] = None
        if rope := mixer.get("rope"):
            rope["scaling"] = written_scaling(rope)
    if rotation := fields["rotation"]:
        rotation |= {"layers": dict.fromkeys(rotation["layers"], "rotated"), "signs": sorted(rotation["signs"])}
    return fields


def _difference(ours: Any, theirs: Any, name: str) -> str | None:
    """The first field in which two pieces of plain data differ, in words."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.get("type") == theirs.get("type"):
        pairs = [(ours.get(key), theirs.get(key), key) for key in ours | theirs]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        pairs = [(our, their, name) for our, their in zip(ours, theirs, strict=True)]
    else:
        both_floats = isinstance(ours, float) and isinstance(theirs, float)
        if math.isclose(ours, theirs, rel_tol=1e-6) if both_floats else ours == theirs:
            return None
        our, their = (value["type"] if isinstance(value, dict) else value for value in (ours, theirs))
        return f"{name} {their!s:.80}, not {our!s:.80}"
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)
