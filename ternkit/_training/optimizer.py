"""An optimiser's state, and the ops of its step."""

import math
from collections.abc import Collection, Mapping
from zlib import crc32

import numpy as np

from ternkit._base import require
from ternkit._networks import Parameter
from ternkit._networks.layers import is_factor
from ternkit._program import Builder, ops
from ternkit._program.reference import compact
from ternkit._tensors import Precision, Tensor
from ternkit._training.gradients import gradient_of
from ternkit._training.options import Options
from ternkit._weights import Source

_BETAS = (0.9, 0.999)
_MUON_BETAS = (0.95, 0.0)
_EPSILON = 1e-8
_MOMENTS = {"sgd": 0, "sgd_momentum": 1, "muon": 1, "adam": 2, "adamw": 2, "adamwquant": 2}
_Layout = tuple[tuple[int, int], Precision]


def _kind(options: Options, parameter: Parameter) -> ops.Optimizer | ops.BlockOptimizer:
    """A parameter's optimiser. Muon is for linear layers and block optimisers for matrices; AdamW takes the rest."""
    kind = options.optimizer
    if kind == "muon":
        return kind if parameter.role == "linear" or is_factor(parameter) else "adamw"
    return kind if parameter.is_matrix or is_factor(parameter) or kind not in compact.LAYOUTS else "adamw"


def _layouts_of(options: Options, precision: Precision, parameter: Parameter) -> dict[str, _Layout]:
    kind = _kind(options, parameter)
    require(
        precision is Precision.F32 or kind not in ("sgd", "adamwquant", *compact.LAYOUTS),
        f"optimiser {kind} does not support {precision} as its optimizer precision; allowed: f32",
    )
    if kind in compact.LAYOUTS:
        return {f"{parameter.name}:moment0": (compact.state_shape(kind, parameter.shape), Precision.F32)}
    layouts = [(parameter.shape, Precision.F16 if kind == "adamwquant" else precision)] * _MOMENTS[kind]
    if kind == "adamwquant":  # each moment has a scale a row
        layouts += [((parameter.shape[0], 1), Precision.F32)] * 2
    return {f"{parameter.name}:moment{i}": layout for i, layout in enumerate(layouts)}


def _shares_gradient(options: Options, parameter: Parameter) -> bool:
    """Whether its gradient can share memory: an eager update uses each up at once, but the head's comes in chunks."""
    return options.eager_updates and parameter.role == "linear" and parameter.name != "head.weight"


def state_bytes(source: Source, options: Options, latent: Collection[str]) -> int:
    """The bytes of the trained weights, their gradients and their moments. Those named in `latent` are latents."""
    total = 0
    shared = 0
    for parameter in options.trained(source.spec):
        size = 4 * math.prod(parameter.shape)
        moments = _layouts_of(options, source.profile.optimizer, parameter)
        total += size // 2 if options.latents == "bf16" and parameter.name in latent else size
        total += sum(math.prod(shape) * precision.dtype.itemsize for shape, precision in moments.values())
        if _shares_gradient(options, parameter):
            shared = max(shared, size)
        else:
            total += size
    return total + shared


