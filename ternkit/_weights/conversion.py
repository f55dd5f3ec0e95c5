"""Bringing a model's weights to the precisions asked for, one tensor at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ternkit._base.errors import about, require
from ternkit._base.threads import lazy
from ternkit._networks import network_of, parameters_of, shortlist
from ternkit._networks.decoder import Decoder
from ternkit._networks.layers import Parameter
from ternkit._tensors.precision import Precision, ProfileField
from ternkit._tensors.quantize import from_latent, quantize, relative_error
from ternkit._tensors.tensor import LazyWeights, Tensor
from ternkit._weights.source import Source

# What token tables become beside linear layers of these precisions. They are sensitive: four bits are too few.
_TABLES = {Precision.T1_58: None, Precision.I4: Precision.I8}


@dataclass
class Conversion:
    """A lazy view of `original` in other precisions. `errors` fills as its tensors are read."""

    original: Source
    changes: dict[ProfileField, Precision] = field(default_factory=dict)
    embedding: Precision | None = None
    errors: dict[str, float] = field(default_factory=dict)
    plan: dict[str, Precision] = field(default_factory=dict)  # if given, the precision of all that changes
    ready: dict[str, Tensor] = field(default_factory=dict)  # results that take the place of plain rounding

    def __post_init__(self) -> None:
        self._network = network_of(self.original.spec)
        self._parameters = {parameter.name: parameter for parameter in parameters_of(self.original.spec)}
        self.profile = self.original.profile.overridden(self.changes)
        self._network.check(self.profile)
        require(
            not self.embedding or isinstance(self._network, Decoder),
            "a classifier has no embedding to set a precision for",
        )

    def before(self) -> Source:
        """The original as it computes: latents are packed, and nothing else is rounded."""
        return replace(self.original, weights=LazyWeights(self._parameters, self._packed), stored_as={})

    def after(self) -> Source:
        names = [*self._parameters, *(shortlist.NAMES if self._wants_coarse_head() else [])]
        return replace(self.original, profile=self.profile, weights=LazyWeights(names, self._converted), stored_as={})

    def in_memory(self) -> Source:
        result = self.after()
        return replace(result, weights=dict(result.weights), converted=True)

    def target(self, parameter: Parameter) -> Precision | None:
        """None leaves a tensor as it is."""
        if self.plan:
            return self.plan.get(parameter.name)
        if parameter.role == "table" and self.embedding:
            return self.embedding
        param = self.profile.param
        if "param" not in self.changes and (self.original.converted or param is Precision.T1_58):
            return None
        if parameter.role == "table":
            return _TABLES.get(param, param)
        return param if parameter.role == "linear" or param is Precision.F32 else None

    def _packed(self, name: str) -> Tensor:
        tensor = self.original.weights[name]
        with about(f"tensor {name}"):
            tensor = from_latent(tensor)
            tensor = quantize(tensor, self.original.stored_as.get(name, tensor.precision))
            self._parameters[name].check(tensor)
        return tensor

    def _converted(self, name: str) -> Tensor:
        if name in shortlist.NAMES:
            return self._coarse_head[name]
        tensor = self._packed(name)
        with about(f"tensor {name}"):
            result = self.ready.get(name) or quantize(tensor, self.target(self._parameters[name]) or tensor.precision)
        if result is not tensor:
            widened = name not in self.ready and result.precision.holds(tensor.precision)
            if not widened and name not in self.errors and (error := relative_error(tensor, result)):
                self.errors[name] = error
            tensor.release()
        return result

    def _wants_coarse_head(self) -> bool:
        if self.plan or not isinstance(self._network, Decoder) or not self._network.suits_shortlist:
            return False
        head = self._network.head.weight
        if target := self.target(head):
            return target.is_float and not self.profile.param.is_float
        if self.original.converted:
            return shortlist.COARSE in self.original.weights or shortlist.COARSE in self.original.stored_as
        return self.original.weights[head.name].effective.is_float

    @lazy
    def _coarse_head(self) -> Mapping[str, Tensor]:
        assert isinstance(self._network, Decoder)
        head = self._network.head.weight
        if shortlist.COARSE not in self.original.weights or self.target(head):
            with about(f"tensor {head.name}"):
                return shortlist.derive(self._converted(head.name))
        stored = {name: self.original.weights[name] for name in shortlist.NAMES}
        for name, tensor in stored.items():
            fits = tensor.precision is Precision.I4 if name == shortlist.COARSE else not tensor.scales
            require(fits, f"tensor {name}: a coarse head holds no {tensor.effective} there")
        return stored
