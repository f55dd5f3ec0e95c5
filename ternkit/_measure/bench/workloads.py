"""The ops and layers that `layer_bench` times."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import msgspec

from ternkit._base import require, validated
from ternkit._networks import MAX_WIDTH
from ternkit._networks.attention import Attention, AttentionSpec
from ternkit._networks.blocks import Block, BlockSpec
from ternkit._networks.cnn import Conv2d, Convolution, Pool2d, Pooling, describe_image, image_after
from ternkit._networks.feed_forward import FeedForward, FeedForwardSpec
from ternkit._networks.layers import BatchNorm, Layer, Linear, Norm, Parameter, input_block
from ternkit._networks.parts import Int8Inputs, NormSpec
from ternkit._networks.positions import RopeSpec, rope_table
from ternkit._program import Buffer, Builder, CacheShape, Program, ops, with_buffers, with_weights
from ternkit._tensors import Precision, Profile, Tensor
from ternkit._training.gradients import Backward

DEFAULT_SIZES = {
    "m": (1024, "Ops: outputs of a product."),
    "k": (1024, "Ops: inputs."),
    "n": (1024, "Ops: tokens."),
    "group": (0, "Inputs per scale of ternary weights; 0 is a whole row."),
    "in": (1024, "linear: inputs."),
    "out": (1024, "linear: outputs."),
    "dmodel": (1024, "Layers: width."),
    "dff": (4096, "Layers: feed-forward width."),
    "heads": (8, "Layers: query heads."),
    "kv_heads": (0, "Layers: key-value heads; 0 is one per query head."),
    "batch": (1, "Layers: sequences or images."),
    "seq": (128, "Layers: tokens per sequence."),
    "depth": (0, "Layers: tokens in the cache before them."),
    "side": (32, "Images: height and width."),
    "channels": (32, "Images: channels."),
    "filters": (32, "conv2d: channels of its result."),
    "kernel": (3, "conv2d: side of its kernel."),
    "stride": (1, "conv2d: stride."),
    "padding": (0, "conv2d: zeros around an image."),
}
_MAX_VALUES = 1 << 30  # of one matrix or buffer
_Emitter = Callable[[Builder, Buffer], Buffer]
_Part = TypeVar("_Part", AttentionSpec, FeedForwardSpec)


@dataclass
class Sizes:
    """The sizes asked for. It records which were read, to refuse an option without effect."""

    given: dict[str, int]
    _used: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> int:
        self._used.add(name)
        return self.given.get(name, DEFAULT_SIZES[name][0] if name in DEFAULT_SIZES else 0)

    def check_all_used(self) -> None:
        unused = [f"--{name.replace('_', '-')}" for name in self.given if name not in self._used]
        require(not unused, f"{', '.join(unused)} would change nothing in the chosen ops and layers")


@dataclass
class Workload:
    """One op or layer to time: how to emit it, and the sizes of its input, weights and cache."""

    shape: str  # for the report
    emit: _Emitter
    width: int  # of the input
    tokens: int
    parameters: list[Parameter] = field(default_factory=list)
    precision: Precision = Precision.F32  # of the linear parameters
    group: int = 0
    sequences: int = 1
    depth: int = 0
    cache: CacheShape | None = None
    positions: int = 1  # at which a convolution uses its weight in each row
    counts_flops: bool = True
    tolerance: float = 1e-4  # int8 rounding of computed values makes whole layers noisier
    name: str = ""
    backward: bool = False  # the backward pass follows, and the result is the gradient of the input

    @property
    def has_products(self) -> bool:
        return any(parameter.role == "linear" for parameter in self.parameters)

    @property
    def cache_bytes(self) -> int:
        cache = self.cache  # keys and values, in f16
        return 4 * cache.slots * cache.capacity * cache.kv_heads * cache.head_dim if cache else 0

    @property
    def flops(self) -> int:
        products = sum(math.prod(p.shape) for p in self.parameters if p.role == "linear")
        seen = 2 * self.depth + self.tokens // self.sequences + 1  # twice the keys that a token sees, on average
        attention = self.width * seen if self.cache else 0
        passes = 3 if self.backward else 1  # a product has two more for its gradients
        return passes * 2 * self.tokens * (products * self.positions + attention)

    def program(self, copies: list[dict[str, Tensor]], runs: int) -> Program:
        """Repeats it over `copies` of the weights. Runs alternate between two inputs, or a backend would fuse them."""
        once = Builder(copies[0], profile=Profile(self.precision), training=self.backward)
        x = once.input(self.width)
        other = once.input(self.width)
        result = self._with_backward(once, x) if self.backward else self.emit(once, x)
        repeated: list[ops.Op] = []
        for run in range(runs):
            buffers = {op.out: replace(op.out, name=f"{op.out.name}#{run}") for op in once.ops}
            buffers |= {each: each for each in once.inputs} | {x: other if run % 2 else x}
            repeated += [_repeated(op, buffers, run % len(copies)) for op in once.ops]
        copies = [{**once.weights, **copy} for copy in copies]  # with any constants of the backward pass
        weights = {f"{name}#{i}": tensor for i, copy in enumerate(copies) for name, tensor in copy.items()}
        return Program(tuple(repeated), weights, tuple(once.inputs), buffers[result])

    def _with_backward(self, b: Builder, x: Buffer) -> Buffer:
        """Emits both passes, from a gradient that is one more input. Returns the gradient of x."""
        y = self.emit(b, x)
        trained = [parameter.name for parameter in self.parameters if parameter.role not in ("mean", "variance")]
        backward = Backward(b, trained, Precision.F16, inputs=[x])
        backward.emit(y, b.input(y.width))
        return backward.of_input(x)

    @staticmethod
    def named(name: str, sizes: Sizes) -> "Workload":
        workload = (OPS | LAYERS)[name](sizes)
        workload.name = name
        if name in LAYERS and sizes["backward"]:
            require(not workload.depth, "the backward pass takes whole sequences; leave out --depth")
            workload.backward = True
            workload.tolerance = max(workload.tolerance, 1e-3)
        widest = max([workload.width, *(size for parameter in workload.parameters for size in parameter.shape)])
        values = [
            widest * (workload.tokens + workload.depth * workload.sequences),
            *(workload.tokens * workload.positions * max(p.shape) for p in workload.parameters),
            *(math.prod(p.shape) for p in workload.parameters),
        ]
        require(
            widest <= MAX_WIDTH and max(values) <= _MAX_VALUES,
            f"{name}: widths go up to {MAX_WIDTH}, and arrays up to 2^30 values",
        )
        return workload


def _repeated(op: ops.Op, buffers: dict[Buffer, Buffer], copy: int) -> ops.Op:
    """`op` on other buffers, and on one copy of the weights."""
    written = {field: f"{name}#{copy}" for field in op._writes if (name := getattr(op, field))}
    op = with_buffers(with_weights(op, lambda name: f"{name}#{copy}"), buffers.__getitem__)
    return replace(op, out=buffers[op.out], **written)


def _product(precision: Precision, block: int, sizes: Sizes, transposed: bool = False, flops: bool = True) -> Workload:
    """A product that rounds each `block` of inputs to int8: 0 is none, -1 a whole token."""
    m = sizes["m"]
    k = sizes["k"]
    n = sizes["n"]
    precision = Precision.F16 if precision is Precision.F32 and sizes["f16"] else precision
    group = sizes["group"] if precision is Precision.T1_58 else block

    def emit(b: Builder, x: Buffer) -> Buffer:
        if transposed:
            return b.emit(ops.MatMulTransposed, k, x, "weight")
        return b.emit(ops.MatMul, m, x, "weight", None, k if block < 0 else block)

    weight = Parameter("weight", (m, k), "linear")
    width = m if transposed else k
    return Workload(f"{m}x{k} {precision}, n={n}", emit, width, n, [weight], precision, group, counts_flops=flops)


def _rowwise(emit: _Emitter, sizes: Sizes) -> Workload:
    return Workload(f"k={sizes['k']}, n={sizes['n']}", emit, sizes["k"], sizes["n"])


def _gather(sizes: Sizes) -> Workload:
    table = Parameter("table", (sizes["n"], sizes["k"]), "table")
    workload = _rowwise(lambda b, x: b.emit(ops.Gather, x.width, table.name, by_position=True), sizes)
    workload.parameters = [table]
    return workload


OPS: dict[str, Callable[[Sizes], Workload]] = {
    "matmul": partial(_product, Precision.F32, 0),
    "matmul_q": partial(_product, Precision.T1_58, 0),
    "matmul_q_t": partial(_product, Precision.T1_58, 0, transposed=True),
    "matmul_q_i8": partial(_product, Precision.T1_58, -1),
    "matmul_q_bw": partial(_product, Precision.T1_58, 0, flops=False),
    "matmul_q_t_bw": partial(_product, Precision.T1_58, 0, transposed=True, flops=False),
    "matmul_q_i8_bw": partial(_product, Precision.T1_58, -1, flops=False),
    "matmul_q_blocks": partial(_product, Precision.T1_58, input_block(Precision.T1_58)),
    "matmul_i4": partial(_product, Precision.I4, input_block(Precision.I4)),
    "matmul_i8": partial(_product, Precision.I8, input_block(Precision.I8)),
    "gather": _gather,
    "add": partial(_rowwise, lambda b, x: b.emit(ops.Add, x.width, x, x)),
    "round_f16": partial(_rowwise, lambda b, x: b.rounded(x, Precision.F16)),
    "round_i8": partial(_rowwise, lambda b, x: b.rounded(x, Precision.I8)),
    "gelu": partial(_rowwise, lambda b, x: b.emit(ops.Activate, x.width, x, None, "gelu")),
    "relu2": partial(_rowwise, lambda b, x: b.emit(ops.Activate, x.width, x, x, "relu2")),
}


def _weights(sizes: Sizes) -> tuple[Precision, int]:
    """The precision of a layer's weights, and their inputs per scale."""
    return (Precision.F16, 0) if sizes["f16"] else (Precision.T1_58, sizes["group"])