class Optimizer:
    """Holds the gradients and moments of the trained parameters, and emits the ops that update them."""

    def __init__(self, source: Source, options: Options, sizes: Mapping[str, float] | None = None) -> None:
        """`sizes` are the mean magnitudes that the ternary latents had when the run began."""
        self._weights = source.weights
        self._options = options
        self.parameters = {parameter.name: parameter for parameter in options.trained(source.spec)}
        ternary = [name for name in self.parameters if source.weights[name].effective is Precision.T1_58]
        if sizes is None:
            sizes = {name: float(np.abs(source.weights[name].floats()).mean(dtype=np.float64)) for name in ternary}
        self.sizes = dict(sizes)
        require(list(sizes) == ternary, "the checkpoint's rates do not fit its tensors")
        require(options.latent_lr * max(sizes.values(), default=0) < 1e38, "--latent-lr gives a rate beyond f32")

        self.moments: dict[str, Tensor] = {}
        self._layouts = {p.name: _layouts_of(options, source.profile.optimizer, p) for p in self.parameters.values()}
        for layouts in self._layouts.values():
            for name, (shape, precision) in layouts.items():
                self.moments[name] = Tensor.from_floats(np.zeros(shape, precision.dtype))
        self._schedule = np.ones(6, np.float32)  # see `prepare`
        self._squares, self._changes = np.zeros((2, len(self.parameters), 1), np.float32)
        schedules = {"schedule": self._schedule[:4], "stochastic schedule": self._schedule}
        self.state = self.moments | {name: Tensor.from_floats(values) for name, values in schedules.items()}

        sharing = {name: math.prod(p.shape) for name, p in self.parameters.items() if _shares_gradient(options, p)}
        pool = np.zeros(max(sharing.values(), default=0), np.float32)
        for (name, p), squares, changes in zip(self.parameters.items(), self._squares, self._changes, strict=True):
            gradient = pool[: sharing[name]].reshape(p.shape) if name in sharing else np.zeros(p.shape, np.float32)
            arrays = {gradient_of(name): gradient, f"{name}:squares": squares, f"{name}:changes": changes}
            self.state |= {key: Tensor.from_floats(array) for key, array in arrays.items()}

    def is_sound(self) -> bool:
        """Whether the moments are such as training leaves: none is NaN, and only the first may be negative."""
        for name, parameter in self.parameters.items():
            kind = _kind(self._options, parameter)
            arrays = [self.moments[key].data for key in self._layouts[name]]
            if kind in compact.LAYOUTS:  # any bits make a record
                arrays = [arrays[0].view(compact.LAYOUTS[kind])["scale"]]
            with np.errstate(invalid="ignore"):
                if not all(array.min() >= (0 if index else -np.inf) for index, array in enumerate(arrays)):
                    return False
        return True

    def emit_norm(self, b: Builder, name: str) -> None:
        """Emits a gradient's squared norm. As in neuralnet.cpp, that of ternary latents is first times their scale."""
        if name in self.sizes:
            b.emit(ops.ScaleGradient, 0, name, gradient_of(name))
        b.emit(ops.SumSquares, 0, gradient_of(name), f"{name}:squares")

    def emit_update(self, b: Builder, name: str) -> None:
        options = self._options
        parameter = self.parameters[name]
        kind = _kind(options, parameter)
        rate = options.latent_lr * self.sizes[name] if name in self.sizes else options.lr
        decay = options.weight_decay if parameter.is_matrix or is_factor(parameter) else 0.0
        betas = _MUON_BETAS if kind == "muon" else _BETAS
        tensors = name, gradient_of(name), tuple(self._layouts[name])
        if kind == "adamw8bit" or kind == "hc8" or self._weights[name].precision is Precision.BF16:
            seed = crc32(f"{options.seed} {name}".encode()) >> 1
            b.emit(ops.StochasticUpdate, 0, *tensors, "stochastic schedule", kind, rate, decay, betas, _EPSILON, seed)
        else:
            b.emit(ops.Update, 0, *tensors, "schedule", kind, rate, decay, betas, _EPSILON)
        if self._weights[name].is_latent:
            b.emit(ops.Requantize, 0, name, f"{name}:changes")

    def prepare(self, step: int, rate_factor: float, clip_factor: float) -> None:
        """Sets the schedule that the update ops read, for the step numbered from 0."""
        bias_corrections = [1 / (1 - beta ** (step + 1)) for beta in _BETAS]
        noise_key = step % (1 << 24)  # of the rounding noise; exact in f32
        self._schedule[:] = rate_factor, clip_factor, *bias_corrections, compact.kalman_gain(step), noise_key

    @property
    def figures(self) -> list[Tensor]:
        """The tensors that `gradient_norm` and `flip_rate` read."""
        return [self.state[f"{name}:{figure}"] for name in self.parameters for figure in ("squares", "changes")]

    def squared_norms(self) -> dict[str, float]:
        return dict(zip(self.parameters, self._squares[:, 0].tolist(), strict=True))

    def gradient_norm(self) -> float:
        return float(np.sqrt(self._squares.sum(dtype=np.float64)))

    def flip_rate(self) -> float:
        """The share of trained codes that the last step changed."""
        codes = sum(math.prod(p.shape) for name, p in self.parameters.items() if self._weights[name].is_latent)
        return float(self._changes.sum(dtype=np.float64)) / max(codes, 1)
