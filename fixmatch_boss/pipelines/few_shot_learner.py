"""The one mapping from settings and backbones to `FewLabelClassifier`, for every caller."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fixmatch_boss.config.class_names import parse_descriptions
from fixmatch_boss.config.prior import parse_prior
from fixmatch_boss.config.settings import EmbeddingSettings
from fixmatch_boss.few_shot.index import MAX_SAMPLE_SIZE, PoolIndex, sample_rows
from fixmatch_boss.pipelines.backbones import Backbones
from fixmatch_boss.reporting.quality import FEW_SHOT_LEARNER
from libml.data.array_datasets import ArrayDataset
from libml.errors import UserError

if TYPE_CHECKING:
    from fixmatch_boss.few_shot.estimator import FewLabelClassifier


def create_classifier(settings: EmbeddingSettings, backbones: Backbones) -> "FewLabelClassifier":
    """Return an unfitted estimator for the embeddings of `backbones`."""
    # scikit-learn takes over a second to import, for which the app's first page must not wait.
    from fixmatch_boss.few_shot.estimator import FewLabelClassifier

    return FewLabelClassifier(
        balance=bool(settings.balance),
        layout=backbones.embedder.feature_widths,
        random_state=settings.seed,
        modality="text" if settings.modality == "text" else "image",
        embedding_origin=backbones.embedding_origin,
    )


def build_pool_index(
    settings: EmbeddingSettings,
    backbones: Backbones,
    class_count: int,
    pool: ArrayDataset,
    labeled_embeddings: Collection[np.ndarray] = (),
    labeled_pool_rows: Collection[int] = (),
) -> tuple[np.ndarray, PoolIndex]:
    """Index a sample of the pool, followed by the labeled items that are not in the pool.

    Parameters
    ----------
    settings, backbones : as for `create_classifier`
    class_count : int
    pool : ArrayDataset of embeddings
    labeled_embeddings : float32 array, shape (labels, width)
    labeled_pool_rows : the rows of `pool` that have a label

    Returns
    -------
    sample : int array
        The sampled rows of `pool`.
    index : PoolIndex
    """
    sample = sample_rows(len(pool) * (settings.method != "supervised"), settings.seed)
    pool_rows = np.array(list(labeled_pool_rows) if len(sample) else [], int)
    in_pool = {embedding.tobytes() for embedding in pool[pool_rows]}
    external = [x for x in labeled_embeddings if x.tobytes() not in in_pool][:MAX_SAMPLE_SIZE]
    embeddings = np.vstack([pool[sample], *external])
    if len(embeddings) < class_count:
        raise UserError(f"{len(embeddings)} items are too few for {class_count} classes.")
    return sample, create_classifier(settings, backbones).build_index(embeddings, class_count)


def fit_classifier(
    settings: EmbeddingSettings,
    backbones: Backbones,
    index: PoolIndex,
    classes: list[str],
    embeddings: np.ndarray,
    labels: np.ndarray,
    ignored_embeddings: np.ndarray | None,
) -> "FewLabelClassifier":
    """Fit the estimator, with the class names and the class prior of `settings`.

    Parameters
    ----------
    settings, backbones : as for `create_classifier`
    index : PoolIndex
    classes : list of str, sorted
    embeddings : float32 array, shape (labels, width)
    labels : int array of indices into `classes`, shape (labels,)
    ignored_embeddings : float32 array, shape (ignored, width), or None
    """
    classifier, name_embeddings = create_classifier(settings, backbones), None
    if settings.class_prior:
        classifier.set_params(class_prior=parse_prior(settings.class_prior, classes))
    if settings.use_names:
        described = parse_descriptions(settings.class_names)
        name_embeddings = backbones.embed_class_names([described.get(x) or x for x in classes])
    has_ignored = ignored_embeddings is not None and len(ignored_embeddings)
    return classifier.fit(
        embeddings,
        labels,
        index,
        classes=np.arange(len(classes)),
        class_name_embeddings=name_embeddings,
        ignored_embeddings=ignored_embeddings if has_ignored else None,
    )


def describe_fit(classifier: "FewLabelClassifier", classes: list[str]) -> Mapping[str, Any]:
    """Return the entries of `result.json` that come from the fitted `classifier`."""
    name_strength, unnamed_fraction = classifier.name_strength_, classifier.unnamed_fraction_
    details = {
        "learner": FEW_SHOT_LEARNER,
        "expected_accuracy": round(classifier.expected_accuracy_, 3),
        "name_strength": None if name_strength is None else round(name_strength, 2),
        "cross_validated_accuracy": classifier.cross_validated_accuracy_,
        "pool_unrelated": classifier.is_pool_unrelated_ or None,
        "unnamed_fraction": unnamed_fraction and round(unnamed_fraction, 2),
        "classes_never_predicted": [classes[x] for x in classifier.never_predicted_] or None,
    }
    return {name: value for name, value in details.items() if value is not None}
