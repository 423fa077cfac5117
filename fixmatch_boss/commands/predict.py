"""The `predict` command."""

import logging
import sys
from pathlib import Path

import fixmatch_boss
from fixmatch_boss.commands.arguments import parse_item_arguments
from fixmatch_boss.config.paths import require_outputs_outside

log = logging.getLogger(__name__)


def run_command(
    *items: str,
    train_dir: str,
    out: str | None = None,
    min_confidence: float | None = None,
    probabilities: bool = False,
    text_column: str | None = None,
    cache_dir: str | None = None,
) -> None:
    """Classify the files, directories or table of texts named after the flags, as a table."""
    from libml.io.tables import require_new_file, write_rows

    run = fixmatch_boss.load(train_dir, cache_dir)
    if out:
        require_outputs_outside(items, out=out)
        require_new_file(Path(out).expanduser())
    predictions = run.predict(
        parse_item_arguments(items), text_column, min_confidence, probabilities
    )
    if out:
        predictions.to_file(Path(out).expanduser())
        log.info("Wrote %s predictions to %s", f"{len(predictions):,}", out)
    else:
        write_rows(sys.stdout, predictions.iter_rows(), "\n")
