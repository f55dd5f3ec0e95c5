"""Every op that this backend runs, and how it becomes an instruction."""

from collections.abc import Callable
from typing import Any

from ternkit.plugin import Program, ops, require
from ternkit_cpu._lowering import Lowering, constant
from ternkit_cpu._native import FORMATS, lib
from ternkit_cpu._orders import choose_orders
from ternkit_cpu._weights import PanelStore


def lower(program: Program, store: PanelStore) -> Lowering:
    lowering = Lowering(program, store)
    for op in program.ops:
        RULES[type(op)](op, lowering)
    choose_orders(lowering.instructions, program)
    return lowering


def _rescore(op: ops.Rescore, c: Lowering) -> None:
    require(c.weights[op.weight].precision.is_float, f"{op.weight} must hold floats to rescore a shortlist")
    c.emit(lib.TK_RESCORE, op, keep=op.keep, matrix=c.matrix(op.weight))


RULES: dict[type[ops.Op], Callable[[Any, Lowering], object]] = {
    ops.Gather: lambda op, c: c.emit(lib.TK_GATHER, op, by_position=op.by_position, matrix=c.matrix(op.table)),
    ops.Waves: lambda op, c: c.emit(
        lib.TK_SINUSOIDS, op, frequencies=c.floats(op.frequencies), cosines=c.floats(op.cosines), factor=op.amplitude
    ),
    ops.Select: lambda op, c: c.emit(lib.TK_SELECT, op),
    ops.Slice: lambda op, c: c.emit(lib.TK_SLICE, op, start=op.start),
    ops.Add: lambda op, c: c.emit(lib.TK_ADD, op),
    ops.Multiply: lambda op, c: c.emit(lib.TK_MULTIPLY, op),
    ops.Clip: lambda op, c: c.emit(lib.TK_CLIP, op, bounds=[op.low, op.high]),
    ops.Hadamard: lambda op, c: c.emit(
        lib.TK_HADAMARD, op, signs=c.floats(op.signs), block=op.block, backwards=op.inverse
    ),
    ops.Scale: lambda op, c: c.emit(lib.TK_SCALE, op, factor=op.factor),
    ops.Round: lambda op, c: c.emit(lib.TK_ROUND, op, format=FORMATS[op.precision], block=op.block or op.x.width),
    ops.Norm: lambda op, c: c.norm(lib.TK_NORM, op, shift=c.floats(op.shift), centred=bool(op.shift)),
    ops.HeadNorm: lambda op, c: c.norm(lib.TK_HEAD_NORM, op, head_dim=op.head_dim),
    ops.RunningNorm: lambda op, c: c.norm(
        lib.TK_RUNNING_NORM, op, shift=c.floats(op.shift), mean=c.floats(op.mean), variance=c.floats(op.variance)
    ),
    ops.Activate: lambda op, c: c.emit(lib.TK_ACTIVATE, op, function=constant(op.function)),
    ops.TanhGelu: lambda op, c: c.emit(lib.TK_ACTIVATE, op, function=lib.TK_TANH_GELU),
    ops.Elementwise: lambda op, c: c.emit(lib.TK_ELEMENTWISE, op, function=constant(op.function), alpha=op.alpha),
    ops.Rope: lambda op, c: c.emit(lib.TK_ROPE, op, head_dim=op.waves.width, backwards=op.backwards),
    ops.PartialRope: lambda op, c: c.emit(lib.TK_ROPE, op, head_dim=op.head_dim, backwards=op.backwards),
    ops.Attention: lambda op, c: c.attend(lib.TK_ATTEND, op, layer=op.layer),
    ops.WindowAttention: lambda op, c: c.attend(lib.TK_ATTEND, op, layer=op.layer, most_keys=op.window),
    ops.CausalConv: lambda op, c: c.emit(
        lib.TK_CAUSAL_CONV, op, weight=c.floats(op.weight), taps=op.taps, state=op.state
    ),
    ops.DeltaRule: lambda op, c: c.delta(lib.TK_DELTA_RULE, op, state=op.state),
    ops.Route: lambda op, c: c.emit(lib.TK_ROUTE, op, renormalize=op.renormalize),
    ops.ExpertMatMul: lambda op, c: c.multiply_by_experts(op),
    ops.WeightedSum: lambda op, c: c.emit(lib.TK_WEIGHTED_SUM, op),
    ops.MatMul: lambda op, c: c.multiply(op),
    ops.MatMulTransposed: lambda op, c: c.by_weight(
        lib.TK_MATMUL_TRANSPOSED, op, coarse=op.coarse, block=c.slab_rows(op.weight)
    ),
    ops.Conv: lambda op, c: c.by_weight(lib.TK_CONV, op, window=c.window(op.window), bias=c.floats(op.bias)),
    ops.Pool: lambda op, c: c.emit(lib.TK_POOL, op, window=c.window(op.window), largest=op.largest),
    ops.ScreenedMatMul: lambda op, c: c.multiply_screened(op),
    ops.Rescore: _rescore,
    # Training.
    ops.Unselect: lambda op, c: c.emit(lib.TK_UNSELECT, op),
    ops.Pad: lambda op, c: c.emit(lib.TK_PAD, op, start=op.start),
    ops.RoundToWidth: lambda op, c: c.emit(
        lib.TK_ROUND_TO_WIDTH, op, bits=c.floats(c.weights[op.widths].data[op.index])
    ),
    ops.CrossEntropy: lambda op, c: c.emit(lib.TK_CROSS_ENTROPY, op),
    ops.CrossEntropyGradient: lambda op, c: c.emit(lib.TK_CROSS_ENTROPY_GRADIENT, op),
    ops.NormGradient: lambda op, c: c.norm(lib.TK_NORM_GRADIENT, op, centred=op.centred),
    ops.HeadNormGradient: lambda op, c: c.norm(lib.TK_HEAD_NORM_GRADIENT, op, head_dim=op.head_dim),
    ops.ActivateGradient: lambda op, c: c.emit(lib.TK_ACTIVATE_GRADIENT, op, function=constant(op.function)),
    ops.TanhGeluGradient: lambda op, c: c.emit(lib.TK_ACTIVATE_GRADIENT, op, function=lib.TK_TANH_GELU),
    ops.ElementwiseGradient: lambda op, c: c.emit(
        lib.TK_ELEMENTWISE_GRADIENT, op, function=constant(op.function), alpha=op.alpha
    ),
    ops.ClipGradient: lambda op, c: c.emit(lib.TK_CLIP_GRADIENT, op, bounds=[op.low, op.high]),
    ops.AttentionGradient: lambda op, c: c.attend(lib.TK_ATTEND_GRADIENT, op),
    ops.WindowAttentionGradient: lambda op, c: c.attend(lib.TK_ATTEND_GRADIENT, op, most_keys=op.window),
    ops.CausalConvTransposed: lambda op, c: c.emit(
        lib.TK_CAUSAL_CONV_TRANSPOSED, op, weight=c.floats(op.weight), taps=op.taps
    ),
    ops.CausalConvGradient: lambda op, c: c.accumulate(lib.TK_CAUSAL_CONV_GRADIENT, op, taps=op.taps),
    ops.DeltaRuleGradient: lambda op, c: c.delta(lib.TK_DELTA_RULE_GRADIENT, op),
    ops.RouteGradient: lambda op, c: c.emit(lib.TK_ROUTE_GRADIENT, op, renormalize=op.renormalize),
    ops.ExpertMatMulTransposed: lambda op, c: c.by_weight(
        lib.TK_EXPERTS_TRANSPOSED, op, experts=c.experts(op.weight, op.experts, op.out), coarse=op.coarse
    ),
    ops.ExpertMatMulGradient: lambda op, c: c.accumulate(
        lib.TK_EXPERTS_GRADIENT, op, experts=c.experts(op.gradient, op.experts, op.x), block=op.block, coarse=op.coarse
    ),
    ops.WeightedSumGradient: lambda op, c: c.emit(lib.TK_WEIGHTED_SUM_GRADIENT, op),
    ops.MatMulGradient: lambda op, c: c.accumulate(lib.TK_MATMUL_GRADIENT, op, coarse=op.coarse),
    ops.ConvTransposed: lambda op, c: c.by_weight(lib.TK_CONV_TRANSPOSED, op, window=c.window(op.window)),
    ops.ConvGradient: lambda op, c: c.accumulate(lib.TK_CONV_GRADIENT, op, window=c.window(op.window)),
    ops.PoolGradient: lambda op, c: c.emit(lib.TK_POOL_GRADIENT, op, window=c.window(op.window), largest=op.largest),
    ops.SumRows: lambda op, c: c.accumulate(lib.TK_SUM_ROWS, op),
    ops.GatherGradient: lambda op, c: c.accumulate(lib.TK_GATHER_GRADIENT, op, by_position=op.by_position),
    ops.ScaleGradient: lambda op, c: c.accumulate(lib.TK_SCALE_GRADIENT, op, matrix=c.matrix(op.weight)),
    ops.SumSquares: lambda op, c: c.emit(lib.TK_SUM_SQUARES, op, matrix=c.matrix(op.weight), scalar=c.floats(op.total)),
    ops.Update: lambda op, c: c.emit(lib.TK_UPDATE, op, update=c.update(op)),
    ops.StochasticUpdate: lambda op, c: c.emit(lib.TK_UPDATE, op, update=c.update(op)),
    ops.Requantize: lambda op, c: c.by_weight(
        lib.TK_REQUANTIZE, op, matrix=c.matrix(op.weight), scalar=c.floats(op.changes)
    ),
    ops.Merge: lambda op, c: c.merge(op),
}
