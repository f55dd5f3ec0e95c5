"""Where a model's parameters lie in a file's tensors, and in what order."""

import math
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ternkit.plugin import (
    AttentionSpec,
    DeltaNetSpec,
    Parameter,
    Scales,
    Tensor,
    TransformerSpec,
    parameters_of,
    require,
    row_blocks,
)
from ternkit_gguf._architectures import PHI3, QWEN35, Architecture

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

# Applied in order to a parameter's name, after the architecture's own.
_RENAMES = [
    (r"^embedding$", EMBEDDING),
    (r"^positions$", "position_embd.weight"),
    (r"^norm\.", "output_norm."),
    (r"^head\.", "output."),
    (r"^blocks\.", "blk."),
    (r"\.delta\.(qkv|gate)\.", r".attn_\1."),
    (r"\.delta\.decay\.weight", ".ssm_alpha.weight"),
    (r"\.delta\.decay\.bias", ".ssm_dt.bias"),
    (r"\.delta\.log_rate", ".ssm_a"),
    (r"\.delta\.conv\.", ".ssm_conv1d."),
    (r"\.delta\.o\.", ".ssm_out."),
    (r"\.delta\.", ".ssm_"),
    (r"\.attention\.gate\.", ".attention.q."),
    (r"\.attention\.o\.", ".attention.output."),
    (r"\.ffn\.router\.", ".ffn_gate_inp."),
    (r"\.norm\.", "_norm_in."),
    (r"\.attention_post_norm\.", ".post_attention_norm."),
    (r"\.ffn_post_norm\.", ".post_ffw_norm."),
    (r"\.attention[._]", ".attn_"),
    (r"\.ffn\.", ".ffn_"),
    (r"\.gain$", ".weight"),
    (r"\.shift$", ".bias"),
]
_OWN_RENAMES = {QWEN35: [(r"\.ffn_norm\.", ".post_attention_norm.")], PHI3: [(r"\.ffn\.gate\.", ".ffn.up.")]}
_EXPERTS = (r"\.ffn\.(gate|up|down)\.", r".ffn_\1_exps.")
# Tensors that a file may have as one.
_FUSIONS = [
    (r"\.attn_(qkv|gate)\.", ".attn_qkv_gate."),
    (r"\.attn_[qkv]\.", ".attn_qkv."),
    (r"\.ssm_(beta|alpha)\.", ".ssm_beta_alpha."),
]
# The order of the layers that share a tensor.
_RANKS = {layer: rank for rank, layer in enumerate(["qkv", "q", "gate", "k", "v", "up", "beta", "decay"])}
_GROUP_STEP = 16  # a group of inputs that share a scale is a multiple of this


