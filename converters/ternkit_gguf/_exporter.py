"""Writes a language model under the architecture that computes it, one tensor at a time."""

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
    TransformerSpec,
    about,
    notes,
    require,
)
from ternkit_gguf._architectures import BITNET_B158, Architecture, nearest_architecture
from ternkit_gguf._encoding import TERNARY_TYPES, encode, natural_type, obstacle
from ternkit_gguf._importer import ModelFile
from ternkit_gguf._layout import Layout, with_rows
from ternkit_gguf._spec import WHOLE_CONTEXT, parts_of
from ternkit_gguf._spec_keys import REMEDY, spec_keys
from ternkit_gguf._text_keys import text_keys

# general.file_type, by the type of most projections
_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7, "Q5_0": 8, "BF16": 32, "TQ1_0": 36, "TQ2_0": 37, "Q2_0": 41}
_FILE_TYPES |= {"I2_S": 40, "PQ2_0": 141, "PTQ1_0": 143}  # in the forks
_RUNTIME_REMARKS = {
    "Q2_0": "Q2_0 needs a recent llama.cpp; --to gguf:Q4_0 holds the same weights for an older one.",
    "PQ2_0": "PQ2_0 runs in PrismML's fork, not in llama.cpp itself.",
    "PTQ1_0": "PTQ1_0 runs in PrismML's fork, not in llama.cpp itself.",
    "I2_S": "I2_S runs in forks such as bitnet.cpp, not in llama.cpp itself.",
}
_OLD_BUILDS = "Warning: older builds of llama.cpp, such as 9222, ignore this model's rotation and print nonsense."
_BLOCK_ROUNDING = "llama.cpp rounds inputs per block, not per token as in training, so logits differ a little."


class CheckedArray(np.ndarray):
    """Reports a full disk. numpy's `tofile`, which the library calls, misses it for small arrays and never names it."""

    def tofile(self, stream: Any) -> None:  # type: ignore[override]
        stream.write(np.ascontiguousarray(self).data)


