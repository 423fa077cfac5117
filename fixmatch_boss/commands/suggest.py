"""The `suggest` command."""

from pathlib import Path

import fixmatch_boss
from fixmatch_boss.config.paths import get_cache_directory
from libml.errors import UserError

_MIN_DEFAULT_COUNT = 10


def run_command(
    *,
    out: str,
    unlabeled: str | None = None,
    labeled: str | None = None,
    classes: int | None = None,
    from_run: str | None = None,
    count: int | None = None,
    arch: str | None = None,
    modality: str | None = None,
    text_column: str | None = None,
    seed: int = 1,
    cache_dir: str | None = None,
) -> None:
    """Propose items to label: a first set for a pool, or those that would help a run most."""
    if labeled and not from_run:
        raise UserError("--labeled says where the labels of a run are now, so it needs --from.")
    if from_run and classes:
        raise UserError("--classes has no effect with --from. Ask for a number with --count.")
    if from_run and text_column:
        raise UserError("--text_column has no effect with --from: the run knows its column.")
    if from_run and modality:
        raise UserError("--modality has no effect with --from: the run knows its modality.")
    if not from_run and not (unlabeled and classes):
        raise UserError("suggest needs --unlabeled and --classes, or a run to go --from.")
    from fixmatch_boss.pipelines.suggest import suggest_first_items, suggest_next_items

    directory = Path(out).expanduser()
    if from_run:
        run = fixmatch_boss.load(from_run, cache_dir)
        count = count or max(_MIN_DEFAULT_COUNT, len(run.classes))
        suggest_next_items(run, labeled, unlabeled, count, directory, arch, seed)
    elif unlabeled and classes:
        count, cache_path = count or classes, get_cache_directory(cache_dir)
        suggest_first_items(
            unlabeled, classes, count, directory, arch, seed, cache_path, text_column, modality
        )
