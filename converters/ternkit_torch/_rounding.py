"""ternkit's rounding of weights and activations. Gradients pass straight through all of it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ternkit.plugin import Precision
from ternkit_torch._state import Grid

Rounding = Callable[[torch.Tensor], torch.Tensor]
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_FLOOR = 1e-5  # BitNet's lower bound on a peak or a scale that divides


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, rounding: Rounding) -> torch.Tensor:
        return rounding(x.float()).to(x.dtype)

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return dy, None


class _Product(torch.autograd.Function):
    """A product with rounded latents. Backward rounds again: a kept copy would be whole even if they are sharded."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, latents: torch.Tensor, rounding: Rounding) -> torch.Tensor:
        context.save_for_backward(x, latents)
        context.rounding = rounding
        return F.linear(x, rounding(latents.float()).to(x.dtype))

    @staticmethod
    def backward(context: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        x, latents = context.saved_tensors
        needs_x, needs_latents, _ = context.needs_input_grad
        dx = dy @ context.rounding(latents.float()).to(dy.dtype) if needs_x else None
        dlatents = dy.reshape(-1, dy.shape[-1]).T @ x.reshape(-1, x.shape[-1]).to(dy.dtype) if needs_latents else None
        return dx, dlatents, None


straight_through = _StraightThrough.apply
rounded_product = _Product.apply


def _in_groups(x: torch.Tensor, group: int) -> torch.Tensor:
    """(..., cols) to (..., groups, group), padded with zeros."""
    padding = -x.shape[-1] % group
    return (F.pad(x, (0, padding)) if padding else x).unflatten(-1, (-1, group))


def to_float(x: torch.Tensor, precision: Precision) -> torch.Tensor:
    """Rounds to a float precision, saturating at its largest value."""
    largest = torch.finfo(_DTYPES[precision]).max
    return x.clamp(-largest, largest).to(_DTYPES[precision]).float()


def to_int8(x: torch.Tensor, block: int) -> torch.Tensor:
    """Rounds to -127..127 times one scale per `block` of a row (0: per row)."""
    cols = x.shape[-1]
    blocks = _in_groups(x, min(block or cols, cols))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=_FLOOR)
    factors = torch.full_like(peaks, 127) / peaks  # `127 / peaks` would round twice, through the reciprocal
    return ((blocks * factors).round() * factors.reciprocal()).flatten(-2)[..., :cols]


def to_codes(latents: torch.Tensor, grid: Grid, scales: torch.Tensor) -> torch.Tensor:
    """Rounds latents to codes times scales. `scales` (rows or 1, groups) are fixed, but for trits give only a shape."""
    cols = latents.shape[1]
    groups = _in_groups(latents, grid.group)
    if grid.codes == "t1_58":
        sizes = (cols - torch.arange(0, cols, grid.group, device=latents.device)).clamp(max=grid.group)
        means = groups.abs().sum(-1) / sizes
        means = means.mean(0, keepdim=True) if len(scales) < len(latents) else means
        scales = (means.clamp(min=_FLOOR).reciprocal() if grid.divide else means).to(_DTYPES[grid.scales])
    factors = (scales.float().reciprocal() if grid.divide else scales.float())[..., None]
    if grid.codes == "t1_58":
        codes = groups.sign() * (groups.abs() > factors / 2)
    else:
        codes = (groups / torch.where(factors == 0, 1, factors)).round().clamp(*Precision(grid.codes).code_range)
    return (codes * factors).flatten(1)[:, :cols]
