"""The modules that hold parameters. Each computes with the values that packing would store."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ternkit.plugin import Parameter, Precision, Tensor, ops, require
from ternkit_torch._recurrent import causal_conv, delta_rule
from ternkit_torch._rounding import Rounding, rounded_product, straight_through, to_codes, to_float, to_int8
from ternkit_torch._rules import Tokens, as_images, as_rows
from ternkit_torch._state import Description, Grid, shape_of


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._stored_as: dict[str, Precision] = {}  # by attribute, for those that pack to 16 bits

    def adopt(self, attribute: str, parameter: Parameter, tensor: Tensor, description: Description) -> None:
        values = torch.from_numpy(tensor.data.reshape(shape_of(parameter)))
        if parameter.role in ("mean", "variance"):
            self.register_buffer(attribute, values)
        else:
            self.register_parameter(attribute, torch.nn.Parameter(values))
        if precision := description.stored_as.get(parameter.name):
            self._stored_as[attribute] = precision

    def _rounding(self, attribute: str) -> Rounding | None:
        return partial(to_float, precision=self._stored_as[attribute]) if attribute in self._stored_as else None

    def _value(self, attribute: str) -> torch.Tensor | None:
        values = getattr(self, attribute, None)
        rounding = self._rounding(attribute)
        return straight_through(values, rounding) if rounding else values


class Norm(Layer):
    """RMSNorm; with a `shift`, LayerNorm; with a `mean` too, BatchNorm on its stored statistics."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gain, shift, mean, variance = map(self._value, ("gain", "shift", "mean", "variance"))
        groups = x.float().unflatten(-1, (-1, len(self.gain)))  # one, or each head's
        if mean is not None and variance is not None:
            y = (groups - mean) * (variance + self.epsilon).rsqrt()
        else:
            y = (F.rms_norm if shift is None else F.layer_norm)(groups, groups.shape[-1:], eps=self.epsilon)
        return (y * gain if shift is None else y * gain + shift).flatten(-2).to(x.dtype)


class Linear(Layer):
    block = 0  # inputs per int8 scale; 0 leaves them as they are
    grid: Grid | None = None
    latent_size: float | None = None  # the mean magnitude that ternary latents had at first

    def adopt(self, attribute: str, parameter: Parameter, tensor: Tensor, description: Description) -> None:
        """Registers `tensor` as `attribute`, with its scales if it holds latents."""
        super().adopt(attribute, parameter, tensor, description)
        if tensor.scales:
            self.grid = description.grids[parameter.name]
            self.register_buffer("scales", torch.from_numpy(tensor.scales.values.astype("float32")))
            self.latent_size = self.weight.detach().abs().mean().item() if self.grid.codes == "t1_58" else None

    def _rounding(self, attribute: str) -> Rounding | None:
        if self.grid and attribute == "weight":
            return partial(to_codes, grid=self.grid, scales=self.scales)
        return super()._rounding(attribute)

    def _rounded_inputs(self, x: torch.Tensor) -> torch.Tensor:
        return straight_through(x, partial(to_int8, block=self.block)) if self.block else x

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """(..., in) to (..., out), with the rounding of inputs and weights that the packed model has."""
        x = self._rounded_inputs(x)
        rounding = self._rounding("weight")
        bias = self._value("bias")
        y = rounded_product(x, self.weight, rounding) if rounding else F.linear(x, self.weight)
        return y if bias is None else y + bias.to(y.dtype)

    def extra_repr(self) -> str:
        precision = self.grid.codes if self.grid else self._stored_as.get("weight", Precision.F32)
        return f"{tuple(self.weight.shape)}, {precision}"


class BitLinear(Linear):
    """A linear layer whose `weight` holds latents, which every call rounds to trits or small integers.

    It is made and used as `torch.nn.Linear` is. It is then BitNet's layer: trits under one scale, and each token's
    inputs rounded to int8.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Without sizes it is empty, for `load` to fill."""
        super().__init__()
        if (in_features is None) != (out_features is None):
            raise TypeError("BitLinear needs both in_features and out_features")
        if in_features is not None and out_features is not None:
            self._take(torch.nn.Linear(in_features, out_features, bias, device, dtype))

    def _take(self, linear: torch.nn.Linear) -> None:
        """Takes a float layer's own parameters as its latents."""
        require(linear.weight.numel(), "a BitLinear needs at least one input and one output")
        self.out_features, self.in_features = linear.weight.shape
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        self.block = self.in_features
        self.grid = Grid("t1_58", "f32", self.in_features, divide=True)
        # Only their shape counts. They stay out of the state dict, which so is nn.Linear's.
        self.register_buffer("scales", linear.weight.new_ones(1, 1), persistent=False)


