"""Per-class diagnostics that need no labels beyond the training labels."""

from dataclasses import dataclass

import numpy as np

from fixmatch_boss.few_shot.neighbors import encode_one_hot, find_nearest_neighbors, normalize_rows

_MIN_POOL_ITEMS_PER_CLASS = 3
_MAX_NEIGHBORS = 20
_CANDIDATE_COUNT = 6
_SAME_ITEM_SQUARED_DISTANCE = 1e-4
# The weights of the risk score's terms.
_PROTOTYPE_WEIGHT, _LABEL_NEIGHBOR_WEIGHT, _SIZE_WEIGHT = 1.5, 0.25, 0.5
# If this fraction of the riskiest prototype's neighbors is in one other class, a wrong label of
# that class may be the cause, so that class gets at least this fraction of the risk score.
_MIN_DISPLACED_FRACTION, _INHERITED_RISK = 0.35, 0.7
# Thresholds of the warnings. A relative size is 1 for the median class.
_UNDER_PREDICTED_SIZE, _WARNING_SIZE = 0.5, 0.2
_MAX_FOREIGN_NEIGHBORS, _MAX_PROTOTYPE_OVERLAP, _MAX_PROTOTYPE_DISTANCE = 0.4, 0.85, 0.8
_OVERLAP_CLASS_SIZES = 1.5  # a prototype's neighborhood, in mean class sizes
# If most classes have a warning, the run is doubtful as a whole, and only the worst are named.
_MIN_WARNED_CLASSES, _MAX_WARNED_FRACTION = 3, 0.1


@dataclass(frozen=True)
class ClassDiagnostics:
    """The diagnostics of one class."""

    class_index: int
    risk_score: float  # higher is worse
    warnings: list[str]
    is_under_predicted: bool
    candidates: np.ndarray  # pool indices of typical items, which are worth labeling


