"""Compares a model with its source, and ternkit's reading of each with the runtime that its format comes from.

The first finds what a conversion changed. The second finds what an importer or an exporter got wrong.
"""

from collections.abc import Iterator

from ternkit._base import TernkitError, thread_count
from ternkit._networks.adapted import has_adapter
from ternkit._networks.transformer import rotation_of
from ternkit._plugins.formats import Oracle
from ternkit._plugins.importing import open_source
from ternkit._plugins.registry import registry
from ternkit._program import Backend
from ternkit._verify.findings import Finding
from ternkit._verify.outputs import Outputs
from ternkit._verify.specs import compare_architectures
from ternkit._verify.text import Reading, compare_ids, compare_stops, compare_templates
from ternkit._verify.weights import compare_weights
from ternkit._weights import Conversion, Source
from ternkit._weights.adapters import summed
from ternkit._weights.rotation import folded, rotated, rotation_for

_SAMPLED_TOKENS = 2000  # of the vocabulary, for another runtime's tokenizer


def verify(
    model: str, src: str, backend: Backend, threads: int | None, runtimes: bool
) -> Iterator[tuple[str, Finding]]:
    """Yields each check's finding, with the pair that it is about."""
    ours = Conversion(open_source(model, threads)).before()
    theirs = Conversion(open_source(src, threads)).before()
    compared, original = _in_one_basis(*_comparable(ours, theirs))
    outputs = Outputs(original, backend)
    for finding in _against_source(compared, original, outputs):
        yield f"{model} against {src}", finding
    for location, source in {src: theirs, model: ours}.items():
        for oracle in registry().oracles:
            if not oracle.accepts(location):
                continue
            pair = f"{location} in ternkit against {oracle.name}"
            if not runtimes:
                yield pair, Finding("runtime", "not checked", "--no-runtime was given")
                continue
            own = outputs if source is original else Outputs(source, backend)
            for finding in _against_runtime(source, own, oracle, location, thread_count(threads)):
                yield pair, finding


def _comparable(a: Source, b: Source) -> tuple[Source, Source]:
    """Both models as they are, unless only one has an adapter. That is then added to its weights, as an export does."""
    if has_adapter(a.spec) == has_adapter(b.spec):
        return a, b
    return (summed(a), b) if has_adapter(a.spec) else (a, summed(b))


def _in_one_basis(model: Source, source: Source) -> tuple[Source, Source]:
    """Both models as they are, unless only one is rotated: `--rotate` adds a rotation, and `--to hf` folds one."""
    rotation = rotation_of(model.spec)
    if rotation and rotation_of(source.spec):
        return model, source
    if rotation and rotation == rotation_for(source, {f"{layer}.weight" for layer in rotation.layers}):
        return model, rotated(source, rotation)
    return folded(model), folded(source)


def _against_source(model: Source, source: Source, outputs: Outputs) -> Iterator[Finding]:
    yield compare_architectures(model.spec, source.spec)
    finding, changes = compare_weights(model, source)
    yield finding
    if model.spec.network().takes_tokens and source.spec.network().takes_tokens:
        ours = Reading(model)
        theirs = Reading(source)
        yield compare_ids(ours, theirs, "the source", theirs.texts(None))
        yield compare_templates(ours, theirs, "the source")
        yield compare_stops(model, source)
    yield outputs.compare_model(model, changes)


def _against_runtime(
    source: Source, outputs: Outputs, oracle: Oracle, location: str, threads: int
) -> Iterator[Finding]:
    try:
        runtime = oracle.open(location, threads)
    except TernkitError as error:
        yield Finding("runtime", "not checked", str(error))
        return
    network = source.spec.network()
    if network.takes_tokens:
        ours = Reading(source)
        embeds = not network.as_language_model().has_head
        yield compare_ids(ours, runtime, oracle.name, ours.texts(_SAMPLED_TOKENS), embeds)
        yield compare_templates(ours, runtime, oracle.name)
    yield outputs.compare_runtime(runtime, oracle.name)
