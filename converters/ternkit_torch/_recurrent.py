"""The ops that carry a state from token to token, over whole sequences at once.

Each takes `sees` (batch or 1, 1, tokens, keys): which tokens of its own sequence each one follows, itself among them.
"""

import torch
import torch.nn.functional as F

from ternkit.plugin import ops

_CHUNK = 64  # tokens of the delta rule between two states


def causal_conv(x: torch.Tensor, weight: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
    """Convolves each column of x (batch, tokens, width) along the sequence with its column of weight (taps, width)."""
    y = x * weight[-1]
    for back in range(1, min(len(weight), x.shape[1])):
        earlier = x[:, :-back] * sees[:, 0].diagonal(-back, 1, 2)[..., None]
        y = y + F.pad(earlier, (0, 0, back, 0)) * weight[-1 - back]
    return y.to(x.dtype)


def delta_rule(
    heads: ops.DeltaHeads, x: torch.Tensor, log_keep: torch.Tensor, beta: torch.Tensor, sees: torch.Tensor
) -> torch.Tensor:
    """The gated delta rule, in f32. `log_keep` and `beta` are (batch, tokens, value heads), and have been activated.

    Token by token, autograd would keep a state for each. So it goes a chunk at a time: what each token of a chunk
    adds to the state depends linearly on what the earlier ones add, and one triangular system gives it for all.
    """
    q, k, v = x.split(heads.widths, -1)
    sharing = heads.value_heads // heads.key_heads
    q = _unit_heads(q, heads.key_dim).repeat_interleave(sharing, 1) * heads.key_dim**-0.5
    k = _unit_heads(k, heads.key_dim).repeat_interleave(sharing, 1)
    v = v.unflatten(-1, (-1, heads.value_dim)).transpose(1, 2)
    operands = (q, k, v, log_keep.mT[..., None], beta.mT[..., None])  # each (batch, value heads, tokens, columns)

    state = x.new_zeros(len(x), heads.value_heads, heads.key_dim, heads.value_dim)
    results = []
    for start in range(0, x.shape[1], _CHUNK):
        chunk = slice(start, start + _CHUNK)
        q, k, v, log_keep, beta = (operand[:, :, chunk] for operand in operands)
        # The share that is left at token t: of the state before the chunk, and of what token s has added.
        carried = log_keep.cumsum(2).exp() * sees[:, :, chunk, max(start - 1, 0), None]  # (batch, heads, t, 1)
        between = log_keep.expand(-1, -1, -1, k.shape[2]).tril(-1).cumsum(2)
        kept = between.exp() * sees[:, :, chunk, chunk]  # (batch, heads, t, s)
        wanted = beta * (v - carried * (k @ state))
        added = torch.linalg.solve_triangular(beta * kept * (k @ k.mT), wanted, upper=False, unitriangular=True)
        results.append(carried * (q @ state) + (kept * (q @ k.mT)) @ added)
        state = carried[:, :, -1:] * state + (k.mT * kept[:, :, -1:]) @ added
    return torch.cat(results, 2).transpose(1, 2).flatten(-2)


def _unit_heads(x: torch.Tensor, size: int) -> torch.Tensor:
    """(batch, tokens, heads * size) to (batch, heads, tokens, size), each head at unit length."""
    x = x.unflatten(-1, (-1, size)).transpose(1, 2)
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