class Conv2d(Linear):
    """A convolution. `weight` has a row (kernel height, width, channels) of floats or latents per output channel."""

    def __init__(self, window: ops.Window) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        w = self.window
        weight, bias = map(self._value, ("weight", "bias"))
        assert weight is not None and bias is not None
        kernels = as_images(weight.to(x.dtype), (*w.kernel, w.image[2]))
        return as_rows(F.conv2d(as_images(x, w.image), kernels, bias.to(x.dtype), w.stride, w.padding))


class Embedding(Linear):
    """Looks up rows by integer ids. Given floats, it multiplies them, as a tied head."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) if x.is_floating_point() else F.embedding(x, self._value("weight"))


class Experts(Linear):
    """One linear layer of each expert. `weight` holds their matrices, one below another."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """The results of each token's chosen experts, side by side."""
        numbers, _ = routes.chunk(2, -1)
        # Backward runs it again: a kept copy of the rounded weight would be whole even if the latents are sharded.
        return checkpoint(self._multiply, x, numbers.long(), use_reentrant=False)

    def _multiply(self, x: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        weight = self._value("weight")
        assert weight is not None
        cols = weight.shape[1]
        x = self._rounded_inputs(x.unflatten(-1, (-1, cols)))
        inputs = x.expand(*numbers.shape, cols).reshape(-1, cols)  # one for each choice
        order = numbers.flatten().argsort()
        groups = inputs[order].split(numbers.flatten().bincount(minlength=self.count).tolist())
        results = torch.cat([F.linear(*pair) for pair in zip(groups, weight.chunk(self.count), strict=True)])
        return results[order.argsort()].reshape(*numbers.shape[:-1], -1)


class CausalConv(Layer):
    """A convolution along the sequence, of each column alone. `weight` is (taps, width)."""

    def forward(self, tokens: Tokens, x: torch.Tensor) -> torch.Tensor:
        weight = self._value("weight")
        assert weight is not None
        return causal_conv(x, weight, tokens.sees())


class DeltaRule(Layer):
    """The gated delta rule, with its `log_rate`. The other layers of its mixer are modules under it."""

    def __init__(self, heads: ops.DeltaHeads) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, tokens: Tokens, x: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
        log_rate = self._value("log_rate")
        assert log_rate is not None
        with torch.autocast(x.device.type, enabled=False):
            log_keep = -log_rate.float().exp() * F.softplus(decay.float())
            return delta_rule(self.heads, x.float(), log_keep, beta.float().sigmoid(), tokens.sees()).to(x.dtype)


def layer_for(op: ops.Op, weights: Mapping[str, Tensor]) -> Layer:
    """An empty layer that computes an op with parameters."""
    if isinstance(op, ops.Gather):
        return Embedding()
    if isinstance(op, ops.Conv):
        return Conv2d(op.window)
    if isinstance(op, ops.MatMul):
        return (BitLinear if weights[op.weight].scales else Linear)()
    if isinstance(op, ops.ExpertMatMul):
        return Experts(op.experts)
    if isinstance(op, ops.CausalConv):
        return CausalConv()
    if isinstance(op, ops.DeltaRule):
        return DeltaRule(op.heads)
    assert isinstance(op, ops.Norm | ops.HeadNorm | ops.RunningNorm)
    return Norm(op.epsilon)


class Described(torch.nn.Module):
    """Puts the model's description into its state dict, as bytes. Unlike a buffer, DDP never broadcasts it."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(self.description.encode().copy())

    def set_extra_state(self, state: torch.Tensor) -> None:
        require(
            Description.decode(state.cpu().numpy()) == self.description,
            "this state dict is of a model with other settings; open it with ternkit_torch.load",
        )
