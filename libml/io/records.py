"""Reading tables whose columns are named by a schema: JSON, Parquet and DataFrames."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from libml.errors import UserError
from libml.io.dependencies import require_module
from libml.io.rows import Row, create_cell


class Records(NamedTuple):
    """Column names and rows. `category_names` decodes integer-coded columns, by column name."""

    header: list[str]
    rows: list[Row]
    category_names: Mapping[str, Sequence[str]] = {}


def parse_json(path: Path, text: str, max_rows: int | None) -> Records:
    """Parse up to `max_rows` objects: one per line of `text`, or an array of them."""
    records, line_number = {}, 0
    try:
        if text.lstrip().startswith("["):
            records = dict(enumerate(json.loads(text)[:max_rows], 1))
        for line_number, line in enumerate(() if records else text.split("\n")[:max_rows], 1):
            if line.strip():
                records[line_number] = json.loads(line)
        keys = list(dict.fromkeys(key for record in records.values() for key in record.keys()))  # noqa: SIM118
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path}, line {line_number or 1}: not a JSON object ({error}).") from None
    rows = [Row(line, [create_cell(x.get(key)) for key in keys]) for line, x in records.items()]
    return Records(keys, rows)


def read_parquet(path: Path, max_rows: int | None) -> Records:
    """Read up to `max_rows` rows of the Parquet file `path`."""
    require_module("pyarrow", f"Reading {path}", "convert the table to CSV")
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return _convert_batches(file.schema_arrow, file.iter_batches(1024), max_rows)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a corrupt Parquet file ({error}). Export it again.") from None


def convert_dataframe(frame: Any, max_rows: int | None) -> Records:
    """Convert up to `max_rows` rows of a pandas DataFrame, or of any Arrow-compatible table."""
    if hasattr(frame, "itertuples"):  # its cells may be objects that Arrow cannot represent
        values = frame.iloc[:max_rows].itertuples(index=False, name=None)
        return Records(list(map(str, frame.columns)), _create_rows(values))
    require_module("pyarrow", "Reading an Arrow table", "pass a pandas DataFrame")
    import pyarrow

    table = pyarrow.table(frame)
    return _convert_batches(table.schema, table.to_batches(1024), max_rows)


def _convert_batches(schema: Any, batches: Iterable[Any], max_rows: int | None) -> Records:
    values = (
        row
        for batch in batches
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    # Hugging Face's `datasets` stores a ClassLabel as an integer, and its names in the schema.
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    category_names = {
        name: feature["names"]
        for name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return Records(schema.names, _create_rows(islice(values, max_rows)), category_names)


def _create_rows(values: Iterable[Sequence[Any]]) -> list[Row]:
    return [Row(line, list(map(create_cell, row))) for line, row in enumerate(values, 1)]
