"""Tensors: their precisions, their packed formats, and the quantisers that convert between them."""

from ternkit._tensors.allocation import bit_error, greedy_bits, knapsack
from ternkit._tensors.logits import log_softmax, mean_kl
from ternkit._tensors.precision import (
    BASIC,
    CALIBRATED,
    PACKED,
    PRESETS,
    PROFILE_FIELDS,
    Precision,
    Profile,
    ProfileField,
    has_wider_codes,
)
from ternkit._tensors.quantizers import absmean_scales, find_ternary, from_latent, quantize, relative_error, to_latent
from ternkit._tensors.tensor import (
    LazyWeights,
    Scales,
    Tensor,
    check_result,
    check_scales,
    finite_weights,
    in_groups,
    row_blocks,
    row_bytes,
)
