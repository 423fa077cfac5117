"""Transfer of a frozen head's calibration and out-of-distribution detector to a fine-tuned one."""

from dataclasses import replace

import numpy as np

from fixmatch_boss.few_shot.calibration import fit_inverse_temperature
from fixmatch_boss.few_shot.neighbors import encode_one_hot, normalize_rows
from fixmatch_boss.few_shot.ridge import RidgeRegression
from fixmatch_boss.inference.head import Head
from libml.models.cosine_head import CosineHead

_RIDGE_PENALTY = 0.01  # only for conditioning: the targets are a linear model's outputs


def transfer_calibration(
    classifier: CosineHead,
    frozen_head: Head,
    frozen_embeddings: np.ndarray,
    tuned_embeddings: np.ndarray,
    accuracy: float,
) -> Head:
    """Give a fine-tuned classifier the mean confidence and the detector of the frozen head.

    Self-training makes a network more confident without showing that it is more accurate.

    Parameters
    ----------
    classifier : CosineHead, after fine-tuning
    frozen_head : Head
    frozen_embeddings, tuned_embeddings : arrays of shape (item_count, width)
        The same items, embedded before and after fine-tuning.
    accuracy : float, the mean confidence to calibrate to
    """
    features, detector = classifier.compute_features(tuned_embeddings), frozen_head.detector
    frozen_features = frozen_head.classifier.compute_features(frozen_embeddings)
    ridge = RidgeRegression(features, _RIDGE_PENALTY)
    unknown_class_kernel, unknown_class_bias = ridge.fit_targets(
        frozen_features @ detector.unknown_class_kernel + detector.unknown_class_bias
    )
    atypical_kernel, atypical_bias = ridge.fit_targets(
        frozen_features @ detector.atypical_kernel + detector.atypical_bias
    )
    # Each reference moves with the items nearest to it, and the fraction of outliers does not grow.
    pooled = detector.normalize_pooled_output(tuned_embeddings)
    frozen_pooled = detector.normalize_pooled_output(frozen_embeddings)
    similarities = frozen_pooled @ detector.reference_embeddings.T
    references = normalize_rows(
        encode_one_hot(similarities.argmax(axis=1), similarities.shape[1]).T @ pooled
    )
    outlier_fraction = np.mean(similarities.max(axis=1) < detector.min_similarity)
    quantile = float(np.quantile((pooled @ references.T).max(axis=1), outlier_fraction))
    scale = fit_inverse_temperature(classifier.compute_logits(features), accuracy)
    return Head(
        classifier._replace(kernel=scale * classifier.kernel, bias=scale * classifier.bias),
        replace(
            detector,
            unknown_class_kernel=unknown_class_kernel,
            unknown_class_bias=unknown_class_bias,
            atypical_kernel=atypical_kernel,
            atypical_bias=atypical_bias,
            reference_embeddings=references,
            min_similarity=min(detector.min_similarity, quantile),
        ),
    )
