"""Results, on stdout."""

import json
from collections.abc import Mapping, Sequence

import click


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_records(records: Sequence[Mapping[str, object]], columns: Sequence[str]) -> None:
    """Prints dicts as a table, without the columns that none of them has."""
    present = [column for column in columns if any(record.get(column) is not None for record in records)]
    print_table([present, *([record.get(column) for column in present] for record in records)])


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)
