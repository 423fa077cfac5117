"""Auditing a run: drawing a sample of its pool, and scoring a person's answers."""

import difflib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.analysis.audit_statistics import draw_audit_order, encode_outcomes, score_audit
from fixmatch_boss.config.paths import require_outputs_outside
from fixmatch_boss.inference.predictions import Predictions
from fixmatch_boss.reporting.formatting import PROGRAM, format_command
from fixmatch_boss.reporting.rendering import render_thumbnails
from fixmatch_boss.reporting.report import strip_directories
from fixmatch_boss.runs.blank_tables import has_new_labels, write_blank_table
from fixmatch_boss.runs.certification import (
    Target,
    certify_target,
    draw_class_order,
    open_class_sample,
)
from fixmatch_boss.runs.directory import AUDIT, AUDIT_ANSWERS, AUDIT_SAMPLE, LABELS
from fixmatch_boss.runs.label_store import (
    IGNORE,
    SKIPPED,
    LabelRecord,
    LabelStore,
    Selection,
    create_record,
    parse_records,
    write_records,
)
from fixmatch_boss.runs.migrations import format_2
from fixmatch_boss.runs.predictions_file import update_predictions_file
from fixmatch_boss.runs.report import AUDIT_ERRORS, read_audit_result
from fixmatch_boss.runs.run import Run
from libml.data.label_table import LabelRow, TableOptions, read_label_rows
from libml.data.manifest import Manifest
from libml.data.path_resolution import PathResolver
from libml.errors import UserError
from libml.io.files import read_json, replace_path, write_json

log = logging.getLogger(__name__)

_MAX_ERRORS_SHOWN = 24
_NO_RANDOM_ANSWERS: dict[str, Any] = {"images": 0, "skipped": 0, "accuracy": None, "classes": {}}


def draw_sample(
    run: Run, count: int, seed: int, unlabeled: str | None, out: Path, target: Target | None = None
) -> None:
    """Write `out`/audit.csv with `count` items that have neither a label nor an answer.

    Earlier answers keep counting. `unlabeled` is the pool's path, if it has moved. The sample is
    drawn by the probability of the class of `target`, or without one uniformly.
    """
    require_outputs_outside([unlabeled or run.get_source_path("unlabeled")], out=out)
    pool, table_path = run.open_pool(unlabeled), out / "audit.csv"
    if has_new_labels(table_path, run.modality):
        table_answers = _read_answer_table(run, _read_sample(run), table_path)
        scored_answers = _read_sample_answers(run, _read_sample_target(run)).held_out_answers
        if not table_answers.items() <= scored_answers.items():
            raise UserError(f"{table_path} has been filled in. Score it with --answers first.")
        backup_paths = (out / f"audit-{number}.csv" for number in itertools.count(1))
        replace_path(table_path, next(path for path in backup_paths if not path.exists()))
    pool_rows, modality_name = run.find_pool_rows(pool), run.modality.modality_name
    if missing_count := int(np.sum(pool_rows < 0)):
        log.info("%d %ss have left the pool, and are not drawn.", missing_count, modality_name)
    # A uniform sample may repeat items of one by score: leaving them out would bias it.
    class_sample = None
    answers = run.read_audit_answers().held_out_answers
    if target and target.class_name is not None:
        class_sample = open_class_sample(run, target.class_name, unlabeled)
        answers |= class_sample.read_answers().held_out_answers
    is_eligible = (run.model_predictions.class_indices >= 0) & (pool_rows >= 0)
    is_eligible &= ~np.isin(run.item_ids, np.array(list(answers), run.item_ids.dtype))
    is_eligible[_find_labeled_rows(run, pool.ids[pool_rows])] = False
    if class_sample:
        order = draw_class_order(run, class_sample, is_eligible, seed)
    else:
        order = draw_audit_order(run.item_ids, is_eligible, seed)
    if not len(rows := order[:count]):
        raise UserError(f"Every {modality_name} of the pool has a label or an answer already.")
    sample = [
        create_record(run.item_ids[row], SKIPPED, Selection.AUDIT, pool.sources[pool_rows[row]])
        for row in rows
    ]
    write_blank_table(table_path, run.modality, [(record.source, "") for record in sample])
    records = [record.to_json() for record in sample]
    write_json(
        run.directory / AUDIT_SAMPLE, {"records": records, "target": target and target._asdict()}
    )
    log.info("Fill in %s, in order. For an item of no class, write ignore. Then run:", table_path)
    log.info("  %s", format_command(PROGRAM, "audit", train_dir=run.directory, answers=table_path))


