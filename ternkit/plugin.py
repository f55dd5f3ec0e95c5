"""All that a backend or converter plugin may import. docs/plugins.md says how to write one."""

from ternkit import _ops as ops
from ternkit._backend import Backend, CacheMemory, CacheShape, Executable
from ternkit._errors import TernkitError, about, notes, require
from ternkit._export import program_of
from ternkit._formats import Exporter, Oracle, OwnRuntime, Trace, require_extra
from ternkit._hub import HubModel
from ternkit._networks import parameters_of
from ternkit._networks.layers import Parameter
from ternkit._networks.specs import CnnSpec, DecoderSpec, MlpSpec, validated
from ternkit._plugins import INTERFACE_VERSION, BackendFinder, BackendOffer, Importer, hookimpl
from ternkit._precision import Precision, Profile
from ternkit._program import Program, Step
from ternkit._quantize import find_ternary, quantize
from ternkit._reference import ReferenceBackend
from ternkit._safetensors import Shards
from ternkit._source import Source, Text
from ternkit._tensor import LazyWeights, Scales, Tensor, row_blocks
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._text.pieces import frame_tokenizer, sentencepiece_tokenizer
from ternkit._training.exchange import read_trainable, rescaled, write_trained

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "BackendFinder",
    "BackendOffer",
    "CacheMemory",
    "CacheShape",
    "CnnSpec",
    "DecoderSpec",
    "Executable",
    "Exporter",
    "HubModel",
    "Importer",
    "LazyWeights",
    "MlpSpec",
    "Oracle",
    "OwnRuntime",
    "Parameter",
    "Precision",
    "Profile",
    "Program",
    "ReferenceBackend",
    "Scales",
    "Shards",
    "Source",
    "Step",
    "Tensor",
    "TernkitError",
    "Text",
    "Tokenizer",
    "Trace",
    "about",
    "find_ternary",
    "frame_tokenizer",
    "hookimpl",
    "notes",
    "open_tokenizer",
    "ops",
    "parameters_of",
    "program_of",
    "quantize",
    "read_trainable",
    "require",
    "require_extra",
    "rescaled",
    "row_blocks",
    "sentencepiece_tokenizer",
    "validated",
    "write_trained",
]
