"""Files of records: JSONL, a JSON array or Parquet."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ternkit._base import TernkitError, about, from_json, require, require_memory
from ternkit._plugins.formats import require_extra
from ternkit._text.input import MAX_LINE, Input

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_PARQUET_ROWS = 256  # read at a time

Fields = dict[str, Any]
Advance = Callable[[float], None]  # is told of the bytes of a file as they are dealt with
_Found = Iterator[tuple[str, Any, float]]  # a place for messages, a value, and its share of the file in bytes


def records(file: Input, advance: Advance = lambda size: None) -> Iterator[tuple[str, Fields]]:
    """Each record's place, for messages, and its fields."""
    read = {".json": _json, ".parquet": _parquet}.get(file.suffix, _json_lines)
    for place, value, size in read(file):
        require(isinstance(value, dict), f"{place}: a record must be a JSON object")
        yield place, fields_of(value)
        advance(size)


def fields_of(value: Fields) -> Fields:
    """An object's fields that are not null, with their names in lower case. Of `Role` and `role`, the second counts."""
    return {name.strip().lower(): value[name] for name in sorted(value) if value[name] is not None}


def _decoded(place: str, text: Any) -> Any:
    with about(place):
        return from_json(text, Any)


def _json_lines(file: Input) -> _Found:
    for number, line in enumerate(file.lines(), 1):
        if text := line.removeprefix("\ufeff").strip():  # files that were joined have a BOM each
            place = f"{file}, line {number}"
            yield place, _decoded(place, text), len(line.encode())


def _json(file: Input) -> _Found:
    """An array of records or a single one. Many a published .json is JSONL too."""
    with about(file):
        require_memory(2 * file.path.stat().st_size, "save it as JSONL, which is read a line at a time")
    text = b"".join(block.encode() for block in file.blocks()).strip()
    if text.startswith(b"["):
        with about(file):
            values = from_json(text, list[msgspec.Raw])
    elif text.partition(b"\n")[0].rstrip().endswith(b"}") or not text:
        yield from _json_lines(file)
        return
    else:
        values = [msgspec.Raw(text)]
    for number, value in enumerate(values, 1):
        place = f"{file}, record {number}"
        require(len(value) <= MAX_LINE, f"{place} is longer than {MAX_LINE:,} bytes")
        yield place, _decoded(place, value), len(value)


def _parquet(file: Input) -> _Found:
    require_extra("parquet", f"reading {file}", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with file.path.open("rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream)
            for group in range(table.num_row_groups):
                require_memory(table.metadata.row_group(group).total_byte_size, f"split {file}")
            size = file.path.stat().st_size / max(table.metadata.num_rows, 1)
            rows = (row for batch in table.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", _without_nulls(row), size
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise TernkitError(f"{file}: not a readable Parquet file: {reason}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all others in its column, such as another tool's arguments, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
