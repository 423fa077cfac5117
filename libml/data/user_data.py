"""Validating a user's labeled set, pool and test set, and loading them as `DataSplits`."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from libml.data.array_datasets import DataSplits, LabeledDataset
from libml.data.encoding import EncodedItems, decode_chunks, explain_unreadable_item
from libml.data.label_table import TableOptions
from libml.data.manifest import Manifest, Modality
from libml.data.sources import list_labeled, list_pool
from libml.errors import UserError

log = logging.getLogger(__name__)
EncodeFunction = Callable[..., list[EncodedItems]]  # encodes each manifest that it is passed
MAX_CLASSES = 5000
_MAX_EAGERLY_VALIDATED_ITEMS = 500  # a larger labeled set is validated after it is encoded
_MAX_REPORTED_ITEMS = 10


@dataclass(frozen=True)
class UserInputs:
    """A run's validated manifests, which share one fitted modality."""

    classes: list[str]  # sorted, without the ignored class
    labeled: Manifest  # includes the items of the ignored class
    pool: Manifest
    test: Manifest | None


def check_inputs(
    modality: Modality,
    labeled: Any = None,
    unlabeled: Any = None,
    test: Any = None,
    ignore_class: str | None = None,
    named_classes: Collection[str] = (),
    table_options: TableOptions | None = None,
) -> UserInputs:
    """Run the cheap validations, so that a bad input fails before any long computation.

    Parameters
    ----------
    modality : Modality
        Is fitted to the pool, or else to the labeled set.
    labeled, unlabeled, test : Manifest, any source of `open_dataset`, or None
    ignore_class : str or None
        The label of items that belong to no class.
    named_classes : collection of str
        Classes that have a name and need no labeled item.
    table_options : TableOptions or None
        How to read `labeled` and `test` if they are tables.
    """
    if labeled is None:
        labeled = Manifest(modality, [], [], [])
    labeled = list_labeled(labeled, modality, table_options)
    labels = labeled.labels or ()
    class_names = _validate_class_names({*labels, *named_classes} - {ignore_class or ""})
    if ignore_class not in (None, "ignore", *labels):
        raise UserError(
            f"No labeled {modality.modality_name} has the class to ignore, {ignore_class!r}."
        )
    if test is not None:
        test = drop_class(list_labeled(test, modality, table_options), ignore_class)
        require_known_classes(test, class_names)
    pool = Manifest(modality, [], []) if unlabeled is None else list_pool(unlabeled, modality)
    modality = modality.fit_manifests(pool, labeled)
    labeled, pool = labeled.with_modality(modality), pool.with_modality(modality)
    if 0 < len(labeled) <= _MAX_EAGERLY_VALIDATED_ITEMS:
        chunks = decode_chunks(labeled, modality.validation_shape)
        _deduplicate_labeled(labeled, np.concatenate([hashes for _, hashes in chunks]))
    return UserInputs(class_names, labeled, pool, test and test.with_modality(modality))


def require_known_classes(test: Manifest, class_names: Sequence[str]) -> None:
    """Raise `UserError` if `test` is empty, or has a label that is not in `class_names`."""
    if not test:
        raise UserError("The test set has only items of the ignored class. Add other classes.")
    if unknown := sorted(set(test.labels or ()) - set(class_names)):
        raise UserError(
            f"The test class {', '.join(map(repr, unknown[:10]))} was never labeled. Label an "
            f"example of it, or correct its name. The classes are {', '.join(class_names[:20])}."
        )


def drop_class(manifest: Manifest, class_name: str | None) -> Manifest:
    """Return the items of a labeled manifest whose label is not `class_name`."""
    labels = manifest.labels or ()
    return manifest.select([row for row, label in enumerate(labels) if label != class_name])


def load_user_data(inputs: UserInputs, encode: EncodeFunction) -> DataSplits:
    """Encode `inputs`, deduplicate the labeled set, and drop unreadable pool and test items."""
    manifests = [inputs.labeled, inputs.pool, *([inputs.test] if inputs.test else [])]
    labeled, pool, *test_sets = encode(*manifests)
    unique_rows = _deduplicate_labeled(inputs.labeled, labeled.content_hashes)
    held_out, result_counts = {}, {}
    fingerprint = {
        "labeled": compute_fingerprint(labeled.file_hashes, labeled.manifest.labels or ()),
        "unlabeled": compute_fingerprint(
            pool.file_hashes, pool.manifest.labels or pool.manifest.names
        ),
    }
    for test in test_sets:
        held_out["test"] = _attach_labels(test, inputs.classes)
        fingerprint["test"] = compute_fingerprint(test.file_hashes, test.manifest.labels or ())
        result_counts = _report_test_problems(test, pool, labeled)
    unique = _attach_labels(labeled, inputs.classes).select(unique_rows)
    label_by_hash = dict(
        zip(labeled.content_hashes[unique_rows].tolist(), unique.labels.tolist(), strict=True)
    )
    return DataSplits(
        modality=inputs.labeled.modality,
        classes=inputs.classes,
        labeled=unique.select(unique.labels >= 0),
        pool=pool.to_dataset(),
        held_out=held_out,
        fingerprint=fingerprint,
        ignored=unique.inputs.select(unique.labels < 0),
        labeled_in_pool={
            row: label_by_hash[content_hash]
            for row, content_hash in enumerate(pool.content_hashes[pool.readable_rows].tolist())
            if content_hash in label_by_hash
        },
        labeled_manifest_and_ids=(inputs.labeled, labeled.file_hashes),
        pool_ids=pool.file_hashes[np.argsort(pool.content_hashes == 0, kind="stable")],
        pool_table=inputs.pool.table,
        unreadable_names=report_unreadable_items(pool.manifest, pool.content_hashes != 0),
        result_counts=result_counts,
    )