def diagnose_classes(
    labeled_points: np.ndarray,
    labels: np.ndarray,
    pool_points: np.ndarray,
    predictions: np.ndarray,
    class_names: list[str],
    class_prior: np.ndarray,
) -> list[ClassDiagnostics]:
    """Diagnose every class, highest risk first. A pool that is too small gives an empty list.

    Parameters
    ----------
    labeled_points : array of shape (label_count, width), of unit length
    labels : array of shape (label_count,), of class indices
    pool_points : array of shape (pool_size, width), of unit length
    predictions : array of shape (pool_size,), of class indices
    class_names : list of class_count names
    class_prior : array of shape (class_count,), the expected class proportions
    """
    class_count, pool_size = len(class_names), len(pool_points)
    if pool_size < _MIN_POOL_ITEMS_PER_CLASS * class_count:
        return []
    sizes = np.bincount(predictions, minlength=class_count)
    centroids = normalize_rows(encode_one_hot(predictions, class_count).T @ pool_points)
    prototypes = normalize_rows(encode_one_hot(labels, class_count).T @ labeled_points)
    distances = _compute_prototype_distances(prototypes, centroids, pool_points, predictions)
    neighbor_count = int(np.clip(pool_size / class_count / 2, 2, _MAX_NEIGHBORS))
    label_neighbors = find_nearest_neighbors(pool_points, neighbor_count, labeled_points)[0]
    pool_neighbors = find_nearest_neighbors(pool_points, neighbor_count // 2)[0]
    label_confusion = _compute_confusion(labels, predictions[label_neighbors], class_count)
    pool_confusion = _compute_confusion(predictions, predictions[pool_neighbors], class_count)
    overlap = _compute_prototype_overlap(prototypes, pool_points)
    relative_sizes = sizes / class_prior / max(np.median(sizes / class_prior), 1)
    risks = (
        _PROTOTYPE_WEIGHT * (distances + overlap.max(axis=1))
        + _LABEL_NEIGHBOR_WEIGHT * label_confusion.sum(axis=1)
        + _SIZE_WEIGHT * (1 - relative_sizes).clip(0)
    )
    riskiest = risks.argmax()
    if label_confusion[riskiest].max() > _MIN_DISPLACED_FRACTION:
        displacing = label_confusion[riskiest].argmax()
        risks[displacing] = max(risks[displacing], _INHERITED_RISK * risks[riskiest])

    def list_warnings(index: int) -> list[str]:
        near_labels, near_members, overlapping = (
            class_names[matrix[index].argmax()]
            for matrix in (label_confusion, pool_confusion, overlap)
        )
        conditions = {
            f"Under-predicted: only {sizes[index] / pool_size:.1%} of the pool is in this class.": (
                relative_sizes[index] < _WARNING_SIZE
            ),
            f"Confused: many nearest neighbors of its items are in class {near_members}.": (
                pool_confusion[index].sum() > _MAX_FOREIGN_NEIGHBORS
            ),
            f"Confused: its labeled examples are very similar to those of class {overlapping}.": (
                overlap[index].max() > _MAX_PROTOTYPE_OVERLAP
            ),
            f"Unrepresentative: its labeled examples are closer to class {near_labels}.": (
                min(distances[index], label_confusion[index].sum()) > _MAX_PROTOTYPE_DISTANCE
            ),
        }
        return [warning for warning, applies in conditions.items() if applies]

    label_distances = find_nearest_neighbors(labeled_points, 1, pool_points)[1]
    is_labeled, findings = label_distances < _SAME_ITEM_SQUARED_DISTANCE, []
    for index in np.argsort(-risks, kind="stable").tolist():
        # Either the prototype or the centroid may be wrong, so both contribute candidates.
        similarities = pool_points @ np.stack([centroids[index], prototypes[index]], axis=1)
        ranking = np.argsort(-np.where(is_labeled, -1, similarities), axis=0)[:_CANDIDATE_COUNT]
        candidates = np.array(list(dict.fromkeys(ranking.ravel()))[:_CANDIDATE_COUNT])
        is_under_predicted = bool(relative_sizes[index] < _UNDER_PREDICTED_SIZE)
        findings.append(
            ClassDiagnostics(
                index, float(risks[index]), list_warnings(index), is_under_predicted, candidates
            )
        )
    max_warned = max(_MIN_WARNED_CLASSES, round(_MAX_WARNED_FRACTION * class_count))
    for finding in [finding for finding in findings if finding.warnings][max_warned:]:
        finding.warnings.clear()
    return findings


def _compute_prototype_distances(
    prototypes: np.ndarray, centroids: np.ndarray, pool_points: np.ndarray, predictions: np.ndarray
) -> np.ndarray:
    """Return per class 0 if its prototype is as central as its median member, up to 1."""
    similarities = np.sum(pool_points * centroids[predictions], axis=1)
    medians = np.ones(len(centroids))
    for index in np.unique(predictions):
        medians[index] = np.median(similarities[predictions == index])
    return 1 - (np.sum(prototypes * centroids, axis=1) / medians.clip(1e-6)).clip(0, 1)


def _compute_confusion(
    item_classes: np.ndarray, neighbor_classes: np.ndarray, class_count: int
) -> np.ndarray:
    """Return for each class (row) the fraction of its items' neighbors in each other class."""
    fractions = np.zeros((class_count, class_count))
    np.add.at(fractions, (item_classes[:, None], neighbor_classes), 1)
    fractions /= fractions.sum(axis=1, keepdims=True).clip(1)
    np.fill_diagonal(fractions, 0)
    return fractions


def _compute_prototype_overlap(prototypes: np.ndarray, pool_points: np.ndarray) -> np.ndarray:
    """Return for each pair of classes the overlap of their prototypes' neighborhoods, 0 to 1."""
    similarities = prototypes @ pool_points.T
    quantile = max(0.5, 1 - _OVERLAP_CLASS_SIZES / len(prototypes))
    thresholds = np.quantile(similarities, quantile, axis=1, keepdims=True)
    neighborhoods = normalize_rows((similarities - thresholds).clip(0))
    overlap = neighborhoods @ neighborhoods.T
    np.fill_diagonal(overlap, 0)
    return overlap
