"""The architecture `decoder`: a transformer whose blocks are alike, as one flat list of fields."""

from typing import Annotated, Literal

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_LAYERS, Count, Depth, LanguageModel, Positive, Spec, TextPooling, Width
from ternkit._networks.attention import AttentionSpec
from ternkit._networks.blocks import BlockSpec
from ternkit._networks.feed_forward import FeedForwardSpec, Gate
from ternkit._networks.layers import GateFunction
from ternkit._networks.parts import Int8Inputs, LayerNames, NormSpec
from ternkit._networks.positions import RopeBase, RopeScaling, RopeSpec
from ternkit._networks.transformer import Head, Transformer, TransformerSpec


class _KeywordFields(Spec, frozen=True, kw_only=True):
    """A DecoderSpec's keyword-only fields, which msgspec takes only from a class of their own."""

    local_window: Count | None = None  # the most keys that a token sees in a local layer; None for the whole context
    pooling: TextPooling = "last"


class DecoderSpec(_KeywordFields, frozen=True, tag="decoder"):
    """A language model such as GPT, Llama, BitNet, Qwen3, MiniCPM or Gemma 3. The defaults are Llama's."""

    vocabulary: Count
    context: Count
    width: Width
    ffn_width: Width
    layers: Depth
    heads: Width
    kv_heads: Width
    head_dim: Width
    positions: Literal["rope", "learned", "sinusoidal", "alibi"] = "rope"
    rope_base: RopeBase = 10000.0
    rope_scaling: RopeScaling | None = None
    activation: GateFunction = "silu"
    gate: Gate = "separate"
    norm: Literal["rms", "layer"] = "rms"
    epsilon: Positive = 1e-5
    sub_norms: bool = False  # before the attention's and the feed-forward's last projection
    attention_bias: bool = False
    ffn_bias: bool = False
    head: Head = "table"
    # Trained with inputs rounded to int8 per token, in all linear layers but those named.
    int8_inputs: bool = False
    float_inputs: LayerNames = ("head",)
    input_norm_epsilon: Positive | None = None  # of an RMSNorm in each layer that rounds its inputs
    head_norms: bool = False  # an RMSNorm on each head's query and key, before RoPE
    post_norms: bool = False  # on what attention and the feed-forward add to the residual
    # Factors on the embedding, on the queries, on what is added to the residual, and on the head's input.
    embedding_scale: Positive = 1.0
    query_scale: Positive = 1.0
    branch_scale: Positive = 1.0
    head_scale: Positive = 1.0
    # Gemma's sliding-window layers. Their RoPE is never scaled.
    local_layers: Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_LAYERS)] = ()
    local_rope_base: RopeBase = 10000.0

    def __post_init__(self) -> None:
        require(not self.local_layers or self.positions == "rope", "local layers need RoPE")
        require(self.local_layers or not self.local_window, "a local window needs local layers")
        self.as_parts()  # the parts check the rest

    def network(self) -> LanguageModel:
        return Transformer(self.as_parts())

    def as_parts(self) -> TransformerSpec:
        """The same model, with the same parameters, as a `transformer`."""
        blocks = [self._block(self.rope_base, self.rope_scaling, None)]
        if self.local_layers:
            local = self._block(self.local_rope_base, None, self.local_window)
            blocks = [local if index in self.local_layers else blocks[0] for index in range(self.layers)]
        inputs = Int8Inputs(float_layers=self.float_inputs, norm_epsilon=self.input_norm_epsilon)
        return TransformerSpec(
            vocabulary=self.vocabulary,
            context=self.context,
            width=self.width,
            layers=self.layers,
            blocks=tuple(blocks),
            norm=NormSpec(kind=self.norm, epsilon=self.epsilon),
            positions=self.positions if self.positions in ("learned", "sinusoidal") else None,
            head=self.head,
            embedding_scale=self.embedding_scale,
            head_scale=self.head_scale,
            int8_inputs=inputs if self.int8_inputs else None,
            pooling=self.pooling,
        )

    def _block(self, rope_base: float, scaling: RopeScaling | None, window: int | None) -> BlockSpec:
        norm = NormSpec(kind=self.norm, epsilon=self.epsilon)
        sub_norm = norm if self.sub_norms else None
        attention = AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=RopeSpec(columns=self.head_dim, base=rope_base, scaling=scaling) if self.positions == "rope" else None,
            alibi=self.positions == "alibi",
            bias=self.attention_bias,
            query_scale=self.query_scale,
            head_norm_epsilon=self.epsilon if self.head_norms else None,
            sub_norm=sub_norm,
            window=window,
        )
        ffn = FeedForwardSpec(
            width=self.ffn_width, activation=self.activation, gate=self.gate, bias=self.ffn_bias, sub_norm=sub_norm
        )
        return BlockSpec(
            mixer=attention,
            ffn=ffn,
            mixer_norm=norm,
            ffn_norm=norm,
            post_norm=norm if self.post_norms else None,
            branch_scale=self.branch_scale,
        )


def in_parts(spec: Spec) -> Spec:
    """A `decoder` as a `transformer`. Any other spec stays as it is."""
    return spec.as_parts() if isinstance(spec, DecoderSpec) else spec
