"""From a request to a run that is ready for its next step."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ternkit._base import about, as_path, fits_easily, notes, require, require_memory, thread_count
from ternkit._files.reader import ModelFile, is_model_file
from ternkit._model import Model, load, runtime_of
from ternkit._networks import Network, parameters_of
from ternkit._networks.adapted import has_adapter
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source, read_file
from ternkit._program import Program
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision
from ternkit._text.input import read_text
from ternkit._training import checkpoint, lora, scratch
from ternkit._training.checkpoint import Progress
from ternkit._training.contrastive import PairTrainer
from ternkit._training.data.examples import Examples
from ternkit._training.data.loading import Data, open_data, split_examples
from ternkit._training.data.pairs import Pairs
from ternkit._training.data.tables import Table
from ternkit._training.levels import Scheduler
from ternkit._training.optimizer import Optimizer, state_bytes
from ternkit._training.options import Options
from ternkit._training.request import Request
from ternkit._training.teacher import Teacher
from ternkit._training.trainer import Trainer, activation_bytes
from ternkit._weights import Conversion, Source, conversion_to, trainable
from ternkit._weights.adapters import merged

MAX_BATCH_TOKENS = 1 << 20
_DEFAULT_CONTEXT = 256
_MEMORY_ADVICE = "try --lora 16, --optimizer adamw8bit, --latents bf16, --eager-updates, --freeze or a smaller --batch"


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
    steps: int  # of the whole run


def prepare(request: Request) -> Run:
    source, file = _resumed(request)
    earlier = _earlier_run(request, file)
    if source and file and not earlier:  # a new run starts from the model that the last one came to
        source = merged(source)
    data = open_data(request.data, source.spec.network() if source else None, request.label)
    options = request.continued_options(earlier) if earlier else request.new_options(isinstance(data, Table))
    teaching = _teacher_runtime(request)
    source = source or _new_source(request, data, options, teaching)
    if isinstance(request.resume, Model):
        model = request.resume
        options = _for_loaded(model, request, options)
    else:
        model = _trainable_model(source, request, options, earlier)
    runtime = runtime_of(model)
    options = _with_context(options, runtime.network)
    source = runtime.source
    if has_adapter(source.spec) and not earlier and "lr" not in request.given:
        options = msgspec.structs.replace(options, lr=lora.default_rate(source))
        notes.info(f"Only the adapter trains, with --lr {options.lr:g}.")

    validation = open_data(request.validation, runtime.network, request.label) if request.validation else None
    examples, held_out = split_examples(data, validation, model, options.context, request.show_example)
    optimizer = Optimizer(source, options, earlier.sizes if earlier else None)
    _require_effect(request, options, optimizer, source)
    activations = None if runtime.rounding else "f32"
    moments = source.profile.optimizer
    progress = Progress(options, examples.digest(), optimizer.sizes, moments, activations, distils=bool(teaching))
    if file and earlier:
        require(earlier.data == progress.data, "the checkpoint's run had other data; add --restart to begin a new one")
        progress.step = earlier.step
        progress.examples = earlier.examples
        progress.own_text = earlier.own_text
        progress.first_losses = earlier.first_losses
    steps = request.last_step(progress, len(examples))
    scheduler = None
    if budget := options.precision_budget:
        scheduler = Scheduler(runtime, optimizer.parameters, budget, earlier.levels if earlier else {})
        progress.levels = scheduler.levels
    teacher = Teacher(teaching, source, options.context, options.teacher_weight) if teaching else None
    progress.teacher = teacher.digest() if teacher else None
    same_teacher = not earlier or earlier.teacher in (None, progress.teacher)
    require(same_teacher, "the checkpoint's run had another --teacher; add --restart to begin a new one")
    trainer, optimizer = _fitting_trainer(runtime, optimizer, options, [examples, held_out], teacher, scheduler)
    if file and earlier:
        checkpoint.restore_moments(file, optimizer)
    return Run(model, runtime, trainer, optimizer, progress, examples, held_out, teacher, scheduler, steps)


def show_example(request: Request) -> None:
    """Prints the first example of a run that is not to be made, so a model that exists is only loaded."""
    source, _ = _resumed(request)
    data = open_data(request.data, source.spec.network() if source else None, request.label)
    options = request.new_options(isinstance(data, Table))
    source = source or _new_source(request, data, options, _teacher_runtime(request))
    source = _with_template(source, request.template) if request.template else source
    network = source.spec.network()
    backend = open_backend(request.backend, request.threads, request.device)
    runtime = Runtime(Conversion(source).in_memory(), backend, context=_extended_context(network, options.context))
    split_examples(data, None, Model(runtime), _with_context(options, runtime.network).context, show=True)


def _new_source(request: Request, data: Data, options: Options, teaching: Runtime | None) -> Source:
    context = options.context or _DEFAULT_CONTEXT
    return scratch.new_source(data, request.shape, context, options.seed, teaching.source if teaching else None)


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
    source = runtime_of(model).source
    adds_adapter = request.lora.applies_to(source.spec) and not has_adapter(source.spec)
    require(not adds_adapter, "a loaded model cannot take an adapter; resume from its file")
    where = (request.backend, request.threads, request.device)
    changes = where != ("auto", None, None) or request.precisions or request.activations or request.template
    require(not changes, "a loaded model keeps its backend, precisions and template")
    weights = source.weights
    held = "bf16" if any(t.is_latent and t.precision is Precision.BF16 for t in weights.values()) else "f32"
    asked = request.given.get("latents", held)
    require(asked == held, f"a loaded model keeps its {held} latents; resume from its file")
    trained = (weights[parameter.name] for parameter in options.trained(source.spec))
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

    adapts = request.lora.applies_to(source.spec)
    if adapts:
        is_new = not has_adapter(source.spec)
        require(not (earlier and is_new), "the checkpoint's run had no --lora; add --restart to begin a new one")
        writable = lora.with_trainable_adapter(conversion, request.lora, options.seed)
    else:
        writable = _with_latents(conversion, options)
    activations = request.activations or (earlier.activations if earlier else None)
    context = _extended_context(source.spec.network(), options.context)
    return Model(Runtime(writable, backend, activations, exact_head=adapts, context=context), trainable=True)


def _with_latents(conversion: Conversion, options: Options) -> Source:
    """The model with all trained tensors writable, unless those and the optimiser's state could never fit."""
    source = replace(conversion.original, profile=conversion.profile)
    parameters = parameters_of(source.spec)
    latent = {p.name for p in parameters if p.role == "linear" and not source.profile.param.is_float}
    most_frugal = [options, *options.savings(has_blocks=False).values()][-1]
    require_memory(state_bytes(source, most_frugal, latent), _MEMORY_ADVICE)
    frozen = {p.name for p in parameters} - {p.name for p in options.trained(source.spec)}
    return trainable(conversion, frozen, Precision(options.latents))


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
        "--latents needs a ternary or integer weight to train; float weights train in f32",
    )


