"""A model's adapter: taking it off, putting one on, and adding it to the weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ternkit._base import about, require, validated
from ternkit._networks import Spec, parameters_of, shortlist
from ternkit._networks.adapted import AdaptedSpec, LowRankSpec, adaptable_weights, base_of, has_adapter, low_ranks
from ternkit._networks.layers import Adaptable, BitLinear, LowRank
from ternkit._program.reference.forward import hadamard
from ternkit._program.reference.updates import low_rank_blocks, merged_codes
from ternkit._tensors import LazyWeights, Precision, Tensor, finite_weights, quantize
from ternkit._weights.source import Source


@dataclass(frozen=True, kw_only=True)
class Factors:
    """A low-rank update of one weight, which then acts as W + alpha / rank * B A.

    For a weight that holds several experts, `a` and `b` hold theirs in the same way, one below another.
    """

    a: np.ndarray  # f32 (rank, inputs)
    b: np.ndarray  # f32 (outputs, rank)
    alpha: float

    @property
    def rank(self) -> int:
        """The number of B's columns."""
        return self.b.shape[1]

    @classmethod
    def joined(cls, parts: Sequence[tuple[np.ndarray, "Factors"]], outputs: int) -> "Factors":
        """One update for a matrix of `outputs` rows, from updates of some of them, each with its row numbers.

        Unless all have the same A, its rank is the sum of theirs.
        """
        _, first = parts[0]
        shared = all(np.array_equal(part.a, first.a) for _, part in parts)
        rank = first.rank if shared else sum(part.rank for _, part in parts)
        b = np.zeros((outputs, rank), np.float32)
        start = 0
        for rows, part in parts:
            b[rows, start : start + part.rank] = part.b * (part.alpha * first.rank / (first.alpha * part.rank))
            start += 0 if shared else part.rank
        a = first.a if shared else np.concatenate([part.a for _, part in parts])
        return cls(a=a, b=b, alpha=first.alpha * rank / first.rank)


Adapter = Mapping[str, Factors]  # by the name of the weight


def adapter_of(source: Source) -> dict[str, Factors]:
    """A model's adapter, which is empty if it has none."""
    weights = source.weights
    return {
        update.weight.name: Factors(
            a=weights[update.a.name].floats(), b=weights[update.b.name].floats(), alpha=update.alpha
        )
        for update in low_ranks(source.spec)
    }


def with_adapter(base: Source, adapter: Adapter, merge_seed: int | None = None) -> Source:
    """`base` with an adapter, whose arrays are not copied. One that does not fit is refused by its weight's name."""
    require(not has_adapter(base.spec), "the model has an adapter already")
    require(adapter, "the adapter is empty")
    order = {parameter.name: index for index, parameter in enumerate(parameters_of(base.spec))}
    updates = []
    for name in sorted(adapter, key=lambda name: order.get(name, -1)):
        with about(name):
            fields = {"weight": name, "rank": adapter[name].rank, "alpha": adapter[name].alpha}
            updates.append(validated(fields, LowRankSpec))
    spec = AdaptedSpec(base=base.spec, adapter=tuple(updates), merge_seed=merge_seed)
    added = {}
    for update in low_ranks(spec):
        factors = adapter[update.weight.name]
        for parameter, values in ((update.a, factors.a), (update.b, factors.b)):
            with about(parameter.name):
                added[parameter.name] = Tensor.from_floats(finite_weights(values))
                parameter.check(added[parameter.name])
    return _as_model(base, spec, lambda name: added[name] if name in added else base.weights[name])


def merged(source: Source) -> Source:
    """The plain model that a model with its adapter inside the rounding computes as. Any other stays as it is."""
    if not has_adapter(source.spec) or source.spec.merge_seed is None:
        return source

    def merge(update: LowRank, weight: Tensor, a: np.ndarray, b: np.ndarray) -> Tensor:
        if weight.scales:
            return merged_codes(weight, a, b, update.factor, update.seed)
        return quantize(_sum(weight, a, b, update.factor), weight.precision)

    return _folded(source, merge)


def summed(source: Source) -> Source:
    """The model with its adapter added to the weights that it updates, which so become f32."""
    owners = adaptable_weights(source.spec)
    for update in low_ranks(source.spec):
        layer, _ = owners[update.weight.name]
        has_norm = isinstance(layer, BitLinear) and layer.norm
        require(not has_norm, f"{layer.name} has a norm of its own, which its adapter bypasses, so the two have no sum")

    def add(update: LowRank, weight: Tensor, a: np.ndarray, b: np.ndarray) -> Tensor:
        return _sum(weight, _in_basis_of(owners[update.weight.name][0], a), b, update.factor)

    return replace(_folded(source, add), profile=replace(source.profile, param=Precision.F32), converted=True)


def _in_basis_of(layer: Adaptable, a: np.ndarray) -> np.ndarray:
    """The A that gives for a layer's rotated input what `a` gives for the plain one."""
    if not layer.rotation:
        return a
    signs, block = layer.rotation
    return hadamard(signs * a.astype(np.float64), block)


def _sum(weight: Tensor, a: np.ndarray, b: np.ndarray, factor: float) -> Tensor:
    values = np.empty(weight.shape, np.float32)
    for rows, product in low_rank_blocks(a, b):
        values[rows] = finite_weights(weight.floats(rows) + np.float32(factor) * product)
    return Tensor.from_floats(values)


def _folded(source: Source, fold: Callable[[LowRank, Tensor, np.ndarray, np.ndarray], Tensor]) -> Source:
    """The base, in which each updated weight is `fold` of it, its A and its B. That runs whenever it is read."""
    updates = {update.weight.name: update for update in low_ranks(source.spec)}

    def tensor(name: str) -> Tensor:
        weight = source.weights[name]
        if not (update := updates.get(name)):
            return weight
        with about(f"tensor {name}"):
            require(not weight.is_latent, "it holds latents, and an adapter needs a packed base")
            result = fold(update, weight, *(source.weights[factor.name].floats() for factor in (update.a, update.b)))
        weight.release()
        return result

    return _as_model(source, base_of(source.spec), tensor)


def _as_model(source: Source, spec: Spec, tensor: Callable[[str], Tensor]) -> Source:
    """`source` with another spec and lazy weights. It keeps its shortlist, if that still applies."""
    network = spec.network()
    has_shortlist = shortlist.COARSE in source.weights and bool(network.as_language_model().shortlist_head)
    names = [parameter.name for parameter in parameters_of(spec, has_shortlist)]
    return replace(source, spec=spec, weights=LazyWeights(names, tensor))
