"""A transformer's block. Its mixer lets tokens see each other, and its feed-forward takes each alone."""

from ternkit._networks.architecture import Positive, Stored
from ternkit._networks.attention import Attention, AttentionSpec
from ternkit._networks.delta import DeltaNet, DeltaNetSpec
from ternkit._networks.feed_forward import Experts, FeedForward, FeedForwardSpec
from ternkit._networks.layers import Layer, Norm
from ternkit._networks.parts import Int8Inputs, NormSpec
from ternkit._program import Buffer, Builder


class BlockSpec(Stored, frozen=True, kw_only=True, tag="block"):
    mixer: AttentionSpec | DeltaNetSpec
    ffn: FeedForwardSpec
    mixer_norm: NormSpec = NormSpec()  # on the mixer's input
    ffn_norm: NormSpec = NormSpec()
    post_norm: NormSpec | None = None  # on each of the two results, before it joins the residual stream
    branch_scale: Positive = 1.0  # a factor on those results


class Block(Layer):
    """A mixer and then a feed-forward, each with its norms. A subclass can join them otherwise, in `combine`."""

    def __init__(self, spec: BlockSpec, width: int, index: int, inputs: Int8Inputs | None) -> None:
        self.name = name = f"blocks.{index}"
        self._spec = spec
        self.mixer: Attention | DeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = Attention(f"{name}.attention", spec.mixer, width, inputs)
        else:
            self.mixer = DeltaNet(f"{name}.delta", spec.mixer, width, inputs)
        self._mixer_norm = spec.mixer_norm.layer(f"{name}.attention_norm", width)
        self._ffn = (Experts if spec.ffn.experts else FeedForward)(f"{name}.ffn", spec.ffn, width, inputs)
        self._ffn_norm = spec.ffn_norm.layer(f"{name}.ffn_norm", width)
        self._mixer_post_norm = self._ffn_post_norm = None
        if spec.post_norm:
            self._mixer_post_norm = spec.post_norm.layer(f"{name}.attention_post_norm", width)
            self._ffn_post_norm = spec.post_norm.layer(f"{name}.ffn_post_norm", width)
        post_norms = (self._mixer_post_norm, self._ffn_post_norm)
        self.parts = [self.mixer, self._mixer_norm, self._ffn, self._ffn_norm, *post_norms]

    def __call__(self, b: Builder, x: Buffer, rope_table: Buffer | None, select: bool = False) -> Buffer:
        """Emits the block. With `select`, only the rows that need a result go on once the mixer has seen them all."""
        mixed = self.mixer(b, self._mixer_norm(b, x), rope_table, select)
        x = b.selected(x) if select else x
        return self.combine(b, x, self._branch(b, mixed, self._mixer_post_norm))

    def combine(self, b: Builder, x: Buffer, mixed: Buffer) -> Buffer:
        """The block's result, from its input `x` and the mixer's result. All three are (rows, width)."""
        x = b.added(x, mixed)
        return b.added(x, self.feed_forward(b, x))

    def feed_forward(self, b: Builder, x: Buffer) -> Buffer:
        """The feed-forward's result for `x`, with its norms."""
        return self._branch(b, self._ffn(b, self._ffn_norm(b, x)), self._ffn_post_norm)

    def _branch(self, b: Builder, x: Buffer, post_norm: Norm | None) -> Buffer:
        return b.scaled(post_norm(b, x) if post_norm else x, self._spec.branch_scale)
