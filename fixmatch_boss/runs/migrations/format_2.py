"""Run format 2, which stored labels as lists, and identified audited items by row number."""

from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.runs.label_store import SKIPPED, LabelRecord, Selection
from fixmatch_boss.runs.migrations.format_2_head import is_format_2_head, migrate_head_arrays
from libml.io.files import read_arrays, read_json

_DRAWN_PATHS = "audit/drawn.json"


def read_head_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a `head.npz` of any format, under the current names."""
    arrays = read_arrays(path)
    return migrate_head_arrays(arrays) if is_format_2_head(arrays) else arrays


def migrate_labels(entries: list[list[Any]]) -> list[LabelRecord]:
    """Convert entries of [path, label, hash] or [null, label, hash, text]."""
    return [
        LabelRecord(
            bytes.fromhex(item_id),
            label,
            Selection.IMPORTED,
            text[0] if text else path and Path(path),
        )
        for path, label, item_id, *text in entries
    ]


def migrate_audit_answers(entries: list[list[Any]], item_ids: np.ndarray) -> list[LabelRecord]:
    """Convert entries of [row, answer]. Of duplicate rows, an answer replaces a skip."""
    skips_first = sorted(entries, key=lambda entry: entry[1] != SKIPPED)
    return [
        LabelRecord(bytes(item_ids[row]), answer, Selection.AUDIT, None)
        for row, answer in skips_first
    ]


def migrate_audit_sample(
    rows: list[int], item_ids: np.ndarray, directory: Path, pool_paths: list[Path]
) -> list[LabelRecord]:
    """Convert the sampled `rows`. `pool_paths` holds each one's path at training time."""
    paths: list[Any] = pool_paths
    if (directory / _DRAWN_PATHS).exists():  # empty for the rows of a table
        paths = list(map(Path, read_json(directory / _DRAWN_PATHS))) or [None] * len(rows)
    return [
        LabelRecord(bytes(item_ids[row]), SKIPPED, Selection.AUDIT, path)
        for row, path in zip(rows, paths, strict=True)
    ]
