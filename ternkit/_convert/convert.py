"""`ternkit.convert`: opens a source, writes it in another precision or format, and reports what was lost."""

import glob
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from ternkit._base import about, as_path, checks_arguments, notes, progress_bar, require
from ternkit._convert.calibration.request import Calibration
from ternkit._convert.tokens import token_changes
from ternkit._files.atomic import check_destination, staging
from ternkit._files.writer import write_file
from ternkit._measure.probe import divergence
from ternkit._networks import parameters_of, shortlist
from ternkit._networks.adapted import base_of, has_adapter
from ternkit._plugins.adapters import adapter_format, open_adapted
from ternkit._plugins.exporting import choose_exporter, own_side_files, streamed, widened
from ternkit._plugins.formats import AdapterFormat, Exporter
from ternkit._plugins.importing import BUILT_IN, DEFAULT_MODEL, PathLike, open_source
from ternkit._tensors import LazyWeights, Precision, ProfileField, relative_error
from ternkit._weights import Conversion, Source, as_stored
from ternkit._weights.adapters import adapter_of, summed

# From a result to its KL divergence from its source, and for each kind of held-out text, that and the equal top tokens.
Measure = Callable[[Source], tuple[float, dict[str, tuple[float, float]]]]
_SHARD = re.compile(r"-\d+-of-\d+")  # in the names of a checkpoint's files


@dataclass(frozen=True)
class Report:
    """What a conversion lost."""

    lossless: bool
    kl_divergence: float  # nats a token from the source's output to the file's, on a short probe or held-out text
    errors: dict[str, float]  # relative RMS error of each tensor that changed, worst first
    plan: dict[str, str] = field(default_factory=dict)  # the precision that a budget gave each matrix
    # A sentence for each kind of text on which the format's own runtime gets other ids than the source's tokenizer.
    token_changes: list[str] = field(default_factory=list)
    # After calibration, for each kind of held-out text: the KL divergence, and the share of equal top tokens.
    held_out: dict[str, tuple[float, float]] = field(default_factory=dict)


@checks_arguments
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    precision: str | None = None,
    embedding: str | None = None,
    to: str | None = None,
    calibrate: PathLike | list[PathLike] | None = None,
    calibrate_tokens: int | None = None,
    budget: int | str | None = None,
    distil_tokens: int | None = None,
    distil_minutes: float | None = None,
    threads: int | None = None,
    adapter: PathLike | None = None,
    rotate: bool | None = None,
) -> Report:
    """Writes the model at `src` (a file, a folder or a hub id) as a packed `.nnmodel`, or in another format.

    `to` names the format, such as "hf", "onnx" or "gguf:TQ2_0"; without it, the suffix of `dst` does.
    `precision` is that of the linear layers. By default they stay as they are, except that a float checkpoint's
    become i8 in a `.nnmodel`. `embedding` is that of the token table and of an untied output head.
    `adapter` is a LoRA to apply first. "peft" and "gguf:lora" write a model's adapter alone.

    `budget` is the file's largest size, in bytes or as text such as "95MB". `calibrate` names a text, "self" for the
    model's own, or a list of those; on it, weights of 6 bits and fewer are rounded with care. These, `rotate` and the
    arguments between them are the options of `ternkit convert`.
    """
    several = calibrate if isinstance(calibrate, list) else [] if calibrate is None else [calibrate]
    texts = tuple(map(as_path, several))
    calibration = Calibration(texts, calibrate_tokens, budget, distil_tokens, distil_minutes, threads, rotate)
    changes: dict[ProfileField, Precision] = {"param": Precision.parse(precision)} if precision else {}
    return convert_with(src, dst, changes, embedding, to, calibration, adapter)


def convert_with(
    src: PathLike,
    dst: PathLike,
    changes: dict[ProfileField, Precision],
    embedding: str | None,
    to: str | None,
    calibration: Calibration,
    adapter: PathLike | None = None,
) -> Report:
    path = as_path(dst)
    require(adapter is None or not _is_same(path, as_path(adapter)), f"{path} is the adapter; choose another name")
    if alone := adapter_format(to):
        rounds = changes or embedding or calibration.is_wanted
        require(not rounds, f"--to {alone.name} writes the adapter as it is, so it takes no precision or calibration")
        require(not _is_same(path, as_path(src)), f"{path} is the source; choose another name")
        return _write_adapter(open_adapted(src, adapter), path, alone)
    exporter, variant = choose_exporter(path, to)
    require("optimizer" not in changes, "a model file has no optimiser, so no precision for one")
    if exporter:
        require(calibration.budget is None, "--budget counts the bytes of a .nnmodel, and of no other format")
    check_destination(path, folder=bool(exporter and not exporter.suffix))
    table_precision = Precision.parse(embedding) if embedding else None
    original = open_adapted(src, adapter)
    replaces_source = _is_part(path, exporter, Path(src), original)
    require(not replaces_source, f"{path} is the source, or part of it; choose another name")
    sums = has_adapter(original.spec) and (calibration.is_wanted or (exporter and not exporter.holds_adapter))
    if sums:
        original = summed(Conversion(original).before())
    # A float checkpoint asks to become i8, which suits a .nnmodel. An export keeps its floats.
    conversion = Conversion(as_stored(original) if exporter else original, changes, table_precision)
    to_ternary = Precision.T1_58 in (table_precision, changes.get("param"))
    if to_ternary and not calibration.is_wanted and original.profile.param is not Precision.T1_58:
        notes.warning("Warning: this model was not trained to be ternary, and plain rounding ruins it.")
    with (
        _prepared(conversion, calibration, path, bool(exporter)) as (conversion, measure),
        about("with its adapter added, as floats") if sums else nullcontext(),
    ):
        report = _export(conversion, path, exporter, variant, measure) if exporter else _pack(conversion, path, measure)
    if sums:
        notes.info("The result holds no adapter: that was first added to its weights, as f32.")
    if original.spec.network().takes_tokens and not original.text.tokenizer:
        notes.info("The source has no tokenizer: the file will take token ids, but no text.")
    return report