class Layout:
    """The tensors of a model's file. `present` names those of a file that exists, which may have fused some."""

    def __init__(self, spec: TransformerSpec, architecture: Architecture, present: Collection[str] = ()) -> None:
        self._architecture = architecture
        self._blocks = spec.each_block()
        self._rotated = set(spec.rotation.layers if spec.rotation else ())
        self.parameters = {parameter.name: parameter for parameter in parameters_of(spec)}
        self.stored_names = {name: self._stored_name(name, present) for name in self.parameters}
        self.members: dict[str, list[Parameter]] = {}  # the parameters in each tensor, first rows first
        for name, stored in self.stored_names.items():
            self.members.setdefault(stored, []).append(self.parameters[name])
        for members in self.members.values():
            if len(members) > 1:
                members.sort(key=lambda parameter: _RANKS.get(parameter.name.split(".")[3], 0))

    def _stored_name(self, name: str, present: Collection[str]) -> str:
        architecture = self._architecture
        own = [_EXPERTS] if architecture.experts else _OWN_RENAMES.get(architecture, [])
        for pattern, replacement in own + _RENAMES:
            name = re.sub(pattern, replacement, name)
        for pattern, replacement in _FUSIONS:
            fused = re.sub(pattern, replacement, name)
            if fused != name and (fused in present if present else architecture.fused_qkv):
                return fused
        return name

    def shape(self, stored: str) -> tuple[int, ...]:
        """A tensor's shape, rows first. A vector has one length, and experts have three."""
        first = self.members[stored][0]
        rows = sum(map(_height, self.members[stored]))
        if not (first.is_matrix or first.role == "dense"):
            return (rows,)
        cols = math.prod(first.shape) // _height(first)
        if "_exps." in stored and (experts := self._blocks[_layer(first.name)].ffn.experts):
            return (experts.count, rows // experts.count, cols)
        return (rows, cols)

    def rows(self, name: str) -> np.ndarray | None:
        """For each of a parameter's rows, its number in the stored tensor. None if the two are the same."""
        parameter = self.parameters[name]
        members = self.members[self.stored_names[name]]
        places = self._own_order(parameter)
        if len(members) == 1:
            return places
        places = np.arange(_height(parameter)) if places is None else places
        mixer = self._blocks[_layer(name)].mixer
        if isinstance(mixer, AttentionSpec) and mixer.gated and re.search(r"\.attention\.(q|gate)\.", name):
            # Each head's query is followed by its gate.
            return places + (places // mixer.head_dim + (".gate." in name)) * mixer.head_dim
        return places + sum(map(_height, members[: members.index(parameter)]))

    def _own_order(self, parameter: Parameter) -> np.ndarray | None:
        """Where the file moves a parameter's rows among themselves, if it does."""
        name = parameter.name
        mixer = self._blocks[_layer(name)].mixer if name.startswith("blocks.") else None
        height = _height(parameter)
        if isinstance(mixer, AttentionSpec):
            if self._architecture.paired_rope and re.search(r"\.attention\.[qk]\.(weight|bias)$", name):
                # A head's row j + p * head_dim / 2 is stored as its row 2j + p.
                return np.arange(height).reshape(-1, mixer.head_dim // 2, 2).swapaxes(1, 2).ravel()
        elif mixer and mixer.value_heads > mixer.key_heads:
            if re.search(r"\.delta\.(qkv|conv|gate)\.weight", name):
                values = _tiled(mixer, mixer.value_dim)
                before = height - len(values)  # the queries and keys, which stay
                return np.concatenate([np.arange(before), before + values])
            if re.search(r"\.delta\.(decay|beta|log_rate)", name):
                return _tiled(mixer, 1)
        return None

    def _tiled_inputs(self, name: str) -> DeltaNetSpec | None:
        """The mixer whose value heads are this parameter's columns, if the file tiles them. A rotation forbids it."""
        if not name.endswith(".delta.o.weight") or name.removesuffix(".weight") in self._rotated:
            return None
        mixer = self._blocks[_layer(name)].mixer
        return mixer if isinstance(mixer, DeltaNetSpec) and mixer.value_heads > mixer.key_heads else None

    def from_file(self, name: str, stored: Tensor) -> Tensor:
        """A parameter, out of the tensor that holds it. A vector comes as (n, 1)."""
        tensor = with_rows(stored, self.rows(name))
        if mixer := self._tiled_inputs(name):
            return _with_heads(tensor, _tiled(mixer, 1))
        if name.endswith(".conv.weight"):
            return Tensor.from_floats(tensor.data.T)
        if name.endswith(".log_rate"):
            require((tensor.floats() < 0).all(), "its rates of decay must be negative")
            return Tensor.from_floats(_log_rates(tensor.floats()))
        return tensor

    def for_file(self, name: str, tensor: Tensor) -> tuple[Tensor, bool]:
        """A parameter as the file holds it, but for the order of its rows; and whether it reads back unchanged."""
        if mixer := self._tiled_inputs(name):
            return _with_heads(tensor, np.argsort(_tiled(mixer, 1))), True
        if name.endswith(".conv.weight"):
            return Tensor.from_floats(tensor.data.T), True
        if name.endswith(".log_rate"):
            with np.errstate(over="ignore"):
                rates = -np.exp(tensor.floats().astype(np.float64)).astype(np.float32)
            require(np.isfinite(rates).all() and rates.all(), "its exponential is out of f32's range")
            return Tensor.from_floats(rates), np.array_equal(_log_rates(rates), tensor.floats())
        return tensor, True


def _layer(name: str) -> int:
    return int(name.split(".")[1])


def _height(parameter: Parameter) -> int:
    """The rows that a parameter takes in the file, which has a convolution transposed."""
    return parameter.shape[1] if parameter.name.endswith(".conv.weight") else parameter.shape[0]


def _log_rates(negative_rates: np.ndarray) -> np.ndarray:
    return np.log(-negative_rates.astype(np.float64)).astype(np.float32)


def _tiled(mixer: DeltaNetSpec, size: int) -> np.ndarray:
    """The stored place of each of the value heads' `size` numbers. Key head m's rth is stored as r * key_heads + m."""
    return np.arange(mixer.value_heads * size).reshape(-1, mixer.key_heads, size).swapaxes(0, 1).ravel()


def with_rows(tensor: Tensor, rows: np.ndarray | None) -> Tensor:
    """The tensor that has these of `tensor`'s rows, or all of them for None."""
    if rows is None:
        return tensor
    scales = tensor.scales
    if scales and len(scales.values) > 1:
        scales = replace(scales, values=scales.values[rows])
    return Tensor(tensor.precision, (len(rows), tensor.shape[1]), tensor.data[rows], scales)


def _with_heads(tensor: Tensor, heads: np.ndarray) -> Tensor:
    """Cuts the columns into as many runs as there are `heads`, and takes the runs in that order."""
    rows, cols = tensor.shape

    def moved(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), len(heads), -1).take(heads, axis=1).reshape(len(values), -1)

    scales = tensor.scales
    if not scales:
        return Tensor.from_floats(moved(tensor.data))
    if scales.group < cols:
        group = math.gcd(scales.group, cols // len(heads))  # so that no group lies in two heads
        if group % _GROUP_STEP:
            return Tensor.from_floats(moved(tensor.floats()))
        grid = scales.values.repeat(scales.group // group, axis=1)[:, : cols // group]
        scales = Scales(moved(grid), group, scales.divide)
    codes = np.empty(tensor.shape, np.int8)
    for block in row_blocks(rows, cols):
        codes[block] = moved(tensor.codes(block))
    return Tensor.from_codes(tensor.precision, codes, scales)
