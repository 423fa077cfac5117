"""A linear classifier on projected, unit-length embeddings."""

from typing import NamedTuple

from libml.models.ops import NUMPY, Ops, Tensor


class CosineHead(NamedTuple):
    """logits = normalize(embeddings·projection_matrix − projected_mean)·kernel + bias.

    Prediction, the exports and fine-tuning all use this formula, each with its own `Ops`.
    """

    projection_matrix: Tensor  # (embedding_width, feature_width)
    projected_mean: Tensor  # (feature_width,)
    kernel: Tensor  # (feature_width, class_count)
    bias: Tensor  # (class_count,)

    def compute_features(
        self, embeddings: Tensor, ops: Ops = NUMPY, projections: Tensor | None = None
    ) -> Tensor:
        """Map (item_count, embedding_width) `embeddings` to unit-length features.

        `projections` is embeddings·projection_matrix, if the caller has it already.
        """
        if projections is not None:
            return ops.l2_normalize(projections - self.projected_mean)
        return ops.l2_normalize(ops.dense(embeddings, self.projection_matrix, -self.projected_mean))

    def compute_logits(self, features: Tensor, ops: Ops = NUMPY) -> Tensor:
        """Map (item_count, feature_width) `features` to (item_count, class_count) logits."""
        return ops.dense(features, self.kernel, self.bias)
