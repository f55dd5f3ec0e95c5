"""Networks are written once, as layers that emit a program."""

from ternkit._networks.decoder import Decoder
from ternkit._networks.layers import Parameter
from ternkit._networks.mlp import Mlp
from ternkit._networks.specs import MlpSpec, Spec

Network = Decoder | Mlp


def network_of(spec: Spec) -> Network:
    return Mlp(spec) if isinstance(spec, MlpSpec) else Decoder(spec)


def parameters_of(spec: Spec) -> list[Parameter]:
    """In the order of a model file, where running statistics come last."""
    return sorted(network_of(spec).parameters(), key=lambda parameter: parameter.role in ("mean", "variance"))
