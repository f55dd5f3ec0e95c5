"""The architecture `adapted`: any other model, with a low-rank update (LoRA) on some of its linear layers."""

from typing import Annotated, Any, TypeGuard

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_COUNT, MAX_LAYERS, Network, Positive, Spec, Stored
from ternkit._networks.layers import Adaptable, LowRank, Parameter

MAX_RANK = 1024
Rank = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)]


class LowRankSpec(Stored, frozen=True, tag="low_rank"):
    """One weight W acts as W + alpha / rank * B A."""

    weight: str
    rank: Rank
    alpha: Positive


class AdaptedSpec(Spec, frozen=True, kw_only=True, tag="adapted"):
    """A base model and its adapter."""

    base: Any  # the spec of any other architecture
    adapter: Annotated[tuple[LowRankSpec, ...], msgspec.Meta(min_length=1, max_length=16 * MAX_LAYERS)]
    # Only while a run is unfinished: the adapter is inside the rounding, whose noise has this seed. See `ops.Merge`.
    merge_seed: Annotated[int, msgspec.Meta(ge=0)] | None = None

    def network(self) -> Network:
        network: Network = self.base.network()
        owners = _owners(network)
        for update in self.adapter:
            name = update.weight
            require(name in owners, f"the adapter names {name[:80]!r}, which is no linear layer's weight in this model")
            layer, weight = owners[name]
            require(name not in layer.adapters, f"the adapter names {name} twice")
            require(layer.experts * update.rank <= MAX_COUNT, f"the rank of {name} is too high for its experts")
            layer.adapters[name] = LowRank(weight, update.rank, update.alpha, layer.experts, self.merge_seed)
            layer.parts = [*layer.parts, layer.adapters[name]]
            if network.takes_tokens and network.as_language_model().shortlist_head == weight:
                network.as_language_model().shortlist_head = None  # a shortlist would skip the update
        return network


def _owners(network: Network) -> dict[str, tuple[Adaptable, Parameter]]:
    layers = (layer for layer in network.layers() if isinstance(layer, Adaptable))
    return {weight.name: (layer, weight) for layer in layers for weight in layer.adaptable()}


def adaptable_weights(spec: Spec) -> dict[str, tuple[Adaptable, Parameter]]:
    """The weights that can take a low-rank update, by name, each with its layer."""
    return _owners(spec.network())


def low_ranks(spec: Spec) -> list[LowRank]:
    """The updates of a model's adapter. Most models have none."""
    if not has_adapter(spec):
        return []
    return [layer for layer in spec.network().layers() if isinstance(layer, LowRank)]


def has_adapter(spec: Spec) -> TypeGuard[AdaptedSpec]:
    return isinstance(spec, AdaptedSpec)


def base_of(spec: Spec) -> Spec:
    """The spec without its adapter, if it has one."""
    return spec.base if has_adapter(spec) else spec