def encode_labels(manifest: Manifest, class_names: Sequence[str]) -> np.ndarray:
    """Return each label's index in `class_names`, or -1, with shape (len(manifest),)."""
    index_by_name = {name: index for index, name in enumerate(class_names)}
    return np.array([index_by_name.get(label, -1) for label in manifest.labels or ()], int)


def report_unreadable_items(manifest: Manifest, is_readable: np.ndarray) -> list[str]:
    """Log why the first unreadable items failed, and return the names of all of them.

    `is_readable` is a boolean array of shape (len(manifest),). Raises `UserError` if it is all
    False.
    """
    rows, modality_name = np.flatnonzero(~is_readable).tolist(), manifest.modality.modality_name
    causes = [
        f"{manifest.describe_item(row)}: {explain_unreadable_item(manifest, row)}"
        for row in rows[:_MAX_REPORTED_ITEMS]
    ]
    if rows and not is_readable.any():
        raise UserError(f"No {modality_name} could be read. {causes[0]}.")
    for cause in causes:
        log.warning("Skipping the unreadable %s.", cause)
    if len(rows) > len(causes):
        log.warning("Skipping %d more unreadable %ss.", len(rows) - len(causes), modality_name)
    return [manifest.names[row] for row in rows]


def compute_fingerprint(ids: np.ndarray, tags: Sequence[str]) -> str:
    """Return a hex SHA-256 of items' `ids` (dtype V16) and `tags`, such as labels or names."""
    hasher = hashlib.sha256(ids.tobytes())
    for tag in tags:
        hasher.update(tag.encode() + b"\0")
    return hasher.hexdigest()


def _validate_class_names(names: Iterable[str]) -> list[str]:
    class_names = sorted(set(names))
    if len(class_names) < 2:
        raise UserError(f"There is only one class, {class_names}. Label at least two.")
    if len(class_names) > MAX_CLASSES:
        raise UserError(f"{len(class_names):,} classes exceed the limit of {MAX_CLASSES:,}.")
    name_by_casefold: dict[str, str] = {}
    for name in class_names:
        if (other := name_by_casefold.setdefault(name.casefold(), name)) != name:
            raise UserError(f"The classes {other!r} and {name!r} differ only in case. Rename one.")
    return class_names


def _attach_labels(encoded: EncodedItems, class_names: Sequence[str]) -> LabeledDataset:
    return LabeledDataset(
        encoded.to_dataset(), encode_labels(encoded.manifest, class_names)[encoded.readable_rows]
    )


def _report_test_problems(
    test: EncodedItems, pool: EncodedItems, labeled: EncodedItems
) -> dict[str, int]:
    """Log and count the test items that are unreadable, or that leak into the training data."""
    counts = {
        "unreadable_test_images": len(
            report_unreadable_items(test.manifest, test.content_hashes != 0)
        )
    }
    for name, training in (("pool", pool), ("labeled_set", labeled)):
        overlap_count = int(
            np.isin(test.content_hashes[test.readable_rows], training.content_hashes).sum()
        )
        counts[f"test_images_in_{name}"] = overlap_count
        if overlap_count:
            log.warning(
                "Warning: %d test %ss are also in the %s.",
                overlap_count,
                test.manifest.modality.modality_name,
                name.replace("_", " "),
            )
    return counts


def _deduplicate_labeled(manifest: Manifest, content_hashes: np.ndarray) -> np.ndarray:
    """Return the first row of each distinct item, which must be readable and have one label."""
    labels = manifest.labels or []
    first_row_by_hash: dict[int, int] = {}
    for row, content_hash in enumerate(content_hashes.tolist()):
        if not content_hash:
            raise UserError(
                f"{manifest.describe_item(row)} has a label, but cannot be read: "
                f"{explain_unreadable_item(manifest, row)}."
            )
        first_row = first_row_by_hash.setdefault(content_hash, row)
        if labels[first_row] != labels[row]:
            raise UserError(
                f"One {manifest.modality.modality_name} has two labels: {labels[first_row]!r} "
                f"({manifest.describe_item(first_row)}) and {labels[row]!r} "
                f"({manifest.describe_item(row)}). Remove one."
            )
    return np.array(list(first_row_by_hash.values()), int)
