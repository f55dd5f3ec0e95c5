"""What each op without parameters computes. A buffer is (batch, tokens, width), or else (batch, width)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ternkit.plugin import Precision, ops
from ternkit_torch._rounding import straight_through, to_float, to_int8


class Tokens(NamedTuple):
    ids: torch.Tensor  # (batch, tokens)
    positions: torch.Tensor  # (batch or 1, tokens)
    visible: torch.Tensor | None  # (batch, 1, tokens, keys); None for plain causal attention
    rounding: bool  # of keys and values, as in the cache

    def sees(self) -> torch.Tensor:
        """`visible`, spelled out for plain causal attention too."""
        return _causal(self.ids.shape[1], self.ids.device)[None, None] if self.visible is None else self.visible


def _rope_table(op: ops.Waves, tokens: Tokens) -> torch.Tensor:
    device = tokens.positions.device
    angles = tokens.positions[..., None].float() * torch.tensor(op.frequencies, dtype=torch.float32, device=device)
    return torch.where(torch.tensor(op.cosines, device=device), angles.cos(), angles.sin()) * op.amplitude


def _round(op: ops.Round, tokens: Tokens, x: torch.Tensor) -> torch.Tensor:
    if op.precision is Precision.I8:
        return straight_through(x, partial(to_int8, block=op.block))
    return straight_through(x, partial(to_float, precision=op.precision))


def _activate(op: ops.Activate | ops.TanhGelu, tokens: Tokens, x: torch.Tensor, *up: torch.Tensor) -> torch.Tensor:
    if isinstance(op, ops.TanhGelu):
        y = F.gelu(x, approximate="tanh")
    elif op.function == "relu2":
        y = F.relu(x).square()
    else:
        y = F.silu(x) if op.function == "silu" else x * (1.702 * x).sigmoid()
    return y * up[0] if up else y


def _elementwise(op: ops.Elementwise, tokens: Tokens, x: torch.Tensor) -> torch.Tensor:
    if op.function in ("relu", "elu"):
        return (F.leaky_relu if op.function == "relu" else F.elu)(x, op.alpha)
    return {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "gelu_erf": F.gelu}[op.function](x)


def _rope(op: ops.Rope | ops.PartialRope, tokens: Tokens, x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    columns = table.shape[-1]
    heads = x.unflatten(-1, (-1, op.head_dim if isinstance(op, ops.PartialRope) else columns))
    a, b = heads[..., :columns].chunk(2, -1)  # (batch, tokens, heads, columns / 2)
    cos, sin = table[:, :, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., columns:]], -1).flatten(-2).to(x.dtype)


def _causal(length: int, device: torch.device) -> torch.Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


def visible_keys(mask: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    """Which earlier tokens each sees: the unmasked ones or, without a mask, those since its positions restarted."""
    length = positions.shape[1]
    if mask is None:
        sequences = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
        related = sequences[:, :, None] == sequences[:, None]
    else:  # padding sees itself, so that its softmax has something to sum
        related = mask.bool()[:, None] | torch.eye(length, dtype=torch.bool, device=positions.device)
    return (related & _causal(length, positions.device))[:, None]


def _attention(
    op: ops.Attention | ops.WindowAttention, tokens: Tokens, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    if tokens.rounding:
        k, v = (straight_through(x, partial(to_float, precision=Precision.F16)) for x in (k, v))
    q, k, v = (x.unflatten(-1, (-1, op.head_dim)).transpose(1, 2) for x in (q, k, v))  # (batch, heads, tokens, size)
    mask = tokens.visible
    if isinstance(op, ops.WindowAttention) and op.window < q.shape[2]:
        mask = tokens.sees() & (_distances(tokens) < op.window)
    if op.slopes is not None:
        bias = -torch.tensor(op.slopes, device=q.device)[:, None, None] * _distances(tokens)
        mask = bias.where(tokens.sees() if mask is None else mask, -torch.inf).to(q.dtype)
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return y.transpose(1, 2).flatten(-2)


def _distances(tokens: Tokens) -> torch.Tensor:
    """(batch or 1, 1, tokens, keys): how far each key lies behind each query."""
    return tokens.positions[:, None, :, None] - tokens.positions[:, None, None]


def _hadamard(op: ops.Hadamard, tokens: Tokens, x: torch.Tensor) -> torch.Tensor:
    signs = torch.tensor(op.signs, device=x.device)
    y = x.float() if op.inverse else x * signs
    for stage in range(op.block.bit_length() - 1):
        a, b = y.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        y = torch.stack([a + b, a - b], -2).flatten(-3)
    y = y * op.block**-0.5
    return (y * signs if op.inverse else y).to(x.dtype)


def _route(op: ops.Route, tokens: Tokens, logits: torch.Tensor) -> torch.Tensor:
    """Its result is f32 even under autocast, since bf16 holds no odd number above 256."""
    logits = logits.float()
    numbers = logits.argsort(dim=-1, descending=True, stable=True)[..., : op.out.width // 2]
    probabilities = logits.gather(-1, numbers).softmax(-1) if op.renormalize else logits.softmax(-1).gather(-1, numbers)
    return torch.cat([numbers.float(), probabilities], -1)


def _weighted_sum(op: ops.WeightedSum, tokens: Tokens, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    _, probabilities = routes.chunk(2, -1)
    return (x.unflatten(-1, (-1, op.out.width)) * probabilities[..., None]).sum(-2).to(x.dtype)


def as_images(x: torch.Tensor, image: tuple[int, int, int]) -> torch.Tensor:
    """Rows (height, width, channels) as PyTorch's (batch, channels, height, width)."""
    return x.unflatten(-1, image).permute(0, 3, 1, 2)


def as_rows(images: torch.Tensor) -> torch.Tensor:
    return images.permute(0, 2, 3, 1).flatten(1)


def _pool(op: ops.Pool, tokens: Tokens, x: torch.Tensor) -> torch.Tensor:
    w = op.window
    return as_rows((F.max_pool2d if op.largest else F.avg_pool2d)(as_images(x, w.image), w.kernel, w.stride))


# Each takes the op, the tokens, and the buffers that the op reads.
RULES: dict[type[ops.Op], Callable[..., torch.Tensor]] = {
    ops.Waves: _rope_table,
    ops.Select: lambda op, tokens, x: x,  # every row needs a result
    ops.Slice: lambda op, tokens, x: x[..., op.start : op.start + op.out.width],
    ops.Add: lambda op, tokens, x, y: x + y.to(x.dtype),
    ops.Multiply: lambda op, tokens, x, y: x * y.to(x.dtype),
    ops.Clip: lambda op, tokens, x: x.clamp(op.low, op.high),
    ops.Hadamard: _hadamard,
    ops.Scale: lambda op, tokens, x: x * op.factor,
    ops.Round: _round,
    ops.Activate: _activate,
    ops.TanhGelu: _activate,
    ops.Elementwise: _elementwise,
    ops.Rope: _rope,
    ops.PartialRope: _rope,
    ops.Attention: _attention,
    ops.WindowAttention: _attention,
    ops.Route: _route,
    ops.WeightedSum: _weighted_sum,
    ops.Pool: _pool,
}