@contextmanager
def _prepared(
    conversion: Conversion, calibration: Calibration, path: Path, exports: bool
) -> Iterator[tuple[Conversion, Measure]]:
    """Yields the conversion to write, which is calibrated if that is wanted, and how to measure its result."""
    if not calibration.is_wanted:
        yield conversion, lambda result: (divergence(conversion.before(), result), {})
        return
    from ternkit._convert.calibration.steps import calibrated  # its libraries would slow every start

    with calibrated(conversion, calibration, path, exports) as (prepared, compare):

        def measure(result: Source) -> tuple[float, dict[str, tuple[float, float]]]:
            held_out = compare(result)
            return calibration.divergence(held_out), held_out

        yield prepared, measure


def _is_same(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def _write_adapter(source: Source, path: Path, format: AdapterFormat) -> Report:
    adapter = adapter_of(source)
    require(adapter, "the model has no adapter to write; `ternkit train --lora` makes one, unless it has --merge")
    fits = format.suffix in (None, path.suffix.lower())
    require(fits, f"{path}: the name must end in {format.suffix} for format {format.name}")
    check_destination(path, folder=not format.suffix)
    with staging(path, not format.suffix, []) as staged:
        format.write(adapter, base_of(source.spec), staged)
    return Report(True, 0.0, {})


def _pack(conversion: Conversion, path: Path, measure: Measure) -> Report:
    result = conversion.after()
    with _progress(result) as written:
        write_file(path, result, written=written)
    return _report(conversion, measure, lambda: Conversion(open_source(path)).before())


def _export(conversion: Conversion, path: Path, exporter: Exporter, variant: str | None, measure: Measure) -> Report:
    before = conversion.before()
    result = conversion.after()
    with staging(path, not exporter.suffix, own_side_files(exporter, path)) as staged:
        with _progress(result) as written:
            changed = exporter.write(streamed(widened(result, exporter), written), staged, variant)
        for name in changed:
            original = before.weights[name]
            if error := relative_error(original, changed[name]):
                conversion.errors[name] = error
            original.release()
        exported = LazyWeights(before.weights, lambda name: changed[name] if name in changed else result.weights[name])
        report = _report(conversion, measure, lambda: replace(result, weights=exported))
        if exporter.runtime_tokenizer and result.text.tokenizer:
            vocabulary = result.spec.network().as_language_model().vocabulary
            changes = token_changes(result.text.tokenizer, exporter.runtime_tokenizer(staged), vocabulary)
            report = replace(report, lossless=report.lossless and not changes, token_changes=changes)
        return report


def _is_part(path: Path, exporter: Exporter | None, src: Path, source: Source) -> bool:
    """Whether replacing `path` would change the model at `src`, which may be several files."""
    src = BUILT_IN if src == Path(DEFAULT_MODEL) and not src.exists() else src
    if not (path.is_file() and src.exists()):
        return False
    if src.is_dir():
        parts = list(src.glob(f"*.{source.origin.get('format')}"))
    else:
        parts = [src, *src.parent.glob(_SHARD.sub("-*-of-*", glob.escape(src.name)))]
    sides = own_side_files(exporter, path)
    if exporter and sides and src.is_file() and set(sides) & set(exporter.side_files(src)):
        return True
    return any(part.exists() and path.samefile(part) for part in parts)


@contextmanager
def _progress(source: Source) -> Iterator[Callable[[str], None]]:
    """Yields a function that counts a tensor as done."""
    sizes = {parameter.name: math.prod(parameter.shape) for parameter in parameters_of(source.spec)}
    if shortlist.COARSE in source.weights:
        sizes[shortlist.COARSE] = max(sizes.values())
    with progress_bar("Converting", sum(sizes.values())) as advance:
        yield lambda name: advance(sizes.pop(name, 0))


def _report(conversion: Conversion, measure: Measure, result: Callable[[], Source]) -> Report:
    plan = {name: str(precision) for name, precision in conversion.plan.items()}
    if not conversion.errors:
        return Report(True, 0.0, {}, plan)
    errors = dict(sorted(conversion.errors.items(), key=lambda item: -item[1]))
    kl_divergence, held_out = measure(result())
    return Report(False, kl_divergence, errors, plan, held_out=held_out)
