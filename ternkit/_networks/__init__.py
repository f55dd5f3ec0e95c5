"""Networks are written once, as layers that emit a program."""

from ternkit._networks import shortlist
from ternkit._networks.cnn import Cnn
from ternkit._networks.decoder import Decoder
from ternkit._networks.layers import Parameter
from ternkit._networks.mlp import Mlp
from ternkit._networks.specs import CnnSpec, MlpSpec, Spec

Network = Decoder | Mlp | Cnn


def network_of(spec: Spec) -> Network:
    if isinstance(spec, CnnSpec):
        return Cnn(spec)
    return Mlp(spec) if isinstance(spec, MlpSpec) else Decoder(spec)


def parameters_of(spec: Spec, derived: bool = False) -> list[Parameter]:
    """In the order of a model file, where running statistics come last, and then any that are `derived`."""
    network = network_of(spec)
    own = sorted(network.parameters(), key=lambda parameter: parameter.role in ("mean", "variance"))
    return own + (shortlist.parameters(*network.embedding.shape) if derived and isinstance(network, Decoder) else [])
