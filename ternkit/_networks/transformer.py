"""The architecture `transformer`: a causal stack of blocks, which may differ from layer to layer."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import cycle, islice
from typing import Annotated, Literal

import msgspec
import numpy as np

from ternkit._base import amount, require
from ternkit._networks import shortlist
from ternkit._networks.architecture import MAX_LAYERS, Count, Depth, LanguageModel, Positive, Spec, TextPooling, Width
from ternkit._networks.attention import AttentionSpec
from ternkit._networks.blocks import Block, BlockSpec
from ternkit._networks.layers import Linear, Parameter
from ternkit._networks.parts import Int8Inputs, Kept, NormSpec, projection
from ternkit._networks.positions import rope_table, sinusoids
from ternkit._networks.rotation import RotationSpec
from ternkit._program import Buffer, Builder, CacheShape, ops
from ternkit._tensors import Precision

# A `table` is stored like the embedding, and a `tied` head is the embedding. A `linear` head has a bias, and the
# projections' precision. With `none` it is an embedding model, whose result is the last norm's.
Head = Literal["tied", "table", "linear", "none"]


class TransformerSpec(Spec, frozen=True, kw_only=True, tag="transformer"):
    """A language model as its parts. docs/plugins.md lists the fields of each."""

    vocabulary: Count
    context: Count
    width: Width
    layers: Depth
    # Repeated in order until there are `layers` of them, so a model whose blocks are all alike needs only one.
    blocks: Annotated[tuple[BlockSpec, ...], msgspec.Meta(min_length=1, max_length=MAX_LAYERS)]
    norm: NormSpec = NormSpec()  # after the last block
    positions: Literal["learned", "sinusoidal"] | None = None  # added to the embedding; RoPE and ALiBi are a mixer's
    head: Head = "table"
    embedding_scale: Positive = 1.0
    head_scale: Positive = 1.0  # a factor on the head's input
    int8_inputs: Int8Inputs | None = None
    rotation: RotationSpec | None = None
    pooling: TextPooling = "last"

    def __post_init__(self) -> None:
        require(len(self.blocks) <= self.layers, f"{len(self.blocks)} blocks are too many for {self.layers} layers")
        shapes = {(mixer.kv_heads, mixer.head_dim) for mixer in _attentions(self)}
        require(len(shapes) <= 1, "all layers must have the same kv_heads and head_dim, since they share the cache")
        inputs = self.int8_inputs
        if inputs and inputs.norm_epsilon and "head" not in inputs.float_layers:
            require(self.head in ("table", "linear"), "a head that borrows the embedding has no norm of its own")

    def each_block(self) -> list[BlockSpec]:
        """A block for each of the `layers`."""
        return list(islice(cycle(self.blocks), self.layers))

    def network(self) -> LanguageModel:
        return Transformer(self)


def _attentions(spec: TransformerSpec) -> list[AttentionSpec]:
    return [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]


def rotation_of(spec: Spec) -> RotationSpec | None:
    """The rotation of a model of any architecture. Most have none."""
    return spec.rotation if isinstance(spec, TransformerSpec) else None


def spelled_out(spec: Spec) -> Spec:
    """A transformer in the one form in which equal models have equal specs. Any other spec stays as it is."""
    if not isinstance(spec, TransformerSpec):
        return spec
    blocks = tuple(_without_idle_window(block, spec.context) for block in spec.each_block())
    rotation = spec.rotation
    if rotation:
        signs = sorted((signs for signs in rotation.signs if "-" in signs), key=len)
        rotation = msgspec.structs.replace(rotation, layers=tuple(sorted(rotation.layers)), signs=tuple(signs))
    return msgspec.structs.replace(spec, blocks=blocks, rotation=rotation)


def _without_idle_window(block: BlockSpec, context: int) -> BlockSpec:
    mixer = block.mixer
    if isinstance(mixer, AttentionSpec) and mixer.window and mixer.window >= context:
        return msgspec.structs.replace(block, mixer=msgspec.structs.replace(mixer, window=None))
    return block


def _counted(descriptions: Iterable[str]) -> list[str]:
    return [f"{count} x {description}" for description, count in Counter(descriptions).most_common()]


class Transformer(LanguageModel):
    """An embedding, blocks of the class `block`, a norm and a head."""

    def __init__(self, spec: TransformerSpec, *, block: type[Block] = Block) -> None:
        self.name = spec.architecture
        self.vocabulary = spec.vocabulary
        self.longest_context = spec.context
        self.window = min((mixer.window for mixer in _attentions(spec) if mixer.window), default=None)
        self.width = spec.width
        self.has_head = spec.head != "none"
        self.pooling = spec.pooling
        self.int8_inputs = spec.int8_inputs is not None
        self._spec = spec

        table = (spec.vocabulary, spec.width)
        self._embedding = Parameter("embedding", table, "table")
        self._positions = None
        if spec.positions == "learned":
            self._positions = Parameter("positions", (spec.context, spec.width), "table")
        layers = spec.each_block()
        self._blocks = [block(layer, spec.width, index, spec.int8_inputs) for index, layer in enumerate(layers)]
        self._ropes = [layer.mixer.rope if isinstance(layer.mixer, AttentionSpec) else None for layer in layers]
        self._norm = spec.norm.layer("norm", spec.width)

        tied = spec.head in ("tied", "none")
        has_bias = spec.head == "linear"
        weight = self._embedding if tied else Parameter("head.weight", table, "linear" if has_bias else "table")
        plain = Linear("head", *table, has_bias, weight)
        self._head = projection(plain, spec.int8_inputs)
        if self.has_head and self._head is plain and not has_bias and shortlist.suits(*table):
            self.shortlist_head = weight
        self.parts = [self._embedding, self._positions, *self._blocks, self._norm, None if tied else self._head]

        self._embedding_rotation: tuple[np.ndarray, int] | None = None
        if spec.rotation:
            self._rotate(spec.rotation, tied)
        self.set_context(min([spec.context, *(rope.short_context or spec.context for rope in self._ropes if rope)]))

    def _rotate(self, rotation: RotationSpec, tied: bool) -> None:
        """Tells each layer that `rotation` names of its signs."""
        linear = {layer.name: layer for layer in self.layers() if isinstance(layer, Linear)}
        signs_for = cache(rotation.signs_for)
        for name in rotation.layers:
            if name == "embedding":
                self._embedding_rotation = (signs_for(self.width), rotation.block)
            else:
                require(name in linear, f"the rotation names {name[:80]!r}, which is no linear layer of this model")
                linear[name].rotation = (signs_for(linear[name].weight.shape[1]), rotation.block)
        if tied:
            self._head.rotation = self._embedding_rotation

    def set_context(self, context: int) -> None:
        self.context = context
        self._kept = Kept(context)
        for block in self._blocks:
            block.mixer.declare(self._kept)
        require(self._kept.recurrent < 1 << 31, "a sequence's recurrent state may take 8 GB at most")

    def __call__(self, b: Builder) -> Buffer:
        """Emits the logits. An embedding model has no head, and gives its states.

        To train on plain text it needs logits all the same, so there its embedding serves as the head.
        """
        x = self.states(b)
        if not self.has_head and not b.training:
            return x
        x = b.scaled(x, self._spec.head_scale)
        return shortlist.emit(b, self._head.rotated(b, x), self._head.weight) if b.shortlist else self._head(b, x)

    def states(self, b: Builder) -> Buffer:
        x = b.emit(ops.Gather, self.width, self._embedding.name)  # (tokens, width)
        if self._embedding_rotation:
            x = b.emit(ops.Hadamard, x.width, x, *self._embedding_rotation, inverse=True)
        x = b.scaled(x, self._spec.embedding_scale)
        if self._positions:
            x = b.emit(ops.Add, x.width, x, b.emit(ops.Gather, x.width, self._positions.name, by_position=True))
        elif self._spec.positions == "sinusoidal":
            x = b.emit(ops.Add, x.width, x, sinusoids(b, x.width))
        # Layers with the same RoPE share a table. Exported graphs list the tables by falling base.
        ropes = dict.fromkeys(rope for rope in self._ropes if rope)
        tables = {rope: rope_table(b, rope, self.context) for rope in sorted(ropes, key=lambda rope: -rope.base)}
        for block, rope in zip(self._blocks, self._ropes, strict=True):
            b.boundaries.add(x)
            select = block is self._blocks[-1] and not b.training
            x = block(b, x, tables[rope] if rope else None, select)
        return self._norm(b, b.selected(x))

    def cache_shape(self, slots: int, capacity: int, precision: Precision, chunk: int | None = None) -> CacheShape:
        kept = self._kept
        kv_heads, head_dim = next(((mixer.kv_heads, mixer.head_dim) for mixer in _attentions(self._spec)), (1, 1))
        # A step writes all its keys before its first token looks back.
        ring = min(capacity, kept.window + (chunk or capacity)) if kept.window else 0
        return CacheShape(
            kept.layers,
            kv_heads,
            head_dim,
            slots,
            capacity,
            precision,
            window_layers=kept.window_layers,
            window=kept.window,
            ring=-(-ring // 16) * 16,
            recurrent=kept.recurrent,
        )

    def outline(self) -> dict[str, list[str]]:
        spec = self._spec
        blocks = spec.each_block()
        lines = {
            "mixers": _counted(block.mixer.describe() for block in blocks),
            "feed-forwards": _counted(block.ffn.describe() for block in blocks),
        }
        if idle := sum(block.ffn.idle_parameters(spec.width) for block in blocks):
            total = sum(math.prod(parameter.shape) for parameter in self.parameters())
            lines["active"] = [f"{amount(total - idle)} parameters for a token"]
        if spec.rotation:
            lines["rotation"] = [f"{len(spec.rotation.layers)} layers, in blocks of {spec.rotation.block}"]
        if spec.int8_inputs:
            lines["activations"] = ["trained on int8"]
        return lines