def score_answers(
    run: Run, table_path: Path, target: Target | None = None, unlabeled: str | None = None
) -> dict[str, Any]:
    """Add the answers in `table_path` to the run's audit, and return the audit's result.

    `target` defaults to the one that the sample was drawn for, or else to the last one.
    `unlabeled` is the pool's path, if it has moved.
    """
    sample = _read_sample(run)
    if not os.path.isfile(table_path):
        raise UserError(f"--answers={table_path} is not a file.")
    if not (answers := _read_answer_table(run, sample, table_path)):
        raise UserError(
            f"{table_path} labels no {run.modality.modality_name} of the last sample drawn."
        )
    # The order is random, so stopping early is unbiased. Skipping hard items is not.
    last_index = max(index for index, record in enumerate(sample) if record.item_id in answers)
    answered = [x._replace(label=answers[x.item_id]) for x in sample if x.item_id in answers]
    if target and target.class_name is not None:
        open_class_sample(run, target.class_name, unlabeled)
    sample_target, previous = _read_sample_target(run), run.predictions
    records = [*sample[:last_index], *_read_sample_answers(run, sample_target).records, *answered]
    store = LabelStore().add_records(records)
    if sample_target and sample_target.class_name is not None:
        open_class_sample(run, sample_target.class_name).write_answers(store)
        store = run.read_audit_answers()
    result = save_audit(run, store, target or sample_target, previous)
    assert result
    return result


def certify_stored_answers(run: Run, target: Target | None) -> dict[str, Any]:
    """Certify `target` with the answers that the run has, and return the audit's result."""
    if not (store := run.read_audit_answers()).audit_answers:
        raise UserError(
            "--target_precision needs answers on a random sample. Run audit without it, fill in "
            "the table, and give that as --answers."
        )
    result = save_audit(run, store, target)
    assert result
    return result


def save_audit(
    run: Run, store: LabelStore, target: Target | None = None, previous: Predictions | None = None
) -> dict[str, Any] | None:
    """Score the held-out answers of `store` on the run's pool, and update its outputs.

    Parameters
    ----------
    run : Run
    store : LabelStore
        Its audit answers must be a simple random sample.
    target : Target, optional
        What to certify. Default: the run's last target, so that no threshold outlives its answers.
    previous : Predictions, optional
        What predictions.csv was last written from. Default: `run.predictions`.

    Returns
    -------
    The audit's result, or None, having written nothing, if there is no target and no answer.
    """
    answers, rows = store.held_out_answers, {}
    for row in np.flatnonzero(run.model_predictions.class_indices >= 0).tolist():
        if (item_id := bytes(run.item_ids[row])) in answers:
            rows[item_id] = row
    scores = score_audit(
        {row: answers[item_id] for item_id, row in rows.items()}, run.model_predictions
    )
    target = target or _parse_stored_target(read_audit_result(run.directory))
    if not scores and not target:
        return None
    result = (scores or _NO_RANDOM_ANSWERS) | certify_target(run, answers, target)
    records = {rows[key]: record for key, record in store.audit_answers.items() if key in rows}
    previous = previous or run.predictions
    write_records(run.directory / AUDIT_ANSWERS, records.values())
    write_json(run.directory / AUDIT_ERRORS, _render_errors(run, records))
    write_json(run.directory / AUDIT, result)
    update_predictions_file(run, previous)
    run.report()
    return result


def _render_errors(run: Run, records: dict[int, LabelRecord]) -> list[dict[str, str]]:
    """Return thumbnails of the most confident errors among `records`, which are by row."""
    predictions, names = run.model_predictions, [*run.classes, "no class"]
    answers = {row: record.label for row, record in records.items() if record.label}
    outcomes = zip(answers, *encode_outcomes(answers, predictions), strict=True)
    errors = [
        (row, actual, predicted) for row, actual, predicted in outcomes if actual != predicted
    ]
    errors = sorted(errors, key=lambda x: -predictions.confidence[x[0]])[:_MAX_ERRORS_SHOWN]
    sources = [records[row].source or Path() for row, _, _ in errors]
    current_ids = Manifest(run.modality, [""] * len(sources), sources, cache_dir=run.cache_dir).ids
    thumbnails = [
        {
            "name": predictions.paths[row],
            "caption": f"{names[actual]}, predicted as {names[predicted]} "
            f"({predictions.confidence[row]:.2f})",
            "thumbnail": render_thumbnails([source], run.modality)[0],
        }
        for (row, actual, predicted), source, current_id in zip(
            errors, sources, current_ids, strict=True
        )
        # The path may have been deleted, or given to another image.
        if bytes(current_id) == records[row].item_id
    ]
    return strip_directories(thumbnails)


def _parse_stored_target(content: Any) -> Target | None:
    fields = content.get("target") if isinstance(content, dict) else None
    return Target(**fields) if fields else None


