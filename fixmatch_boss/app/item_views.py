"""Single items and filtered lists of items, as plain data."""

import contextlib
from typing import Any

import numpy as np

from fixmatch_boss.app.model import LiveModel
from fixmatch_boss.app.project import Project
from fixmatch_boss.app.quality_views import list_suspect_labels
from fixmatch_boss.app.snapshots import FitSnapshot
from libml.errors import DecodeError, UserError

_MAX_SIMILAR_ITEMS = 5000  # further down, similarity means nothing
_MAX_CELL_LENGTH = 2000


def parse_item(project: Project, text: str) -> int:
    """Return the item of `project` whose index is `text`."""
    if not (text.isdecimal() and len(text) < 12 and int(text) < len(project)):
        raise UserError("This project has no such item.")
    return int(text)


def describe_item(project: Project, fit: FitSnapshot | None, item: int) -> dict[str, Any]:
    """Return the name of `item`, and its most probable classes with the top one's confidence."""
    description: dict[str, Any] = {"id": item, "name": project.get_title(item), "ranking": []}
    if fit and (predictions := fit.predictions).class_indices[item] >= 0:
        description["ranking"] = [predictions.classes[x] for x in predictions.ranking[item]]
        description["confidence"] = float(predictions.confidence[item])
        description["isFamiliar"] = bool(predictions.is_familiar[item])
    return description


def list_table_columns(project: Project) -> dict[int, str]:
    """Return the names of the pool's other columns by index, if the pool is a table."""
    header = project.pool.table.header if project.pool.table else []
    unused_columns = project.pool.inferred.unused_columns
    return {index: name for index, name in enumerate(header) if name in unused_columns}


def read_cells(project: Project, item: int) -> list[str]:
    """Return the cells of `item` in the columns of `list_table_columns`."""
    if not (table := project.pool.table) or item >= len(project.pool):
        return []
    return [table.rows[item][index][:_MAX_CELL_LENGTH] for index in list_table_columns(project)]


def build_grid(project: Project, model: LiveModel, view: str, query: str) -> dict[str, Any]:
    """Return every item of `view`, in order, with its prediction. `query` depends on `view`."""
    annotations, fit = project.annotations, model.snapshot.fit
    labels = project.get_item_labels(annotations.store.labels)
    audited_items = list(project.get_item_labels(annotations.store.audit_answers))
    class_indices = fit.predictions.class_indices if fit else np.full(len(project), -1)
    confidence = np.nan_to_num(fit.predictions.confidence) if fit else np.zeros(len(project))
    is_familiar = fit.predictions.is_familiar if fit else np.ones(len(project), bool)
    classes = fit.predictions.classes if fit else []
    is_unanswered = class_indices >= 0
    is_unanswered[[*labels, *audited_items]] = False

    def sort_items(mask: np.ndarray, keys: np.ndarray) -> list[int]:
        return np.flatnonzero(mask)[np.argsort(keys[mask], kind="stable")].tolist()

    if view == "class":
        is_member = class_indices == (classes.index(query) if query in classes else -1)
        items = sort_items(is_unanswered & is_familiar & is_member, -confidence)
    elif view in ("unsure", "unfamiliar"):
        items = sort_items(is_unanswered & (is_familiar == (view == "unsure")), confidence)
    elif view == "labeled":
        items = [item for item in reversed(labels) if query in ("", labels[item])]
    elif view == "skipped":
        items = sorted(x for key in annotations.skipped_ids for x in project.get_items(key))
    elif view == "suspects":
        items = list(list_suspect_labels(project, fit))
    elif view == "exact":
        items = _search_substring(project, query)
    elif view in ("words", "like"):
        if view == "words":
            scores = model.search_by_text(query)
        else:
            scores = model.search_by_item(parse_item(project, query))
        items = sort_items(~np.isnan(scores), -scores)[:_MAX_SIMILAR_ITEMS]
    else:
        items = list(range(len(project)))
    return {
        "classes": classes,
        "items": items,
        "predictions": class_indices[items].tolist(),
        "percents": np.floor(100 * confidence[items]).astype(int).tolist(),
        "unfamiliarIndices": np.flatnonzero(~is_familiar[items]).tolist(),
    }


def _search_substring(project: Project, query: str) -> list[int]:
    """Return the items with `query` in their file name, text or row, ignoring case."""
    modality, table = project.pool.modality, project.pool.table
    query, columns = " ".join(query.casefold().split()), list_table_columns(project)

    def contains_query(item: int) -> bool:
        parts = [table.rows[item][x] for x in columns] if table else [project.get_name(item)]
        if modality.modality_name == "text":
            with contextlib.suppress(DecodeError, OSError):
                parts.append(modality.decode_item(project.get_source(item), ()))
        return any(query in part.casefold() for part in parts)

    return list(filter(contains_query, range(len(project.pool))))
