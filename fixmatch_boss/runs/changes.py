"""How a run differs from the one that it started from."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fixmatch_boss.inference.predictions import Predictions
from fixmatch_boss.runs.directory import REVIEW, find_changed_keys
from fixmatch_boss.runs.run import Run
from libml.io.files import read_json

_MAX_CLASSES_LISTED, _MAX_TRANSITIONS = 20, 10


def find_previous_labels(
    parent: Run, config: dict[str, Any], pool: Predictions
) -> list[str | None]:
    """Return the label that `parent` gave each item of `pool`, the pool of the run of `config`.

    Items are matched by id. A benchmark and a run of format 1 have no ids, so their paths are
    matched instead, provided that the pool is unchanged.
    """
    old, fingerprints = (
        parent.model_predictions,
        (parent.config["fingerprint"], config["fingerprint"]),
    )
    if old.item_ids is not None and pool.item_ids is not None:
        old_keys, new_keys = old.item_ids.tolist(), pool.item_ids[: len(pool)].tolist()
    elif fingerprints[0].get("unlabeled") == fingerprints[1].get("unlabeled"):
        old_keys, new_keys = old.paths, pool.paths
    else:
        return [None] * len(pool)
    return list(map(dict(zip(old_keys, old.labels, strict=True)).get, new_keys))


def _describe_flag_change(name: str, old_value: Any, new_value: Any) -> str:
    return f"--{name} was {old_value}, and is {new_value}."


def describe_changes(
    parent: Run,
    config: dict[str, Any],
    label_counts: Counter[str],
    pool: Predictions,
    result: dict[str, Any],
    describe_setting: Callable[[str, Any, Any], str | None] = _describe_flag_change,
) -> dict[str, Any]:
    """Compare a new run's `config`, `label_counts`, `pool` and `result` with `parent`'s.

    `describe_setting` maps a setting's name, old value and new value to a sentence, or to None.
    Returns `lines`, as sentences, and `moves`, as [old class, new class, count].
    """
    old, new = parent.config["settings"], config["settings"]
    changed = [name for name in find_changed_keys(old, new) if name in old and name in new]
    lines = [line for name in changed if (line := describe_setting(name, old[name], new[name]))]
    items = f"{new['modality']}s"
    changed_sets = find_changed_keys(parent.config["fingerprint"], config["fingerprint"])
    lines += [f"The {name} {items} have changed." for name in changed_sets]
    old_counts = Counter(read_json(parent.directory / REVIEW)["labels"])
    changed_classes = find_changed_keys(old_counts, label_counts)
    if counts := [f"{x} {old_counts[x]} to {label_counts[x]}" for x in changed_classes]:
        ellipsis = ", ..." * (len(counts) > _MAX_CLASSES_LISTED)
        lines.append(f"Labeled {items}: {', '.join(counts[:_MAX_CLASSES_LISTED])}{ellipsis}.")
    previous_labels = find_previous_labels(parent, config, pool)
    pairs = [pair for pair in zip(previous_labels, pool.labels, strict=True) if pair[0]]
    moves = Counter(pair for pair in pairs if pair[0] != pair[1])
    if pairs:
        lines.append(
            f"{moves.total():,} of the {len(pairs):,} {items} in both pools changed class."
        )
    else:
        lines.append(f"No {items} are known to be in both pools.")
    if parent.accuracy is not None and result["accuracy"] is not None:
        lines.append(f"Test accuracy went from {parent.accuracy:.2%} to {result['accuracy']:.2%}.")
    frequent_moves = [[*pair, count] for pair, count in moves.most_common(_MAX_TRANSITIONS)]
    return {"lines": lines, "moves": frequent_moves}
