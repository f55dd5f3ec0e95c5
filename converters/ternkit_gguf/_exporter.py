"""Writes a decoder under the architecture that computes it, one tensor at a time."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ternkit.plugin import (
    DecoderSpec,
    LazyWeights,
    Parameter,
    Precision,
    Source,
    Tensor,
    TernkitError,
    about,
    notes,
    parameters_of,
    require,
)
from ternkit_gguf._architectures import BITNET_B158, nearest_architecture, reordered, stored_name
from ternkit_gguf._encoding import TERNARY_TYPES, Encoded, encode, natural_type, obstacle
from ternkit_gguf._importer import ModelFile
from ternkit_gguf._spec import ROPE_DIVISORS
from ternkit_gguf._spec_keys import REMEDY, spec_keys
from ternkit_gguf._text_keys import text_keys

# general.file_type, by the type of most projections
_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "BF16": 32, "TQ1_0": 36, "TQ2_0": 37, "I2_S": 40, "Q2_0": 41}
_RUNTIME_REMARKS = {
    "Q2_0": "Q2_0 needs a recent llama.cpp; --to gguf:Q4_0 holds the same weights for an older one.",
    "I2_S": "I2_S runs in forks such as bitnet.cpp, not in llama.cpp itself.",
}
_BLOCK_ROUNDING = "llama.cpp rounds inputs per block, not per token as in training, so logits differ a little."


class _CheckedArray(np.ndarray):
    """Reports a full disk. numpy's `tofile`, which the library calls, misses it for small arrays and never names it."""

    def tofile(self, stream: Any) -> None:  # type: ignore[override]
        stream.write(np.ascontiguousarray(self).data)


def write_model(source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    spec = source.spec
    require(spec.network().takes_tokens, f"GGUF holds language models, not a classifier; {REMEDY}")
    if type(spec) is not DecoderSpec:
        raise TernkitError(f"ternkit cannot write a model of architecture {spec.architecture} as GGUF; {REMEDY}")
    architecture = nearest_architecture(spec)
    metadata, divisors = spec_keys(spec, architecture)
    chooser = _TypeChooser(spec, source.profile.param is Precision.T1_58, variant)
    metadata |= text_keys(source.text, spec.vocabulary)

    # The header names each tensor's type, so the library holds the tensors in a file until that is written.
    writer = gguf.GGUFWriter(path, architecture.name, use_temp_file=True)
    changed = []
    with closing(writer), tempfile.SpooledTemporaryFile(1, dir=str(path.parent)) as writer.temp_file:
        if divisors:
            writer.add_tensor(ROPE_DIVISORS, np.array(divisors, np.float32).view(_CheckedArray))
        for parameter in parameters_of(spec):
            name = parameter.name
            tensor = reordered(source.weights[name], name, architecture, spec.head_dim, to_file=True)
            with about(f"tensor {name}"):
                encoded = encode(tensor, chooser.choose(parameter, tensor))
            _add_tensor(writer, parameter, encoded)
            if not encoded.exact:
                changed.append(name)
            del tensor, encoded  # before the next is read
        writer.add_file_type(_FILE_TYPES[chooser.projections.most_common(1)[0][0]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_keys(writer, metadata)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    for remark in chooser.remarks():
        notes.info(remark)
    return LazyWeights(changed, ModelFile(path).tensor) if changed else {}


def _add_tensor(writer: gguf.GGUFWriter, parameter: Parameter, encoded: Encoded) -> None:
    """Adds a tensor as int8, for which the library takes the shape as it is, and so any type's number."""
    data = encoded.data.view(np.int8, _CheckedArray)
    shape = parameter.shape[: 2 if parameter.is_matrix else 1]
    writer.add_tensor(stored_name(parameter.name), data, shape, encoded.type)  # type: ignore[arg-type]


def _add_keys(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        if key != "general.architecture" and value not in (None, "", []):
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def _fork_reason(spec: DecoderSpec) -> str | None:
    """Why only a fork, and so only the forks' type, can run a model."""
    if nearest_architecture(spec) is BITNET_B158:
        return "llama.cpp runs BitNet with SiLU, and this model needs relu2"
    return "llama.cpp has no norm inside each projection" if spec.input_norm_epsilon else None


class _TypeChooser:
    """Chooses each tensor's type. The variant applies to projections and ternary tables; the rest stay as they are."""

    def __init__(self, spec: DecoderSpec, ternary: bool, variant: str | None) -> None:
        self._spec = spec
        self._variant = variant
        self._forks_only = _fork_reason(spec)
        if reason := self._forks_only:
            require(ternary, f"{reason}, and the forks' I2_S holds only ternary weights; {REMEDY}")
            require(variant in (None, "I2_S"), f"{reason}; --to gguf:I2_S writes it for the forks that can")
            self._variant = "I2_S"
        ruinous = f"this model is not ternary, and {variant} would ruin it; use --to gguf:Q4_0 or --to gguf:Q8_0"
        require(ternary or variant not in TERNARY_TYPES, ruinous)
        self.projections: Counter[str] = Counter()
        self._used: set[str] = set()

    def choose(self, parameter: Parameter, tensor: Tensor) -> str:
        variant = self._variant
        ternary = tensor.precision is Precision.T1_58
        if not parameter.is_matrix:
            name = "F32"
        elif parameter.role == "table":
            name = self._default(tensor)
            if ternary and variant == "I2_S":  # which cannot be looked up by row
                name = name if name == "F32" else "F16"
            elif ternary and variant and not obstacle(tensor, variant):
                name = variant
        else:
            name = variant if variant and (ternary or variant not in TERNARY_TYPES) else self._default(tensor)
            if reason := obstacle(tensor, name):
                raise TernkitError(f"{name} cannot hold it: {reason}; {self._alternative(tensor)}")
            self.projections[name] += 1
        self._used.add(name)
        return name

    def _default(self, tensor: Tensor) -> str:
        """The natural type, but Q4_0 (as in llama-quantize) for odd rows whose scales do not need the recent Q2_0."""
        name = natural_type(tensor)
        grouped = tensor.scales and tensor.scales.group < tensor.shape[1]
        return "Q4_0" if name == "Q2_0" and not grouped and name not in self._used else name

    def _alternative(self, tensor: Tensor) -> str:
        if self._forks_only:
            return f"no other type will do, as {self._forks_only}; {REMEDY}"
        return f"the nearest type that can is {natural_type(tensor)}, and plain --to gguf finds one for each tensor"

    def remarks(self) -> list[str]:
        remarks = [remark for name, remark in _RUNTIME_REMARKS.items() if name in self._used]
        if not self._variant:
            counts = ", ".join(f"{count} {name}" for name, count in self.projections.most_common())
            remarks.insert(0, f"The projections' types: {counts}.")
        if self._spec.activation == "relu2":
            remarks.append("Check that the runtime applies relu2: bitnet.cpp of July 2026 applies SiLU.")
        elif self._spec.int8_inputs and "I2_S" not in self._used:
            remarks.append(_BLOCK_ROUNDING)
        return remarks