def _layer(sizes: Sizes, layer: Layer | None, emit: _Emitter, width: int, shape: str) -> Workload:
    batch = sizes["batch"]
    seq = sizes["seq"]
    parameters = [*layer.parameters()] if layer else []
    workload = Workload(f"{shape}, {batch}x{seq} tokens", emit, width, batch * seq, parameters, sequences=batch)
    if workload.has_products:
        workload.precision, workload.group = _weights(sizes)
        workload.tolerance = 0.02
    return workload


def _attention_spec(sizes: Sizes) -> AttentionSpec:
    width = sizes["dmodel"]
    heads = sizes["heads"]
    require(width % heads == 0, f"{heads} heads do not divide --dmodel {width}")
    fields = {"heads": heads, "kv_heads": sizes["kv_heads"] or heads, "head_dim": width // heads}
    return validated(fields | {"rope": {"columns": width // heads}}, AttentionSpec)


def _as_bitnet(sizes: Sizes, spec: _Part, **more: str) -> _Part:
    """`spec` with BitNet's sub-norm and `more`. With --f16 it stays a Llama's."""
    return spec if sizes["f16"] else msgspec.structs.replace(spec, sub_norm=NormSpec(), **more)


def _ffn_spec(sizes: Sizes) -> FeedForwardSpec:
    return _as_bitnet(sizes, validated({"width": sizes["dff"]}, FeedForwardSpec), activation="relu2")


def _int8_inputs(sizes: Sizes) -> Int8Inputs | None:
    return None if sizes["f16"] else Int8Inputs()


def _rope_table(b: Builder, spec: AttentionSpec) -> Buffer:
    return rope_table(b, RopeSpec(columns=spec.head_dim))


def _attending(sizes: Sizes, spec: AttentionSpec, layer: Layer | None, emit: _Emitter) -> Workload:
    width = sizes["dmodel"]
    depth = sizes["depth"]
    workload = _layer(sizes, layer, emit, width, f"{width}, {spec.heads}/{spec.kv_heads} heads, depth {depth}")
    workload.depth = depth
    workload.cache = CacheShape(1, spec.kv_heads, spec.head_dim, sizes["batch"], depth + sizes["seq"], Precision.F16)
    return workload


def _linear(sizes: Sizes) -> Workload:
    layer = Linear("linear", sizes["out"], sizes["in"], bias=True)
    return _layer(sizes, layer, layer, sizes["in"], f"{sizes['out']}x{sizes['in']}")


def _norm(make: Callable[[int], Norm | BatchNorm], sizes: Sizes) -> Workload:
    layer = make(sizes["dmodel"])
    return _layer(sizes, layer, layer, sizes["dmodel"], str(sizes["dmodel"]))


def _swiglu(sizes: Sizes) -> Workload:
    width = sizes["dff"]
    return _layer(sizes, None, lambda b, x: b.emit(ops.Activate, width, x, x, "silu"), width, str(width))


def _rope(sizes: Sizes) -> Workload:
    spec = _attention_spec(sizes)
    width = sizes["dmodel"]
    return _layer(sizes, None, lambda b, x: b.emit(ops.Rope, width, x, _rope_table(b, spec)), width, str(width))


def _causal_attention(sizes: Sizes) -> Workload:
    spec = _attention_spec(sizes)

    def emit(b: Builder, x: Buffer) -> Buffer:
        keys = b.emit(ops.Slice, spec.kv_heads * spec.head_dim, x, 0)
        return b.emit(ops.Attention, x.width, x, keys, keys, 0, spec.head_dim)

    return _attending(sizes, spec, None, emit)


def _mha(sizes: Sizes) -> Workload:
    spec = _as_bitnet(sizes, _attention_spec(sizes))
    layer = Attention("attention", spec, sizes["dmodel"], _int8_inputs(sizes))
    return _attending(sizes, spec, layer, lambda b, x: layer(b, x, _rope_table(b, spec)))


def _feedforward(sizes: Sizes) -> Workload:
    width = sizes["dmodel"]
    layer = FeedForward("ffn", _ffn_spec(sizes), width, _int8_inputs(sizes))
    return _layer(sizes, layer, layer, width, f"{width}x{sizes['dff']}")


def _block(sizes: Sizes) -> Workload:
    spec = _as_bitnet(sizes, _attention_spec(sizes))
    layer = Block(BlockSpec(mixer=spec, ffn=_ffn_spec(sizes)), sizes["dmodel"], 0, _int8_inputs(sizes))
    return _attending(sizes, spec, layer, lambda b, x: layer(b, x, _rope_table(b, spec)))


def _on_images(sizes: Sizes, stage: Convolution | Pooling) -> Workload:
    image = sizes["side"], sizes["side"], sizes["channels"]
    window = stage.window(image)
    result = image_after(stage, image)
    layer = Conv2d("conv", stage.channels, window) if isinstance(stage, Convolution) else Pool2d(window, largest=True)
    shape = f"{describe_image(image)} to {describe_image(result)}, kernel {stage.kernel}, {sizes['batch']} images"
    workload = Workload(shape, layer, math.prod(image), sizes["batch"], [*layer.parameters()])
    workload.positions = math.prod(window.positions)
    if workload.has_products:
        workload.precision, workload.group = _weights(sizes)
    return workload


def _conv2d(sizes: Sizes) -> Workload:
    fields = {name: sizes[name] for name in ("kernel", "stride", "padding")}
    return _on_images(sizes, validated(fields | {"channels": sizes["filters"]}, Convolution))


LAYERS: dict[str, Callable[[Sizes], Workload]] = {
    "linear": _linear,
    "swiglu": _swiglu,
    "layernorm": partial(_norm, lambda width: Norm("norm", width, "layer", 1e-5)),
    "rmsnorm": partial(_norm, lambda width: Norm("norm", width, "rms", 1e-5)),
    "batchnorm": partial(_norm, lambda width: BatchNorm("norm", width, 1e-5)),
    "rope": _rope,
    "causal_attn": _causal_attention,
    "mha": _mha,
    "feedforward": _feedforward,
    "gpt_block": _block,
    "conv2d": _conv2d,
    "maxpool2d": partial(_on_images, stage=Pooling("max")),
}
