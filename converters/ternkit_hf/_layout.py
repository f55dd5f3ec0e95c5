"""Where a checkpoint keeps each parameter of its spec, and in what form."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ternkit.plugin import DecoderSpec, Spec, TransformerSpec
from ternkit_hf._families import Family
from ternkit_hf._families.llama import Renames, Shapes
from ternkit_hf._quantization import Quantization

# Applied in order to a parameter's name.
_RENAMES = [
    (r"\b([qkvo]|gate|up|down|head)\.norm\.", r"\1.rms_norm."),
    (r"^embedding$", "embed_tokens.weight"),
    (r"^blocks\.", "layers."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.([qkvo])\b", r".self_attn.\1_proj"),
    (r"\.attention\.", ".self_attn."),
    (r"\.ffn\.(gate|up|down)\b", r".mlp.\1_proj"),
    (r"\.gain$", ".weight"),
]
# Where multimodal checkpoints keep the language model. Under the second prefix, the head is in `language_model` too.
_INNER_MODEL = "model.language_model."
_INNER_CAUSAL_MODEL = "language_model.model."
_FEED_FORWARD = re.compile(r"blocks\.(\d+)\.ffn\.(gate|up|down)\.weight")


def renamed(renames: Renames, name: str) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def as_parts(spec: DecoderSpec | TransformerSpec) -> TransformerSpec:
    return spec.as_parts() if isinstance(spec, DecoderSpec) else spec


@dataclass(frozen=True)
class Place:
    """Where one parameter is stored."""

    tensors: tuple[str, ...]  # one, or one for each expert, which the parameter holds one below another
    rows: np.ndarray | None = None  # its rows, if it shares the tensor with other parameters
    is_transposed: bool = False  # the rows are the tensor's columns
    is_offset: bool = False  # it is stored as its value minus 1


@dataclass(frozen=True)
class Names:
    """The names of a built-in family's tensors."""

    family: Family
    prefix: str  # of all but the head's
    input_norm: str = "rms_norm"
    joined_experts: bool = False  # MLX keeps all experts in one tensor, with an axis for them

    @classmethod
    def of(cls, tensors: Shapes, family: Family, has_head: bool) -> "Names":
        """The names that `tensors` have."""
        names = cls(family.naming(tensors), "", joined_experts=any(".switch_mlp." in name for name in tensors))
        prefixes = (family.prefix, _INNER_MODEL, _INNER_CAUSAL_MODEL, "")
        found = (prefix for prefix in prefixes if prefix + names("embedding") in tensors)
        bare = not has_head and not any(name.startswith(family.prefix) for name in tensors)
        return replace(names, prefix=next(found, "" if bare else family.prefix))

    def __call__(self, name: str) -> str:
        """The checkpoint's name for a parameter or a layer."""
        name = renamed([*self.family.renames, *_RENAMES], name)
        name = name.replace(".rms_norm.", f".{self.input_norm}.")
        if name.startswith("head"):
            return f"language_model.lm_{name}" if self.prefix == _INNER_CAUSAL_MODEL else f"lm_{name}"
        return self.prefix + name

    def place(self, spec: TransformerSpec, name: str) -> Place:
        stored = self(name)
        found = _FEED_FORWARD.fullmatch(name)
        if found and (experts := spec.blocks[int(found[1]) % len(spec.blocks)].ffn.experts):
            modules = ["switch_mlp"] if self.joined_experts else [f"experts.{index}" for index in range(experts.count)]
            return Place(tuple(stored.replace(".mlp.", f".mlp.{module}.") for module in modules))
        family = self.family
        return Place((stored,), family.rows(spec, name), family.is_transposed(name), family.is_offset(name))


@dataclass(frozen=True)
class Layout:
    """A checkpoint's spec, and how its tensors hold the parameters."""

    spec: Spec
    place: Callable[[str], Place]  # of a parameter
    unused: str | None = None  # a pattern for tensors that are no weights
    left_out: Mapping[str, str] = field(default_factory=dict)  # as in a family
    quantization: Quantization | None = None
    quantized: frozenset[str] = frozenset()  # the layers that `quantization` covers

    def stored(self, name: str) -> str:
        """The name of a parameter's tensor, or of its first."""
        return self.place(name).tensors[0]