def _fitting_trainer(
    runtime: Runtime,
    optimizer: Optimizer,
    options: Options,
    data: list[Examples | None],
    teacher: Teacher | None,
    scheduler: Scheduler | None,
) -> tuple[Trainer, Optimizer]:
    """Makes the trainer, with as many savings as it takes to fit, and reports the memory that the run takes."""
    texts = max((part.most_texts for part in data if isinstance(part, Pairs)), default=0)  # of one example
    require(not (texts and teacher), "pairs of texts take no --teacher")
    tokens = options.batch * max(texts, 1) * (options.context or 1)
    require(tokens <= MAX_BATCH_TOKENS, f"a batch of {tokens} tokens is above the limit of 2^20; use --accumulate")
    for flags, tried in ({"": options} | options.savings(runtime.network.takes_tokens)).items():
        if tried.eager_updates != options.eager_updates:
            optimizer = Optimizer(runtime.source, tried, optimizer.sizes)
        if texts:
            trainer: Trainer = PairTrainer(runtime, optimizer, tried, texts, scheduler)
        else:
            trainer = Trainer(runtime, optimizer, tried, teacher.targets if teacher else 1, scheduler)
        needed = _step_bytes(runtime.source, trainer.program, tried, tokens) + sum(part.nbytes for part in data if part)
        added = flags
        if fits_easily(needed):
            break
    require_memory(needed, _MEMORY_ADVICE)
    if added:
        notes.info(f"Memory is short, so this run uses {added}. The result is the same.")
    count = sum(math.prod(parameter.shape) for parameter in optimizer.parameters.values())
    notes.info(f"Training {count:,} parameters on {data[0]} in about {math.ceil(needed / 1e6):,} MB.")
    return trainer, optimizer


def _step_bytes(source: Source, program: Program, options: Options, tokens: int) -> int:
    """The memory of the model, the optimiser and a step."""
    sizes = {parameter.name: math.prod(parameter.shape) for parameter in options.trained(source.spec)}
    latent = {name for name in sizes if source.weights[name].is_latent}
    codes = sum(sizes[name] * source.weights[name].effective.code_bits // 8 for name in latent)
    frozen = sum(source.weights[p.name].nbytes for p in parameters_of(source.spec) if p.name not in sizes)
    # All of a step's batches are held. A token has its inputs, a Step's 4 numbers, and a class and weight a target.
    batches = options.accumulate * tokens * 4 * (sum(x.width for x in program.inputs) + 4)
    return state_bytes(source, options, latent) + codes + frozen + activation_bytes(program, tokens) + batches
