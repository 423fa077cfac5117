"""Copying a run's pool into class directories. The originals are left as they are."""

import dataclasses
import errno
import filecmp
import os
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from fixmatch_boss.config.paths import require_outputs_outside
from fixmatch_boss.inference.predictions import Predictions
from fixmatch_boss.runs.run import Run
from libml.data.manifest import Manifest
from libml.errors import UserError
from libml.io.files import get_staging_directory, hold_staging_directory, remove_file, replace_path
from libml.io.progress import track_progress

DOUBTFUL, UNFAMILIAR, UNREADABLE = "_doubtful", "_unfamiliar", "_unreadable"
_MAX_NAME_BYTES = 200  # leaves room for a number and an extension
_INCOMPLETE, _COMPLETE = "incomplete", "complete"  # the output's name in the staging directory


def sort_pool(
    run: Run,
    out: Path,
    min_confidence: float | None = None,
    link: bool = False,
    unlabeled: str | None = None,
) -> Counter[str]:
    """Copy or `link` each item into `out`/CLASS/. The rows of a table go to `out`/CLASS.csv.

    Items that are not accepted are set apart; `min_confidence` replaces the run's threshold.
    `unlabeled` is the pool's path, if it has moved.
    The output is built in a hidden directory and moved to `out` when it is complete, and the same
    call continues an interrupted one. Returns how many items were `sorted`, set apart in each way,
    `missing` from the pool, or `new` in it and so not sorted.
    """
    require_outputs_outside([unlabeled, *run.config["places"].values()], out=out)
    target = out.resolve()
    # An existing directory may be a mount point, which a rename cannot replace.
    staging_parent = target if target.exists() else target.parent
    staging = get_staging_directory(staging_parent, target, "sort")
    is_occupied = target.exists() and (not target.is_dir() or set(target.iterdir()) - {staging})
    if is_occupied and not (staging / _COMPLETE).exists():
        raise UserError(f"{out} exists already, and is left as it is. Choose another --out.")
    pool = run.open_pool(unlabeled)
    if link and pool.table:
        raise UserError("--link has no effect on the rows of a table.")
    predictions, pool_rows, counts = _match_pool(run, pool)
    predictions = predictions.with_min_confidence(min_confidence)
    rows_by_directory = _assign_directories(predictions, counts)
    with hold_staging_directory(staging_parent, target, "sort", is_resumable=True):
        incomplete, complete = staging / _INCOMPLETE, staging / _COMPLETE
        if not is_occupied:
            if complete.exists():
                replace_path(complete, incomplete)
            if pool.table:
                _write_tables(predictions, rows_by_directory, incomplete)
            else:
                _copy_files(
                    [pool.sources[x] for x in pool_rows], rows_by_directory, incomplete, link
                )
            replace_path(incomplete, complete)
        if staging_parent == target:
            for path in list(complete.iterdir()):
                replace_path(path, target / path.name)
        else:
            replace_path(complete, target)
    return +counts


def _match_pool(run: Run, pool: Manifest) -> tuple[Predictions, list[int], Counter[str]]:
    """Return the predictions of the rows of `pool` whose item `run` knows, those rows, and counts.

    Rows are matched by id, so each duplicate keeps its own row in any order of the pool.
    """
    run_rows = run.find_pool_rows(pool)  # raises if `pool` is not this run's
    if run.model_predictions.item_ids is None:
        row_map = {x: row for row, x in enumerate(run_rows.tolist()) if x >= 0}
    else:
        row_by_id = {item_id: row for row, item_id in enumerate(run.item_ids.tolist())}
        row_map = {x: row_by_id[key] for x, key in enumerate(pool.ids.tolist()) if key in row_by_id}
    pool_rows = [x for x in sorted(row_map) if pool.table or os.path.exists(pool.sources[x])]
    rows = np.array([row_map[x] for x in pool_rows], int)
    missing = Counter(run.item_ids.tolist()) - Counter(run.item_ids[rows].tolist())
    predictions = dataclasses.replace(
        run.predictions.select(rows), paths=[pool.names[x] for x in pool_rows], table=pool.table
    )
    counts = Counter(sorted=0, missing=missing.total(), new=len(pool) - len(row_map))
    return predictions, pool_rows, counts


