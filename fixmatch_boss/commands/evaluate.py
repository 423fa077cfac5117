"""The `evaluate` command."""

import logging

import fixmatch_boss
from fixmatch_boss.reporting.formatting import format_class_values, format_test_scores

log = logging.getLogger(__name__)


def run_command(
    *,
    train_dir: str,
    test: str,
    path_column: str | None = None,
    label_column: str | None = None,
    text_column: str | None = None,
    cache_dir: str | None = None,
) -> None:
    """Score a run on labeled items, beside its labels-only baseline."""
    run = fixmatch_boss.load(train_dir, cache_dir)
    scores = run.evaluate(test, path_column, label_column, text_column)
    log.info(
        "%s test %ss. %s",
        f"{scores['images']:,}",
        run.modality.modality_name,
        format_test_scores(scores),
    )
    log.info("By class: %s", format_class_values(scores["class_accuracy"], "{:.0%}"))
