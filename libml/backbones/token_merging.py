"""Token merging (Bolya et al., 2023) in a few large steps, guided by attention.

Selection and assignment are matrices of zeros and ones, built from comparisons. Every shape is
therefore static, and no backend needs a sort or a gather.
"""

from libml.models.ops import Ops, Tensor

_MAX_DISTANCE = 2.0  # of one minus a cosine


def merge_tokens(
    ops: Ops, tokens: Tensor, keys: Tensor, sizes: Tensor, saliency: Tensor, output_count: int
) -> tuple[Tensor, Tensor]:
    """Cluster each item's tokens, and replace every cluster with its mean.

    The centers are density peaks (Rodriguez and Laio, 2014): tokens that are salient, and far from
    every more salient token. Each other token joins the nearest center.

    Parameters
    ----------
    ops : Ops
    tokens : Tensor of shape (batch, input_count, width)
    keys : Tensor of shape (batch, input_count, key_width)
        Tokens are compared by the cosine of their keys.
    sizes : Tensor of shape (batch, input_count)
        The number of patches in each token.
    saliency : Tensor of shape (batch, input_count)
        The attention that each token receives.
    output_count : int

    Returns
    -------
    tokens : Tensor of shape (batch, output_count, width)
    sizes : Tensor of shape (batch, output_count)
    """
    keys, indices = ops.l2_normalize(keys), ops.cumsum(sizes * 0.0 + 1.0, axis=1) - 1.0
    similarities = ops.matmul(keys, ops.transpose(keys, (0, 2, 1)))
    is_more_salient = _compare_pairwise(ops, saliency, indices)
    distances = _MAX_DISTANCE - ops.max((similarities + 1.0) * is_more_salient, axis=2)
    ranks = ops.sum(_compare_pairwise(ops, distances * saliency, indices), axis=2)
    rank_offsets = ops.expand_dims(ranks, 1) - ops.expand_dims(indices[:, :output_count], 2)
    is_center = ops.maximum(1.0 - ops.square(rank_offsets), 0.0)  # (batch, outputs, inputs)
    # A center joins its own cluster even if another center has the same key.
    affinities = ops.matmul(is_center, similarities) + is_center
    is_nearest = 1.0 - ops.greater(ops.max(affinities, axis=1, keepdims=True), affinities)
    weights = is_nearest * (ops.expand_dims(sizes, 1) / ops.sum(is_nearest, axis=1, keepdims=True))
    merged_sizes = ops.sum(weights, axis=2)
    weights = weights / ops.expand_dims(merged_sizes, 2)
    # A mean is shorter than its terms, so it is rescaled to their mean norm (Kim et al., 2024).
    norms = ops.sqrt(ops.sum(ops.square(tokens), axis=2, keepdims=True))
    return ops.l2_normalize(ops.matmul(weights, tokens)) * ops.matmul(weights, norms), merged_sizes


def _compare_pairwise(ops: Ops, scores: Tensor, indices: Tensor) -> Tensor:
    """Return (batch, i, j): 1 if token j outranks token i, else 0. The lower index wins a tie."""
    own_scores, other_scores = ops.expand_dims(scores, 2), ops.expand_dims(scores, 1)
    is_higher = ops.greater(other_scores, own_scores)
    is_tied = 1.0 - is_higher - ops.greater(own_scores, other_scores)
    is_earlier = ops.greater(ops.expand_dims(indices, 2), ops.expand_dims(indices, 1))
    return is_higher + is_tied * is_earlier
