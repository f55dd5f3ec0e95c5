"""A model in the form that training changes."""

import os
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import replace

from ternkit._networks import parameters_of, shortlist
from ternkit._networks.adapted import has_adapter
from ternkit._networks.layers import is_factor
from ternkit._tensors import Precision, ProfileField, Tensor, absmean_scales, to_latent
from ternkit._weights.conversion import Conversion
from ternkit._weights.source import Source


def conversion_to(source: Source, changes: Mapping[ProfileField, Precision]) -> Conversion:
    """A conversion by `changes`, in which asking for the precision that the weights have does not round latents."""
    wanted = dict(changes)
    if source.converted and wanted.get("param") is source.profile.param:
        del wanted["param"]
    return Conversion(source, wanted)


def detached(tensor: Tensor) -> Tensor:
    """A frozen tensor whose file may be replaced when the run is saved. Windows cannot replace a mapped one."""
    return deepcopy(replace(tensor, file=None)) if os.name == "nt" else tensor


def with_writable_adapter(source: Source) -> Source:
    """A model whose base stays as it is stored, and whose adapter is a copy in f32."""
    factors = {parameter.name for parameter in parameters_of(source.spec) if is_factor(parameter)}
    weights = {name: (to_latent if name in factors else detached)(tensor) for name, tensor in source.weights.items()}
    return replace(source, weights=weights)


def trainable(conversion: Conversion, frozen: Collection[str] = (), latents: Precision = Precision.F32) -> Source:
    """The model with every tensor but the frozen ones as writable floats. It computes the same as before."""
    original = conversion.original
    if has_adapter(original.spec):  # only its adapter trains
        return with_writable_adapter(conversion.after())
    converted = conversion.after()
    stored_as = dict(original.stored_as)
    if shortlist.COARSE in converted.weights:
        stored_as[shortlist.COARSE] = Precision.I4
    weights = {}
    for parameter in parameters_of(original.spec):
        name = parameter.name
        target = conversion.target.of(parameter)
        tensor = original.weights[name]
        if target is Precision.T1_58 and tensor.precision.is_float:  # floats are better latents than their trits
            tensor = replace(tensor, scales=tensor.scales or absmean_scales(tensor), rounds_to=target)
        elif target or not (original.converted or tensor.is_latent):
            tensor = converted.weights[name]
        if target:
            stored_as.pop(name, None)
        if name not in frozen and tensor.effective in (Precision.F16, Precision.BF16):
            stored_as[name] = tensor.precision
        weights[name] = detached(tensor) if name in frozen and not tensor.is_latent else to_latent(tensor)
        if weights[name].is_latent:  # one at a time, so that the model is never whole in f32
            data = weights[name].data.astype(latents.dtype, copy=False)
            weights[name] = replace(weights[name], precision=latents, data=data)
    return replace(converted, weights=weights, stored_as=dict(sorted(stored_as.items())))