def _assign_directories(predictions: Predictions, counts: Counter[str]) -> dict[Path, list[int]]:
    """Return the rows of `predictions` by relative directory, and add their numbers to `counts`."""
    names = _NameAllocator(DOUBTFUL, UNFAMILIAR, UNREADABLE)
    class_directories = {name: names.allocate_name(name) for name in predictions.classes}
    rows_by_directory = defaultdict[Path, list[int]](list)
    columns = predictions.labels, predictions.status, predictions.accepted
    for row, (label, status, is_accepted) in enumerate(zip(*columns, strict=True)):
        if status != "ok" or label is None:
            directory = Path(category := UNFAMILIAR if label else UNREADABLE)
        elif not is_accepted:
            directory = Path(category := DOUBTFUL, class_directories[label])
        else:
            category, directory = "sorted", Path(class_directories[label])
        counts[category] += 1
        rows_by_directory[directory].append(row)
    return rows_by_directory


def _write_tables(
    predictions: Predictions, rows_by_directory: dict[Path, list[int]], root: Path
) -> None:
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for directory, rows in rows_by_directory.items():
        predictions.select(np.array(rows)).to_csv(root / f"{directory}.csv")


def _copy_files(
    sources: list[Path], rows_by_directory: dict[Path, list[int]], root: Path, link: bool
) -> None:
    """Make `root` hold exactly the copies or links of `sources`, reusing intact copies."""
    source_by_target = {}
    for directory, rows in rows_by_directory.items():
        names = _NameAllocator()
        for source in (sources[row] for row in rows):
            target = root / directory / names.allocate_name(source.stem, source.suffix)
            source_by_target[target] = source
    root.mkdir(exist_ok=True)
    for path in sorted(root.rglob("*"), reverse=True):  # children before their directory
        if path.is_dir() and not path.is_symlink():
            if not any(path.iterdir()):
                path.rmdir()
        elif link or path.is_symlink() or path not in source_by_target:
            remove_file(path)
        elif not filecmp.cmp(path, source_by_target[path], shallow=False):
            remove_file(path)  # truncated, or the copy of another file
    with track_progress(len(source_by_target), "sorting", "file") as advance:
        for target, source in source_by_target.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            if link:
                _create_link(source, target)
            elif not target.exists():
                shutil.copy2(source, target)
            advance(1)


def _create_link(source: Path, target: Path) -> None:
    try:
        target.symlink_to(os.path.abspath(source))
    except OSError as error:
        # Python reports Windows's ERROR_PRIVILEGE_NOT_HELD as EINVAL.
        if error.errno not in (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise UserError(
            f"--link cannot create symbolic links in --out ({error.strerror}). Repeat the command "
            "without --link to copy the files. On Windows, links need Developer Mode."
        ) from None


class _NameAllocator:
    """File names that stay inside one directory, and are distinct there, on any file system."""

    def __init__(self, *reserved: str) -> None:
        self._used_names, self._repeat_counts = set(reserved), Counter[str]()

    def allocate_name(self, text: str, suffix: str = "") -> str:
        stem = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$', "_", text)
        # Windows reserves the names of devices, with any extension.
        stem = re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=$|\.)", r"\1_", stem)
        while len(os.fsencode(stem)) > _MAX_NAME_BYTES:
            stem = stem[:-1]
        name = stem + suffix
        while name.casefold() in self._used_names:
            self._repeat_counts[stem] += 1
            name = f"{stem}-{self._repeat_counts[stem] + 1}{suffix}"
        self._used_names.add(name.casefold())
        return name
