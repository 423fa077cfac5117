"""The `sort` command."""

import logging
from pathlib import Path

import fixmatch_boss

log = logging.getLogger(__name__)


def run_command(
    *,
    train_dir: str,
    out: str,
    min_confidence: float | None = None,
    link: bool = False,
    unlabeled: str | None = None,
) -> None:
    """Copy a run's pool into class directories, with doubtful and unfamiliar items apart."""
    from fixmatch_boss.runs.sorting import sort_pool

    run = fixmatch_boss.load(train_dir)
    if min_confidence is None:
        run.log_threshold()
    counts = sort_pool(run, Path(out).expanduser(), min_confidence, link, unlabeled)
    log.info("Wrote %s: %s.", out, ", ".join(f"{count:,} {name}" for name, count in counts.items()))
