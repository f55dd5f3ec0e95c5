"""Opens model files of versions 4 to 8. Checksums are verified before anything is parsed."""

from dataclasses import dataclass, replace
from pathlib import Path

from ternkit._base import Cursor, MappedFile, Record, about, from_json, require
from ternkit._files import checksums, entries
from ternkit._files.header import CHECKPOINT, MAGIC, MODEL, Header, SpecReader, read_header
from ternkit._networks import Parameter, parameters_of, shortlist
from ternkit._tensors import Precision, Profile, Tensor
from ternkit._text import nnvocab
from ternkit._weights import Source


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


def read_container(path: Path, read_spec: SpecReader, threads: int) -> ModelFile:
    with about(path):
        return _read(MappedFile(path), read_spec, threads)


def _read(file: MappedFile, read_spec: SpecReader, threads: int) -> ModelFile:
    magic, version, scalar = Cursor(file.mapping[:9]).unpack("4sIB")
    require(magic == MAGIC, "not a model file: it does not begin with NNNN")
    require(4 <= version <= 8, f"file version {version} is not supported, only 4 to 8")
    end = checksums.verify_footer(file) if version == 8 else len(file.mapping)
    table = checksums.verify_sections(file, end, threads)
    require(scalar == 0, "files of f64 values are not supported")

    cursor = Cursor(memoryview(file.mapping)[: table or end], 9)
    role = cursor.unpack("B")[0] if version >= 7 else MODEL
    require(role in (MODEL, CHECKPOINT), f"unknown role {role}")
    header = read_header(Record(cursor.section("spec")), version, read_spec)
    require(header.plain or (table and version >= 7), "truncated or damaged: its checksums are missing")
    parameters = _parameters(header)
    state, moments = _read_state(file, cursor) if version == 8 else (None, [])
    weights = {parameter.name: _read_tensor(file, cursor, header, version, parameter) for parameter in parameters}
    tokenizer = cursor.section("tokenizer")
    if not table and version == 7:  # version 8 has its footer, and earlier ones never had a table
        checksums.refuse_cut_off_table(cursor.data, cursor.position, len(weights))
    if tokenizer and version < 6:
        tokenizer = nnvocab.image_from_json(tokenizer)

    origin = {
        "format": "nnckpt" if role == CHECKPOINT else "nnmodel",
        "version": version,
        "form": "plain" if header.plain else "ternkit",
        "checksums": bool(table) or version == 8,
    }
    if state:
        origin["step"] = state.number("global_step")
    profile = _profile(header, parameters, weights)
    text = replace(header.text, tokenizer=tokenizer)
    source = Source(header.spec, weights, profile, text, origin, converted=True, stored_as=_stored_as(state))
    return ModelFile(source, state, moments)


def _parameters(header: Header) -> list[Parameter]:
    """The parameters that the file holds, followed by any derived tensors that its header lists."""
    parameters = parameters_of(header.spec, derived=bool(header.derived))
    known = tuple(parameter.name for parameter in parameters if parameter.name in shortlist.NAMES)
    require(header.derived == known, "it holds derived tensors that this ternkit does not know: upgrade it")
    return parameters


def _read_state(file: MappedFile, cursor: Cursor) -> tuple[Record | None, list[Tensor]]:
    if not (image := cursor.section("training state")):
        return None, []
    state = Record(image)
    count = state.number("optimizer_blob_count")
    require(count <= checksums.MAX_ENTRIES, f"it has {count:,} tensors, and the limit is {checksums.MAX_ENTRIES:,}")
    with about("its optimiser's state"):
        return state, [entries.read_plain_entry(file, cursor, ternary=False) for _ in range(count)]


def _read_tensor(file: MappedFile, cursor: Cursor, header: Header, version: int, parameter: Parameter) -> Tensor:
    ternary = parameter.role == "linear" and header.profile.param is Precision.T1_58
    with about(f"tensor {parameter.name}"):
        if not header.plain:
            tensor = entries.read_our_entry(file, cursor, parameter.name)
        elif version >= 7:
            tensor = entries.read_plain_entry(file, cursor, ternary)
        else:
            tensor = entries.read_matrix(file, cursor, version, latent=ternary)
        parameter.check(tensor)
    tensor.release()
    return tensor


def _profile(header: Header, parameters: list[Parameter], weights: dict[str, Tensor]) -> Profile:
    """The file's profile. The plain form says only whether weights are ternary; f16 shows in its entries."""
    linear = (weights[parameter.name] for parameter in parameters if parameter.role == "linear")
    if header.plain and all(tensor.effective is Precision.F16 for tensor in linear):
        return replace(header.profile, param=Precision.F16)
    return header.profile


def _stored_as(state: Record | None) -> dict[str, Precision]:
    with about("its training state is invalid"):
        stored = state.blob("ternkit_stored_as") if state else b""
        return from_json(stored, dict[str, Precision]) if stored else {}
