"""Opens model files of versions 4 to 8. Checksums are verified before anything is parsed."""

from dataclasses import dataclass, replace
from pathlib import Path

from ternkit._errors import about, require
from ternkit._files import checksums, entries
from ternkit._files.header import CHECKPOINT, MAGIC, Header, read_header
from ternkit._networks import parameters_of
from ternkit._networks.layers import Parameter
from ternkit._networks.specs import from_json
from ternkit._precision import Precision
from ternkit._records import Cursor, Record
from ternkit._source import Source
from ternkit._tensor import MappedFile, Tensor
from ternkit._text import nnvocab

_MAX_OPTIMIZER_ENTRIES = 1 << 18


@dataclass(frozen=True)
class ModelFile:
    source: Source  # its tensors are mapped; a checkpoint's ternary weights are latents
    state: Record | None  # a checkpoint's training state
    moments: list[Tensor]  # and its optimiser's entries


def is_model_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def read_file(path: Path, threads: int = 1) -> ModelFile:
    with about(path):
        return _read(MappedFile(path), threads)


def _read(file: MappedFile, threads: int) -> ModelFile:
    magic, version, scalar = Cursor(file.mapping[:9]).unpack("4sIB")
    require(magic == MAGIC, "not a model file: it does not begin with NNNN")
    require(4 <= version <= 8, f"file version {version} is not supported, only 4 to 8")
    end = checksums.verify_footer(file) if version == 8 else len(file.mapping)
    table = checksums.verify_sections(file, end, threads)
    require(scalar == 0, "files of f64 values are not supported")

    cursor = Cursor(memoryview(file.mapping)[: table or end], 9)
    role = cursor.unpack("B")[0] if version >= 7 else 0
    require(role <= CHECKPOINT, f"unknown role {role}")
    header = read_header(Record(cursor.section("spec")), version)
    require(header.plain or (table and version >= 7), "truncated or damaged: its checksums are missing")

    state_record = cursor.section("training state") if version == 8 else b""
    state = Record(state_record) if state_record else None
    count = state.number("optimizer_blob_count") if state else 0
    require(count <= _MAX_OPTIMIZER_ENTRIES, f"damaged: it claims {count} optimiser entries")
    moments = [entries.read_plain_entry(file, cursor, ternary=False) for _ in range(count)]

    weights = {}
    for parameter in [*parameters_of(header.spec), *_derived(header)]:
        with about(f"tensor {parameter.name}"):
            weights[parameter.name] = tensor = _read_tensor(file, cursor, header, version, parameter)
            parameter.check(tensor)
            tensor.release()

    tokenizer = cursor.section("tokenizer")
    if tokenizer and version < 6:
        tokenizer = nnvocab.from_json(tokenizer)
    # Other programs may append what they like, but the start of a table means that its end was lost.
    after = bytes(cursor.data[cursor.position : cursor.position + len(checksums.MARK)])
    require(
        table or not after or not checksums.MARK.startswith(after), "truncated or damaged: its checksums are cut off"
    )

    profile = header.profile
    if header.plain and all(
        weights[p.name].precision is Precision.F16 for p in parameters_of(header.spec) if p.role == "linear"
    ):
        profile = replace(profile, param=profile.param if profile.param is Precision.T1_58 else Precision.F16)
    origin = {
        "format": "nnckpt" if role == CHECKPOINT else "nnmodel",
        "version": version,
        "form": "plain" if header.plain else "ternkit",
        "checksums": bool(table) or version == 8,
    }
    text = replace(header.text, tokenizer=tokenizer)
    stored_as = from_json((state and state.blob("ternkit_stored_as")) or b"{}", dict[str, Precision])
    if state:
        origin["step"] = state.number("global_step")
    return ModelFile(Source(header.spec, weights, profile, text, origin, True, stored_as), state, moments)


def _derived(header: Header) -> list[Parameter]:
    spec = header.spec
    known = parameters_of(spec, derived=True)[len(parameters_of(spec)) :] if header.derived else []
    require(
        header.derived == tuple(p.name for p in known),
        "it holds derived tensors that this ternkit does not know: upgrade it",
    )
    return known


def _read_tensor(file: MappedFile, cursor: Cursor, header: Header, version: int, parameter: Parameter) -> Tensor:
    if not header.plain:
        return entries.read_our_entry(file, cursor, parameter.name)
    ternary = parameter.role == "linear" and header.profile.param is Precision.T1_58
    if version < 7:
        return entries.read_matrix(file, cursor, version, latent=ternary)
    return entries.read_plain_entry(file, cursor, ternary)
