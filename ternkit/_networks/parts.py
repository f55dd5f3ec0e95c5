"""What the parts of a block share: norms, projections, and the tally of what mixers keep."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from ternkit._networks.architecture import MAX_LAYERS, Positive, Stored
from ternkit._networks.layers import BitLinear, Linear, Norm

LayerNames = Annotated[tuple[str, ...], msgspec.Meta(max_length=8 * MAX_LAYERS + 2)]


class NormSpec(Stored, frozen=True, kw_only=True, tag="norm"):
    kind: Literal["rms", "layer"] = "rms"
    epsilon: Positive = 1e-5

    def layer(self, name: str, width: int) -> Norm:
        return Norm(name, width, self.kind, self.epsilon)


class Int8Inputs(Stored, frozen=True, kw_only=True, tag="int8_inputs"):
    """For a model that was trained, as BitNet is, with the inputs of its linear layers rounded to int8 per token."""

    float_layers: LayerNames = ("head",)  # the exceptions
    norm_epsilon: Positive | None = None  # of an RMSNorm inside each layer that rounds


def projection(linear: Linear, inputs: Int8Inputs | None) -> Linear:
    """`linear`, or the BitLinear that `inputs` makes of it."""
    if inputs and linear.name not in inputs.float_layers:
        return BitLinear(linear, inputs.norm_epsilon)
    return linear


@dataclass
class Kept:
    """What a network's mixers keep for each sequence. Each adds its share, and so learns where that is in the cache."""

    context: int  # the most tokens in a sequence
    layers: int = 0  # that keep all keys and values
    window_layers: int = 0  # that keep a window of them
    window: int = 0  # the longest of those
    recurrent: int = 0  # floats

    def add_layer(self) -> int:
        """Returns the layer's number."""
        self.layers += 1
        return self.layers - 1

    def add_window(self, window: int) -> int:
        """Returns the layer's number among those with a window."""
        self.window = max(self.window, window)
        self.window_layers += 1
        return self.window_layers - 1

    def add_recurrent(self, floats: int) -> int:
        """Returns the place of the first float, which is on a line of the processor's cache."""
        start = self.recurrent
        self.recurrent += -(-floats // 16) * 16
        return start
