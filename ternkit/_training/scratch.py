"""New models with random weights."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ternkit._base import TernkitError, about, progress_bar, require, validated
from ternkit._networks import Count, Parameter, Spec, Width, parameters_of
from ternkit._networks.cnn import CnnSpec, Image, Kernel, Pooling, Side, describe_image
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.layout import Layout
from ternkit._networks.mlp import Activation, MlpSpec, Normalization
from ternkit._tensors import LazyWeights, Precision, Profile, Tensor
from ternkit._text.corpus import WORD_END, require_word_end
from ternkit._text.input import BLOCK, Input
from ternkit._training.data.documents import documents, first_form, size_of
from ternkit._training.data.survey import layout_of, scaling_of
from ternkit._training.data.tables import Table
from ternkit._training.data.texts import pieces
from ternkit._weights import Source, Text

_SCALING_EPSILON = 1e-30  # no variance is 0, and a column may be in very small units
_END = "<|end|>"
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Up to BLOCK characters; group 1 matches if they end at a word's end.
_CHUNK = re.compile(rf"(.{{1,{BLOCK}}}(?:\Z|{WORD_END}))|.{{1,{BLOCK}}}", re.DOTALL)


class GptShape(msgspec.Struct):
    layers: Count = 4
    width: Width = 192
    heads: Width = 3
    ffn: Width | None = None  # 8/3 of the width, rounded up to 32
    vocabulary: Annotated[int, msgspec.Meta(ge=260, le=1 << 20)] = 2048


class MlpShape(msgspec.Struct):
    hidden: tuple[Width, ...] = (128, 128)


class CnnShape(msgspec.Struct):
    image: str | tuple[int, ...]  # as 32x32x3; without channels there is one
    channels: Annotated[tuple[Width, ...], msgspec.Meta(min_length=1)] = (32, 64)
    kernel: Kernel = 3
    stride: Kernel = 1
    padding: int | None = None  # half the kernel
    pool: Literal["max", "mean", "none"] = "max"
    hidden: tuple[Width, ...] = (128,)


SHAPE_OPTIONS = {*GptShape.__struct_fields__, *MlpShape.__struct_fields__, *CnnShape.__struct_fields__}


def new_source(data: Table | Input, shape: dict[str, Any], context: int, seed: int, teacher: Source | None) -> Source:
    """A GPT for text, an MLP for a table or a CNN for images, in f32. A student takes its teacher's tokenizer."""
    spec: Spec
    text = Text()
    given: dict[str, np.ndarray] = {}
    if isinstance(data, Input):
        _require_options(shape, GptShape, f"a GPT, which is what {data} trains")
        spec, text = _gpt(data, shape, context, teacher)
    elif "image" in shape:
        _require_options(shape, CnnShape, f"a CNN, which is what {data.name} trains")
        spec = _cnn(data, validated(shape, CnnShape))
    else:
        _require_options(shape, MlpShape, f"an MLP, which is what {data.name} trains without --image")
        spec, given = _mlp(data, validated(shape, MlpShape))
    parameters = {parameter.name: (index, parameter) for index, parameter in enumerate(parameters_of(spec))}
    spread = 0.5 if isinstance(data, Input) else 1

    def initial(name: str) -> Tensor:
        return Tensor.from_floats(given[name][:, None]) if name in given else _initial(spread, seed, *parameters[name])

    return Source(spec, LazyWeights(parameters, initial), Profile(Precision.F32), text, converted=True)


def _require_options(shape: dict[str, Any], kind: type[msgspec.Struct], model: str) -> None:
    for option in shape:
        require(option in kind.__struct_fields__, f"--{option} does not apply to {model}")


def _surveyed(data: Table, image: Image | None = None) -> tuple[Layout | None, np.ndarray, int]:
    """A table's layout, its features, and the number of its classes."""
    pixels = math.prod(image) if image else None
    layout = layout_of(data, pixels)
    features, labels = data.rows(pixels, image, layout, report=False)
    if labels is None:
        raise TernkitError(f"{data.name} has no labels to train on")
    return layout, features, int(labels.max()) + 1


def _mlp(data: Table, shape: MlpShape) -> tuple[MlpSpec, dict[str, np.ndarray]]:
    """An MLP, and the tensors that scale its features. They are a BatchNorm's, which every format keeps."""
    layout, features, classes = _surveyed(data)
    with about(data.name):
        scaling = scaling_of(features, layout)
    fields: dict[str, Any] = {"widths": [features.shape[1], *shape.hidden, classes]}
    if layout or scaling:
        first = [Normalization("batch", _SCALING_EPSILON)] if scaling else []
        between = [Normalization("layer"), Activation("gelu")]
        fields |= {"steps": [first, *[between] * len(shape.hidden), []], "layout": layout}
    tensors = dict(zip(("norms.0.mean", "norms.0.variance"), scaling or (), strict=False))
    return validated(msgspec.to_builtins(fields), MlpSpec), tensors