def _read_sample_target(run: Run) -> Target | None:
    """Return the target that the last sample was drawn for, or None if it is uniform."""
    return _parse_stored_target(read_json(run.directory / AUDIT_SAMPLE))


def _read_sample_answers(run: Run, target: Target | None) -> LabelStore:
    """Return the answers so far on the kind of sample that is drawn for `target`."""
    if target and target.class_name is not None:
        return open_class_sample(run, target.class_name).read_answers()
    return run.read_audit_answers()


def _find_labeled_rows(run: Run, current_ids: np.ndarray) -> np.ndarray:
    if run.model_predictions.labeled_rows is not None:
        return run.model_predictions.labeled_rows
    has_labels = (run.directory / LABELS).exists() or os.path.exists(
        run.config["places"].get("labeled", "")
    )
    labeled_ids = list(run.read_labels().labels) if has_labels else []
    return np.flatnonzero(np.isin(current_ids, np.array(labeled_ids, current_ids.dtype)))


def _get_pool_path(run: Run) -> Path:
    return Path(run.config["places"].get("unlabeled", ""))


def _read_sample(run: Run) -> list[LabelRecord]:
    if not (run.directory / AUDIT_SAMPLE).exists():
        raise UserError(f"{run.directory} has no sample yet. Run audit without --answers first.")
    if isinstance(content := read_json(run.directory / AUDIT_SAMPLE), dict):
        return parse_records(content)
    paths = [_get_pool_path(run) / run.model_predictions.paths[row] for row in content]
    return format_2.migrate_audit_sample(content, run.item_ids, run.directory, paths)


def _read_answer_table(run: Run, sample: list[LabelRecord], path: Path) -> dict[bytes, str]:
    """Return the table's answers by item id, for the items of `sample` alone."""
    options = TableOptions(
        [_get_pool_path(run)], class_names=[*run.classes, run.ignore_class or IGNORE]
    )
    rows = [row for row in read_label_rows(path, run.modality, options) if row.label]
    if rows and rows[0].name:  # the table holds the texts themselves
        texts = [row.cell for row in rows]
        item_ids = list(map(bytes, Manifest(run.modality, texts, texts).ids))
    else:
        item_ids = list(_identify_files(run, sample, rows, path))
    sample_ids, answers = {record.item_id for record in sample}, dict[bytes, str]()
    for row, item_id in zip(rows, item_ids, strict=True):
        if item_id in sample_ids:
            _check_answer(run, row.label, location := f"{path}, line {row.line}")
            if answers.setdefault(item_id, row.label) != row.label:
                raise UserError(f"{location}: {row.cell[:200]} has two labels. Remove one.")
    if other_count := sum(item_id not in sample_ids for item_id in item_ids):
        log.info("Skipping %d answers that are not in the sample.", other_count)
    return answers


def _identify_files(
    run: Run, sample: list[LabelRecord], rows: list[LabelRow], table_path: Path
) -> Iterator[bytes]:
    """Yield the id that each row's path had when `sample` was drawn, or b"" if it is not in it."""
    drawn_ids = {x.source: x.item_id for x in sample if isinstance(x.source, Path)}
    if run.model_predictions.item_ids is not None:
        paths = list(drawn_ids)
        drawn = Manifest(run.modality, list(map(str, paths)), paths, cache_dir=run.cache_dir)
        for path, current_id in zip(paths, map(bytes, drawn.ids), strict=True):
            if any(current_id) and current_id != drawn_ids[path]:
                raise UserError(
                    f"{path} is another image than when the sample was drawn, so the answers may "
                    "be about other images. Restore the names, or draw again with another --out."
                )
    ids_by_path = {os.path.realpath(path): item_id for path, item_id in drawn_ids.items()}
    ids_by_name = dict(zip(run.model_predictions.paths, map(bytes, run.item_ids), strict=True))
    find_files = PathResolver([table_path.parent, _get_pool_path(run)], run.modality)
    for row in rows:
        matches = [ids_by_path.get(os.path.realpath(path)) for path in find_files(row.cell)]
        parts = row.cell.replace("\\", "/").split("/")  # for a file deleted since
        matches = matches or [ids_by_name.get("/".join(parts[n:])) for n in range(len(parts))]
        yield next(filter(None, matches), b"")


def _check_answer(run: Run, answer: str, location: str) -> None:
    if answer not in (*run.classes, IGNORE, run.ignore_class):
        spellings = {name.casefold(): name for name in run.classes}
        matches = difflib.get_close_matches(answer.casefold(), spellings, 1, 0.5)
        hint = f"Did you mean {spellings[matches[0]]!r}? " if matches else ""
        raise UserError(
            f"{location}: {answer!r} is no class. {hint}For an item of none, write ignore."
        )
