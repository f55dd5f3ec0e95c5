"""The ops that change weights, gradients and optimiser state."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, get_args

from ternkit.plugin import Precision, ops, require
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import FIXED, Operand, Plan, RowRange, Temporary, flat, groups
from ternkit_vulkan._products import FORWARD, GRADIENT, TRANSPOSED, gemm
from ternkit_vulkan._weights import FORMATS, Matrix, Part, requantize, row_bundles

AnyUpdate = ops.Update | ops.StochasticUpdate
_UPDATES = ("sgd", "sgd_momentum", "adam", "adamw", "adamwquant", "direction", "given")  # as in update.comp
_NORMALISE, _POLYNOMIAL, _CLEAR = range(3)  # as in newton_schulz.comp
_SPAN = 1 << 14  # values that one workgroup adds up
_BLOCK = 64  # weights of a row, in blocks.comp
_GATHERERS = 64  # workgroups among which a table's rows are dealt out


def _add_up(plan: Plan, values: Temporary, total: Operand) -> None:
    plan.run("sum", (1,), x=values, sums=total, count=values.size // 4, span=values.size // 4)


def _sum_squares(plan: Plan, matrix: Matrix, total: Operand) -> None:
    counts = [part.rows * matrix.cols for part in matrix.parts]
    sums = Temporary(4 * sum(groups(count, _SPAN) for count in counts))
    done = 0
    for part, count in zip(matrix.parts, counts, strict=True):
        grid = flat(count, _SPAN)
        plan.run("sum", grid, SQUARED=True, x=part.values, sums=sums, count=count, span=_SPAN, first_sum=done)
        done += groups(count, _SPAN)
    _add_up(plan, sums, total)


def _sum_rows(op: ops.SumRows | ops.CausalConvGradient, c: Context) -> None:
    operands: dict[str, Any] = {"dy": c[op.dy], "x": c.optional(op.x), "gradient": c.vector(op.gradient)}
    grid = (groups(op.dy.width, 16), getattr(op, "taps", 1))
    c.plan.run("sum_rows", grid, PAIRED=bool(op.x), width=op.dy.width, **operands)


def _gather_gradient(op: ops.GatherGradient, c: Context) -> None:
    gradient = c.matrix(op.gradient, gradient=True)
    for part in gradient.parts:
        sizes = {"rows": part.rows, "cols": gradient.cols, "first_row": part.first_row, "by_position": op.by_position}
        grid = (groups(gradient.cols, 128), _GATHERERS)
        c.plan.run("gather_gradient", grid, dy=c[op.dy], gradient=part.values, **sizes)


def _round_to_width(op: ops.RoundToWidth, c: Context) -> None:
    operands = {"x": c[op.x], "widths": c.schedules[op.widths], "y": c.result(op)}
    c.plan.run("round_to_width", (1, c.rows), width=op.x.width, index=op.index, **operands)


def _scale_gradient(op: ops.ScaleGradient, c: Context) -> None:
    weight = c.matrix(op.weight)
    for part, own in zip(weight.parts, c.matrix(op.gradient, gradient=True).parts, strict=True):
        sizes = {"rows": part.rows, "cols": weight.cols, "group": weight.group}
        grid = flat(part.rows * weight.cols, 128)
        c.plan.run("scale_gradient", grid, scales=part.scales, gradient=own.values, **sizes)


def _orthogonalise(plan: Plan, direction: Matrix) -> None:
    """Five Newton-Schulz steps in place, on the Gram matrix of the shorter side."""
    (part,) = direction.parts
    rows = direction.rows
    cols = direction.cols
    whole = plan.rows
    assert part.values
    size = min(rows, cols)
    norm = Temporary(4)
    x = Temporary(4 * rows * cols)

    def multiply(kind: int, tokens: int, left: Operand, right: Operand, shape: tuple[int, int], y: Operand) -> None:
        plan.rows = RowRange(FIXED, 0, tokens)
        gemm(plan, kind, left, floats=right, rows=shape[0], cols=shape[1], all_rows=shape[0], y=y)

    _sum_squares(plan, direction, norm)
    grid = flat(rows * cols, 128)
    plan.run("newton_schulz", grid, OP=_NORMALISE, x=part.values, other=norm, y=x, rows=rows, cols=cols)
    grid = flat(size * size, 128)
    for _ in range(5):
        gram, square, mix = (Temporary(4 * size * size) for _ in range(3))
        if rows <= cols:
            multiply(FORWARD, rows, x, x, (rows, cols), gram)
        else:
            plan.run("newton_schulz", grid, OP=_CLEAR, y=gram, rows=size, cols=size)  # this product adds to its result
            multiply(GRADIENT, rows, x, x, (cols, cols), gram)
        multiply(FORWARD, size, gram, gram, (size, size), square)
        plan.run("newton_schulz", grid, OP=_POLYNOMIAL, x=gram, other=square, y=mix, rows=size, cols=size)
        old = x
        x = Temporary(x.size)
        if rows <= cols:
            multiply(TRANSPOSED, rows, mix, old, (rows, cols), x)
        else:
            multiply(FORWARD, rows, old, mix, (cols, cols), x)
    plan.copy(x, part.values)
    plan.rows = whole


def _averaging(op: AnyUpdate) -> dict[str, float]:
    """The factors by which a moment becomes beta * itself + share * the new value. 1 - beta in f32 loses digits."""
    beta1, beta2 = op.betas
    share1 = 1 if op.optimizer == "sgd_momentum" else 1 - beta1
    return {"beta1": beta1, "beta2": beta2, "share1": share1, "share2": 1 - beta2}


def _overlaps(one: Matrix, other: Matrix) -> Iterator[tuple[Part, Part, int, int]]:
    """For matrices whose rows have other lengths, and so other parts: each pair, its first common row, and how many."""
    for part, other_part in product(one.parts, other.parts):
        first = max(part.first_row, other_part.first_row)
        end = min(part.first_row + part.rows, other_part.first_row + other_part.rows)
        if first < end:
            yield part, other_part, first, end - first


def _advance_blocks(op: ops.StochasticUpdate, c: Context) -> None:
    """Turns the gradient into a block optimiser's step."""
    gradient = c.matrix(op.gradient, gradient=True)
    for part, state, first, rows in _overlaps(gradient, c.matrix(op.moments[0])):
        values: dict[str, Any] = {"gradient": part.values, "state": state.values, "schedule": c.schedules[op.schedule]}
        values |= {"rows": rows, "cols": gradient.cols, "first_row": first, **_averaging(op)}
        values |= {"gradient_row": first - part.first_row, "state_row": first - state.first_row}
        grid = flat(rows * groups(gradient.cols, _BLOCK))
        c.plan.run("blocks", grid, HC8=op.optimizer == "hc8", seed=op.seed, epsilon=op.epsilon, **values)


