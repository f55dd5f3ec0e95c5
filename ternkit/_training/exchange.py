"""What a trainer outside the core needs: a model's latents, and fresh scales for them once it has trained."""

from dataclasses import replace

import numpy as np

from ternkit._base import checks_arguments, notes
from ternkit._networks.adapted import has_adapter
from ternkit._plugins.importing import PathLike, open_source
from ternkit._tensors import Precision, Tensor, absmean_scales
from ternkit._weights import Conversion, Source, conversion_to, trainable
from ternkit._weights.adapters import summed


@checks_arguments
def read_trainable(location: PathLike, precision: str | None = None) -> Source:
    """Opens any model with every tensor as writable f32. `precision` is what its linear layers are to round to."""
    source = open_source(location)
    if has_adapter(source.spec):
        source = summed(Conversion(source).before())
        notes.info(f"The adapter of {location} is added to its weights, which so become f32.")
    return trainable(conversion_to(source, {"param": Precision.parse(precision)} if precision else {}))


def rescaled(tensor: Tensor) -> Tensor:
    """Ternary latents with fresh absmean scales. Other tensors stay as they are."""
    if not tensor.scales or tensor.effective is not Precision.T1_58:
        return tensor
    scales = absmean_scales(tensor, tensor.scales)
    # Untouched latents give their scales back, but for the last bit and for cells of zeros.
    kept = np.isclose(scales.factors(), np.abs(tensor.scales.factors()), rtol=3e-7, atol=0) | (scales.values == 0)
    return tensor if kept.all() else replace(tensor, scales=scales)
