"""The level scheduler: how many bits each linear layer's inputs and output gradients are rounded to."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from ternkit._base import require
from ternkit._networks import parameters_of
from ternkit._program import Buffer, Op, Program, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Tensor, bit_error, greedy_bits
from ternkit._training.gradients import gradient_of
from ternkit._training.options import NonNegative

LOWEST = 4  # bits
HIGHEST = 20
_LONGEST_MOVE = 2  # bits, in one replanning
_LEAST_GAIN = 0.02  # of the predicted error; without it, two layers that trade a tiny lead swap a bit every time
_DECAY = 0.9  # of the running mean of a gradient's squared norm
_WIDTHS = "level widths"


class Level(msgspec.Struct, forbid_unknown_fields=True):
    forward: int  # bits of a layer's inputs
    backward: int  # bits of its output gradients
    squares: NonNegative = 0.0  # running mean of its gradient's squared norm


def replanned(costs: Sequence[float], widths: Sequence[int], highest: Sequence[int]) -> list[int]:
    """The best widths of the same total that one move reaches, or `widths` if those gain too little."""
    reach = [
        (max(LOWEST, bits - _LONGEST_MOVE), min(top, bits + _LONGEST_MOVE))
        for bits, top in zip(widths, highest, strict=True)
    ]
    best = greedy_bits(costs, sum(widths), reach)
    before = sum(map(bit_error, costs, widths))
    after = sum(map(bit_error, costs, best))
    return best if after < (1 - _LEAST_GAIN) * before else list(widths)


class Scheduler:
    """Shares `budget` bits in each direction among the trained linear layers, at first evenly."""

    def __init__(self, runtime: Runtime, trained: Collection[str], budget: int, saved: Mapping[str, Level]) -> None:
        b = runtime.builder(training=True)
        runtime.network(b)
        linear = {p.name for p in parameters_of(runtime.source.spec) if p.role == "linear" and p.name in trained}
        products = {op.weight: op for op in b.ops if isinstance(op, ops.MatMul) and op.weight in linear}
        count = len(products)
        require(count, "--precision-budget needs a linear layer to train")
        require(
            LOWEST * count <= budget <= HIGHEST * count,
            f"--precision-budget is the sum over {count} layers of {LOWEST} to {HIGHEST} bits each:"
            f" {LOWEST * count} to {HIGHEST * count}, not {budget}",
        )
        self._shapes = [runtime.source.weights[name].shape for name in products]
        # A product that rounds its inputs to int8 has no use for more bits.
        self._highest = [8 if op.block else HIGHEST for op in products.values()]
        forward = greedy_bits([1] * count, budget, [(LOWEST, top) for top in self._highest])
        backward = greedy_bits([1] * count, budget, [(LOWEST, HIGHEST)] * count)
        self.levels = dict(saved or zip(products, map(Level, forward, backward), strict=True))
        require(
            list(self.levels) == list(products)
            and all(LOWEST <= bits <= HIGHEST for bits in self._planned())
            and all(level.forward <= top for level, top in zip(self.levels.values(), self._highest, strict=True)),
            "the checkpoint's plan of widths does not fit its layers",
        )
        self._widths = np.array(self._planned(), np.float32)  # each layer's forward, then backward

    def _planned(self) -> list[int]:
        return [bits for level in self.levels.values() for bits in (level.forward, level.backward)]

    def observe(self, squares: Mapping[str, float]) -> None:
        """Adds the squared norms of a step's gradients to the running means."""
        for name, level in self.levels.items():
            level.squares = _DECAY * level.squares + (1 - _DECAY) * squares[name]

    def replan(self) -> bool:
        """Moves bits to where they lower the error most, and returns whether any moved.

        A layer's cost is its gradient's squared norm times the values that it rounds. Squared error falls
        4 times a bit and the allocator's 2 times, so it gets the costs' roots, which rank bits alike.
        """
        levels = list(self.levels.values())
        before = self._planned()
        outputs, inputs = zip(*self._shapes, strict=True)
        input_costs = [math.sqrt(level.squares * size) for level, size in zip(levels, inputs, strict=True)]
        output_costs = [math.sqrt(level.squares * size) for level, size in zip(levels, outputs, strict=True)]
        forward = replanned(input_costs, before[::2], self._highest)
        backward = replanned(output_costs, before[1::2], [HIGHEST] * len(levels))
        for level, *pair in zip(levels, forward, backward, strict=True):
            level.forward, level.backward = pair
        self._widths[:] = self._planned()
        return self._planned() != before

    def figures(self) -> dict[str, dict[str, int]]:
        return {
            "forward_bits": {name: level.forward for name, level in self.levels.items()},
            "backward_bits": {name: level.backward for name, level in self.levels.items()},
        }

    def applied_to(self, program: Program) -> Program:
        """`program` with rounding before each of the layers' products. It reads the widths as they are at each step."""
        places = {key: 2 * i for i, name in enumerate(self.levels) for key in (name, gradient_of(name))}
        producers = {op.out: op for op in program.ops}
        result = list[Op]()
        rounded_dy: dict[tuple[Buffer, int], Buffer] = {}  # a layer's two backward products share their gradient

        def rounded(x: Buffer, index: int) -> Buffer:
            y = replace(x, name=f"{x.name} at level {index}")
            op = producers.get(x)
            if isinstance(op, ops.Round) and op.precision is Precision.I8:  # int8 comes last, as inside a MatMul
                result.append(replace(op, out=y, x=rounded(op.x, index)))
            else:
                result.append(ops.RoundToWidth(y, x, _WIDTHS, index))
            return y

        for op in program.ops:
            if isinstance(op, ops.MatMul) and op.weight in places:
                op = replace(op, x=rounded(op.x, places[op.weight]))
            elif isinstance(op, ops.MatMulGradient) and (at := places.get(op.gradient)) is not None:
                rounded_dy[op.dy, at] = rounded(op.dy, at + 1)
                op = replace(op, dy=rounded_dy[op.dy, at], x=rounded(op.x, at))
            elif isinstance(op, ops.MatMulTransposed) and op.weight in places:
                op = replace(op, x=rounded_dy[op.x, places[op.weight]])
            result.append(op)
        weights = {**program.weights, _WIDTHS: Tensor.from_floats(self._widths)}
        return replace(program, ops=tuple(result), weights=weights)
