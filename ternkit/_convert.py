"""Opening a model in any format, and bringing its weights to the precisions asked for."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from ternkit._calibration.request import Calibration
from ternkit._errors import TernkitError, about, notes, require
from ternkit._export import choose_exporter, streamed
from ternkit._files.atomic import check_destination, staging
from ternkit._files.header import SUFFIXES
from ternkit._files.reader import is_model_file, read_file
from ternkit._files.writer import write_file
from ternkit._formats import Exporter
from ternkit._networks import network_of, parameters_of, shortlist
from ternkit._networks.decoder import Decoder
from ternkit._networks.layers import Parameter
from ternkit._plugins import registry
from ternkit._precision import Precision, Slot
from ternkit._probe import divergence
from ternkit._progress import progress_bar
from ternkit._quantize import from_latent, quantize, relative_error
from ternkit._source import Source
from ternkit._tensor import LazyWeights, Tensor
from ternkit._threads import thread_count

PathLike = str | os.PathLike[str]
Measure = Callable[[Source], float]  # the KL divergence of a result from its source


DEFAULT_MODEL = "default"  # the name of the built-in model, unless a file or folder has it
BUILT_IN = Path(__file__).with_name("default.nnmodel")


def open_source(location: PathLike, threads: int | None = None) -> Source:
    name, found = os.fspath(location), registry()
    path = Path(name)
    if name == DEFAULT_MODEL and not path.exists():
        path = BUILT_IN
    if is_model_file(path) or (path.suffix.lower() in SUFFIXES and not path.is_dir()):
        return read_file(path, thread_count(threads)).source
    for importer in found.importers:
        if importer.accepts(name):
            return importer.read(name)
    require(path.exists(), f"{name}: no such file or folder{found.failure_note()}")
    formats = ", ".join([".nnmodel", ".nnckpt", *(importer.description for importer in found.importers)])
    raise TernkitError(f"{name}: not a format that ternkit reads: {formats}{found.failure_note()}")


@dataclass
class Conversion:
    """A lazy view of `original` in other precisions. `errors` fills as its tensors are read."""

    original: Source
    changes: dict[Slot, Precision] = field(default_factory=dict)
    embedding: Precision | None = None
    errors: dict[str, float] = field(default_factory=dict)
    plan: dict[str, Precision] = field(default_factory=dict)  # if given, the precision of all that changes
    ready: dict[str, Tensor] = field(default_factory=dict)  # results that take the place of plain rounding

    def __post_init__(self) -> None:
        self._network = network_of(self.original.spec)
        self._parameters = {parameter.name: parameter for parameter in parameters_of(self.original.spec)}
        self.profile = self.original.profile.overridden(self.changes)
        self._network.check(self.profile)
        require(
            not self.embedding or isinstance(self._network, Decoder),
            "a classifier has no embedding to set a precision for",
        )

    def target(self, parameter: Parameter) -> Precision | None:
        """None leaves a tensor as it is."""
        if self.plan:
            return self.plan.get(parameter.name)
        param = self.profile.param
        moves = "param" in self.changes or not (self.original.converted or param is Precision.T1_58)
        if parameter.role == "linear":
            return param if moves else None
        if parameter.role == "table" and (self.embedding or moves):
            # Tables are sensitive: four bits are too few for them.
            return self.embedding or {Precision.T1_58: None, Precision.I4: Precision.I8}.get(param, param)
        return param if moves and param is Precision.F32 else None

    def _source_tensor(self, name: str) -> Tensor:
        tensor, parameter = self.original.weights[name], self._parameters[name]
        with about(f"tensor {name}"):
            parameter.check(tensor)
            tensor = from_latent(tensor)
            return quantize(tensor, self.original.stored_as.get(name, tensor.precision))

    def _tensor(self, name: str) -> Tensor:
        if name in shortlist.NAMES:
            return self._coarse_head[name]
        tensor = self._source_tensor(name)
        with about(f"tensor {name}"):
            result = self.ready.get(name) or quantize(tensor, self.target(self._parameters[name]) or tensor.precision)
        if result is not tensor:
            settled = name in self.errors or (name not in self.ready and result.precision.holds(tensor.precision))
            if not settled and (error := relative_error(tensor, result)):
                self.errors[name] = error
            tensor.release()
        return result

    @cached_property
    def _coarse_head(self) -> Mapping[str, Tensor]:
        assert isinstance(self._network, Decoder)
        head = self._network.head.weight
        if shortlist.COARSE in self.original.weights and not self.target(head):
            return self.original.weights
        with about(f"tensor {head.name}"):
            return shortlist.derive(self._tensor(head.name))

    def _wants_coarse_head(self) -> bool:
        if self.plan or not isinstance(self._network, Decoder) or not self._network.suits_shortlist:
            return False
        head = self._network.head.weight
        if target := self.target(head):
            return target.is_float and not self.profile.param.is_float
        if self.original.converted:
            return shortlist.COARSE in {*self.original.weights, *self.original.stored_as}
        return self.original.weights[head.name].effective.is_float

    def before(self) -> Source:
        return replace(self.original, weights=LazyWeights(self._parameters, self._source_tensor), stored_as={})

    def after(self) -> Source:
        names = [*self._parameters, *(shortlist.NAMES if self._wants_coarse_head() else [])]
        return replace(self.original, profile=self.profile, weights=LazyWeights(names, self._tensor), stored_as={})

    def in_memory(self) -> Source:
        lazy = self.after()
        return replace(lazy, weights=dict(lazy.weights), converted=True)


@dataclass(frozen=True)
class Report:
    lossless: bool
    kl_divergence: float  # nats a token from the source's output to the file's, on a short probe or held-out text
    errors: dict[str, float]  # relative RMS error of each tensor that changed, worst first
    plan: dict[str, str] = field(default_factory=dict)  # the precision that a budget gave each matrix


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    precision: str | None = None,
    embedding: str | None = None,
    to: str | None = None,
    calibrate: PathLike | None = None,
    calibrate_tokens: int | None = None,
    budget: int | str | None = None,
    distil_tokens: int | None = None,
    distil_minutes: float | None = None,
    threads: int | None = None,
) -> Report:
    """Writes the model at `src` (a file, a folder or a hub id) as a packed `.nnmodel`, or in another format.

    `to` names the format, such as "hf", "onnx" or "gguf:TQ2_0"; without it, the suffix of `dst` does.
    `precision` is that of the linear layers. By default they stay as they are, except that a float checkpoint's
    become i8 in a `.nnmodel`. `embedding` is that of the token table and of an untied output head.

    `calibrate` names a text on which i4 and t1_58 are rounded with care. It and the arguments after it are the options
    of `ternkit convert`; `budget` is the file's largest size, in bytes or as text such as "95MB".
    """
    text = None if calibrate is None else Path(calibrate)
    calibration = Calibration(text, calibrate_tokens, budget, distil_tokens, distil_minutes, threads)
    return convert_with(
        src, dst, {"param": Precision.parse(precision)} if precision else {}, embedding, to, calibration
    )


def convert_with(
    src: PathLike,
    dst: PathLike,
    changes: dict[Slot, Precision],
    embedding: str | None,
    to: str | None,
    calibration: Calibration,
) -> Report:
    path = Path(dst)
    exporter, variant = choose_exporter(path, to)
    require("optimizer" not in changes, "a model file has no optimiser, so no precision for one")
    require(
        calibration.budget is None or not exporter, "--budget counts the bytes of a .nnmodel, and of no other format"
    )
    check_destination(path, folder=bool(exporter and not exporter.suffix))
    require(not _holds_source(path, Path(src)), f"{path} is the source; choose another name")
    table_precision = Precision.parse(embedding) if embedding else None
    original = open_source(src)
    conversion = Conversion(_as_stored(original) if exporter else original, changes, table_precision)
    plainly = (table_precision, None if calibration.calibrate else changes.get("param"))
    if Precision.T1_58 in plainly and original.profile.param is not Precision.T1_58:
        notes.warning("Warning: this model was not trained to be ternary, and plain rounding ruins it.")
    measure: Measure = partial(divergence, conversion.before())
    if calibration.calibrate:
        from ternkit._calibration.steps import calibrate  # which builds on this module

        conversion, measure = calibrate(conversion, calibration)
    report = _export(conversion, path, exporter, variant, measure) if exporter else _pack(conversion, path, measure)
    if isinstance(network_of(original.spec), Decoder) and not original.text.tokenizer:
        notes.info("The source has no tokenizer: the file will take token ids, but no text.")
    return report


def _pack(conversion: Conversion, path: Path, measure: Measure) -> Report:
    result = conversion.after()
    with _progress(result) as written:
        write_file(path, result, written=written)
    return _report(conversion, lambda: measure(Conversion(open_source(path)).before()))


def _export(conversion: Conversion, path: Path, exporter: Exporter, variant: str | None, measure: Measure) -> Report:
    before, result = conversion.before(), conversion.after()
    with staging(path, folder=not exporter.suffix) as staged:
        with _progress(result) as written:
            changed = exporter.write(streamed(result, written), staged, variant)
        for name in changed:
            original = before.weights[name]
            if error := relative_error(original, changed[name]):
                conversion.errors[name] = error
            original.release()
        held = LazyWeights(before.weights, lambda name: (changed if name in changed else result.weights)[name])
        return _report(conversion, lambda: measure(replace(result, weights=held)))


def _holds_source(path: Path, src: Path) -> bool:
    if not (path.exists() and src.exists()):
        return False
    return path.samefile(src) or (path.suffix.lower() == ".safetensors" and path.parent.samefile(src))


def _as_stored(source: Source) -> Source:
    """A float checkpoint that is not meant to be rounded."""
    if source.converted or source.profile.param is Precision.T1_58:
        return source
    first = next(parameter for parameter in parameters_of(source.spec) if parameter.role == "linear")
    profile = replace(source.profile, param=source.weights[first.name].effective)
    return replace(source, profile=profile, converted=True)


@contextmanager
def _progress(source: Source) -> Iterator[Callable[[str], None]]:
    """Yields a function that counts a tensor as done."""
    sizes = {parameter.name: math.prod(parameter.shape) for parameter in parameters_of(source.spec)}
    if shortlist.COARSE in source.weights:
        sizes[shortlist.COARSE] = max(sizes.values())
    with progress_bar("Converting", sum(sizes.values())) as advance:
        yield lambda name: advance(sizes.pop(name, 0))


def _report(conversion: Conversion, loss: Callable[[], float]) -> Report:
    plan = {name: str(precision) for name, precision in conversion.plan.items()}
    if not conversion.errors:
        return Report(True, 0.0, {}, plan)
    errors = dict(sorted(conversion.errors.items(), key=lambda item: -item[1]))
    return Report(False, loss(), errors, plan)
