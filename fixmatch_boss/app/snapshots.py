"""The live model's output, and its cache, from which a reopened project has predictions at once."""

import hashlib
import io
import json
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fixmatch_boss.app.annotations import Annotations
from fixmatch_boss.app.project import Project
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.inference.predictions import Predictions
from libml.io.store import KeyValueCache

if TYPE_CHECKING:
    from fixmatch_boss.few_shot.estimator import FewLabelClassifier

# The stopping rule: this many labels in a row changed under this fraction of the predictions
# (Bloodgood and Vijay-Shanker, 2009).
STABILITY_WINDOW, _STABILITY_THRESHOLD = 20, 0.01
_CACHE_VERSION = 1
_PREDICTION_ARRAYS = "ranking", "confidence", "familiarity"


@dataclass(frozen=True)
class FitSnapshot:
    """One fit's output for every item. An item that is not encoded counts as unreadable."""

    annotations: Annotations
    classifier: "FewLabelClassifier | None"  # None if it comes from the cache, until the first fit
    predictions: Predictions  # the model's own, which the person's labels do not override
    result: dict[str, Any]  # as in a run's result.json
    suspects: dict[int, str]  # items whose label looks wrong, each with the class it resembles
    recent_change: float | None = None

    @property
    def is_stable(self) -> bool:
        """Whether more labels have stopped changing the predictions."""
        return self.recent_change is not None and self.recent_change < _STABILITY_THRESHOLD


@dataclass(frozen=True)
class ModelSnapshot:
    """All that the page shows of the model. It is replaced whole."""

    version: int = 0
    groups: list[tuple[list[int], float]] = field(default_factory=list)  # items, pool fraction
    queue: list[int] = field(default_factory=list)
    fit: FitSnapshot | None = None
    audit_order: np.ndarray = field(default_factory=lambda: np.arange(0))  # of the encoded items


class SnapshotCache:
    """The last snapshot of `project`. It is valid for equal items, annotations and `settings`."""

    def __init__(self, project: Project, settings: EmbeddingSettings) -> None:
        self._project, self._settings = project, settings
        cache_dir = project.pool.cache_dir
        self._store = KeyValueCache(cache_dir and cache_dir / "snapshots.sqlite")
        self._key = os.fsencode(project.directory.absolute())

    def save_snapshot(self, snapshot: ModelSnapshot) -> None:
        """Replace the cached snapshot by `snapshot`, if that has a fit."""
        if not (fit := snapshot.fit):
            return
        fields = {
            "digests": [self._hash_inputs(fit.annotations), self._hash_items()],
            "groups": snapshot.groups,
            "queue": snapshot.queue,
            "classes": fit.predictions.classes,
            "result": fit.result,
            "suspects": list(fit.suspects.items()),
        }
        np.savez(
            buffer := io.BytesIO(),
            fields=np.array(json.dumps(fields)),
            audit_order=snapshot.audit_order,
            **{name: getattr(fit.predictions, name) for name in _PREDICTION_ARRAYS},
        )
        self._store.write_values([(self._key, buffer.getvalue())])

    def load_snapshot(self) -> ModelSnapshot | None:
        """Return the cached snapshot, if it is still valid."""
        project, annotations = self._project, self._project.annotations
        if not (content := dict(self._store.read_values([self._key])).get(0)):
            return None
        arrays = np.load(io.BytesIO(content))
        fields = json.loads(arrays["fields"].item())
        if fields["digests"][0] != self._hash_inputs(annotations):
            return None
        project.register_ids(range(len(project.pool)), project.pool.ids)
        if fields["digests"][1] != self._hash_items():
            return None
        predictions = Predictions(
            [""] * len(project), fields["classes"], *(arrays[x] for x in _PREDICTION_ARRAYS)
        )
        fit = FitSnapshot(
            annotations, None, predictions, fields["result"], dict(fields["suspects"])
        )
        return ModelSnapshot(1, fields["groups"], fields["queue"], fit, arrays["audit_order"])

    def _hash_inputs(self, annotations: Annotations) -> str:
        labels = sorted((key, x.label) for key, x in annotations.store.labels.items())
        classes = sorted((k, x.description, x.weight) for k, x in annotations.classes.items())
        inputs = _CACHE_VERSION, self._settings.to_dict(), self._project.pool.names, classes, labels
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()

    def _hash_items(self) -> str:
        return hashlib.sha256(self._project.item_ids.tobytes()).hexdigest()
