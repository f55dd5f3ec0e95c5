"""Bringing a model's weights to the precisions asked for, one tensor at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ternkit._base import about, lazy, require
from ternkit._networks import Parameter, parameters_of, shortlist
from ternkit._tensors import LazyWeights, Precision, ProfileField, Tensor, from_latent, quantize, relative_error
from ternkit._weights.source import Source, as_stored, requested_precision

# What token tables become beside linear layers of these precisions. They are sensitive, and need more bits.
_TABLES: dict[Precision | None, Precision | None] = {
    Precision.T1_58: None,
    Precision.I4: Precision.I8,
    Precision.I5: Precision.I8,
    Precision.I6: Precision.I8,
}


@dataclass(frozen=True)
class Target:
    """What a model's tensors should become. A tensor for which `of` gives None stays as it is."""

    linear: Precision | None  # of the linear layers' weights
    tables: Precision | None  # of token tables; None derives it from `linear`, as `_TABLES` says
    plan: Mapping[str, Precision]  # if not empty, it overrides both with a precision for each tensor that changes

    def of(self, parameter: Parameter) -> Precision | None:
        if self.plan:
            return self.plan.get(parameter.name)
        if parameter.role == "table":
            return self.tables or _TABLES.get(self.linear, self.linear)
        return self.linear if parameter.role == "linear" or self.linear is Precision.F32 else None


@dataclass
class Conversion:
    """A lazy view of `original` in other precisions. The profile of each result says what it holds."""

    original: Source
    changes: dict[ProfileField, Precision] = field(default_factory=dict)  # to the profile, by the user
    embedding: Precision | None = None
    errors: dict[str, float] = field(default_factory=dict)  # the relative error of each tensor rounded so far
    plan: dict[str, Precision] = field(default_factory=dict)
    ready: Mapping[str, Tensor] = field(default_factory=dict)  # results that take the place of plain rounding

    def __post_init__(self) -> None:
        network = self.original.spec.network()
        self.target = Target(self.changes.get("param") or requested_precision(self.original), self.embedding, self.plan)
        self.profile = self.original.profile.overridden(self.changes)  # of the result
        network.check(self.profile)
        require(not self.embedding or network.takes_tokens, "a classifier has no embedding to set a precision for")
        self._parameters = {parameter.name: parameter for parameter in parameters_of(self.original.spec)}
        self._head = network.as_language_model().shortlist_head if network.takes_tokens else None

    def before(self) -> Source:
        """The original as it computes: latents are packed, and nothing else is rounded."""
        weights = LazyWeights(self._parameters, self._packed)
        return replace(as_stored(self.original), weights=weights, converted=True, stored_as={})

    def after(self) -> Source:
        """The result, whose tensors are converted each time that they are read."""
        names = [*self._parameters, *(shortlist.NAMES if self._wants_coarse_head() else [])]
        weights = LazyWeights(names, self._converted)
        return replace(self.original, profile=self.profile, weights=weights, converted=True, stored_as={})

    def in_memory(self) -> Source:
        """The result, with every tensor converted now."""
        result = self.after()
        return replace(result, weights=dict(result.weights))

    def _packed(self, name: str) -> Tensor:
        """A tensor of the original, packed if it holds latents."""
        tensor = self.original.weights[name]
        with about(f"tensor {name}"):
            tensor = from_latent(tensor)
            tensor = quantize(tensor, self.original.stored_as.get(name, tensor.precision))
            self._parameters[name].check(tensor)
        return tensor

    def _converted(self, name: str) -> Tensor:
        """A tensor of the result. If rounding changes it, its error goes into `errors`."""
        if name in shortlist.NAMES:
            return self._coarse_head[name]
        tensor = self._packed(name)
        with about(f"tensor {name}"):
            precision = self.target.of(self._parameters[name]) or tensor.precision
            result = self.ready.get(name) or quantize(tensor, precision)
        if result is not tensor:
            widened = name not in self.ready and result.precision.holds(tensor.precision)
            if not widened and name not in self.errors and (error := relative_error(tensor, result)):
                self.errors[name] = error
            tensor.release()
        return result

    def _wants_coarse_head(self) -> bool:
        """Whether the result also holds the i4 copy of a float head that `shortlist` scores first."""
        head = self._head
        if self.plan or not head:
            return False
        if target := self.target.of(head):
            return target.is_float and not self.profile.param.is_float
        if self.original.converted:
            return shortlist.COARSE in self.original.weights or shortlist.COARSE in self.original.stored_as
        return self.original.weights[head.name].effective.is_float

    @lazy
    def _coarse_head(self) -> Mapping[str, Tensor]:
        """The shortlist's tensors: those of the original if they still apply, and else derived from the head."""
        head = self._head
        assert head
        if shortlist.COARSE not in self.original.weights or self.target.of(head):
            with about(f"tensor {head.name}"):
                return shortlist.derive(self._converted(head.name))
        stored = {name: self.original.weights[name] for name in shortlist.NAMES}
        for name, tensor in stored.items():
            fits = tensor.precision is Precision.I4 if name == shortlist.COARSE else not tensor.scales
            require(fits, f"tensor {name}: a coarse head holds no {tensor.effective} there")
        return stored
