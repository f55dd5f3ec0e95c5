"""A model in the form that training changes."""

import os
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import replace

from ternkit._networks import parameters_of, shortlist
from ternkit._tensors import Precision, ProfileField, absmean_scales, to_latent
from ternkit._weights.conversion import Conversion
from ternkit._weights.source import Source


def conversion_to(source: Source, changes: Mapping[ProfileField, Precision]) -> Conversion:
    """A conversion by `changes`, in which asking for the precision that the weights have does not round latents."""
    wanted = dict(changes)
    if source.converted and wanted.get("param") is source.profile.param:
        del wanted["param"]
    return Conversion(source, wanted)


def trainable(conversion: Conversion, frozen: Collection[str] = (), latents: Precision = Precision.F32) -> Source:
    """The model with every tensor but the frozen ones as writable floats. It computes the same as before."""
    original = conversion.original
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
        if name in frozen and os.name == "nt":  # which cannot replace a mapped file, as saving may have to
            tensor = deepcopy(replace(tensor, file=None))
        weights[name] = tensor if name in frozen and not tensor.is_latent else to_latent(tensor)
        if weights[name].is_latent:  # one at a time, so that the model is never whole in f32
            data = weights[name].data.astype(latents.dtype, copy=False)
            weights[name] = replace(weights[name], precision=latents, data=data)
    return replace(converted, weights=weights, stored_as=dict(sorted(stored_as.items())))
