"""The learner as a scikit-learn estimator. Every caller goes through it."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from fixmatch_boss.few_shot.baselines import fit_supervised_baselines
from fixmatch_boss.few_shot.hyperparameters import Hyperparameters
from fixmatch_boss.few_shot.index import PoolIndex
from fixmatch_boss.few_shot.learner import fit_head
from fixmatch_boss.few_shot.projection import Layout
from fixmatch_boss.few_shot.supervision import Supervision
from fixmatch_boss.few_shot.zero_shot import ClassNameEmbeddings
from fixmatch_boss.inference.head import LinearHead
from libml.data.labels import UNLABELED_MARKERS, get_spelling_key
from libml.io.rows import is_missing_value

UNLABELED = -1


class FewLabelClassifier(ClassifierMixin, BaseEstimator):
    """Classifies embeddings of any width from a few labels and many unlabeled rows.

    Parameters
    ----------
    class_prior : array of shape (class_count,), optional
        The class proportions of the pool, in the order of `classes_`, if they are known.
    balance : bool
        Whether the classes may be assumed to be balanced, as far as the data agree.
    layout : sequence of sequences of int, optional
        For each backbone, the widths of its blocks of columns. By default X is one block.
    random_state : int
        Seeds the clustering, and the sample that represents a large pool.
    modality : "image" or "text"
        Selects the threshold of out-of-distribution detection.
    embedding_origin : array of shape (layout[0][0],), optional
        The mean of the first block over unrelated items, if it is not 0.
    hyperparameters : Hyperparameters, optional
        The tuned values. Those of the index take effect in `build_index`.

    Attributes
    ----------
    classes_ : array of shape (class_count,), in the order of the probabilities
    transduction_ : array of shape (row_count,), a label for each row of X; labels in y are kept
    index_ : PoolIndex, which needs no labels. Pass it to `fit` to refit quickly.
    head_ : Head, which maps embeddings to probabilities and familiarity
    expected_accuracy_ : float, a rough estimate to which the probabilities are calibrated
    cross_validated_accuracy_ : float, or None if there are too few labels to leave one out
    name_strength_ : float, the inverse temperature at which the class names predict the labels,
        or None without both
    is_pool_unrelated_ : bool, whether the unlabeled rows resemble none of the labeled ones. If so,
        `expected_accuracy_` is chance.
    unnamed_fraction_ : float, the fraction of the familiar rows that resemble no class, or None if
        it is too small to suggest missing classes. `expected_accuracy_` does not cover such rows.
    never_predicted_ : tuple of the indices of classes with no label and an uninformative name
    suspect_labels_ : dict from each row of X that looks mislabeled to the index of the class that
        it resembles, most suspect first
    """

    def __init__(
        self,
        class_prior: Any = None,
        balance: bool = True,
        layout: Layout | None = None,
        random_state: int = 0,
        modality: str = "image",
        embedding_origin: np.ndarray | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        self.class_prior = class_prior
        self.balance = balance
        self.layout = layout
        self.random_state = random_state
        self.modality = modality
        self.embedding_origin = embedding_origin
        self.hyperparameters = hyperparameters

    def build_index(self, X: Any, class_count: int) -> PoolIndex:
        """Index the pool `X`, of shape (item_count, width), for about `class_count` classes."""
        X = np.asarray(X, np.float32)
        layout = self.layout or [[X.shape[1]]]
        if sum(map(sum, layout)) != X.shape[1]:
            raise ValueError(f"layout={layout} does not add up to the {X.shape[1]} columns of X.")
        origin = 0.0 if self.embedding_origin is None else self.embedding_origin
        hyperparameters = self.hyperparameters or Hyperparameters()
        return PoolIndex(X, class_count, layout, self.random_state or 0, origin, hyperparameters)

    def fit(
        self,
        X: Any,
        y: Any,
        index: PoolIndex | None = None,
        *,
        classes: Any = None,
        class_name_embeddings: ClassNameEmbeddings | None = None,
        ignored_embeddings: np.ndarray | None = None,
    ) -> "FewLabelClassifier":
        """Fit the classifier.

        Parameters
        ----------
        X : array of shape (row_count, width)
        y : array of shape (row_count,)
            -1, "#N/A", "", None and NaN mark an unlabeled row. A marker in `classes` is a class.
        index : PoolIndex, optional
            From `build_index`, or the `index_` of an earlier fit. X then need hold only the labeled
            rows, and may be empty if there are class names.
        classes : sequence, optional
            Every class in output order, including those with no label. By default, y's, sorted.
        class_name_embeddings : ClassNameEmbeddings, optional
            In the order of `classes`. Required if a class has no label.
        ignored_embeddings : array of shape (ignored_count, width), optional
            Items that belong to no class.
        """
        min_rows = int(index is None or class_name_embeddings is None)
        X = validate_data(self, X, dtype=np.float32, ensure_min_samples=min_rows)
        labeled_rows, labels = _select_labels(X, y, classes)
        if not len(labeled_rows) and class_name_embeddings is None:
            raise ValueError("y has no label: every row is -1. Label a row of each class.")
        # Repeated, or scikit-learn warns that one label per class looks like a regression target.
        check_classification_targets(np.repeat(labels, 2))
        self.classes_ = np.unique(labels) if classes is None else np.asarray(classes)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class. Label at least two.")
        supervision = Supervision(
            len(self.classes_),
            X[labeled_rows],
            self._encode_labels(labels),
            X[:0] if ignored_embeddings is None else ignored_embeddings,
            class_name_embeddings,
            self._validate_class_prior(),
            self.balance,
        )
        if class_name_embeddings is None and not supervision.label_counts.all():
            missing = self.classes_[supervision.label_counts == 0].tolist()
            raise ValueError(f"Classes {missing} have no label. Pass class_name_embeddings.")
        self.index_ = index or self.build_index(X, len(self.classes_))
        hyperparameters = self.hyperparameters or Hyperparameters()
        result = fit_head(self.index_, supervision, self.modality, hyperparameters)
        self.head_, self.expected_accuracy_ = result.head, result.expected_accuracy
        self.cross_validated_accuracy_ = result.cross_validated_accuracy
        self.name_strength_, self.never_predicted_ = result.name_strength, result.never_predicted
        self.is_pool_unrelated_ = result.is_pool_unrelated
        self.unnamed_fraction_ = result.unnamed_fraction
        self.suspect_labels_ = {
            int(labeled_rows[label_index]): class_index
            for label_index, class_index in result.suspect_labels.items()
        }
        self.transduction_ = self.classes_[self.head_(X)[0].argmax(axis=1)]
        self.transduction_[labeled_rows] = labels
        return self

    def fit_baselines(self, X: Any, y: Any) -> list[LinearHead]:
        """Fit a nearest-centroid classifier and logistic regression to the labeled rows alone.

        `X` and `y` are as in `fit`, which must have run. An unlabeled class gives an empty list.
        """
        check_is_fitted(self)
        X = np.asarray(X, np.float32)
        rows, labels = _select_labels(X, y, self.classes_)
        return fit_supervised_baselines(
            self.index_.project.matrix, X[rows], self._encode_labels(labels), len(self.classes_)
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (row_count, class_count) probabilities of X, of shape (row_count, width)."""
        return self._apply_head(X)[0]

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of X, of shape (row_count, width)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def familiarity(self, X: Any) -> np.ndarray:
        """Return each row's in-distribution score, from 0 to 1. Below 0.5, it fits no class."""
        return self._apply_head(X)[1]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows of X that have a label in `y`, which is as in `fit`."""
        predictions = self.predict(X)
        rows, labels = _select_labels(predictions, y, self.classes_)
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(accuracy_score(labels, predictions[rows], sample_weight=weights))

    def _apply_head(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        return self.head_(validate_data(self, X, dtype=np.float64, reset=False))

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        class_indices = {name: index for index, name in enumerate(self.classes_.tolist())}
        if unknown := set(labels.tolist()) - set(class_indices):
            raise ValueError(f"y has labels that are not in classes: {sorted(unknown)}.")
        return np.array([class_indices[label] for label in labels.tolist()], int)

    def _validate_class_prior(self) -> np.ndarray | None:
        if self.class_prior is None:
            return None
        prior = np.asarray(self.class_prior, float)
        if prior.shape != self.classes_.shape or not (prior > 0).all():
            raise ValueError(f"class_prior needs a proportion above 0 for each of {self.classes_}.")
        return prior / prior.sum()


def _select_labels(X: np.ndarray, y: Any, classes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the labels of the rows of `y` that are not marked as unlabeled."""
    # NumPy would convert a NaN in a list of names to the string "nan".
    y = column_or_1d(np.array(y, object) if isinstance(y, list | tuple) else y, warn=True)
    check_consistent_length(X, y)
    class_keys = {get_spelling_key(str(name)) for name in (() if classes is None else classes)}
    markers = UNLABELED_MARKERS - class_keys
    rows = np.flatnonzero(
        [not is_missing_value(x) and get_spelling_key(str(x)) not in markers for x in y.tolist()]
    )
    return rows, np.array(y[rows].tolist()) if y.dtype == object else y[rows]
