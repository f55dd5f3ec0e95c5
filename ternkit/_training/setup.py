"""From a request to a run that is ready for its next step."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ternkit._choice import open_backend
from ternkit._convert import Conversion, PathLike, open_source
from ternkit._errors import TernkitError, about, notes, require
from ternkit._files.reader import ModelFile, is_model_file, read_file
from ternkit._files.text import read_text
from ternkit._latents import trainable
from ternkit._model import Model, load
from ternkit._networks import parameters_of
from ternkit._networks.specs import MlpSpec, validated
from ternkit._precision import CODE_BITS, Precision, Slot
from ternkit._runtime import Runtime
from ternkit._source import Source
from ternkit._threads import thread_count
from ternkit._training import checkpoint, scratch, tables, texts
from ternkit._training.checkpoint import Progress
from ternkit._training.examples import Examples, Rows
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer, state_bytes
from ternkit._training.options import Options
from ternkit._training.pairs import Pairs, PairTrainer, read_pairs
from ternkit._training.teacher import Teacher
from ternkit._training.trainer import Trainer, activation_bytes

_DEFAULT_CONTEXT = 256
_DEFAULT_ROWS = 64
_SCRATCH_RATE = 1e-2
_SCRATCH_FLOAT_GPT_RATE = 2e-3  # here --lr also moves the blocks' matrices, which 1e-2 overshoots
# A checkpoint's run can continue under other values of the rest.
_FIXED = ("optimizer", "freeze", "seed", "context", "precision_budget")


@dataclass(frozen=True)
class Request:
    data: Path
    validation: Path | None
    resume: PathLike | Model | None
    restart: bool
    teacher: PathLike | None
    template: Path | None
    changes: dict[Slot, Precision]
    options: dict[str, Any]  # of Options and of a new model's shape
    backend: str
    threads: int | None
    device: int | str | None
    activations: str | None


@dataclass(frozen=True)
class Run:
    model: Model
    trainer: Trainer
    optimizer: Optimizer
    progress: Progress
    examples: Examples
    held_out: Examples | None
    teacher: Teacher | None
    scheduler: Scheduler | None


def prepare(request: Request, steps: int) -> Run:
    resume, where = request.resume, (request.backend, request.threads, request.device)
    shape = {name: value for name, value in request.options.items() if name in scratch.SHAPE_OPTIONS}
    given = {name: value for name, value in request.options.items() if name not in shape}
    require(resume is None or not shape, f"--{next(iter(shape), '')} shapes a new model, but --resume names one")
    require(request.teacher or "teacher_weight" not in given, "--teacher-weight needs --teacher")
    require(request.data.exists(), f"{request.data}: no such file or folder")
    is_file = isinstance(resume, str | os.PathLike) and is_model_file(Path(resume))
    file = read_file(Path(str(resume)), thread_count(request.threads)) if is_file else None
    require(not request.restart or (file and file.state), "--restart needs a checkpoint to --resume from")
    earlier = checkpoint.progress_in(file) if file and not request.restart else None
    made = earlier.step if earlier else 0
    require(steps >= made, f"the checkpoint is at step {made}, and --steps counts from the run's start")
    if file and file.moments and not earlier and not request.restart:
        notes.info("This checkpoint is another program's: a new run starts from its latents.")
    options = _continued(earlier, request, given) if earlier else _new_options(request, given)
    require(options.precision_budget or "replan_interval" not in given, "--replan-interval needs --precision-budget")
    activations = request.activations or (earlier.activations if earlier else None)
    teaching = _teaching(request)

    if isinstance(resume, Model):
        require(resume._trainable, "this model was loaded for inference; load it with intent='trainable'")
        require(
            not request.changes and where == ("auto", None, None) and not activations and not request.template,
            "a loaded model keeps its backend, precisions and template",
        )
        model, options = resume, _fitted(options, resume._runtime.source)
        held = next((str(t.precision) for t in model._runtime.source.weights.values() if t.is_latent), "f32")
        require(given.get("latents", held) == held, f"a loaded model keeps its {held} latents; resume from its file")
        options = msgspec.structs.replace(options, latents="bf16" if held == "bf16" else "f32")
    else:
        backend, changes = open_backend(*where), dict(request.changes)
        if earlier:
            changes["optimizer"] = earlier.moments
        if resume is None:
            source = scratch.new_source(
                request.data,
                shape,
                options.context or _DEFAULT_CONTEXT,
                options.seed,
                teaching.source if teaching else None,
            )
            changes = {"param": Precision.T1_58, **changes}
        else:
            source = file.source if file else open_source(resume, request.threads)
        source = _with_template(source, request.template) if request.template else source
        options = _fitted(options, source)
        model = Model(Runtime(_with_latents(source, changes, options), backend, activations), trainable=True)
    return _assemble(request, model, options, teaching, (file, earlier) if file and earlier else None)


def _teaching(request: Request) -> Runtime | None:
    if not request.teacher:
        return None
    return load(request.teacher, request.backend, request.threads, exact_head=True, device=request.device)._runtime


def _new_options(request: Request, given: dict[str, Any]) -> Options:
    is_table = tables.is_table(request.data)
    defaults: dict[str, Any] = {"batch": _DEFAULT_ROWS} if is_table else {}
    if request.resume is None:
        is_ternary = request.changes.get("param", Precision.T1_58) is Precision.T1_58
        defaults["lr"] = _SCRATCH_RATE if is_ternary or is_table else _SCRATCH_FLOAT_GPT_RATE
    return validated(defaults | given, Options)


def _continued(earlier: Progress, request: Request, given: dict[str, Any]) -> Options:
    options = validated(msgspec.structs.asdict(earlier.options) | given, Options)
    changed = [
        f"--{name.replace('_', '-')}" for name in _FIXED if getattr(options, name) != getattr(earlier.options, name)
    ]
    changed += ["--teacher"] * (bool(request.teacher) != earlier.distils)
    require(
        not changed, f"{', '.join(changed)} must be as in the checkpoint's run; or add --restart to begin a new one"
    )
    return options


def _fitted(options: Options, source: Source) -> Options:
    if isinstance(source.spec, MlpSpec):
        require(
            options.context is None and not options.recompute,
            "a classifier has no --context, and no blocks to --recompute",
        )
        return options
    longest = source.spec.context
    require((options.context or 0) <= longest, f"--context {options.context} is longer than the model's {longest}")
    return msgspec.structs.replace(options, context=options.context or min(longest, _DEFAULT_CONTEXT))


def _with_template(source: Source, path: Path) -> Source:
    from ternkit._text.template import ChatTemplate  # Jinja would slow every start

    require(source.text.tokenizer, "--template needs a model with a tokenizer")
    text = replace(source.text, chat_template=read_text(path))
    with about(path):
        rendered = ChatTemplate(text.chat_template or "", text.special_tokens).render(
            [{"role": "user", "content": "?"}]
        )
        require(rendered, "the template renders nothing")
    return replace(source, text=text)


def _with_latents(source: Source, changes: dict[Slot, Precision], options: Options) -> Source:
    # A precision that the model has already must not round its latents.
    same = source.converted and changes.get("param") is source.profile.param
    conversion = Conversion(source, {slot: value for slot, value in changes.items() if slot != "param" or not same})
    linear = [
        p.name for p in parameters_of(source.spec) if p.role == "linear" and not conversion.profile.param.is_float
    ]
    _check_memory(state_bytes(replace(source, profile=conversion.profile), options, set(linear)))
    frozen = {p.name for p in parameters_of(source.spec)} - {p.name for p in options.trained(source.spec)}
    return trainable(conversion, frozen, Precision(options.latents))


def _check_memory(needed: int) -> None:
    import psutil

    present = psutil.virtual_memory().total
    require(
        needed <= present,
        f"training needs at least {needed / 1e9:.1f} GB, but this machine has {present / 1e9:.1f};"
        " try --optimizer adamw8bit, --latents bf16, --eager-updates, --recompute, --freeze or a smaller --batch",
    )


def _read_examples(path: Path, model: Model, options: Options) -> Examples:
    spec = model._runtime.source.spec
    if not isinstance(spec, MlpSpec):
        require(not tables.is_table(path), f"{path} is a table, but this is a language model")
        read = read_pairs if spec.head == "none" and texts.is_chat(path) else texts.read_examples
        return read(path, model, options.context or spec.context)
    features, labels = tables.read_for(path, spec)
    if labels is None:
        raise TernkitError(f"{path} has no labels to train on")
    require(
        labels.max() < spec.widths[-1],
        f"{path} has the label {labels.max()}, but the model has {spec.widths[-1]} classes",
    )
    return Rows(features, labels)


def _assemble(
    request: Request, model: Model, options: Options, teaching: Runtime | None, saved: tuple[ModelFile, Progress] | None
) -> Run:
    source, examples = model._runtime.source, _read_examples(request.data, model, options)
    examples, held_out = (
        (examples, _read_examples(request.validation, model, options)) if request.validation else examples.split()
    )
    optimizer = Optimizer(source, options, saved[1].sizes if saved else None)
    require(optimizer.sizes or "latent_lr" not in request.options, "--latent-lr needs a ternary weight to train")
    require(
        len(optimizer.sizes) < len(optimizer.parameters) or "lr" not in request.options,
        "only ternary weights train here: set --latent-lr, not --lr",
    )
    trained = [source.weights[name] for name in optimizer.parameters]
    require(
        options.latents == "f32" or any(tensor.is_latent for tensor in trained),
        "--latents needs a ternary, i4 or i8 weight to train; float weights train in f32",
    )
    require(
        all(tensor.is_latent or tensor.precision is Precision.F32 for tensor in trained),
        "this model was loaded with frozen tensors; load it again",
    )
    activations = None if model._runtime.rounding else "f32"
    progress = Progress(
        options, examples.digest(), optimizer.sizes, source.profile.optimizer, activations, bool(teaching)
    )
    if saved:
        require(saved[1].data == progress.data, "the checkpoint's run had other data; add --restart to begin a new one")
        require(
            request.changes.get("optimizer", progress.moments) is progress.moments,
            "--precision-optimizer must be as in the checkpoint's run",
        )
        checkpoint.restore_moments(saved[0], optimizer)
        progress.step, progress.examples = saved[1].step, saved[1].examples
    teacher = Teacher(teaching, source, options.context, options.teacher_weight) if teaching else None
    scheduler = None
    if budget := options.precision_budget:
        scheduler = Scheduler(model._runtime, optimizer.parameters, budget, saved[1].levels if saved else {})
        progress.levels = scheduler.levels

    pairs = [part for part in (examples, held_out) if isinstance(part, Pairs)]
    require(not pairs or not teacher, "pairs of texts take no --teacher")
    require(not held_out or len(pairs) != 1, "--data and --validation must both be pairs of texts, or both plain text")
    if not pairs and not isinstance(source.spec, MlpSpec) and source.spec.head == "none":
        notes.info("On plain text it learns to predict tokens; for better embeddings give a .jsonl of pairs.")
    most_texts = max((part.most_texts for part in pairs), default=1)
    tokens = options.batch * most_texts * (options.context or 1)
    require(tokens <= 1 << 20, f"a batch of {tokens} tokens is above the limit of 2^20; use --accumulate")
    trainer = (
        PairTrainer(model._runtime, optimizer, options, most_texts, scheduler)
        if pairs
        else Trainer(model._runtime, optimizer, options, teacher.targets if teacher else 1, scheduler)
    )
    _announce(source, options, activation_bytes(trainer.program, tokens))
    return Run(model, trainer, optimizer, progress, examples, held_out, teacher, scheduler)


def _announce(source: Source, options: Options, activations: int) -> None:
    trained, weights = {p.name: math.prod(p.shape) for p in options.trained(source.spec)}, source.weights
    latent = {name for name in trained if weights[name].is_latent}
    codes = sum(trained[name] * CODE_BITS[weights[name].effective] // 8 for name in latent)
    frozen = sum(tensor.nbytes for name, tensor in weights.items() if name not in trained)
    needed = state_bytes(source, options, latent) + codes + frozen + activations
    _check_memory(needed)
    notes.info(f"Training {sum(trained.values()):,} parameters in about {math.ceil(needed / 1e6):,} MB.")
