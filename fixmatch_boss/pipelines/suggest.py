"""Proposing items to label, for a new pool or for a finished run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fixmatch_boss.analysis.active_learning import (
    Candidate,
    select_next_items,
    select_typical_items,
)
from fixmatch_boss.config.paths import require_outputs_outside
from fixmatch_boss.few_shot.estimator import FewLabelClassifier
from fixmatch_boss.few_shot.index import PoolIndex, sample_rows
from fixmatch_boss.pipelines.backbones import Backbones, infer_data_flags
from fixmatch_boss.pipelines.user_data import open_user_data
from fixmatch_boss.reporting.formatting import PROGRAM, format_command
from fixmatch_boss.runs.blank_tables import has_new_labels, write_blank_table
from fixmatch_boss.runs.label_store import LabelRecord, Selection
from fixmatch_boss.runs.run import Run
from libml.backbones.embedder import Embedder
from libml.data import user_data
from libml.data.array_datasets import ArrayDataset
from libml.data.dataset import open_dataset
from libml.data.manifest import Manifest, Modality
from libml.errors import UserError

log = logging.getLogger(__name__)

SUGGESTIONS = "suggestions.csv"


def suggest_first_items(
    unlabeled: str,
    class_count: int,
    count: int,
    out: Path,
    arch: str | None,
    seed: int,
    cache_dir: Path,
    text_column: str | None,
    modality: str | None = None,
) -> None:
    """Write `count` typical and diverse items of the pool `unlabeled` to `out`/suggestions.csv."""
    if count < class_count:
        raise UserError(f"--count={count} cannot cover {class_count} classes. Ask for more.")
    require_outputs_outside([unlabeled], out=out, cache_dir=cache_dir)
    pool = open_dataset(unlabeled, modality=modality, text_column=text_column, cache_dir=cache_dir)
    pool = pool.with_fitted_modality()
    _check_output(out, pool.modality, [])
    if len(pool) < class_count:
        raise UserError(
            f"{unlabeled} has {len(pool)} {pool.modality.modality_name}s, too few for "
            f"{class_count} classes."
        )
    resolved_arch = arch or infer_data_flags(pool, {}).get("arch")
    embedder = Backbones.from_arch(
        resolved_arch, cache_dir, modality=pool.modality.modality_name
    ).embedder
    nodes, index = _index_pool(pool, embedder, class_count, seed)
    _write_suggestions(out, pool.modality, nodes, select_typical_items(index, count, seed), [])
    if pool.modality.modality_name != "embedding":
        arch = resolved_arch
    _log_next_command(
        out, unlabeled=unlabeled, modality=modality, arch=arch, text_column=text_column
    )


def suggest_next_items(
    run: Run,
    labeled: str | None,
    unlabeled: str | None,
    count: int,
    out: Path,
    arch: str | None,
    seed: int,
) -> None:
    """Write the `count` items that would help `run` most, and its labels, to `out`.

    `labeled` and `unlabeled` are the items' paths, if they have moved.
    """
    source_paths = [labeled, unlabeled, *run.config["places"].values()]
    require_outputs_outside(source_paths, out=out, cache_dir=run.cache_dir)
    sources = {"unlabeled": run.open_pool(unlabeled)} | ({"labeled": labeled} if labeled else {})
    data = open_user_data(sources, {}, run, run.cache_dir)
    stored = data.label_store.labels
    _check_output(out, run.modality, [x for x in stored.values() if x.source is not None])
    found_ids = set(data.labeled.ids.tolist())
    records = [record for key, record in stored.items() if key in found_ids]
    if run.settings.modality == "embedding":  # a table can name only the pool; --from has the rest
        pool_rows = data.pool.find_rows([record.item_id for record in records])
        pairs = zip(records, pool_rows, strict=True)
        records = [x._replace(source=data.pool.sources[row]) for x, row in pairs if row >= 0]
    if arch or not (embedder := run.predictor.embedder):
        embedder = Backbones.from_arch(arch, run.cache_dir, modality=run.settings.modality).embedder
    nodes, index = _index_pool(data.pool, embedder, len(run.classes), seed)
    probabilities = run.predict(list(map(nodes.get_source, range(len(nodes))))).probabilities
    labeled_embeddings = embedder(data.labeled)[0].to_dataset()[:]
    candidates = select_next_items(
        index, len(run.classes), labeled_embeddings, probabilities, count
    )
    _write_suggestions(out, run.modality, nodes, candidates, records)
    _log_next_command(out, **{"from": run.directory, "unlabeled": unlabeled})


def _check_output(out: Path, modality: Modality, records: Sequence[LabelRecord]) -> None:
    if out.is_file():
        raise UserError(f"--out={out} is a file. Give a directory for {SUGGESTIONS}.")
    if has_new_labels(out / SUGGESTIONS, modality, [(x.source, x.label) for x in records]):
        raise UserError(
            f"{out / SUGGESTIONS} has been filled in, and is left as it is. Choose another --out."
        )


def _index_pool(
    pool: Manifest, embedder: Embedder, class_count: int, seed: int
) -> tuple[ArrayDataset, PoolIndex]:
    """Return the item at each node of the pool's index, and the index."""
    (encoded,) = embedder(pool)
    user_data.report_unreadable_items(pool, encoded.content_hashes != 0)
    readable = encoded.to_dataset()
    sample = readable.select(sample_rows(len(readable), seed))
    classifier = FewLabelClassifier(layout=embedder.feature_widths, random_state=seed)
    index = classifier.build_index(sample[:], class_count)
    return sample.select(index.rows), index


def _write_suggestions(
    out: Path,
    modality: Modality,
    nodes: ArrayDataset,
    candidates: Sequence[Candidate],
    records: Sequence[LabelRecord],
) -> None:
    rows = [(nodes.get_source(candidate.nodes[0]), "") for candidate in candidates]
    selections = [Selection.ACTIVE_LEARNING] * len(rows) + [x.selection for x in records]
    rows += [(record.source, record.label) for record in records]
    write_blank_table(out / SUGGESTIONS, modality, rows, selections)


def _log_next_command(out: Path, **flags: object) -> None:
    flags = {name: value for name, value in flags.items() if value}
    log.info("Fill in the label column of %s. Then run:", out / SUGGESTIONS)
    log.info("  %s", format_command(PROGRAM, "train", **flags, labeled=out / SUGGESTIONS))
