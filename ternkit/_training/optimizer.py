"""An optimiser's state, and the ops of its step."""

import math
from collections.abc import Collection, Mapping
from zlib import crc32

import numpy as np

from ternkit._base import require
from ternkit._networks import Parameter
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
    """Muon is for the matrices of linear layers, and blocks are for matrices. AdamW takes the rest."""
    kind = options.optimizer
    suits = parameter.role == "linear" if kind == "muon" else parameter.is_matrix or kind not in compact.LAYOUTS
    return kind if suits else "adamw"


def _moments(options: Options, precision: Precision, parameter: Parameter) -> dict[str, _Layout]:
    kind = _kind(options, parameter)
    require(
        precision is Precision.F32 or kind not in ("sgd", "adamwquant", *compact.LAYOUTS),
        f"optimiser {kind} does not support {precision} as its optimizer precision; allowed: f32",
    )
    if kind in compact.LAYOUTS:
        return {f"{parameter.name}:moment0": (compact.state_shape(kind, parameter.shape), Precision.F32)}
    layouts = [(parameter.shape, Precision.F16 if kind == "adamwquant" else precision)] * _MOMENTS[kind]
    layouts += [((parameter.shape[0], 1), Precision.F32)] * (2 if kind == "adamwquant" else 0)
    return {f"{parameter.name}:moment{i}": layout for i, layout in enumerate(layouts)}


def _shares_gradient(options: Options, parameter: Parameter) -> bool:
    """An eager update uses a gradient up before the next begins; only the head's comes in chunks."""
    return options.eager_updates and parameter.role == "linear" and parameter.name != "head.weight"


def state_bytes(source: Source, options: Options, latent: Collection[str]) -> int:
    """Of the weights, the gradients and the moments. The weights named in `latent` are latents."""
    total = 0
    shared = 0
    for parameter in options.trained(source.spec):
        size = 4 * math.prod(parameter.shape)
        moments = _moments(options, source.profile.optimizer, parameter)
        total += size // 2 if options.latents == "bf16" and parameter.name in latent else size
        total += sum(math.prod(shape) * precision.dtype.itemsize for shape, precision in moments.values())
        if _shares_gradient(options, parameter):
            shared = max(shared, size)
        else:
            total += size
    return total + shared


class Optimizer:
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

        self._moments = {name: _moments(options, source.profile.optimizer, p) for name, p in self.parameters.items()}
        layouts = [item for moments in self._moments.values() for item in moments.items()]
        self.moments = {
            name: Tensor.from_floats(np.zeros(shape, precision.dtype)) for name, (shape, precision) in layouts
        }
        self._schedule = np.ones(6, np.float32)  # see `prepare`
        self._squares, self._changes = np.zeros((2, len(self.parameters), 1), np.float32)
        schedules = {"schedule": self._schedule[:4], "schedule with dice": self._schedule}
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
            arrays = [self.moments[key].data for key in self._moments[name]]
            if kind in compact.LAYOUTS:  # any bits make a record
                arrays = [arrays[0].view(compact.LAYOUTS[kind])["scale"]]
            with np.errstate(invalid="ignore"):
                if not all(array.min() >= (0 if index else -np.inf) for index, array in enumerate(arrays)):
                    return False
        return True

    def emit_norm(self, b: Builder, name: str) -> None:
        """Finishes a gradient. As in neuralnet.cpp, that of ternary latents is times their scale."""
        if name in self.sizes:
            b.emit(ops.ScaleGradient, 0, name, gradient_of(name))
        b.emit(ops.SumSquares, 0, gradient_of(name), f"{name}:squares")

    def emit_update(self, b: Builder, name: str) -> None:
        options = self._options
        parameter = self.parameters[name]
        kind = _kind(options, parameter)
        rate = options.latent_lr * self.sizes[name] if name in self.sizes else options.lr
        decay = options.weight_decay * parameter.is_matrix
        betas = _MUON_BETAS if kind == "muon" else _BETAS
        tensors = name, gradient_of(name), tuple(self._moments[name])
        if kind == "adamw8bit" or kind == "hc8" or self._weights[name].precision is Precision.BF16:
            seed = crc32(f"{options.seed} {name}".encode()) >> 1
            b.emit(ops.StochasticUpdate, 0, *tensors, "schedule with dice", kind, rate, decay, betas, _EPSILON, seed)
        else:
            b.emit(ops.Update, 0, *tensors, "schedule", kind, rate, decay, betas, _EPSILON)
        if self._weights[name].is_latent:
            b.emit(ops.Requantize, 0, name, f"{name}:changes")

    def prepare(self, step: int, rate_factor: float, clip_factor: float) -> None:
        """For the step numbered from 0: the two factors, Adam's two corrections, the Kalman gain, the dice's key."""
        self._schedule[:4] = rate_factor, clip_factor, *(1 / (1 - beta ** (step + 1)) for beta in _BETAS)
        self._schedule[4:] = compact.kalman_gain(step), step % (1 << 24)  # f32 holds these exactly

    @property
    def figures(self) -> list[Tensor]:
        """What `gradient_norm` and `flip_rate` read."""
        return [self.state[f"{name}:{figure}"] for name in self.parameters for figure in ("squares", "changes")]

    def squares(self) -> dict[str, float]:
        """Of each gradient's norm."""
        return dict(zip(self.parameters, self._squares[:, 0].tolist(), strict=True))

    def gradient_norm(self) -> float:
        return float(np.sqrt(self._squares.sum(dtype=np.float64)))

    def flip_rate(self) -> float:
        """The share of trained codes that the last step changed."""
        codes = sum(math.prod(p.shape) for name, p in self.parameters.items() if self._weights[name].is_latent)
        return float(self._changes.sum(dtype=np.float64)) / max(codes, 1)