def _advance_scales(op: AnyUpdate, c: Context, part: Part, shared: Mapping[str, Any]) -> Temporary:
    """Updates the scales of adamwquant's moments. Returns each row's, before and after."""
    scales = Temporary(16 * part.rows)
    first, second = map(c.vector, op.moments[2:])
    c.plan.run("moment_scales", flat(part.rows), first_scales=first, second_scales=second, scales=scales, **shared)
    return scales


def _update(op: AnyUpdate, c: Context) -> None:
    weight = c.matrix(op.weight)
    gradient = c.matrix(op.gradient, gradient=True)
    rule = str(op.optimizer)
    moments = [c.matrix(name) for name in op.moments[:2]]
    settings: dict[str, Any] = {"rate": op.rate, "decay": op.decay, "epsilon": op.epsilon, "size": 1}
    if isinstance(op, ops.StochasticUpdate):
        settings |= {"IS_BF16": c.weights[op.weight].precision is Precision.BF16, "seed": op.seed}
        if rule in get_args(ops.BlockOptimizer):
            _advance_blocks(op, c)
            rule = "given"
            moments = []
    settings["FORMAT"] = FORMATS[moments[0].precision if moments else Precision.F32]

    for index, part in enumerate(weight.parts):
        shared: dict[str, Any] = {"rows": part.rows, "cols": weight.cols, "first_row": part.first_row, **_averaging(op)}
        shared |= {"gradient": gradient.parts[index].values, "schedule": c.schedules[op.schedule]}
        values = shared | settings | {"weight": part.values}
        for name, moment in zip(("first_moment", "second_moment"), moments, strict=False):
            values[name] = moment.parts[index].values
        grid = flat(part.rows * weight.cols, 256)
        if op.optimizer == "adamwquant":
            values["scales"] = _advance_scales(op, c, part, shared)
        if op.optimizer == "muon":
            require(len(weight.parts) == 1, f"{op.weight} is more than the device can bind, which Muon needs")
            c.plan.run("update", grid, RULE=_UPDATES.index("direction"), **values)
            _orthogonalise(c.plan, gradient)
            rule = "given"
            values["size"] = 0.2 * max(weight.rows, weight.cols) ** 0.5  # about AdamW's step
        c.plan.run("update", grid, RULE=_UPDATES.index(rule), **values)


