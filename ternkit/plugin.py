"""All that a plugin may import. docs/plugins.md says how to write one."""

from ternkit._base import TernkitError, about, notes, require, validated
from ternkit._files.hub import HubModel, is_hub_id
from ternkit._files.safetensors import Shards
from ternkit._files.safetensors_writer import ShardWriter
from ternkit._files.writer import write_trained
from ternkit._networks import Parameter, Spec, parameters_of
from ternkit._networks.attention import AttentionSpec
from ternkit._networks.blocks import Block
from ternkit._networks.cnn import CnnSpec
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.delta import DeltaNetSpec
from ternkit._networks.mlp import MlpSpec
from ternkit._networks.transformer import Transformer, TransformerSpec
from ternkit._plugins.exporting import program_of
from ternkit._plugins.formats import AdapterFormat, Exporter, HfFamily, Oracle, OwnRuntime, Trace, require_extra
from ternkit._plugins.hooks import INTERFACE_VERSION, BackendFinder, BackendOffer, Importer, hookimpl
from ternkit._plugins.registry import hf_families, spec_from
from ternkit._program import (
    Backend,
    Builder,
    CacheMemory,
    CacheShape,
    Cost,
    Executable,
    Program,
    ReferenceBackend,
    Step,
    ops,
)
from ternkit._tensors import LazyWeights, Precision, Profile, Scales, Tensor, find_ternary, quantize, row_blocks
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._text.pieces import frame_tokenizer, sentencepiece_tokenizer
from ternkit._text.turns import turn_end_ids
from ternkit._training.exchange import read_trainable, rescaled
from ternkit._weights import Source, Text
from ternkit._weights.adapters import Factors

__all__ = [
    "INTERFACE_VERSION",
    "AdapterFormat",
    "AttentionSpec",
    "Backend",
    "BackendFinder",
    "BackendOffer",
    "Block",
    "Builder",
    "CacheMemory",
    "CacheShape",
    "CnnSpec",
    "Cost",
    "DecoderSpec",
    "DeltaNetSpec",
    "Executable",
    "Exporter",
    "Factors",
    "HfFamily",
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
    "ShardWriter",
    "Shards",
    "Source",
    "Spec",
    "Step",
    "Tensor",
    "TernkitError",
    "Text",
    "Tokenizer",
    "Trace",
    "Transformer",
    "TransformerSpec",
    "about",
    "find_ternary",
    "frame_tokenizer",
    "hf_families",
    "hookimpl",
    "is_hub_id",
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
    "spec_from",
    "turn_end_ids",
    "validated",
    "write_trained",
]
