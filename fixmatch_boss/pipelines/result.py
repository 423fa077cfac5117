"""What a pipeline returns, and how it is stored in the run directory."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fixmatch_boss.config.resolution import restore_settings
from fixmatch_boss.inference.predictions import IGNORE, Predictions
from fixmatch_boss.inference.predictor import Scorer, predict_dataset, reject_rows
from fixmatch_boss.pipelines.review import count_confusions, review_run
from fixmatch_boss.reporting.doubt import assess_fit
from fixmatch_boss.reporting.report import strip_directories
from fixmatch_boss.runs.changes import describe_changes, find_previous_labels
from fixmatch_boss.runs.directory import LABELS, POOL, PREDICTIONS, RESULT, REVIEW, read_config
from fixmatch_boss.runs.drift import save_reference_sample
from fixmatch_boss.runs.label_store import LabelStore, write_records
from fixmatch_boss.runs.report import write_report
from fixmatch_boss.runs.rounds import save_earlier_rounds
from fixmatch_boss.runs.run import Run
from libml.data.array_datasets import ArrayDataset, DataSplits, LabeledDataset
from libml.data.metrics import score_held_out
from libml.io.files import write_json

log = logging.getLogger(__name__)

FirstRound = Callable[[], Run | None]  # trains, or finds, the run that self-training starts from


@dataclass(frozen=True)
class TrainResult:
    """A trained model, with the data that it was trained on."""

    splits: DataSplits  # including the pseudo-labels that self-training added
    parent: Run | None
    score: Scorer
    baselines: Sequence[Scorer]  # trained on the labels alone
    embed: Callable[[ArrayDataset], np.ndarray]  # the model's features
    diagnosed_rows: (
        np.ndarray
    )  # the pool rows that are diagnosed: one of each group of near-duplicates
    details: dict[str, Any]  # entries of result.json


def save_run(trained: TrainResult, labels: LabelStore | None, directory: Path) -> None:
    """Write the predictions, the user's `labels`, the report and the result to `directory`."""
    splits, parent, config = trained.splits, trained.parent, read_config(directory)
    pool = predict_dataset(trained.score, splits.pool, splits.classes)
    pool = reject_rows(pool, np.array(splits.unsupported_rows, int))
    pool = dataclasses.replace(
        pool.override_labels(splits.labeled_in_pool),
        item_ids=splits.pool_ids,
        ignore_class=config["settings"].get("ignore_class") or IGNORE,
    )
    all_rows = pool.append_unreadable(splits.unreadable_names)
    all_rows.save(directory / POOL)
    if config["backbone"] and splits.pool_ids is not None:
        save_reference_sample(directory, splits.pool, splits.pool_ids)
    if labels:
        write_records(directory / LABELS, labels.records)
    if parent:
        save_earlier_rounds(parent, directory)
        if splits.pool_ids is not None:
            answers = parent.read_known_answers().held_out_answers
            all_rows = all_rows.apply_answers(answers, splits.pool_ids)
    dataclasses.replace(all_rows, table=splits.pool_table).to_csv(directory / PREDICTIONS)

    result, test = _score_held_out_sets(trained)
    result |= assess_fit(trained.details, int(np.sum(~pool.is_familiar)), len(pool))
    result |= splits.result_counts | {"unreadable": len(splits.unreadable_names)}
    previous_labels = find_previous_labels(parent, config, pool) if parent else [None] * len(pool)
    settings = restore_settings(config["settings"])
    review = review_run(
        settings, splits, pool, trained.embed, trained.diagnosed_rows, test, previous_labels
    )
    review["confusion"] = []
    if test:
        review["confusion"] = count_confusions(splits.held_out["test"].labels, test.class_indices)
    result["weakest_classes"] = [finding["name"] for finding in review["findings"][:2]]
    result["alarms"] = {x["name"]: x["signs"] for x in review["findings"] if x["signs"]}
    review["changes"] = parent and describe_changes(parent, config, review["labels"], pool, result)
    for line in review["changes"]["lines"] if parent else ():
        log.info("Since the last round: %s", line)
    write_json(directory / REVIEW, strip_directories(review))
    write_report(directory, result)
    # Last, because it marks the run as finished.
    write_json(directory / RESULT, result)


def compute_accuracy(score: Scorer, labeled_set: LabeledDataset) -> float:
    """Return the fraction of `labeled_set` for which `score` predicts the label."""
    predicted = [score(chunk)[0].argmax(axis=1) for chunk in labeled_set.inputs.iterate_chunks()]
    return float(np.mean(np.concatenate(predicted) == labeled_set.labels))


def _score_held_out_sets(trained: TrainResult) -> tuple[dict[str, Any], Predictions | None]:
    result = dict.fromkeys(("accuracy", "balanced_accuracy", "class_accuracy", "median_accuracy"))
    classes, test_predictions = trained.splits.classes, None
    for name, labeled_set in trained.splits.held_out.items():
        predictions = predict_dataset(trained.score, labeled_set.inputs, classes)
        result |= score_held_out(name, labeled_set.labels, predictions.ranking, classes)
        if name == "test":
            test_predictions = predictions
            if trained.baselines:
                accuracies = (
                    compute_accuracy(baseline, labeled_set) for baseline in trained.baselines
                )
                result["baseline_accuracy"] = max(accuracies)
    return result, test_predictions
