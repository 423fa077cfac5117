"""The classifier on top of the embeddings. It predicts in NumPy, and exports with other `Ops`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from libml.models.cosine_head import CosineHead
from libml.models.ops import NUMPY, Ops, Tensor

_MIN_MIXING_WEIGHT = 1e-3  # so that an out-of-distribution item keeps its most probable class


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """Scores items from 0 (out of distribution) to 1, as a product of three soft tests."""

    # The logit that an item belongs to no class: (feature_width, 1) and (1,).
    unknown_class_kernel: np.ndarray
    unknown_class_bias: np.ndarray
    # The logit that an item is far from its class, and the fraction of the score which that costs.
    atypical_kernel: np.ndarray
    atypical_bias: np.ndarray
    atypical_penalty: float
    # An outlier's pooled output, less the origin, has a cosine below `min_similarity` with every
    # reference embedding. `outlier_slope` is the logit per unit of cosine.
    embedding_origin: np.ndarray  # (pooled_width,)
    reference_embeddings: np.ndarray  # (reference_count, pooled_width), of unit length
    min_similarity: float
    outlier_slope: float

    @classmethod
    def create_disabled(cls, feature_width: int) -> "OutOfDistributionDetector":
        """Return a detector that scores every item 1."""
        kernel, saturating_logit = np.zeros((feature_width, 1), "f"), 20.0
        bias = np.full(1, -saturating_logit, "f")
        origin, references = np.zeros(1, "f"), np.zeros((1, 1), "f")
        return cls(kernel, bias, kernel, bias, 0.0, origin, references, -1.0, saturating_logit)

    def normalize_pooled_output(self, embeddings: Tensor, ops: Ops = NUMPY) -> Tensor:
        """Map (item_count, embedding_width) `embeddings` to the space of the references."""
        origin = self.embedding_origin
        return ops.l2_normalize(
            ops.rescale(embeddings[:, : len(origin)], np.ones_like(origin), -origin)
        )

    def compute_scores(self, embeddings: Tensor, features: Tensor, ops: Ops = NUMPY) -> Tensor:
        """Return (item_count, 1) scores, from the items' embeddings and their head features."""
        unknown_logit = ops.dense(features, self.unknown_class_kernel, self.unknown_class_bias)
        atypical_logit = ops.dense(features, self.atypical_kernel, self.atypical_bias)
        thresholds = np.full(len(self.reference_embeddings), self.min_similarity, np.float32)
        pooled = self.normalize_pooled_output(embeddings, ops)
        margins = ops.dense(pooled, self.reference_embeddings.T, -thresholds)
        return (
            (1 - ops.sigmoid(unknown_logit))
            * (1 - float(self.atypical_penalty) * ops.sigmoid(atypical_logit))
            * ops.sigmoid(float(self.outlier_slope) * ops.max(margins, axis=1, keepdims=True))
        )


@dataclass(frozen=True)
class Head:
    """Class probabilities that tend to uniform as an item leaves the training distribution."""

    classifier: CosineHead
    detector: OutOfDistributionDetector

    def __call__(
        self, embeddings: Tensor, ops: Ops = NUMPY, projections: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Classify `embeddings`, of shape (item_count, embedding_width).

        `projections` is as in `CosineHead.compute_features`.

        Returns
        -------
        probabilities : (item_count, class_count)
        familiarity : (item_count,), the in-distribution score from 0 to 1
        """
        features = self.classifier.compute_features(embeddings, ops, projections)
        probabilities = ops.softmax(self.classifier.compute_logits(features, ops))
        familiarity = self.detector.compute_scores(embeddings, features, ops)
        weight, class_count = (
            ops.maximum(familiarity, _MIN_MIXING_WEIGHT),
            len(self.classifier.bias),
        )
        return weight * probabilities + (1 - weight) / class_count, familiarity[:, 0]

    def to_arrays(self) -> dict[str, Any]:
        """Return every parameter by name, for `np.savez`."""
        return self.classifier._asdict() | vars(self.detector)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Head":
        """Invert `to_arrays`. A missing parameter raises KeyError."""
        classifier = CosineHead(*(arrays[name] for name in CosineHead._fields))
        detector_arrays = (arrays[field.name] for field in fields(OutOfDistributionDetector))
        return cls(classifier, OutOfDistributionDetector(*detector_arrays))


@dataclass(frozen=True)
class LinearHead:
    """A softmax classifier on the raw embeddings, with no out-of-distribution detection."""

    kernel: np.ndarray  # (embedding_width, class_count)
    bias: np.ndarray  # (class_count,)

    def __call__(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return probabilities and familiarity, as `Head` does. The familiarity is always 1."""
        probabilities = NUMPY.softmax(embeddings @ self.kernel + self.bias)
        return probabilities, np.ones(len(embeddings), np.float32)

    def to_arrays(self) -> dict[str, Any]:
        """Return every parameter by name, for `np.savez`."""
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "LinearHead":
        """Invert `to_arrays`. A missing parameter raises KeyError."""
        return cls(arrays["kernel"], arrays["bias"])