def _parse_image(given: str | tuple[int, ...]) -> Image:
    text = given if isinstance(given, str) else describe_image(given)
    require(
        re.fullmatch(r"\d{1,9}(x\d{1,9}){1,2}", text, re.IGNORECASE),
        f"--image is HEIGHTxWIDTH or HEIGHTxWIDTHxCHANNELS, such as 32x32x3, not {text!r}",
    )
    with about(f"--image {text}"):
        return validated([*map(int, text.lower().split("x")), 1][:3], tuple[Side, Side, Width])


def _cnn(data: Table, shape: CnnShape) -> CnnSpec:
    """A CNN in which each convolution has a ReLU and a 2x2 pool after it. Pixels are scaled to a mean square of 1."""
    image = _parse_image(shape.image)
    relu = Activation("relu")
    layout, features, classes = _surveyed(data, image)
    padding = shape.kernel // 2 if shape.padding is None else shape.padding
    window = {"type": "convolution", "kernel": shape.kernel, "stride": shape.stride, "padding": padding}
    after = [relu] if shape.pool == "none" else [relu, Pooling(shape.pool)]
    rms = math.sqrt(np.einsum("ij,ij->", features, features, dtype=np.float64) / features.size)
    fields = {
        "widths": [features.shape[1], *shape.hidden, classes],
        "steps": [[], *[[Normalization("layer"), relu]] * len(shape.hidden), []],
        "layout": layout,
        "image": image,
        "stages": [stage for count in shape.channels for stage in (window | {"channels": count}, *after)],
        "input_scale": float(f"{1 / rms:.3g}") if rms else 1.0,
    }
    return validated(msgspec.to_builtins(fields), CnnSpec)


def _gpt(data: Input, options: dict[str, Any], context: int, teacher: Source | None) -> tuple[DecoderSpec, Text]:
    shape = validated(options, GptShape)
    require(shape.width % shape.heads == 0, f"{shape.heads} heads do not divide the width {shape.width}; set --heads")
    if teacher and teacher.spec.network().takes_tokens:
        require("vocabulary" not in options, "a student has its teacher's vocabulary; leave out --vocabulary")
        text = teacher.text
        vocabulary = teacher.spec.network().as_language_model().vocabulary
    else:
        text, vocabulary = _learn_tokenizer(data, shape.vocabulary)
    sizes = {"vocabulary": vocabulary, "context": context, "width": shape.width, "layers": shape.layers}
    sizes |= {"heads": shape.heads, "kv_heads": shape.heads, "head_dim": shape.width // shape.heads}
    sizes["ffn_width"] = shape.ffn or -(-shape.width // 12) * 32
    return validated({**sizes, "head": "tied"}, DecoderSpec), text


def _learn_tokenizer(data: Input, size: int) -> tuple[Text, int]:
    """Learns a byte-level BPE, and returns its size too. Id 0 ends a text and, as between documents, opens a prompt."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    chats = first_form(data) != "text"
    special = [_END, *_ROLES] if chats else [_END]
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_chunks(data), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(f"{_END} $A", special_tokens=[(_END, 0)])
    text = Text(tokenizer.to_str().encode(), stop_ids=(0,))
    return replace(text, chat_template=_TEMPLATE if chats else None), tokenizer.get_vocab_size()


def _chunks(data: Input) -> Iterator[str]:
    """The text in short chunks, as the library takes 100 bytes a character. Cuts at word ends change no count."""
    with progress_bar("Learning a vocabulary", size_of(data)) as advance:
        for piece in (piece for document in documents(data, advance) for piece in pieces(document)):
            word_end = 0
            for chunk in _CHUNK.finditer(piece):
                word_end = chunk.end() if chunk[1] else word_end
                require_word_end(chunk.end() - word_end, data)
                yield chunk[0]


def _initial(spread: float, seed: int, index: int, parameter: Parameter) -> Tensor:
    """A parameter's first values. A matrix is normal noise that turns inputs of size 1 into outputs of `spread`."""
    if not parameter.is_matrix:
        return Tensor.from_floats(np.full(parameter.shape, 1 if parameter.role == "gain" else 0, np.float32))
    size = parameter.shape[1] ** -0.5 * spread
    return Tensor.from_floats(np.random.default_rng([seed, index]).standard_normal(parameter.shape, np.float32) * size)