def write_model(source: Source, path: Path, variant: str | None) -> Mapping[str, Tensor]:
    model = source.spec
    require(model.network().takes_tokens, f"GGUF holds language models, not a classifier; {REMEDY}")
    if type(model) is not DecoderSpec and type(model) is not TransformerSpec:
        raise TernkitError(f"ternkit cannot write a model of architecture {model.architecture} as GGUF; {REMEDY}")
    spec = parts_of(model)
    architecture = nearest_architecture(spec)
    layout = Layout(spec, architecture)
    metadata, factors = spec_keys(model, architecture, layout)
    chooser = _TypeChooser(spec, architecture, source.profile.param is Precision.T1_58, variant)
    metadata |= text_keys(source.text, spec.vocabulary)

    # The header names each tensor's type, so the library holds the tensors in a file until that is written.
    writer = gguf.GGUFWriter(path, architecture.name, use_temp_file=True)
    changed = []
    with closing(writer), tempfile.SpooledTemporaryFile(1, dir=str(path.parent)) as writer.temp_file:
        for stored, values in factors.items():
            writer.add_tensor(stored, np.array(values, np.float32).view(CheckedArray))
        for stored in layout.members:
            changed += _add_tensor(writer, stored, source, layout, chooser)
        writer.add_file_type(_FILE_TYPES[chooser.projections.most_common(1)[0][0]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_keys(writer, metadata)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    for remark in chooser.remarks():
        notes.info(remark)
    if WHOLE_CONTEXT in metadata:
        window = metadata[f"{architecture.name}.context_length"]
        notes.info(f"llama.cpp ignores this model's window, so the file gives it a context of only {window} tokens.")
    if spec.rotation:
        notes.warning(_OLD_BUILDS)
    return LazyWeights(changed, ModelFile(path).tensor) if changed else {}


def _add_tensor(
    writer: gguf.GGUFWriter, stored: str, source: Source, layout: Layout, chooser: "_TypeChooser"
) -> list[str]:
    """Adds one tensor of the file, and returns the names of those parameters in it whose values have changed."""
    members = layout.members[stored]
    tensors = {}
    changed = []
    for parameter in members:
        tensor = source.weights[parameter.name]
        with about(f"tensor {parameter.name}"):
            tensors[parameter.name], exact = layout.for_file(parameter.name, tensor)
        if not exact:
            changed.append(parameter.name)

    data = None
    with about(f"tensor {members[0].name}"):
        kind = chooser.choose(members[0], list(tensors.values()))
        for name, tensor in tensors.items():
            rows = layout.rows(name)
            if len(members) == 1:
                encoded = encode(with_rows(tensor, None if rows is None else np.argsort(rows)), kind)
                data = encoded.data
            else:  # each row has its own blocks, so the parameters can be joined as bytes
                encoded = encode(tensor, kind)
                if data is None:
                    data = np.empty_like(encoded.data, shape=(layout.shape(stored)[0], encoded.data.shape[1]))
                data[rows] = encoded.data
            if not encoded.exact:
                changed.append(name)
    assert data is not None
    # For int8 the library takes the shape as it is, and so any type's number.
    writer.add_tensor(stored, data.view(np.int8, CheckedArray), layout.shape(stored), encoded.type)  # type: ignore[arg-type]
    return changed


def _add_keys(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        if key != "general.architecture" and value not in (None, "", []):
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def _fork_reason(spec: TransformerSpec, architecture: Architecture) -> str | None:
    """Why only a fork, and so only the forks' type, can run a model."""
    if architecture is BITNET_B158:
        return "llama.cpp runs BitNet with SiLU, and this model needs relu2"
    has_input_norms = spec.int8_inputs and spec.int8_inputs.norm_epsilon
    return "llama.cpp has no norm inside each projection" if has_input_norms else None


class _TypeChooser:
    """Chooses each tensor's type. The variant applies to projections and ternary tables; the rest stay as they are."""

    def __init__(self, spec: TransformerSpec, architecture: Architecture, ternary: bool, variant: str | None) -> None:
        self._spec = spec
        self._architecture = architecture
        self._variant = variant
        self._forks_only = _fork_reason(spec, architecture)
        if reason := self._forks_only:
            require(ternary, f"{reason}, and the forks' I2_S holds only ternary weights; {REMEDY}")
            require(variant in (None, "I2_S"), f"{reason}; --to gguf:I2_S writes it for the forks that can")
            self._variant = "I2_S"
        ruinous = f"this model is not ternary, and {variant} would ruin it; use --to gguf:Q4_0 or --to gguf:Q8_0"
        require(ternary or variant not in TERNARY_TYPES, ruinous)
        self.projections: Counter[str] = Counter()
        self._used: set[str] = set()

    def choose(self, parameter: Parameter, tensors: list[Tensor]) -> str:
        """One type for the `tensors` that the file joins into one. The first is that of `parameter`."""
        names = {self._choose_one(parameter, tensor) for tensor in tensors}
        require(len(tensors) == 1 or "I2_S" not in names, "I2_S cannot join it with others; use plain --to gguf")
        if len(names) == 1:
            name = names.pop()
        else:
            fit = all(tensor.scales and not obstacle(tensor, "Q8_0") for tensor in tensors)
            name = "Q8_0" if fit else "F32"
        if parameter.role == "linear":
            self.projections[name] += 1
        self._used.add(name)
        return name

    def _choose_one(self, parameter: Parameter, tensor: Tensor) -> str:
        variant = self._variant
        ternary = tensor.precision is Precision.T1_58
        if not parameter.is_matrix:
            return "F32"
        if parameter.role == "table":
            name = self._default(tensor)
            if ternary and variant == "I2_S":  # which cannot be looked up by row
                return name if name == "F32" else "F16"
            return variant if ternary and variant and not obstacle(tensor, variant) else name
        name = variant if variant and (ternary or variant not in TERNARY_TYPES) else self._default(tensor)
        if reason := obstacle(tensor, name):
            raise TernkitError(f"{name} cannot hold it: {reason}; {self._alternative(tensor)}")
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
        if self._architecture is BITNET_B158:
            remarks.append("Check that the runtime applies relu2: bitnet.cpp of July 2026 applies SiLU.")
        elif self._spec.int8_inputs and "I2_S" not in self._used:
            remarks.append(_BLOCK_ROUNDING)
        return remarks
