"""Programs and models of random shapes, on which a backend must agree with `reference`, and with itself on one thread.

A seed fixes everything. A trial takes a generator and a backend, and returns its results, each with a tolerance.
"""

import math
from dataclasses import replace
from typing import get_args
from unittest import mock

import numpy as np

from chooser import FLOATS, Chooser
from ternkit._model import Model
from ternkit._networks.architecture import parameters_of
from ternkit._networks.cnn import CnnSpec, Convolution, Pooling, image_after
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.mlp import Activation, MlpSpec, Normalization
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.backend import CacheShape
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._program.reference import ReferenceBackend
from ternkit._runtime.runtime import Runtime
from ternkit._tensors.precision import Precision, Profile
from ternkit._tensors.tensor import Tensor
from ternkit._training.data.examples import Batch, sequences
from ternkit._training.gradients import gradient_of
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options
from ternkit._training.trainer import Trainer
from ternkit._weights.conversion import Conversion
from ternkit._weights.latents import trainable
from ternkit._weights.source import Source
from ternkit._weights.synthetic import random_weights

INTEGERS = [Precision.T1_58, Precision.T1_58, Precision.I4, Precision.I5, Precision.I6, Precision.I8]
CACHES = [Precision.F32, Precision.F16, Precision.I8]
FUNCTIONS = get_args(ops.Function)
ELEMENTWISE = get_args(ops.ElementwiseFunction)
OPTIMIZERS = get_args(ops.Optimizer) + get_args(ops.BlockOptimizer)
TIGHT = 2e-5
DEEP = 5e-4
COARSE = 5e-3
ROUNDED = 0.1  # a sum's last bit can tip a value that is then rounded to 8 bits
OWN = math.inf  # only compared between thread counts
EPSILON = 0.1  # a smaller one lets the norm of two or three values magnify their last bits


def run(rng, backend, b, results, tokens, **indices):
    """On random inputs. The results are joined by ops, so that they lie in the backend's own buffers."""
    *starts, width = np.cumsum([0, *(x.width for x in results)]).tolist()
    joined, *others = (b.emit(ops.Pad, width, x, start) for x, start in zip(results, starts, strict=True))
    for other in others:
        joined = b.emit(ops.Add, width, joined, other)
    order = np.arange(tokens, dtype=np.int32)
    inputs = tuple(rng.floats(tokens, x.width) for x in b.inputs)
    step = replace(Step(0 * order, 0 * order, order, order, inputs), **indices)
    executable = backend.compile(b.finish(joined))
    result = executable.run(step, None)
    backend.fetch(b.weights.values())
    if rng.random() < 0.1 and all(op.out.width for op in b.ops):  # these may give anything, but must not crash
        for x in inputs:
            x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -3e38
        executable.run(step, None)
    return result


def products(rng, backend, large=False):
    """Several weights on one input, which the CPU fuses."""
    rows, cols, tokens = rng.sizes(2_000_000, 4100, 1100, 400)
    precision = rng.pick(FLOATS + 2 * INTEGERS)
    block = rng.pick([0, cols, cols, 16, 32, 48, 128, 256, 512])
    if large:
        cols = rng.size(600)
        tokens = rng.pick([9, 62]) + rng.size(130)
        rows = rng.pick([190, 190, 255, 1790, 3454]) + rng.size(130)
        precision = Precision.T1_58
        block = rng.pick([cols, cols, 16, 128, 256])
    b = Builder({})
    group = rng.pick([None, cols, cols, 32, 128])
    results = []
    if rng.coin():
        x = b.scaled(b.input(cols), rng.pick([1, 2]))
    else:
        b.weights["table"] = Tensor.from_floats(rng.floats(tokens, cols))
        x = b.emit(ops.Gather, cols, "table", True)
    for i, own in enumerate([rows, *(rng.size(rows + 200) for _ in range(rng.pick([0, 0, 1, 2, 3])))]):
        b.weights |= {f"weight{i}": rng.weight((own, cols), precision, group), f"bias{i}": rng.vector(own)}
        bias = rng.pick([None, f"bias{i}"])
        results.append(b.emit(ops.MatMul, own, x, f"weight{i}", bias, 0 if precision.is_float else block))
    yield run(rng, backend, b, results, tokens), TIGHT


