"""From a request to a run that is ready for its next step."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ternkit._base import about, as_path, notes, require, require_memory, thread_count
from ternkit._files.reader import ModelFile, is_model_file
from ternkit._model import Model, load, runtime_of
from ternkit._networks import Network, parameters_of
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source, read_file
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision
from ternkit._text.input import read_text
from ternkit._training import checkpoint, scratch
from ternkit._training.checkpoint import Progress
from ternkit._training.contrastive import PairTrainer
from ternkit._training.data.examples import Examples
from ternkit._training.data.loading import open_data, split_examples
from ternkit._training.data.pairs import Pairs
from ternkit._training.data.tables import Table
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer, state_bytes
from ternkit._training.options import Options
from ternkit._training.request import Request
from ternkit._training.teacher import Teacher
from ternkit._training.trainer import Trainer, activation_bytes
from ternkit._weights import Source, conversion_to, trainable

MAX_BATCH_TOKENS = 1 << 20
_DEFAULT_CONTEXT = 256
_MEMORY_ADVICE = (
    "try --optimizer adamw8bit, --latents bf16, --eager-updates, --recompute, --freeze or a smaller --batch"
)


@dataclass(frozen=True)
class Run:
    model: Model
    runtime: Runtime
    trainer: Trainer
    optimizer: Optimizer
    progress: Progress
    examples: Examples
    held_out: Examples | None
    teacher: Teacher | None
    scheduler: Scheduler | None


def prepare(request: Request) -> Run:
    source, file = _resumed(request)
    earlier = _earlier_run(request, file)
    data = open_data(request.data, source.spec.network() if source else None)
    options = request.continued_options(earlier) if earlier else request.new_options(isinstance(data, Table))
    teaching = _teacher_runtime(request)
    if not source:
        context = options.context or _DEFAULT_CONTEXT
        source = scratch.new_source(data, request.shape, context, options.seed, teaching.source if teaching else None)
    if isinstance(request.resume, Model):
        model = request.resume
        options = _for_loaded(model, request, options)
    else:
        model = _trainable_model(source, request, options, earlier)
    runtime = runtime_of(model)
    options = _with_context(options, runtime.network)
    source = runtime.source

    validation = open_data(request.validation, runtime.network) if request.validation else None
    examples, held_out = split_examples(data, validation, model, options.context)
    optimizer = Optimizer(source, options, earlier.sizes if earlier else None)
    _require_effect(request, options, optimizer, source)
    activations = None if runtime.rounding else "f32"
    moments = source.profile.optimizer
    progress = Progress(options, examples.digest(), optimizer.sizes, moments, activations, distils=bool(teaching))
    if file and earlier:
        require(earlier.data == progress.data, "the checkpoint's run had other data; add --restart to begin a new one")
        checkpoint.restore_moments(file, optimizer)
        progress.step = earlier.step
        progress.examples = earlier.examples
    scheduler = None
    if budget := options.precision_budget:
        scheduler = Scheduler(runtime, optimizer.parameters, budget, earlier.levels if earlier else {})
        progress.levels = scheduler.levels
    teacher = Teacher(teaching, source, options.context, options.teacher_weight) if teaching else None
    trainer = _trainer(runtime, optimizer, options, [examples, held_out], teacher, scheduler)
    return Run(model, runtime, trainer, optimizer, progress, examples, held_out, teacher, scheduler)


def _resumed(request: Request) -> tuple[Source | None, ModelFile | None]:
    """The model that `resume` names, and its file if that is ours."""
    resume = request.resume
    if resume is None:
        return None, None
    if isinstance(resume, Model):
        return runtime_of(resume).source, None
    if not is_model_file(as_path(resume)):
        return open_source(resume, request.threads), None
    file = read_file(Path(resume), thread_count(request.threads))
    return file.source, file


def _earlier_run(request: Request, file: ModelFile | None) -> Progress | None:
    """The run to continue, if there is one."""
    require(not request.restart or (file and file.state), "--restart needs a checkpoint to --resume from")
    if not file or request.restart:
        return None
    with about(request.resume):
        earlier = checkpoint.progress_in(file)
    if file.moments and not earlier:
        notes.info("This checkpoint is another program's: a new run starts from its latents.")
    return earlier


def _teacher_runtime(request: Request) -> Runtime | None:
    if not request.teacher:
        return None
    return runtime_of(load(request.teacher, request.backend, request.threads, exact_head=True, device=request.device))


def _with_context(options: Options, network: Network) -> Options:
    if not network.takes_tokens:
        neither = options.context is None and not options.recompute
        require(neither, "a classifier has no --context, and no blocks to --recompute")
        return options
    longest = network.as_language_model().context
    require((options.context or 0) <= longest, f"--context {options.context} is longer than the model's {longest}")
    return msgspec.structs.replace(options, context=options.context or min(longest, _DEFAULT_CONTEXT))


def _for_loaded(model: Model, request: Request, options: Options) -> Options:
    """The options for a loaded model, which must train as it is."""
    require(model._trainable, "this model was loaded for inference; load it with intent='trainable'")
    where = (request.backend, request.threads, request.device)
    changes = where != ("auto", None, None) or request.precisions or request.activations or request.template
    require(not changes, "a loaded model keeps its backend, precisions and template")
    weights = runtime_of(model).source.weights
    held = "bf16" if any(t.is_latent and t.precision is Precision.BF16 for t in weights.values()) else "f32"
    asked = request.given.get("latents", held)
    require(asked == held, f"a loaded model keeps its {held} latents; resume from its file")
    trained = (weights[parameter.name] for parameter in options.trained(runtime_of(model).source.spec))
    writable = all(tensor.is_latent or tensor.precision is Precision.F32 for tensor in trained)
    require(writable, "this model was loaded with frozen tensors; load it again")
    return msgspec.structs.replace(options, latents=held)


def _trainable_model(source: Source, request: Request, options: Options, earlier: Progress | None) -> Model:
    backend = open_backend(request.backend, request.threads, request.device)
    precisions = dict(request.precisions)
    if request.resume is None:
        precisions.setdefault("param", Precision.T1_58)
    if earlier:
        precisions["optimizer"] = earlier.moments
    if request.template:
        source = _with_template(source, request.template)
    conversion = conversion_to(source, precisions)

    parameters = parameters_of(source.spec)
    latent = {p.name for p in parameters if p.role == "linear" and not conversion.profile.param.is_float}
    require_memory(state_bytes(replace(source, profile=conversion.profile), options, latent), _MEMORY_ADVICE)
    frozen = {p.name for p in parameters} - {p.name for p in options.trained(source.spec)}
    activations = request.activations or (earlier.activations if earlier else None)
    context = _extended_context(source.spec.network(), options.context)
    runtime = Runtime(trainable(conversion, frozen, Precision(options.latents)), backend, activations, context=context)
    return Model(runtime, trainable=True)


def _extended_context(network: Network, asked: int | None) -> int | None:
    """`asked`, if the model takes that many tokens only on request, as it does with LongRoPE's long factors."""
    if not (asked and network.takes_tokens):
        return None
    model = network.as_language_model()
    longest = model.longest_context
    require(asked <= longest, f"--context {asked} is longer than the model's {longest}")
    return asked if asked > model.context else None


