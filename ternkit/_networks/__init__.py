"""Networks: layers that emit a program, and one module for each architecture."""

from ternkit._networks.architecture import (
    MAX_COUNT,
    MAX_WIDTH,
    Count,
    LanguageModel,
    Network,
    Positive,
    Spec,
    Width,
    parameters_of,
    spec_fields,
)
from ternkit._networks.layers import Parameter