def _requantize(op: ops.Requantize, c: Context) -> None:
    tensor = c.weights[op.weight]
    matrix = c.matrix(op.weight)
    scales = tensor.scales
    assert scales
    if matrix.precision is Precision.T1_58:  # the scales of wider codes stay
        sizes = {"cols": matrix.cols, "group": matrix.group}
        per_row = scales.values.shape[1]
        shared = len(scales.values) < matrix.rows
        sums = Temporary(4 * matrix.rows * per_row)
        for part in matrix.parts:
            grid = flat(part.rows * per_row)
            rows = {"rows": part.rows, "first_row": part.first_row}
            is_bf16 = tensor.precision is Precision.BF16
            c.plan.run("cell_sums", grid, IS_BF16=is_bf16, latents=part.values, sums=sums, **rows, **sizes)
        form = {"SHARED": shared, "format": FORMATS[Precision.of(scales.values)], "divide": scales.divide}
        grid = flat(scales.values.size, 1 if shared else 128)
        c.plan.run("absmean", grid, sums=sums, stored=matrix.stored, rows=matrix.rows, **sizes, **form)
    _add_up(c.plan, requantize(c.plan, tensor, matrix), c.vector(op.changes))


def _merge(op: ops.Merge, c: Context) -> None:
    weight = c.matrix(op.weight)
    stored = c.store.stored_codes(c.weights[op.weight])
    b = c.matrix(op.b)
    experts = c.weights[op.a].shape[0] // b.cols
    pieces = list(_overlaps(weight, b))
    bundles = row_bundles(weight.precision, weight.cols)
    changes = Temporary(4 * sum(groups(rows * bundles, 128) for *_, rows in pieces))
    shared: dict[str, Any] = {"a": c.vector(op.a), "changes": changes, "height": weight.rows // experts}
    shared |= {"rank": b.cols, "seed": op.seed, "factor": op.factor}
    done = 0
    for part, of_b, first, rows in pieces:
        values = weight.operands(part) | shared | {"stored": stored[part.first_row], "b": of_b.values}
        values |= {"rows": rows, "first_row": first, "first_sum": done}
        values |= {"weight_row": first - part.first_row, "b_row": first - of_b.first_row}
        work = 10 * rows * weight.cols * b.cols  # an exact term takes about that many plain ones
        c.plan.run("merge", flat(rows * bundles, 128), work, **values)
        done += groups(rows * bundles, 128)
    _add_up(c.plan, changes, c.vector(op.changes))


RULES: dict[type[ops.Op], Rule] = {
    ops.SumRows: _sum_rows,
    ops.CausalConvGradient: _sum_rows,
    ops.GatherGradient: _gather_gradient,
    ops.ScaleGradient: _scale_gradient,
    ops.SumSquares: lambda op, c: _sum_squares(c.plan, c.matrix(op.weight), c.vector(op.total)),
    ops.Update: _update,
    ops.StochasticUpdate: _update,
    ops.RoundToWidth: _round_to_width,
    ops.Requantize: _requantize,
    ops.Merge: _merge,
}