def _with_template(source: Source, path: Path) -> Source:
    from ternkit._text.template import ChatTemplate  # Jinja would slow every start

    require(source.text.tokenizer, "--template needs a model with a tokenizer")
    template = read_text(path)
    with about(path):
        rendered = ChatTemplate(template, source.text.special_tokens).render([{"role": "user", "content": "?"}])
        require(rendered, "the template renders nothing")
    return replace(source, text=replace(source.text, chat_template=template))


def _require_effect(request: Request, options: Options, optimizer: Optimizer, source: Source) -> None:
    """Refuses the options that no trained tensor would feel."""
    only_ternary = len(optimizer.sizes) == len(optimizer.parameters)
    require(optimizer.sizes or "latent_lr" not in request.given, "--latent-lr needs a ternary weight to train")
    require(not (only_ternary and "lr" in request.given), "only ternary weights train here: set --latent-lr, not --lr")
    require(
        options.latents == "f32" or any(source.weights[name].is_latent for name in optimizer.parameters),
        "--latents needs a ternary, i4 or i8 weight to train; float weights train in f32",
    )


def _trainer(
    runtime: Runtime,
    optimizer: Optimizer,
    options: Options,
    data: list[Examples | None],
    teacher: Teacher | None,
    scheduler: Scheduler | None,
) -> Trainer:
    """Makes the trainer, then checks and reports the memory that the run takes."""
    texts = max((part.most_texts for part in data if isinstance(part, Pairs)), default=0)  # of one example
    require(not (texts and teacher), "pairs of texts take no --teacher")
    tokens = options.batch * max(texts, 1) * (options.context or 1)
    require(tokens <= MAX_BATCH_TOKENS, f"a batch of {tokens} tokens is above the limit of 2^20; use --accumulate")
    if texts:
        trainer: Trainer = PairTrainer(runtime, optimizer, options, texts, scheduler)
    else:
        trainer = Trainer(runtime, optimizer, options, teacher.targets if teacher else 1, scheduler)

    source = runtime.source
    sizes = {name: math.prod(parameter.shape) for name, parameter in optimizer.parameters.items()}
    latent = {name for name in sizes if source.weights[name].is_latent}
    codes = sum(sizes[name] * source.weights[name].effective.code_bits // 8 for name in latent)
    frozen = sum(tensor.nbytes for name, tensor in source.weights.items() if name not in sizes)
    # All of a step's batches are held. A token has its inputs, a Step's 4 numbers, and a class and weight a target.
    batches = options.accumulate * tokens * 4 * (sum(x.width for x in trainer.program.inputs) + 4)
    needed = state_bytes(source, options, latent) + codes + frozen + activation_bytes(trainer.program, tokens)
    needed += batches + sum(part.nbytes for part in data if part)
    require_memory(needed, _MEMORY_ADVICE)
    notes.info(f"Training {sum(sizes.values()):,} parameters on {data[0]} in about {math.ceil(needed / 1e6):,} MB.")
    return trainer
