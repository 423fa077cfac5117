"""Class directories, or a CSV of texts and labels, split into a pool and a test set."""

import argparse
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import common  # noqa: F401
import numpy as np
from sklearn.base import clone

from fixmatch_boss.config.paths import get_cache_directory
from fixmatch_boss.few_shot.estimator import FewLabelClassifier
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings
from fixmatch_boss.pipelines.backbones import Backbones, resolve_frozen_settings
from fixmatch_boss.pipelines.few_shot_learner import create_classifier
from libml.data.dataset import open_dataset
from libml.io.tables import write_table


@dataclass
class EmbeddedDataset:
    """An embedded dataset. The learner sees `pool_labels` only at the rows passed to it."""

    name: str
    classes: list[str]
    backbones: Backbones
    estimator: FewLabelClassifier  # unfitted
    pool_sources: list[Any]  # paths or texts
    pool: np.ndarray
    pool_labels: np.ndarray
    test_sources: list[Any]
    test: np.ndarray
    test_labels: np.ndarray

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Add the options that `load` reads."""
        parser.add_argument(
            "sets", type=Path, nargs="+", help="directories of class directories, or CSV files"
        )
        parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
        parser.add_argument("--split", type=int, default=0)
        parser.add_argument("--fold", type=int, default=0, help="the third that is the test set")
        parser.add_argument("--most", type=int, default=6000, help="maximum items per set")
        parser.add_argument("--skip", type=int, default=0, help="items to leave out, for tuning")
        parser.add_argument("--tail", type=float, default=1, help="imbalance ratio of the pool")
        parser.add_argument("--arch")
        parser.add_argument("--precision", default="auto")

    @classmethod
    def load(cls, path: Path, options: argparse.Namespace) -> "EmbeddedDataset":
        """Shuffle and embed the dataset at `path`. One third is the test set."""
        manifest, generator = open_dataset(path, "labeled"), np.random.RandomState(options.split)
        flags = {"arch": options.arch, "modality": manifest.modality.modality_name, "seed": 1}
        settings = resolve_frozen_settings(flags)
        backbones = Backbones(settings, options.precision, get_cache_directory(None))
        order = generator.permutation(len(manifest))[options.skip :][: options.most]
        test_rows, other_rows = np.split(
            np.roll(order, -options.fold * (len(order) // 3)), [len(order) // 3]
        )
        all_labels = np.array(manifest.labels)
        # A class that is too rare to be in the pool could get no label.
        test_rows = test_rows[np.isin(all_labels[test_rows], all_labels[other_rows])]
        manifest = manifest.select([*test_rows.tolist(), *other_rows.tolist()])
        embeddings = backbones.embedder(manifest)[0].array
        classes, labels = np.unique(manifest.labels, return_inverse=True)
        test_size, pool_rows = len(test_rows), []
        for class_index, rank in enumerate(generator.permutation(len(classes))):
            members = test_size + np.flatnonzero(labels[test_size:] == class_index)
            fraction = options.tail ** (-rank / (len(classes) - 1))
            pool_rows += members[: max(2, round(len(members) * fraction))].tolist()
        pool_rows.sort()
        return cls(
            name=path.stem,
            classes=classes.tolist(),
            backbones=backbones,
            estimator=create_classifier(settings, backbones),
            pool_sources=[manifest.sources[row] for row in pool_rows],
            pool=embeddings[pool_rows],
            pool_labels=labels[pool_rows],
            test_sources=manifest.sources[:test_size],
            test=embeddings[:test_size],
            test_labels=labels[:test_size],
        )

    @cached_property
    def index(self) -> PoolIndex:
        return self.estimator.build_index(self.pool, len(self.classes))

    @cached_property
    def class_name_embeddings(self) -> ClassNameEmbeddings | None:
        return self.backbones.embed_class_names(self.classes)

    def select_pool(self, rows: np.ndarray) -> "EmbeddedDataset":
        """Return a copy whose pool is only `rows`."""
        return dataclasses.replace(
            self,
            pool_sources=[self.pool_sources[row] for row in rows],
            pool=self.pool[rows],
            pool_labels=self.pool_labels[rows],
        )

    def sample_labeled_rows(self, labels_per_class: int, seed: int) -> np.ndarray:
        """Return random pool rows, in class order."""
        generator = np.random.default_rng(seed)
        members = (np.flatnonzero(self.pool_labels == index) for index in range(len(self.classes)))
        return np.concatenate([generator.permutation(rows)[:labels_per_class] for rows in members])

    def fit_classifier(
        self,
        rows: np.ndarray,
        classes: np.ndarray | None = None,
        class_prior: np.ndarray | None = None,
        **overrides: Any,
    ) -> FewLabelClassifier:
        """Fit to the labels of the pool's `rows`.

        `classes` are the indices of the classes that the learner knows of, by default all.
        `overrides` are keyword arguments of `fit`.
        """
        classes = np.arange(len(self.classes)) if classes is None else classes
        if names := self.class_name_embeddings:
            names = dataclasses.replace(names, vectors=names.vectors[classes])
        estimator = clone(self.estimator).set_params(class_prior=class_prior)
        arguments = {"classes": classes, "class_name_embeddings": names} | overrides
        return estimator.fit(self.pool[rows], self.pool_labels[rows], self.index, **arguments)

    def compute_accuracy(self, classifier: FewLabelClassifier) -> float:
        """Return the accuracy on the test set."""
        return classifier.score(self.test, self.test_labels)


def write_dataset_files(
    data: EmbeddedDataset, labels_per_class: int, seed: int, directory: Path
) -> list[str]:
    """Write `data` as a user's files, and return the flags. Pool file names reveal no class."""
    modality, rows = data.backbones.modality, data.sample_labeled_rows(labels_per_class, seed)
    for name, sources, labels in (
        ("labeled", [data.pool_sources[row] for row in rows], data.pool_labels[rows]),
        ("test", data.test_sources, data.test_labels),
    ):
        table = directory / f"{name}.csv"
        pairs = zip(sources, labels, strict=True)
        cells = (
            (modality.format_cell(source, table), data.classes[label]) for source, label in pairs
        )
        write_table(table, [(modality.column_name, "label"), *cells])
    if modality.modality_name == "text":
        pool = directory / "unlabeled.csv"
        write_table(pool, [["text"], *zip(data.pool_sources, strict=True)])
    else:
        (pool := directory / "unlabeled").mkdir()
        for row, path in enumerate(data.pool_sources):
            (pool / f"{row}{path.suffix}").symlink_to(path.absolute())
    tables = [f"--{name}={directory}/{name}.csv" for name in ("labeled", "test")]
    return [*tables, f"--unlabeled={pool}"]