def lookups(rng, backend):
    """Large enough for the ternary kernels that use tables."""
    return products(rng, backend, large=True)


def backward_products(rng, backend):
    rows, cols, tokens = rng.sizes(2_000_000, 1100, 1100, 800)
    coarse = rng.coin()
    gradient = rng.floats(rows, cols)
    weight = rng.weight((rows, cols), rng.pick(FLOATS + INTEGERS))
    b = Builder({"weight": weight, "gradient": Tensor.from_floats(gradient)})
    dy = b.input(rows)
    x = b.input(cols)
    b.emit(ops.MatMulGradient, 0, dy, x, "gradient", coarse)
    dx = b.emit(ops.MatMulTransposed, cols, dy, "weight", coarse)
    yield run(rng, backend, b, [dx], tokens), COARSE if coarse else TIGHT
    yield gradient, COARSE if coarse else TIGHT


def row_ops(rng, backend):
    """Each reads the inputs, so no rounding is magnified."""
    heads, half, tokens = rng.sizes(6000, 5, 300, 70)
    width = rng.size(6000 // tokens) if rng.coin() else heads * 2 * half
    size = 2 * half if width % (2 * half) == 0 else width
    table = rng.weight((rng.size(40), width), rng.pick(FLOATS + INTEGERS))
    start = rng.between(0, width - 1)
    b = Builder({name: rng.vector(width) for name in ("gain", "shift", "mean", "variance")})
    bits = Tensor.from_floats(rng.integers(2, 21, 2).astype(np.float32))
    b.weights |= {"table": table, "head": rng.vector(size), "bits": bits}
    x = b.input(width)
    y = b.input(width)
    up = rng.pick([None, b.input(width)])
    function = rng.pick(FUNCTIONS)
    elementwise = rng.pick(ELEMENTWISE)
    frequencies = rng.random(width, np.float32)
    results = [
        b.emit(ops.Gather, width, "table"),
        b.emit(ops.Waves, width, frequencies, rng.random(width) < 0.5, 1.5),
        b.emit(ops.Slice, rng.between(1, width - start), x, start),
        b.emit(ops.Scale, width, x, 0.3),
        b.emit(ops.Multiply, width, x, y),
        b.emit(ops.Clip, width, x, rng.pick([-math.inf, -0.5]), 0.7),
        b.emit(
            ops.Hadamard, width, x, np.sign(rng.floats(width)), math.gcd(width, 1 << rng.between(0, 12)), rng.coin()
        ),
        b.emit(ops.Round, width, x, rng.pick([Precision.F16, Precision.I8]), rng.pick([0, 16, 32, 128])),
        b.emit(ops.RoundToWidth, width, x, "bits", 1),
        b.emit(ops.Norm, width, x, "gain", rng.pick([None, "shift"]), EPSILON),
        b.emit(ops.NormGradient, width, x, y, "gain", rng.coin(), EPSILON),
        b.emit(ops.HeadNorm, width, x, "head", size, EPSILON),
        b.emit(ops.HeadNormGradient, width + size, x, y, "head", size, EPSILON),
        b.emit(ops.RunningNorm, width, x, "gain", "shift", "mean", "variance", EPSILON),
        b.emit(ops.Activate, width, x, up, function),
        b.emit(ops.ActivateGradient, width, x, y, up, function),
        b.emit(ops.TanhGelu, width, x, up),
        b.emit(ops.TanhGeluGradient, width, x, y, up),
        b.emit(ops.Elementwise, width, x, elementwise, 0.3),
        b.emit(ops.ElementwiseGradient, width, x, y, elementwise, 0.3),
        *([] if size % 2 else [b.emit(ops.Rope, width, x, b.input(size), rng.coin())]),
        *([b.emit(ops.PartialRope, width, x, b.input(2 * rng.size(size // 2)), size, rng.coin())] if size > 1 else []),
    ]
    yield run(rng, backend, b, results, tokens, ids=rng.integers(table.shape[0], size=tokens, dtype=np.int32)), 2e-6


def rescoring(rng, backend):
    rows, cols, tokens = rng.sizes(200_000, 2000, 300, 20)
    b = Builder({"weight": rng.matrix((rows, cols), rng.pick(FLOATS))})
    scores = b.emit(ops.Rescore, rows, b.input(cols), b.input(rows), "weight", rng.size(rows + 5))
    yield run(rng, backend, b, [scores], tokens), TIGHT


def screening(rng, backend):
    rows, cols, tokens = rng.sizes(400_000, 2000, 700, 20)
    b = Builder({"weight": rng.matrix((rows, cols), Precision.I4)})
    stride = rng.size(70)
    rounding = rng.pick([32, 128, cols])
    keep = rng.size(rows // stride + 2)
    scores = b.emit(ops.ScreenedMatMul, rows, b.input(cols), b.input(rows), "weight", rounding, keep, stride)
    yield run(rng, backend, b, [scores], tokens), TIGHT


def relu2_feed_forward(rng, widths, group=None, block=None):
    """A program whose ternary weights can take every order."""
    width, neurons = widths
    shapes = {
        "gate": (neurons, width),
        "up": (neurons, width),
        "down": (width, neurons),
        "next": (rng.size(200), width),
    }
    b = Builder({name: rng.matrix(shape, Precision.T1_58, group or shape[1]) for name, shape in shapes.items()})
    b.weights |= {f"{name}.bias": rng.vector(rows) for name, (rows, _) in shapes.items()} | {
        "gain": rng.vector(neurons)
    }

    def product(name, x):
        return b.emit(ops.MatMul, shapes[name][0], x, name, rng.pick([None, f"{name}.bias"]), block or x.width)

    x = b.input(width)
    hidden = b.emit(ops.Activate, neurons, product("gate", x), product("up", x), "relu2")
    normed = b.emit(ops.Norm, neurons, hidden, "gain", None, EPSILON)
    return b.finish(product("next", b.emit(ops.Add, width, x, product("down", normed))))


def reordering(rng, backend):
    """Steps of changing sizes, on weights that the CPU reorders for them."""
    width = rng.pick([256, 768, 1280, 640 + rng.size(700)])
    neurons = rng.pick([16 * rng.size(140), rng.size(1400)])
    program = relu2_feed_forward(rng, (width, neurons), rng.pick([None, None, 128]), rng.pick([None, None, 128]))
    with mock.patch("ternkit_cpu._orders.REORDER_FROM", 0):
        executable = backend.compile(program)
    for tokens in (1, 1, rng.size(140), rng.between(2, 5)):
        yield executable.run(Step.of_rows(rng.floats(tokens, width)), None), ROUNDED


def losses(rng, backend):
    """A head, its loss and their gradients, on the output rows a chunk at a time."""
    classes, width, tokens = rng.sizes(300_000, 1100, 100, 200)
    count = rng.size(5)
    gradient = rng.floats(classes, width)
    head = rng.weight(gradient.shape, rng.pick(FLOATS + INTEGERS))
    b = Builder({"head": head, "gradient": Tensor.from_floats(gradient)})
    x, targets = (b.emit(ops.Select, size, b.input(size)) for size in (width, 2 * count))
    logits = b.emit(ops.MatMul, classes, x, "head", None, 0 if head.effective.is_float else rng.pick([0, width]))
    loss = b.emit(ops.CrossEntropy, 2, logits, targets)
    dy = b.emit(ops.CrossEntropyGradient, classes, logits, targets, loss)
    b.emit(ops.MatMulGradient, 0, dy, x, "gradient")
    dx = b.emit(ops.MatMulTransposed, width, dy, "head")
    both = b.emit(ops.Add, width + 2, b.emit(ops.Pad, width + 2, dx, 0), b.emit(ops.Pad, width + 2, loss, width))
    program = b.finish(b.emit(ops.Unselect, both.width, both), chunk=rng.size(tokens + 1))
    wanted = np.hstack([rng.integers(classes, size=(tokens, count)), rng.random((tokens, count))])
    yield backend.compile(program).run(Step.of_rows(rng.floats(tokens, width), wanted), None), TIGHT
    backend.fetch([b.weights["gradient"]])
    yield gradient, TIGHT


def attention_inputs(rng, b):
    kv_heads, sharing, size = rng.sizes(400, 5, 30, 130)
    slopes = rng.pick([None, rng.random(kv_heads * sharing, np.float32)])
    return *(b.input(heads * size) for heads in (kv_heads * sharing, kv_heads, kv_heads)), size, slopes


def run_sequences(rng, backend, b, result, shape):
    """Sequences that share steps in any order, and are cut short, started anew and copied in between."""
    executable = backend.compile(b.finish(result))
    cache = backend.allocate_cache(shape)
    slots, capacity = shape.slots, shape.capacity
    most = shape.ring - shape.window + 1 if shape.ring else capacity  # tokens of a sequence in a step
    lengths = np.zeros(slots, np.int32)
    for _ in range(6 if shape.snapshots else 3):
        counts = [rng.pick([1, rng.size(room), room]) for room in np.minimum(capacity - lengths, most).tolist()]
        owners = np.repeat(np.arange(slots, dtype=np.int32), counts)
        owners = rng.permutation(owners) if rng.coin() else owners
        positions = np.empty_like(owners)
        positions[np.argsort(owners, kind="stable")] = np.concatenate(list(map(np.arange, lengths, lengths + counts)))
        step = Step.of_rows(*(rng.floats(len(owners), x.width) for x in b.inputs))
        yield executable.run(replace(step, slots=owners, positions=positions), cache), TIGHT
        source, target = rng.integers(slots, size=2)
        if shape.snapshots:
            lengths = ((lengths + counts) % capacity).astype(np.int32)
            cache.copy_state(source, slots, lengths[source])
            cache.copy_state(slots, target, lengths[source])
        else:
            lengths = np.minimum(lengths + counts, rng.between(capacity // 2, capacity - 1)).astype(np.int32)
            cache.copy(source, target, lengths[source])
        lengths[target] = lengths[source]


def run_in_training(rng, backend, b, results):
    step = Step.of_sequences([np.zeros(rng.size(130), np.int32) for _ in range(rng.size(3))])
    return run(rng, backend, b, results, len(step.ids), slots=step.slots, positions=step.positions)


def attention(rng, backend):
    b = Builder({})
    layers = rng.size(3)
    q, k, v, size, slopes = attention_inputs(rng, b)
    result = b.emit(ops.Attention, q.width, q, k, v, layers - 1, size, slopes)
    shape = CacheShape(layers, k.width // size, size, rng.size(4), rng.size(260), rng.pick(CACHES))
    return run_sequences(rng, backend, b, result, shape)


def attention_gradient(rng, backend):
    b = Builder({})
    q, k, v, size, slopes = attention_inputs(rng, b)
    result = b.emit(ops.AttentionGradient, q.width + 2 * k.width, q, k, v, b.input(q.width), size, slopes)
    yield run_in_training(rng, backend, b, [result]), TIGHT


def window_attention(rng, backend):
    b = Builder({})
    layers = rng.size(3)
    window = rng.size(70)
    q, k, v, size, slopes = attention_inputs(rng, b)
    result = b.emit(ops.WindowAttention, q.width, q, k, v, layers - 1, size, slopes, window)
    rings = {"window_layers": layers, "window": window, "ring": (window // 16 + rng.size(4)) * 16, "snapshots": 1}
    shape = CacheShape(0, k.width // size, size, rng.size(3), 260, rng.pick(CACHES), **rings)
    return run_sequences(rng, backend, b, result, shape)


def delta_inputs(rng):
    key_heads, sharing, key_dim, value_dim = rng.sizes(6000, 3, 3, 130, 130)
    heads = ops.DeltaHeads(key_heads, key_heads * sharing, key_dim + 2, value_dim)  # shorter keys can be near zero
    taps = 1 + rng.size(5)
    width = sum(heads.widths)
    b = Builder({"taps": Tensor.from_floats(rng.floats(taps, width)), "rate": rng.vector(heads.value_heads)})
    return b, heads, taps, *map(b.input, (width, heads.value_heads, heads.value_heads))


def recurrent(rng, backend):
    b, heads, taps, x, decay, beta = delta_inputs(rng)
    second = -(-(taps - 1) * x.width // 16) * 16
    x = b.emit(ops.CausalConv, x.width, x, "taps", taps, 0)
    result = b.emit(ops.DeltaRule, heads.widths[2], x, decay, beta, "rate", heads, second)
    state = -(-(second + heads.state_size) // 16) * 16
    shape = CacheShape(0, 1, 1, rng.size(3), rng.size(140), Precision.F32, recurrent=state, snapshots=1)
    return run_sequences(rng, backend, b, result, shape)


def mixer_gradients(rng, backend):
    b, heads, taps, x, decay, beta = delta_inputs(rng)
    gradient = rng.floats(taps, x.width)
    b.weights["gradient"] = Tensor.from_floats(gradient)
    b.emit(ops.CausalConvGradient, 0, b.input(x.width), x, "gradient", taps)
    q, k, v, size, slopes = attention_inputs(rng, b)
    dy = b.input(heads.widths[2])
    decay = b.scaled(decay, rng.pick([1, 5]))
    results = [
        b.emit(ops.CausalConvTransposed, x.width, x, "taps", taps),
        b.emit(ops.DeltaRuleGradient, x.width + 3 * heads.value_heads, x, decay, beta, dy, "rate", heads),
        b.emit(
            ops.WindowAttentionGradient, q.width + 2 * k.width, q, k, v, b.input(q.width), size, slopes, rng.size(70)
        ),
        b.emit(ops.ClipGradient, x.width, x, b.input(x.width), -0.5, 0.7),
    ]
    yield run_in_training(rng, backend, b, results), TIGHT
    yield gradient, TIGHT


def expert_inputs(rng):
    """The builder has one weight. Its last input is that of a product: for all of a token's choices, or for each."""
    count, rows, cols, tokens = rng.sizes(1_000_000, 40, 300, 300, 300)
    chosen = rng.size(min(count, 8))
    b = Builder({"weight": rng.weight((count * rows, cols), rng.pick(FLOATS + 2 * INTEGERS))})
    routes = b.emit(ops.Route, 2 * chosen, b.input(count), rng.coin())
    block = 0 if b.weights["weight"].effective.is_float else rng.pick([0, cols, 32, 128])
    return b, b.input(rng.pick([1, chosen]) * cols), routes, count, chosen * rows, block, tokens


def experts(rng, backend):
    b, x, routes, count, width, block, tokens = expert_inputs(rng)
    first, second = (b.emit(ops.ExpertMatMul, width, x, routes, "weight", count, block) for _ in range(2))
    total = b.emit(ops.WeightedSum, 2 * width // routes.width, second, routes)
    yield run(rng, backend, b, [routes, first, total], tokens), TIGHT


def expert_gradients(rng, backend):
    b, x, routes, count, width, block, tokens = expert_inputs(rng)
    (route,) = b.ops
    coarse = rng.coin()
    gradient = rng.floats(*b.weights["weight"].shape)
    b.weights["gradient"] = Tensor.from_floats(gradient)
    dy = b.input(width)
    b.emit(ops.ExpertMatMulGradient, 0, dy, routes, x, "gradient", count, block, coarse)
    results = [
        b.emit(ops.ExpertMatMulTransposed, x.width, dy, routes, "weight", count, coarse),
        b.emit(ops.RouteGradient, count, route.logits, routes, b.input(routes.width), route.renormalize),
        b.emit(ops.WeightedSumGradient, width + routes.width, dy, routes, b.input(2 * width // routes.width)),
    ]
    yield run(rng, backend, b, results, tokens), COARSE if coarse else TIGHT
    yield gradient, COARSE if coarse else TIGHT


def windows(rng, backend):
    *image, images, filters = rng.sizes(100_000, 20, 20, 35, 40, 35)
    kernel = tuple(rng.size(min(side, 6)) for side in image[:2])
    stride = (rng.size(4), rng.size(4))
    pool = ops.Window(tuple(image), kernel, stride)
    kernel = (rng.size(6), rng.size(6))
    padding = tuple(rng.between(max(0, k - side + 1) // 2, k - 1) for k, side in zip(kernel, image, strict=False))
    window = ops.Window(tuple(image), kernel, stride, padding)
    largest = rng.coin()
    gradient = rng.floats(filters, window.patch)
    weight = rng.weight(gradient.shape, rng.pick(FLOATS + INTEGERS))
    b = Builder({"weight": weight, "bias": rng.vector(filters), "gradient": Tensor.from_floats(gradient)})
    x = b.input(math.prod(image))
    dy = b.input(math.prod(window.positions) * filters)
    by_pool = b.input(math.prod(pool.positions) * image[2])
    b.emit(ops.ConvGradient, 0, dy, x, "gradient", window)
    results = [
        b.emit(ops.Conv, dy.width, x, "weight", rng.pick([None, "bias"]), window),
        b.emit(ops.ConvTransposed, x.width, dy, "weight", window),
        b.emit(ops.Pool, by_pool.width, x, pool, largest),
        b.emit(ops.PoolGradient, x.width, x, by_pool, pool, largest),
    ]
    yield run(rng, backend, b, results, images), TIGHT
    yield gradient, TIGHT


def random_decoder(rng):
    positions = rng.pick(["rope", "learned", "sinusoidal", "alibi"])
    kv_heads, sharing, size = rng.sizes(40, 3, 4, 33)
    switches = ("sub_norms", "attention_bias", "ffn_bias", "int8_inputs", "head_norms", "post_norms")
    return DecoderSpec(
        *(rng.size(most) for most in (260, 100, 70, 200, 3)),
        heads=kv_heads * sharing,
        kv_heads=kv_heads,
        head_dim=size + size % 2 * (positions == "rope"),
        positions=positions,
        activation=rng.pick([*FUNCTIONS, "gelu_tanh"]),
        gate=rng.pick(["separate", "fused", "none"]),
        norm=rng.pick(["rms", "layer"]),
        epsilon=EPSILON,
        head=rng.pick(["tied", "table", "linear"]),
        input_norm_epsilon=rng.pick([None, EPSILON]),
        query_scale=rng.pick([1.0, 0.7]),
        **{name: rng.coin() for name in switches},
    )


def random_classifier(rng):
    """No step before a layer but a norm or a smooth function: at a kink, a last bit decides the whole gradient."""
    choices = [Activation(name, 1.0) for name in ("gelu", "silu", "gelu_tanh", "elu", "tanh", "sigmoid", "gelu_erf")]
    choices += [Normalization(kind, EPSILON) for kind in ("layer", "rms", "batch")]
    widths = [rng.size(200) for _ in range(rng.between(2, 4))]
    steps = tuple(tuple(rng.pick(choices) for _ in range(rng.between(0, 2))) for _ in widths)
    if rng.coin():
        return MlpSpec(tuple(widths), steps=steps)
    first = image = (rng.size(9), rng.size(9), rng.size(5))
    stages = []
    for _ in range(rng.size(3)):
        kernel = rng.size(min(*image[:2], 4))
        convolution = Convolution(rng.size(18), kernel, rng.size(2), rng.between(0, kernel - 1))
        stages += [rng.pick([convolution, Pooling("mean", kernel, rng.size(2))]), rng.pick(choices[:3])]
        image = image_after(stages[-2], image)
    return CnnSpec((math.prod(first), *widths[1:]), steps=steps, image=first, stages=tuple(stages))


def random_source(rng):
    spec = rng.pick([random_decoder, random_decoder, random_classifier])(rng)
    precision = rng.pick(FLOATS + INTEGERS)
    weights = random_weights(rng, parameters_of(spec), precision)
    for parameter in parameters_of(spec):
        if parameter.is_matrix:
            own = precision if parameter.role == "linear" else rng.pick(FLOATS + INTEGERS)
            weights[parameter.name] = rng.matrix(parameter.shape, own)
    compute = Precision.F32 if getattr(spec, "int8_inputs", False) else rng.pick(FLOATS[:2])
    return Source(spec, weights, Profile(precision, compute), converted=True)


def models(rng, backend):
    source = random_source(rng)
    spec = source.spec
    chunks = [rng.size(100), rng.size(100)]
    backend.chunk = 512 if isinstance(backend, ReferenceBackend) else chunks[backend.describe()["threads"] > 1]
    for activations, tolerance in (("f32", DEEP), (None, ROUNDED)):
        if isinstance(spec, MlpSpec):
            yield Runtime(source, backend, activations).predict(rng.floats(rng.size(70), spec.widths[0])), tolerance
            continue
        runtime = Runtime(source, backend, activations, activations or rng.pick(["f16", "i8", "f32"]))
        texts = [rng.integers(spec.vocabulary, size=rng.size(spec.context)) for _ in range(rng.size(4))]
        yield Model(runtime).logits(texts[0]), tolerance
        yield Model(runtime).embed(texts), tolerance


def start_training(rng, source, **settings):
    options = Options(optimizer=rng.pick(OPTIMIZERS), latents=rng.pick(["f32", "bf16"]), **settings)
    narrow = options.optimizer in ("sgd_momentum", "adam", "adamw", "muon") and rng.coin()
    conversion = Conversion(source, {"optimizer": Precision.F16 if narrow else Precision.F32})
    source = trainable(conversion, latents=Precision(options.latents))
    return source, Optimizer(source, options), options


def training(rng, backend):
    source = random_source(rng)
    activations = rng.pick(["f32", None])
    source, optimizer, options = start_training(rng, source, recompute=rng.coin(), eager_updates=rng.random() < 0.3)
    spec = source.spec
    trainer = Trainer(Runtime(source, backend, activations), optimizer, options)
    if isinstance(spec, MlpSpec):
        count = rng.size(70)
        labels = rng.integers(spec.widths[-1], size=(count, 1))
        batch = Batch(Step.of_rows(rng.floats(count, spec.widths[0])), labels, np.ones((count, 1)))
    else:
        lengths = [rng.size(spec.context) + 1 for _ in range(rng.size(3))]
        batch = sequences([(rng.integers(spec.vocabulary, size=n, dtype=np.int32), np.ones(n)) for n in lengths])
    tolerance = DEEP if activations else ROUNDED
    yield np.array([trainer.gradients([batch])]), tolerance
    backend.fetch(optimizer.state.values())
    yield np.concatenate([optimizer.state[gradient_of(name)].data.ravel() for name in optimizer.parameters]), tolerance
    if not isinstance(backend, ReferenceBackend):  # Adam makes a full step of a gradient that is only noise
        yield np.array([list(trainer.step([batch], number, 1).values()) for number in range(2)]), OWN
        backend.fetch(source.weights.values())
        yield np.concatenate([tensor.floats().ravel() for tensor in source.weights.values()]), OWN


def updates(rng, backend):
    """Any optimiser on given gradients."""
    spec = MlpSpec(tuple(rng.sizes(20_000, 4200, 300)))
    precision = rng.pick([Precision.F32, *INTEGERS])
    weights = random_weights(rng, parameters_of(spec), precision)
    weights["layers.0.weight"] = rng.matrix(spec.widths[::-1], precision)
    source = Source(spec, weights, Profile(precision), converted=True)
    source, optimizer, options = start_training(rng, source, lr=0.01, weight_decay=0.1)
    b = Builder({**source.weights, **optimizer.state})
    for name in optimizer.parameters:
        b.emit(ops.SumSquares, 0, gradient_of(name), f"{name}:squares")
        optimizer.emit_update(b, name)
    executable = backend.compile(b.finish(b.ops[-1].out))
    for number in range(3):
        for name, parameter in optimizer.parameters.items():
            optimizer.state[gradient_of(name)].data[:] = rng.floats(*parameter.shape)
        optimizer.prepare(number, 0.9, 0.5)
        executable.run(Step.of_sequence(np.zeros(1), 0, 0), None)
        yield np.array([optimizer.gradient_norm()]), TIGHT
    for name, tensor in source.weights.items():
        # Values that fall on an edge move a bf16 weight, or an 8-bit moment, by one step.
        rough = tensor.precision is Precision.BF16 or options.optimizer in get_args(ops.BlockOptimizer)
        yield tensor.floats() - weights[name].floats(), 2**-7 if rough else 1e-4
    yield np.array([optimizer.flip_rate()]), OWN


def merges(rng, backend):
    """A product after an adapter has gone inside the rounding. One wrong code would show."""
    rows, cols, tokens = rng.sizes(500_000, 600, 1100, 40)
    rank = rng.size(20)
    weight = rng.matrix((rows, cols), rng.pick(INTEGERS))
    factors = {"a": rng.floats(rank, cols), "b": rng.floats(rows, rank), "changes": np.zeros((1, 1), np.float32)}
    b = Builder({"weight": weight} | {name: Tensor.from_floats(values) for name, values in factors.items()})
    factor = float(np.abs(weight.scales.factors(slice(None))).mean()) / rank
    b.emit(ops.Merge, 0, "weight", "a", "b", factor, rng.between(0, 2**31 - 1), "changes")
    yield run(rng, backend, b, [b.emit(ops.MatMul, rows, b.input(cols), "weight", None, 0)], tokens), TIGHT
    yield b.weights["changes"].data, 0


TRIALS = [products, lookups, backward_products, row_ops, rescoring, attention, attention_gradient, windows]
TRIALS += [products, losses, models, training, updates]
TRIALS += [window_attention, recurrent, experts, mixer_gradients, expert_gradients, merges, screening, reordering]


def check(seed, backend):
    trial = TRIALS[seed % len(TRIALS)]
    threads = int(np.random.default_rng([seed, 1]).choice([2, 3, 3, 4, 5, 7]))
    backends = open_backend(backend, threads), open_backend(backend, 1), ReferenceBackend()
    shared, alone, expected = ([(x.copy(), t) for x, t in trial(Chooser(np.random.PCG64(seed)), b)] for b in backends)
    what = f"seed {seed} ({trial.__name__}) on {backend} with {threads} threads"
    for number, ((actual, tolerance), (serial, _)) in enumerate(zip(shared, alone, strict=True)):
        assert np.array_equal(actual, serial), f"{what}: result {number} is another on one thread, or holds NaN"
        if tolerance != OWN:
            exact = expected[number][0]
            assert actual.shape == exact.shape, what
            error = np.abs(actual - exact).max() / max(np.abs(exact).max(), 1)
            assert error <= tolerance, f"{what}: result {number} is off by {error:.2g}, above {tolerance}"
